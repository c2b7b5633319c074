"""Finds out from a model's configs whether it reads images, and how."""

import importlib
from pathlib import Path

from splitfire.checkpoint.files import read_json
from splitfire.errors import SplitfireError
from splitfire.vision.base import Vision

# For each `model_type`, the file in this package whose `read` takes the config and the preprocessor's settings.
_KINDS = {
    "gemma4": "gemma4",
    "idefics3": "idefics3",
    "kimi_k25": "kimi_k25",
    "llama4": "llama4",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
}


def read_vision(config_path: Path, *, assumes_defaults: bool = False) -> Vision | None:
    """Return how the model reads images, or None if it has no vision tower that is implemented.

    Raises SplitfireError if the settings are missing or not supported. With `assumes_defaults`, only the config is
    read, which is enough to plan memory.
    """
    config = read_json(config_path)
    kind = _KINDS.get(str(config.get("model_type")))
    if not kind or not isinstance(config.get("vision_config"), dict):
        return None
    settings = {} if assumes_defaults else _preprocessor_settings(config_path.parent)
    vision: Vision = importlib.import_module(f"splitfire.vision.{kind}").read(config, settings, config_path)
    return vision


def _preprocessor_settings(folder: Path) -> dict[str, object]:
    """Recent releases of transformers save these inside the processor's config, and earlier ones beside it."""
    processor = read_json(folder / "processor_config.json", optional=True)
    settings = processor.get("image_processor") or read_json(folder / "preprocessor_config.json", optional=True)
    if not settings or not isinstance(settings, dict):
        raise SplitfireError(f"{folder} has no preprocessor_config.json")
    return {key: value for key, value in (processor | settings).items() if value is not None}
