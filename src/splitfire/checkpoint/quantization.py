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


def read_quantization(values: object, path: Path) -> Quantization:
    if not isinstance(values, dict):
        raise SplitfireError(f"{path}: quantization_config should be an object")
    config = typed(values, _Config, path)
    skipped = config.ignore + config.modules_to_not_convert
    for pattern in (one[3:] for one in skipped if one.startswith("re:")):
        try:
            re.compile(pattern)
        except re.error as error:
            raise SplitfireError(f"{path}: {pattern!r} in quantization_config is no pattern: {error}") from None
    if config.quant_method == "fp8" and config.fmt == "e4m3" and config.weight_block_size:
        return Quantization("fp8", config.weight_block_size, skipped)
    if (config.quant_method, config.format, len(config.config_groups)) == ("compressed-tensors", "pack-quantized", 1):
        (group,) = config.config_groups.values()
        weights, inputs = group.weights, group.weights.group_size or 0
        plain = (
            group.targets == ("Linear",)
            and not group.input_activations
            and weights.actorder not in ("group", "dynamic", True)
        )
        shaped = weights.strategy == "channel" or (weights.strategy == "group" and inputs > 0)
        if plain and shaped and (weights.num_bits, weights.type, weights.symmetric) == (4, "int", True):
            return Quantization("int4", (1, max(inputs, 0)), skipped)
    raise SplitfireError(
        f"{path}: this quantization_config ({config.quant_method or 'no quant_method'}) is not supported; these are: "
        "fp8 in blocks, and compressed-tensors' symmetric pack-quantized INT4 weights"
    )
