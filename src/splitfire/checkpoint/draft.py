"""Reads a draft head's config, in any of the published layouts, and checks it against the target."""

import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from splitfire.checkpoint import dspark
from splitfire.checkpoint.config import Count, ModelConfig, model_config
from splitfire.checkpoint.files import read_json, tensor_names, typed, weight_files
from splitfire.errors import SplitfireError

FORMAT = 1  # the version of the heads that `splitfire train-draft` writes
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


class DraftConfig(Struct, frozen=True):
    """The shapes and options of an EAGLE-3 draft head."""

    layer: ModelConfig  # the head's one decoder layer
    aux_layers: Annotated[tuple[int, ...], Meta(min_length=1)]  # the target's layers whose inputs the head reads
    draft_vocab_size: Count
    target_hidden_size: Count
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    splitfire_format: int = 0  # 0 unless splitfire trained the head


def default_aux_layers(target: ModelConfig) -> tuple[int, ...]:
    """Return the target's layers that EAGLE-3 usually reads: an early, a middle and a late layer."""
    layers = target.num_hidden_layers
    return min(2, layers - 1), layers // 2, max(0, layers - 3)


def draft_files(folder: Path) -> list[Path]:
    """Return a head's weight files. pytorch_model.bin is used only if the folder has no safetensors."""
    legacy = folder / "pytorch_model.bin"
    if legacy.is_file() and not any(folder.glob("*.safetensors*")):
        return [legacy]
    return weight_files(folder)


def read_draft_config(
    folder: Path, target: ModelConfig, *, has_weights: bool = True
) -> DraftConfig | dspark.DsparkConfig:
    """Read a head's config.json, and raise an error unless the head can draft for `target`.

    Without the weights, the result's `aux_layers` may be too low by one, so such a call serves only as a check.
    """
    path = folder / "config.json"
    file_values = read_json(path)
    given = {key: value for key, value in file_values.items() if value is not None}
    config: DraftConfig | dspark.DsparkConfig
    if given.get("model_type") == dspark.MODEL_TYPE:
        config = _dspark_config(given, path)
        reason = dspark.misfit(config)
    else:
        config = _eagle_config(file_values, given, folder, target)
        if _lists_outputs(given, config, target, folder if has_weights else None):
            config = replace(config, aux_layers=tuple(layer_index + 1 for layer_index in config.aux_layers))
        reason = _eagle_misfit(config)
    if reason := reason or _target_misfit(config, target):
        raise SplitfireError(f"the draft head in {folder} does not fit: {reason}")
    return config


def _dspark_config(given: dict[str, Any], path: Path) -> dspark.DsparkConfig:
    if setting := dspark.unsupported_setting(given):
        raise SplitfireError(f"{path}: {setting} is not supported")
    # The layers are dense, and a saved config may say so with zeros.
    dense = {key: value for key, value in given.items() if "expert" not in key}
    layer = model_config({"rope_theta": 50000.0} | dense | {"model_type": "deepseek_v3"}, path)
    sizes = {"draft_vocab_size": layer.vocab_size, "target_hidden_size": layer.hidden_size}
    return typed(sizes | given | {"layer": layer}, dspark.DsparkConfig, path)


def _eagle_config(file_values: dict[str, Any], given: dict[str, Any], folder: Path, target: ModelConfig) -> DraftConfig:
    path = folder / "config.json"
    block_drafter = re.search(r"\w*(DSpark|DFlash)\w*", str(given.get("architectures")))
    kind = given.get("speculators_model_type", block_drafter[0] if block_drafter else "eagle3")
    if kind != "eagle3":
        supported = f"only EAGLE-3 heads and DSpark heads of the type {dspark.MODEL_TYPE!r} are supported"
        raise SplitfireError(f"{folder} is a draft of type {kind!r}, but {supported}")
    layer = _layer_config(given.get("transformer_layer_config", file_values), path)

    values: dict[str, Any] = {"draft_vocab_size": layer.vocab_size, "target_hidden_size": layer.hidden_size}
    eagle_config = given.get("eagle_config")
    if isinstance(eagle_config, dict):
        values |= eagle_config
    values |= given
    values["layer"] = layer
    values["aux_layers"] = values.get(_AUX_LAYERS) or default_aux_layers(target)
    return typed(values, DraftConfig, path)


def _lists_outputs(given: dict[str, Any], config: DraftConfig, target: ModelConfig, weights: Path | None) -> bool:
    """Return whether a head's config numbers the layers whose outputs it reads, which are lower by one than ours."""
    # Some heads of every layout list the usual layers by their inputs.
    if "speculators_model_type" in given or config.aux_layers == default_aux_layers(target):
        return False
    # TorchSpec adds one when it exports a `kimi_k2` head for vLLM. Only the name of the layer marks such an export.
    if "_torchspec_version" in given and given.get("model_type") == "kimi_k2":
        return weights is not None and "layers.0.hidden_norm.weight" not in tensor_names(draft_files(weights))
    return True


def _layer_config(values: object, path: Path) -> ModelConfig:
    """Read the config of the head's decoder layer. Latent attention implies DeepSeek, and the default is Llama."""
    if not isinstance(values, dict):
        raise SplitfireError(f"{path}: transformer_layer_config should be an object")
    # A head that was trained with a sliding window is run without the window. That can only cost some accepted drafts.
    layer = values | {"use_sliding_window": False}
    if layer.get("kv_lora_rank"):
        layer["model_type"] = "deepseek_v3"
    else:
        layer.setdefault("model_type", "llama")
    return model_config(layer, path)


def _eagle_misfit(config: DraftConfig) -> str | None:
    if config.splitfire_format > FORMAT:
        return "a later release wrote it, so upgrade splitfire"
    if config.layer.num_hidden_layers != 1:
        return f"it has {config.layer.num_hidden_layers} layers, and an EAGLE-3 head has one"
    return None


def _target_misfit(config: DraftConfig | dspark.DsparkConfig, target: ModelConfig) -> str | None:
    """Return the reason why the head cannot draft for the target, or None if it can."""
    if config.target_hidden_size != target.hidden_size:
        return f"it is for a model of width {config.target_hidden_size}, and this one's is {target.hidden_size}"
    if config.layer.vocab_size != target.vocab_size:
        return f"it is for a vocabulary of {config.layer.vocab_size:,}, and this model's is {target.vocab_size:,}"
    if not all(0 <= layer_index <= target.num_hidden_layers for layer_index in config.aux_layers):
        return f"it reads the inputs of layers {list(config.aux_layers)}, and this model has {target.num_hidden_layers}"
    return None
