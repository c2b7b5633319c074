"""A model's shapes and its generation defaults, from either the published or the re-saved form of its configs."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from splitfire.checkpoint.files import read_json, typed
from splitfire.errors import SplitfireError

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

# The families that `splitfire.models` implements, with what their configs mean by leaving a value out.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "granite": {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    "granitemoe": {
        "max_position_embeddings": 2048,
        "attention_multiplier": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}
_ROPE_NEEDS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "yarn": ["factor"],
}


class RopeConfig(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 1.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class ModelConfig(Struct, frozen=True):
    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rope: RopeConfig
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    num_local_experts: Count = 1
    num_experts_per_tok: Count = 1
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = None  # replaces one over the root of the head's size
    logits_scaling: Positive = 1.0  # a divisor

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def max_context(self) -> int:
        """YaRN is usually added to a config by hand, leaving `max_position_embeddings` as it was."""
        stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
        return max(self.max_position_embeddings, stretched if self.rope.rope_type == "yarn" else 0)


class GenerationConfig(Struct, frozen=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    do_sample: bool = True
    max_new_tokens: Count | None = None


class _Eos(Struct):
    eos_token_id: int | list[int] = []


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return model_config(read_json(path), path)


def model_config(values: dict[str, Any], path: Path) -> ModelConfig:
    raw = {key: value for key, value in values.items() if value is not None}
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILY_DEFAULTS:
        raise SplitfireError(f"{path}: model_type {family!r} is not supported; these are: {', '.join(FAMILY_DEFAULTS)}")
    raw = FAMILY_DEFAULTS[family] | raw
    if feature := _unsupported_feature(raw):
        raise SplitfireError(f"{path}: {feature} is not supported")
    derived = {"rope": _rope_values(raw, path), "dtype": raw.get("dtype") or raw.get("torch_dtype")}
    config = typed(raw | derived, ModelConfig, path)
    if config.num_attention_heads % config.kv_heads:
        raise SplitfireError(f"{path}: num_attention_heads must be a multiple of num_key_value_heads")
    if config.head_size % 2 or not config.head_size:
        raise SplitfireError(f"{path}: head_dim must be even")
    if config.num_experts_per_tok > config.num_local_experts:
        raise SplitfireError(f"{path}: num_experts_per_tok cannot be more than num_local_experts")
    return config


def read_generation_config(folder: Path) -> GenerationConfig:
    path = folder / "generation_config.json"
    return typed(read_json(path, optional=True), GenerationConfig, path)


def read_eos_ids(folder: Path) -> set[int]:
    """Every end token that either config names: they often differ, and each one ends a turn."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        value = typed(read_json(path, optional=True), _Eos, path).eos_token_id
        ids.update(value if isinstance(value, list) else [value])
    return ids


def _unsupported_feature(raw: dict[str, Any]) -> str | None:
    if "quantization_config" in raw:
        return "a quantized checkpoint (quantization_config)"
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"hidden_act {raw['hidden_act']!r}"
    if raw.get("use_sliding_window") and raw.get("sliding_window"):
        return "sliding-window attention (use_sliding_window)"
    return None


def _rope_values(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if key in raw}
    for section in ("rope_parameters", "rope_scaling"):
        given = raw.get(section, {})
        if not isinstance(given, dict):
            raise SplitfireError(f"{path}: {section} should be an object")
        values |= {key: value for key, value in given.items() if value is not None}
        if kind := given.get("rope_type") or given.get("type"):
            values["rope_type"] = kind
    kind = str(values.get("rope_type", "default"))
    if kind not in _ROPE_NEEDS:
        raise SplitfireError(f"{path}: the RoPE type {kind!r} is not supported; these are: {', '.join(_ROPE_NEEDS)}")
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in values]:
        raise SplitfireError(f"{path}: the RoPE type {kind!r} needs {', '.join(missing)}")
    if values.get("partial_rotary_factor", 1) != 1:
        raise SplitfireError(f"{path}: partial_rotary_factor is not supported")
    return {"original_max_position_embeddings": raw["max_position_embeddings"]} | values
