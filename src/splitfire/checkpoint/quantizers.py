"""Reads the settings that each quantization tool writes, and refuses by name those that are not supported."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from splitfire.checkpoint.files import read_json, typed
from splitfire.checkpoint.quantization import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    PER_CHANNEL,
    PER_TENSOR,
    REGEX,
    Kind,
    Quantization,
    from_glob,
    from_unmarked,
    other_method,
)
from splitfire.errors import SplitfireError

# The files beside config.json in which a tool may describe the quantization, and the method that each implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}

_Size = Annotated[int, Meta(gt=0, le=2**40)]
_GroupSize = Annotated[int, Meta(le=2**40)]  # 0 or less means one scale for each output
_Values = dict[str, Any]
_INTEGER_KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}
_FP4_EXPERTS = Quantization("mxfp4", (1, MXFP4_GROUP), other_method="fp8", targets=("experts",))


class _UnsupportedError(Exception):
    """Names a setting, and says what is supported in its place."""


def read_quantization(values: object, path: Path) -> Quantization | None:
    """Convert a config's `quantization_config` section. Return None if it leaves the weights unquantized."""
    if not isinstance(values, dict):
        raise SplitfireError(f"{path}: quantization_config should be an object")
    is_nvidias = "quant_algo" in values or "quantization" in values  # early releases of that tool named no method
    return _read(values, "modelopt" if is_nvidias else "", path)


def side_files(config_path: Path) -> dict[Path, str]:
    """Return the side files that a config has, each with its method.

    Those of a config that is not called config.json begin with its name, as NAME.hf_quant_config.json does.
    """
    prefix = "" if config_path.name == "config.json" else f"{config_path.stem}."
    paths = {config_path.with_name(prefix + name): method for name, method in SIDE_FILES.items()}
    return {path: method for path, method in paths.items() if path.exists()}


def read_side_quantization(config_path: Path) -> Quantization | None:
    """Return the quantization that a file beside the config declares, if one does."""
    for path, method in side_files(config_path).items():
        if quantization := _read(read_json(path), method, path):
            return quantization
    return None


def _read(values: _Values, implied_method: str, path: Path) -> Quantization | None:
    method = str(values.get("quant_method") or values.get("method") or implied_method)
    try:
        _require("quant_method", method.lower(), *_READERS)
        quantization = _READERS[method.lower()](values, path)
    except _UnsupportedError as error:
        raise SplitfireError(f"{path}: {error}") from None
    for scheme in quantization.schemes if quantization else ():
        _check_patterns(scheme.skipped + scheme.targets, path)
    return quantization


def _check_patterns(entries: tuple[str, ...], path: Path) -> None:
    for pattern in (entry.removeprefix(REGEX) for entry in entries if entry.startswith(REGEX)):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise SplitfireError(f"{path}: {pattern!r} in quantization_config is no pattern: {error}") from None


def _require(setting: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise _UnsupportedError(f"{setting} {value!r} in quantization_config is not supported; these are: {choices}")


def _refuse(setting: str, value: object) -> None:
    if value:
        raise _UnsupportedError(f"a {setting} in quantization_config is not supported: use a checkpoint without one")


def _in_order(schemes: list[Quantization], skipped: tuple[str, ...]) -> Quantization | None:
    """Join a checkpoint's schemes, which are in order of precedence."""
    if not schemes:
        return None
    return replace(schemes[-1], skipped=skipped, overrides=tuple(schemes[:-1]))


class _Section(Struct):
    """The lists of skipped modules, which any tool's section may have."""

    ignore: tuple[str, ...] = ()
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    @property
    def skipped(self) -> tuple[str, ...]:
        return self.ignore + tuple(map(from_unmarked, self.modules_to_not_convert + self.ignored_layers))


class _Fp8(_Section):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: tuple[_Size, _Size] | None = None


def _fp8(values: _Values, path: Path) -> Quantization:
    config = typed(values, _Fp8, path)
    _require("fmt", config.fmt, "e4m3")
    _require("expert_dtype", config.expert_dtype, "fp8", "fp4")
    overrides = (_FP4_EXPERTS,) if config.expert_dtype == "fp4" else ()
    return Quantization("fp8", config.weight_block_size or PER_TENSOR, config.skipped, overrides=overrides)


def _fbgemm_fp8(values: _Values, path: Path) -> Quantization:
    return Quantization("fp8", PER_CHANNEL, typed(values, _Section, path).skipped)


def _mxfp4(values: _Values, path: Path) -> Quantization:
    return Quantization("mxfp4", (1, MXFP4_GROUP), typed(values, _Section, path).skipped)


class _Arguments(Struct):
    """How compressed-tensors quantizes a group's weights or its activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    targets: tuple[str, ...] = ("Linear",)
    format: str | None = None


class _CompressedTensors(_Section):
    format: str = ""
    config_groups: dict[str, _Group] = {}
    sparsity_config: _Values = {}
    transform_config: Any = None  # rotations, which may have to be applied to activations


def _compressed_tensors(values: _Values, path: Path) -> Quantization | None:
    config = typed(values, _CompressedTensors, path)
    _refuse("transform_config", config.transform_config)
    _require("the sparsity format", config.sparsity_config.get("format", "dense"), "dense")
    # That library gives a module the group that names it, or else the first that matches in the order of the patterns.
    named = []
    by_pattern: dict[str, Quantization] = {}
    for_all = []
    for group in config.config_groups.values():
        if not group.weights:
            continue
        scheme = _group_scheme(group.weights, group.input_activations, group.format or config.format)
        patterns = [target for target in group.targets if target.startswith(REGEX)]
        by_pattern |= {pattern: replace(scheme, targets=(pattern,)) for pattern in patterns}
        names = tuple(target for target in group.targets if target != "Linear" and not target.startswith(REGEX))
        if names:
            named.append(replace(scheme, targets=names))
        if "Linear" in group.targets:
            for_all = [scheme]
    return _in_order([*named, *(by_pattern[pattern] for pattern in sorted(by_pattern)), *for_all], config.skipped)


def _group_scheme(weights: _Arguments, inputs: _Arguments | None, stored_format: str) -> Quantization:
    """Return the scheme of one of compressed-tensors' groups."""
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"]
    _require("format", stored_format, *formats, "nvfp4-pack-quantized", "mxfp4-pack-quantized")
    _require("type", weights.type, "int", "float")
    _require("num_bits", weights.num_bits, 4, 8)
    _require("actorder", weights.actorder, None, False, True, "weight", "static", "group", "dynamic")
    is_packed_integer = weights.type == "int" and stored_format in ("pack-quantized", "mixed-precision")
    act_order = weights.actorder in (True, "group", "dynamic")
    if not is_packed_integer:
        _require(f"with the format {stored_format!r}, symmetric", weights.symmetric, True)
        _require(f"with the format {stored_format!r}, actorder", act_order and weights.actorder, False)
    group_size = max(weights.group_size or 0, 0)
    strategy = weights.strategy or ("group" if group_size else "channel" if weights.group_size else "tensor")
    if weights.type == "int":
        _require("for integers, strategy", weights.strategy or "group", "group", "channel")
        if not is_packed_integer:
            _require(f"with the format {stored_format!r}, num_bits", weights.num_bits, 8)
        return Quantization(
            _INTEGER_KINDS[weights.num_bits],
            (1, group_size),
            has_zero_points=not weights.symmetric,
            act_order=act_order and group_size > 0,
        )
    if weights.num_bits == 4:
        _require("for 4-bit floats, group_size", group_size, NVFP4_GROUP, MXFP4_GROUP)
        kind: Kind = "nvfp4" if group_size == NVFP4_GROUP else "mxfp4"
        _require(f"for {kind.upper()}, strategy", strategy, "tensor_group" if kind == "nvfp4" else "group")
        return Quantization(kind, (1, group_size), other_method=other_method(kind, "compressed-tensors"))
    blocks = {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "block": weights.block_structure}
    _require("for FP8, strategy", strategy, *blocks)
    block = blocks[strategy]
    if not block:
        raise _UnsupportedError("the strategy 'block' in quantization_config needs a block_structure")
    has_fp8_inputs = inputs is not None and (inputs.type, inputs.num_bits) == ("float", 8)
    return Quantization("fp8", block, other_method="compressed-tensors", weights_only=not has_fp8_inputs)


class _Awq(_Section):
    bits: int = 4
    group_size: _GroupSize = 128
    version: str = ""  # the tools have three names for the packing
    format: str = ""
    checkpoint_format: str = ""
    backend: str = ""
    dynamic: dict[str, _Values] = {}


def _awq(values: _Values, path: Path) -> Quantization | None:
    def scheme_of(settings: _Values) -> Quantization:
        config = typed(settings, _Awq, path)
        _require("bits", config.bits, 4)
        _require("version", (config.version or config.format or config.checkpoint_format or "gemm").lower(), "gemm")
        _refuse("backend 'llm-awq'", config.backend == "llm-awq")
        return Quantization("int4", (1, max(config.group_size, 0)), other_method="awq", has_zero_points=True)

    config = typed(values, _Awq, path)
    return _with_dynamic(scheme_of, values, config.dynamic, config.skipped)


class _Gptq(_Section):
    bits: int = 4
    group_size: _GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # with this, `desc_act` leaves each group's inputs together
    format: str = ""
    checkpoint_format: str = ""
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    modules_in_block_to_quantize: tuple[tuple[str, ...], ...] = ()
    dynamic: dict[str, _Values] = {}


def _gptq(values: _Values, path: Path) -> Quantization | None:
    def scheme_of(settings: _Values) -> Quantization:
        config = typed(settings, _Gptq, path)
        packing = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format or "gptq").lower()
        _require("bits", config.bits, 4, 8)
        _require("checkpoint_format", packing, "gptq", "gptq_v2")
        _require("pack_dtype", config.pack_dtype.removeprefix("torch."), "int32")
        _refuse("rotation", config.rotation)
        return Quantization(
            _INTEGER_KINDS[config.bits],
            (1, max(config.group_size, 0)),
            other_method="gptq",
            has_zero_points=not config.sym,
            zero_points_less_one=packing == "gptq",
            act_order=config.desc_act and config.group_size > 0 and not config.static_groups,
            targets=tuple(name for names in config.modules_in_block_to_quantize for name in names),
        )

    config = typed(values, _Gptq, path)
    return _with_dynamic(scheme_of, values, config.dynamic, config.skipped)


def _with_dynamic(
    scheme_of: Callable[[_Values], Quantization], values: _Values, dynamic: dict[str, _Values], skipped: tuple[str, ...]
) -> Quantization | None:
    """Apply GPTQModel's `dynamic`, whose keys are patterns of modules to skip ("-:") or to give other settings."""
    schemes = []
    for key, changes in dynamic.items():
        if key.startswith("-:"):
            skipped += (REGEX + key.removeprefix("-:"),)
        else:
            schemes.append(replace(scheme_of(values | changes), targets=(REGEX + key.removeprefix("+:"),)))
    return _in_order([*schemes, scheme_of(values)], skipped)


class _Algorithm(Struct):
    quant_algo: str = ""  # empty if only the KV cache is quantized
    group_size: int | None = None


class _ModelOpt(_Algorithm):
    """NVIDIA's settings. Its own file and config.json have different names for the skipped modules."""

    exclude_modules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    quantized_layers: dict[str, _Algorithm] = {}


_MODELOPT_SCHEMES = {
    "FP8": Quantization("fp8", PER_TENSOR, other_method="modelopt"),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization("fp8", PER_CHANNEL, other_method="modelopt"),
    "NVFP4": Quantization("nvfp4", (1, NVFP4_GROUP)),
    "W4A16_NVFP4": Quantization("nvfp4", (1, NVFP4_GROUP)),
}


def _modelopt(values: _Values, path: Path) -> Quantization | None:
    section = values.get("quantization")
    config = typed(section if isinstance(section, dict) else values, _ModelOpt, path)
    if not config.quant_algo:
        return None
    skipped = tuple(map(from_glob, config.exclude_modules + config.ignore))
    if config.quant_algo != "MIXED_PRECISION":
        return _in_order([_modelopt_scheme(config)], skipped)
    targets: dict[Quantization, list[str]] = {}
    for module, algorithm in config.quantized_layers.items():
        targets.setdefault(_modelopt_scheme(algorithm), []).append(from_glob(module))
    if not targets:
        raise _UnsupportedError("NVIDIA's format 'MIXED_PRECISION' needs a list of quantized_layers")
    return _in_order([replace(scheme, targets=tuple(modules)) for scheme, modules in targets.items()], skipped)


def _modelopt_scheme(algorithm: _Algorithm) -> Quantization:
    scheme = _MODELOPT_SCHEMES.get(algorithm.quant_algo)
    if not scheme:
        supported = ", ".join(_MODELOPT_SCHEMES)
        raise _UnsupportedError(f"NVIDIA's format {algorithm.quant_algo!r} is not supported; these are: {supported}")
    if scheme.kind == "nvfp4":
        _require("for NVFP4, group_size", algorithm.group_size or NVFP4_GROUP, NVFP4_GROUP)
    return scheme


_READERS: dict[str, Callable[[_Values, Path], Quantization | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
