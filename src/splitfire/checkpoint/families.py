"""Says what a model family has to declare, finds the families, and translates their configs into common terms.

Each family is one file in `splitfire.families`. Nothing else lists them.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

Values = dict[str, Any]

NESTED_PREFIX = "model.language_model."  # where recent checkpoints with a vision part keep their text model
_SYNONYMS = {"num_experts": "num_local_experts", "n_routed_experts": "num_local_experts"}
# For these keys, a null turns the feature off instead of asking for the default.
_NULL_MEANS_NONE = ("q_lora_rank", "attention_chunk_size", "sliding_window", "linear_lower_bound")


@dataclass(frozen=True)
class Family:
    """All that is particular to one family of models. Its file lists it in `FAMILIES`."""

    model_type: str  # of the text model, as config.json has it
    # Given the builder, a block's name in the checkpoint, the config and the block's index, returns the block.
    block: Callable[[Any, str, Any, int], Any]
    config: type | None = None  # a subclass of `ModelConfig`, if the family has fields of its own
    aliases: tuple[str, ...] = ()  # other values of `model_type` for the same model
    # Each `model_type` that wraps this text model with a vision part, and what precedes the text model's tensor names.
    wrappers: Mapping[str, str] = field(default_factory=dict)
    defaults: Values = field(default_factory=dict)  # for the keys that a config leaves out
    only_values: Values = field(default_factory=dict)  # the settings for which only one value is implemented
    # The values of `Quantization.method` whose tensors its layers can find.
    quantizations: tuple[str, ...] = ("awq", "compressed-tensors", "fp8", "gptq", "modelopt")
    # Returns the values to add or replace, where a config's keys are not the struct's fields.
    derive: Callable[[Values], Values] = lambda values: {}
    # Given the config and the values that it was read from, says why the model cannot run, or returns None.
    problem: Callable[[Any, Values], str | None] = lambda config, values: None
    # Given the builder, the name of the list of blocks and the config, returns the checkpoint's MTP layer or None.
    mtp: Callable[[Any, str, Any], Any] = lambda build, layers, config: None
    # Given the builder, the decoder's names, the config and whether the stage is the last, returns a `StreamKind`. With
    # None, the blocks share one residual stream.
    streams: Callable[[Any, Any, Any, bool], Any] | None = None
    # Whether release 0.1.0 ran the family, with every layer's KV in each page and no MTP layer. Its page keys stay.
    had_whole_pages: bool = False


@cache
def families() -> dict[str, Family]:
    """Return the family of each supported `model_type`."""
    package = importlib.import_module("splitfire.families")
    found: dict[str, Family] = {}
    for module in pkgutil.iter_modules(package.__path__):
        for family in importlib.import_module(f"{package.__name__}.{module.name}").FAMILIES:
            found |= dict.fromkeys([family.model_type, *family.aliases, *family.wrappers], family)
    return dict(sorted(found.items()))


def text_values(values: Values) -> Values:
    """Return the text model's config, with no nulls and with its defaults filled in.

    `values` is the contents of a config.json whose `model_type` is supported.
    """
    model_type = values["model_type"]
    family = families()[model_type]
    text_config = values.get("text_config")
    if model_type in family.wrappers and isinstance(text_config, dict):
        outer_keys = ("dtype", "torch_dtype", "quantization_config")
        outer_values = {key: values[key] for key in outer_keys if values.get(key)}
        found = {"tensor_prefix": family.wrappers[model_type], "text_config.model_type": text_config.get("model_type")}
        values = text_config | outer_values | found
    given = {_SYNONYMS.get(key, key): value for key, value in values.items() if value is not None}
    defaults = dict(family.defaults)
    for key in _NULL_MEANS_NONE:
        if key in values:
            defaults.pop(key, None)
    merged = defaults | given | {"model_type": family.model_type}
    return merged | family.derive(merged)


def unsupported_feature(raw: Values) -> str | None:
    """Name the first setting in a result of `text_values` that is not implemented, or return None."""
    only_values = families()[raw["model_type"]].only_values
    if "hidden_act" not in only_values and raw.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"hidden_act {raw['hidden_act']!r}"
    for key, only_value in only_values.items():
        if raw.get(key, only_value) != only_value:
            return f"{key} {raw[key]!r}"
    return None
