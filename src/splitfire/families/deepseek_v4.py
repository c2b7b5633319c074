"""DeepSeek V4, which has several residual streams, and attention over a window and compressed entries.

Every block has experts. In the first few, a table says which experts each token uses.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from splitfire import layers
from splitfire.checkpoint.config import Count, ModelConfig, Positive, RopeConfig, Size
from splitfire.checkpoint.families import Family, Values
from splitfire.checkpoint.files import typed
from splitfire.checkpoint.names import SHORT_NAMES, DecoderNames
from splitfire.families import deepseek


class V4Config(ModelConfig, frozen=True):
    """`rope` is that of the layers that compress."""

    window_rope_theta: Positive = 10000.0  # for the layers that do not
    sliding_window: Count = 128
    compress_ratios: tuple[Size, ...] = ()  # for each layer, the tokens in an entry, or 0
    indexed_ratio: Count = 4  # the layers with this ratio have an indexer, and entries that overlap
    index_topk: Count = 512
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    hc_mult: Annotated[int, Meta(gt=0, le=16)] = 4
    hc_eps: Positive = 1e-6
    hc_sinkhorn_iters: Annotated[int, Meta(gt=0, le=1000)] = 20
    num_hash_layers: Size = 3
    swiglu_limit: Positive = 10.0


def block(build: layers.Builder, name: str, config: V4Config, index: int) -> layers.HyperBlock:
    ratio = config.compress_ratios[index] if index < config.num_hidden_layers else 0
    is_hashed = index < min(config.num_hash_layers, config.num_hidden_layers)
    return around(build, name, config, _attention(build, f"{name}.attn", config, ratio), is_hashed=is_hashed)


def around(
    build: layers.Builder, name: str, config: V4Config, attention: layers.CompressedAttention, *, is_hashed: bool
) -> layers.HyperBlock:
    """Return the block that has this attention."""
    spec = hyper_spec(config)
    return layers.HyperBlock(
        (
            layers.HyperConnection(build, f"{name}.hc_attn_", spec),
            layers.HyperConnection(build, f"{name}.hc_ffn_", spec),
        ),
        (layers.RmsNorm.of(build, f"{name}.attn_norm", config), layers.RmsNorm.of(build, f"{name}.ffn_norm", config)),
        attention,
        experts(build, f"{name}.ffn", config, is_hashed=is_hashed),
    )


def streams(build: layers.Builder, names: DecoderNames, config: V4Config, is_last: bool) -> layers.HyperStreams:
    name = "model.hc_head.hc_" if build.is_stored("model.hc_head.hc_fn") else "hc_head_"  # transformers saves the first
    return _streams(build, config, name if is_last else None)


def mtp(build: layers.Builder, blocks: str, config: V4Config) -> layers.HyperMtpLayer | None:
    name = "mtp.0"
    square = config.hidden_size, config.hidden_size
    token_projection = layers.Piece(f"{name}.e_proj.weight", square)
    if not build.has(token_projection, assumed=bool(config.mtp_layers)):
        return None
    return layers.HyperMtpLayer(
        token_norm=layers.RmsNorm.of(build, f"{name}.enorm", config),
        state_norm=layers.RmsNorm.of(build, f"{name}.hnorm", config),
        token_projection=build.matrix(token_projection),
        state_projection=build.matrix(layers.Piece(f"{name}.h_proj.weight", square)),
        block=block(build, name, config, config.num_hidden_layers),
        streams=_streams(build, config, f"{name}.hc_head_"),
        norm=layers.RmsNorm.of(build, f"{name}.norm", config),
    )


def hyper_spec(config: V4Config) -> layers.HyperSpec:
    return layers.HyperSpec(
        config.hc_mult, config.hidden_size, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters
    )


def experts(build: layers.Builder, name: str, config: V4Config, *, is_hashed: bool) -> layers.Experts:
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    activation = layers.Activation("limited", config.swiglu_limit)
    routing = layers.Routing(config.num_experts_per_tok, sqrt_softplus=True, scale=config.routed_scaling_factor)
    names = layers.ExpertNames.find(build, name, bias=f"{name}.gate.bias", numbered=True)
    if is_hashed:
        names = replace(names, bias=None, table=f"{name}.gate.tid2eid")
    shared = layers.GatedMlp(build, f"{name}.shared_experts", hidden, inner, activation=activation, numbered=True)
    shape = config.num_local_experts, hidden, inner
    return layers.Experts(
        build, names, shape, routing, shared=shared, activation=activation, vocab_size=config.vocab_size
    )


def _attention(build: layers.Builder, name: str, config: V4Config, ratio: int) -> layers.CompressedAttention:
    rope = config.qk_rope_head_dim
    spec = layers.CompressedSpec(config.num_attention_heads, config.head_size, rope, config.sliding_window, ratio)
    if ratio == config.indexed_ratio:
        size = config.index_head_dim
        indexer = layers.IndexerSpec(
            config.index_topk, config.index_n_heads, size, rope, rope_start=size - rope, ratio=ratio
        )
        spec = replace(spec, overlaps=True, indexer=indexer)
    angles = config.rope if ratio else RopeConfig(rope_theta=config.window_rope_theta)
    return layers.CompressedAttention(build, name, config, spec, angles, (config.o_groups, config.o_lora_rank))


def _streams(build: layers.Builder, config: V4Config, ending: str | None) -> layers.HyperStreams:
    spec = hyper_spec(config)
    connection = layers.HyperConnection(build, ending, spec, only_reads=True) if ending else None
    return layers.HyperStreams(build.kernels, spec, connection)


class _Spellings(Struct):
    """The settings that transformers saves in another form than DeepSeek publishes."""

    head_dim: Count
    rope_theta: Positive = 10000.0
    compress_rope_theta: Positive = 160000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    partial_rotary_factor: Positive | None = None
    layer_types: list[str] | None = None
    compress_rates: dict[str, Count] = {}
    mlp_layer_types: list[str] | None = None


def derive(values: Values) -> Values:
    given = typed(values, _Spellings, Path("config.json"))
    rope = given.rope_parameters.get("compress")
    if not isinstance(rope, dict):
        rope = given.rope_parameters | given.rope_scaling | {"rope_theta": given.compress_rope_theta}
    derived = deepseek.derive_mtp(values) | {
        "intermediate_size": values["moe_intermediate_size"],
        "window_rope_theta": given.rope_theta,
        "rope_parameters": {"attention_factor": 1.0} | rope | {"partial_rotary_factor": 1},
        "rope_scaling": {},
    }
    if given.partial_rotary_factor:
        derived["qk_rope_head_dim"] = int(given.head_dim * given.partial_rotary_factor)
    if given.layer_types:
        ratios = _RATIOS | given.compress_rates
        derived["compress_ratios"] = [ratios.get(kind, kind) for kind in given.layer_types]
        derived["indexed_ratio"] = ratios["compressed_sparse_attention"]
    if given.mlp_layer_types:
        derived["num_hash_layers"] = given.mlp_layer_types.count("hash_moe")
    if isinstance(quantization := values.get("quantization_config"), dict):
        # The list matters only to a plan that is made without the weights.
        unstated = {"expert_dtype": values.get("expert_dtype", "fp8"), "modules_to_not_convert": _UNQUANTIZED}
        derived["quantization_config"] = unstated | quantization
    return derived


def problem(config: V4Config, values: Values) -> str | None:
    hashed = min(config.num_hash_layers, config.num_hidden_layers)
    in_order = ["hash_moe"] * hashed + ["moe"] * (config.num_hidden_layers - hashed)
    if values.get("mlp_layer_types", in_order) != in_order:
        return "mlp_layer_types should have an entry for each layer: first 'hash_moe', and then 'moe'"
    if len(config.compress_ratios) < config.num_hidden_layers:
        return "compress_ratios should have an entry for each layer"
    if any(ratio & ratio - 1 for ratio in config.compress_ratios):
        return "compress_ratios must be powers of two, so that entries fit pages"
    if config.num_attention_heads % config.o_groups:
        return "num_attention_heads must be a multiple of o_groups"
    rope = config.qk_rope_head_dim
    if rope % 2 or not 0 < rope <= min(config.head_size, config.index_head_dim) or config.index_head_dim % 2:
        return "qk_rope_head_dim must be even, and at most head_dim and index_head_dim"
    return None if config.q_lora_rank else "q_lora_rank must be above 0"


_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_UNQUANTIZED = ["compressor", "weights_proj", "wk"]
DEFAULTS = {
    "tensor_prefix": SHORT_NAMES,
    "max_position_embeddings": 1 << 20,
    "head_dim": 512,
    "num_key_value_heads": 1,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": 2048,
    "num_local_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
}
ONLY_VALUES = {
    "attention_bias": False,
    "mlp_bias": False,
    "norm_topk_prob": True,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
}
FAMILIES = [
    Family(
        "deepseek_v4",
        block,
        config=V4Config,
        defaults=DEFAULTS,
        only_values=ONLY_VALUES,
        quantizations=("fp8",),
        derive=derive,
        problem=problem,
        mtp=mtp,
        streams=streams,
    )
]
