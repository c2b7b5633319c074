"""Chat templates for the models whose makers publish Python code in place of a template.

The server runs no code from a model's folder. These templates write the prompts that the makers' code writes, for
messages as `Prompter` passes them: a content is a string, arguments are a dict, and results are in their calls' order.
"""

from pathlib import Path

from splitfire.checkpoint.files import read_json
from splitfire.text.built_in import deepseek, kimi

TEMPLATES = {"deepseek_v32": deepseek.V3_2, "deepseek_v4": deepseek.V4, "kimi_k3": kimi.K3}  # by `model_type`


def built_in_template(folder: Path) -> str | None:
    """Return the source of the template for the folder's model, if there is one."""
    model_type = read_json(folder / "config.json", optional=True).get("model_type")
    return TEMPLATES.get(model_type) if isinstance(model_type, str) else None
