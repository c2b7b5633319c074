"""How a checkpoint's linear layers are quantized: compressed-tensors' packed INT4, or FP8 in blocks."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from splitfire.checkpoint.files import typed
from splitfire.errors import SplitfireError

_Size = Annotated[int, Meta(gt=0)]


class Quantization(Struct, frozen=True):
    kind: Literal["int4", "fp8"]
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 is all of them
    skipped: tuple[str, ...] = ()  # a module's name, its end or start, or "re:" and a pattern

    def covers(self, module: str) -> bool:
        return not any(
            re.match(one[3:], module) if one.startswith("re:") else f".{one}." in f".{module}." for one in self.skipped
        )


class _Weights(Struct):
    num_bits: int = 0
    type: str = "int"
    symmetric: bool = True
    strategy: str = "group"
    group_size: int | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _Weights
    targets: tuple[str, ...] = ("Linear",)
    input_activations: Any = None


class _Config(Struct):
    quant_method: str = ""
    format: str = ""
    config_groups: dict[str, _Group] = {}
    fmt: str = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None
    ignore: tuple[str, ...] = ()
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()
    transform_config: Any = None  # rotations, which may have to be applied to activations


def read_quantization(values: object, path: Path) -> Quantization:
    if not isinstance(values, dict):
        raise SplitfireError(f"{path}: quantization_config should be an object")
    config = typed(values, _Config, path)
    plain = config.modules_to_not_convert + config.ignored_layers
    skipped = config.ignore + tuple(f"re:{one}" if "*" in one else one for one in plain)
    for pattern in (one[3:] for one in skipped if one.startswith("re:")):
        try:
            re.compile(pattern)
        except re.error as error:
            raise SplitfireError(f"{path}: {pattern!r} in quantization_config is no pattern: {error}") from None
    if feature := _unsupported(config):
        raise SplitfireError(
            f"{path}: {feature} in quantization_config is not supported; "
            "FP8 in blocks is, and so are compressed-tensors' symmetric INT4 weights"
        )
    if config.quant_method == "fp8" and config.weight_block_size:
        return Quantization("fp8", config.weight_block_size, skipped)
    (group,) = config.config_groups.values()
    return Quantization("int4", (1, max(group.weights.group_size or 0, 0)), skipped)


def _unsupported(config: _Config) -> str | None:
    if config.quant_method == "fp8":
        return _first_other(config, fmt=["e4m3"]) or (None if config.weight_block_size else "no weight_block_size")
    if feature := _first_other(config, quant_method=["compressed-tensors"], format=["pack-quantized"]):
        return feature
    if config.transform_config or len(config.config_groups) != 1:
        return "a transform_config" if config.transform_config else "any number of config_groups but one"
    (group,) = config.config_groups.values()
    return _first_other(group, targets=[("Linear",)], input_activations=[None]) or _first_other(
        group.weights,
        num_bits=[4],
        type=["int"],
        symmetric=[True],
        strategy=["group", "channel"],
        actorder=[None, False, "weight", "static"],
    )


def _first_other(section: Struct, **allowed: list[object]) -> str | None:
    given = {name: getattr(section, name) for name in allowed}
    return next((f"{name} {value!r}" for name, value in given.items() if value not in allowed[name]), None)
