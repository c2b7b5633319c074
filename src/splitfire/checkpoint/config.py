"""Reads a model's shapes and generation defaults from its configs, in either their published or re-saved form."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, json
from msgspec.structs import replace

from splitfire.checkpoint.families import Family, families, text_values, unsupported_feature
from splitfire.checkpoint.files import read_json, tensor_names, typed, weight_files
from splitfire.checkpoint.quantization import Quantization
from splitfire.checkpoint.quantizers import read_quantization, read_side_quantization, side_files
from splitfire.errors import SplitfireError

Count = Annotated[int, Meta(gt=0, le=2**40)]
Size = Annotated[int, Meta(ge=0, le=2**40)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

# The supported RoPE types, and the keys that a config must give for each.
_ROPE_NEEDS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
    "yarn": ["factor"],
}


# RopeConfig and ModelConfig are hashed into a model's identity, and so into the keys of cached pages. With
# `omit_defaults`, they can gain fields without invalidating any disk cache.
class RopeConfig(Struct, frozen=True, omit_defaults=True):
    """The settings of the rotary position embedding, with the names that config.json uses."""

    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 1.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Finite | None = None
    mscale: Finite = 0.0
    mscale_all_dim: Finite = 0.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the share of a head that is rotated

    def rotated(self, head_size: int) -> int:
        """Return how many of a head's dimensions are rotated."""
        size = int(head_size * self.partial_rotary_factor)
        return size - size % 2 if self.rope_type == "proportional" else size


class ModelConfig(Struct, frozen=True, omit_defaults=True):
    """The shapes and options that any family may use. A new family declares its own in a subclass.

    A field here takes any config's key of that name into the model's identity, so fields cannot leave this class, and a
    new field needs a name that no published config has.
    """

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
    attention_multiplier: Positive | None = None  # scales attention scores in place of 1 / sqrt(head_size)
    logits_scaling: Positive = 1.0  # the logits are divided by this
    tensor_prefix: str = ""  # precedes the text model's tensor names in a checkpoint that also has a vision model
    quantization: Quantization | None = None
    norm_offset: Size = 0  # added to the stored weights of the norms
    logit_cap: Annotated[float, Meta(ge=0, le=1e30)] = 0.0  # if set, logits become `cap * tanh(logits / cap)`
    mtp_layers: Size = 0  # only for planning without the weights, and so not part of the identity
    # These fields say which layers have experts, and how a token's experts are chosen.
    moe_intermediate_size: Count = 1
    first_k_dense_replace: Size = 0
    mlp_only_layers: tuple[int, ...] = ()
    decoder_sparse_step: Count = 1
    n_shared_experts: Size = 0
    norm_topk_prob: bool = True
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0
    # These fields describe multi-head latent attention, which is used if `kv_lora_rank` is not 0.
    kv_lora_rank: Size = 0
    q_lora_rank: Size = 0
    qk_nope_head_dim: Size = 0
    qk_rope_head_dim: Size = 0
    v_head_dim: Size = 0
    # These fields are for Llama 4.
    intermediate_size_mlp: Count = 1
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: Count = 1
    no_rope_layers: tuple[int, ...] = ()
    no_rope_layer_interval: Count = 4
    use_qk_norm: bool = False
    attention_chunk_size: Size = 0
    attn_temperature_tuning: bool = False
    attn_scale: Finite = 0.1
    floor_scale: Count = 8192

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_size(self) -> int:
        """The number of a head's dimensions that RoPE rotates."""
        return self.qk_rope_head_dim if self.kv_lora_rank else self.rope.rotated(self.head_size)

    @property
    def earlier_ids(self) -> int:
        """How many of the ids before a token the model reads, as it does for n-gram memory."""
        return 0

    @property
    def max_context(self) -> int:
        """The most tokens that the model supports in a sequence."""
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        # YaRN is usually added to a config by hand, leaving `max_position_embeddings` as it was.
        stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
        return max(self.max_position_embeddings, stretched)


class MixedConfig(ModelConfig, frozen=True):
    """The config of a family in which only some layers attend to every token."""

    layer_types: tuple[str, ...] = ()
    sliding_window: Size = 0

    def window_of(self, index: int) -> int:
        """Return a layer's window, or 0 if it sees every token. Without `layer_types`, every layer has the window."""
        is_full = self.layer_types and self.layer_types[index] == "full_attention"
        return 0 if is_full or self.sliding_window >= self.max_context else self.sliding_window


def layer_types_problem(config: MixedConfig, other_type: str) -> str | None:
    """Say what is wrong with the `layer_types` of a family that has full attention and one other type."""
    if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
        return "layer_types should have an entry for each layer"
    unknown = next((kind for kind in config.layer_types if kind not in ("full_attention", other_type)), None)
    return None if unknown is None else f"the layer type {unknown!r} is not supported"


class GenerationConfig(Struct, frozen=True):
    """The model's sampling defaults, from generation_config.json."""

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
    """Read config.json and no other file."""
    path = folder / "config.json"
    return model_config(read_json(path), path)


def read_declared_config(path: Path) -> ModelConfig:
    """Read a config file, together with the files beside it in which some tools declare their quantization."""
    config = model_config(read_json(path), path)
    if not _may_be_incomplete(config):
        return config
    beside = read_side_quantization(path)
    if beside and config.quantization:
        # An FP8 model that was quantized further may keep its section, which describes the modules left in FP8.
        nvfp4 = tuple(replace(scheme, overrides=()) for scheme in beside.schemes if scheme.kind == "nvfp4")
        beside = replace(config.quantization, overrides=nvfp4)
    config = replace(config, quantization=beside or config.quantization)
    if problem := _quantization_problem(config, families()[config.model_type]):
        raise SplitfireError(f"{path}: {problem}")
    return config


def read_stored_config(folder: Path) -> ModelConfig:
    """Read the config of a folder that has weights. The result is part of the model's identity.

    The files beside config.json count only if their tool's scales are stored, because they stay behind when weights are
    converted to another format.
    """
    config = read_model_config(folder)
    path = folder / "config.json"
    if not _may_be_incomplete(config) or not side_files(path):
        return config
    scales = ("weight_scale_2",) if config.quantization else ("weight_scale", ".scales")
    has_scales = any(name.endswith(scales) for name in tensor_names(weight_files(folder)))
    return read_declared_config(path) if has_scales else config


def _may_be_incomplete(config: ModelConfig) -> bool:
    """Return whether a file beside the config may have more to say about the quantization."""
    return not config.quantization or config.quantization.method == "fp8"


def model_config(values: dict[str, Any], path: Path) -> ModelConfig:
    """Check the contents of a config.json and return its text model's config. `path` is only for error messages."""
    model_type = values.get("model_type")
    family = families().get(model_type) if isinstance(model_type, str) else None
    if not family:
        raise SplitfireError(f"{path}: model_type {model_type!r} is not supported; these are: {', '.join(families())}")
    raw = text_values(values)
    if feature := unsupported_feature(raw):
        raise SplitfireError(f"{path}: {feature} is not supported")
    derived = {
        "rope": _rope_values(raw, path, may_be_partial="partial_rotary_factor" in family.defaults),
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "quantization": None,
    }
    if "quantization_config" in raw:
        derived["quantization"] = read_quantization(raw["quantization_config"], path)
    config: ModelConfig = typed(raw | derived, family.config or ModelConfig, path)
    if problem := _quantization_problem(config, family) or _contradiction(config) or family.problem(config, raw):
        raise SplitfireError(f"{path}: {problem}")
    if not config.dtype and config.quantization and config.quantization.method in ("awq", "gptq"):
        return replace(config, dtype="float16")  # which is the dtype of their scales
    return config


def decode_config(encoded: bytes | Raw) -> ModelConfig:
    """Read a config that another process has encoded as JSON, as its family's own class."""
    family = families()[json.decode(encoded, type=ModelConfig).model_type]
    config: ModelConfig = json.decode(encoded, type=family.config or ModelConfig)
    return config


def _quantization_problem(config: ModelConfig, family: Family) -> str | None:
    if not config.quantization or config.quantization.method in family.quantizations:
        return None
    supported = ", ".join(family.quantizations)
    return f"quant_method {config.quantization.method!r} is not supported for this family; these are: {supported}"


def _contradiction(config: ModelConfig) -> str | None:
    """Describe the first way in which the config's values do not fit together, or return None."""
    if config.num_attention_heads % config.kv_heads:
        return "num_attention_heads must be a multiple of num_key_value_heads"
    has_no_rope = families()[config.model_type].only_values.get("qk_rope_head_dim") == 0
    if config.rope_size % 2 or not (config.rope_size or has_no_rope):
        field = "qk_rope_head_dim" if config.kv_lora_rank else "head_dim"
        return f"{field} must be even, and so must the part of it that RoPE rotates"
    if config.rope.rope_type == "yarn" and config.rope.rope_theta == 1:
        return "rope_theta cannot be 1 with the RoPE type 'yarn'"
    group_size, ungrouped = divmod(config.num_local_experts, config.n_group)
    if config.n_group > 1 and (ungrouped or group_size < 2 or config.topk_group > config.n_group):
        return "n_group must divide the experts into groups of two or more, and be at least topk_group"
    if config.num_experts_per_tok > group_size * min(config.topk_group, config.n_group):
        return "num_experts_per_tok cannot be more than num_local_experts, or than the chosen groups have"
    return None


def read_generation_config(folder: Path) -> GenerationConfig:
    path = folder / "generation_config.json"
    return typed(read_json(path, optional=True), GenerationConfig, path)


def read_eos_ids(folder: Path) -> set[int]:
    """Return every end token that either config names. The configs often differ, and any such token ends a turn."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        values = read_json(path, optional=True)
        for section in (values, values.get("text_config")):
            if isinstance(section, dict):
                eos = typed(section, _Eos, path).eos_token_id
                ids.update(eos if isinstance(eos, list) else [eos])
    return ids


def _rope_values(raw: dict[str, Any], path: Path, *, may_be_partial: bool) -> dict[str, Any]:
    """Gather the fields of `RopeConfig` from the three places in which a config may have them, and check them."""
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
    if values.get("partial_rotary_factor", 1) == 1:  # leaving it out keeps the identity of a model that states it
        values.pop("partial_rotary_factor", None)
    elif not may_be_partial:
        raise SplitfireError(f"{path}: partial_rotary_factor is not supported for this family")
    return {"original_max_position_embeddings": raw["max_position_embeddings"]} | values
