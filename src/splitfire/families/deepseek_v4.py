"""DeepSeek V4, which has several residual streams, and attention over a window and compressed entries.

Every block has experts. In the first few, a table says which experts each token uses. The first releases have an MTP
layer, and later ones have draft layers that guess a block of tokens in one pass (DSpark).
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
    dspark_target_layer_ids: tuple[Size, ...] = ()  # this and the rest are for DSpark's layers, if there are any
    dspark_block_size: Annotated[int, Meta(gt=0, le=16)] = 5
    dspark_noise_token_id: Size = 0
    dspark_markov_rank: Count = 256
    n_mtp_layers: Annotated[int, Meta(gt=0, le=16)] = 3  # `num_nextn_predict_layers` stays at 1 in such a config

    @property
    def output_shape(self) -> tuple[int, int]:
        """The groups of attention heads, and the width to which each group's results are projected."""
        return self.o_groups, self.o_lora_rank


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


def mtp(build: layers.Builder, blocks: str, config: V4Config) -> layers.HyperMtpLayer | layers.DsparkLayers | None:
    if not config.dspark_target_layer_ids:
        return _mtp_layer(build, config)
    return dspark_layers(
        build,
        config,
        config.n_mtp_layers,
        target_layers=tuple(index + 1 for index in config.dspark_target_layer_ids),  # it lists layers by their outputs
        streams=_streams(build, config, f"mtp.{config.n_mtp_layers - 1}.hc_head_"),
        markov_names=("markov_w1", "markov_w2"),
        norms_queries=True,
    )


def dspark_layers(
    build: layers.Builder,
    config: V4Config,
    count: int,
    *,
    target_layers: tuple[int, ...],  # the layers of the model whose inputs they read
    streams: layers.HyperStreams | layers.LaggedStreams,
    markov_names: tuple[str, str],  # of the embedding and the output matrix
    norms_queries: bool,
) -> layers.DsparkLayers:
    names = [f"mtp.{index}" for index in range(count)]
    hidden = config.hidden_size
    indexer = replace(indexer_spec(config, 1), top_k=config.dspark_block_size)
    spec = replace(attention_spec(config, 1), indexer=indexer, norms_queries=norms_queries, shares_entries=True)
    blocks = []
    for name in names:
        attention = layers.BlockAttention(build, f"{name}.attn", config, spec, rope_of(config, 0), config.output_shape)
        blocks.append(around(build, name, config, attention, is_hashed=False))
    markov_shape = config.vocab_size, config.dspark_markov_rank
    markov_embedding, markov_output = (
        layers.VocabParallelEmbedding(build, f"{names[-1]}.markov_head.{table}.weight", *markov_shape)
        for table in markov_names
    )
    return layers.DsparkLayers(
        target_layers=target_layers,
        block_size=config.dspark_block_size,
        noise_id=config.dspark_noise_token_id,
        projection=build.matrix(layers.Piece(f"{names[0]}.main_proj.weight", (hidden, len(target_layers) * hidden))),
        state_norm=layers.RmsNorm.of(build, f"{names[0]}.main_norm", config),
        blocks=blocks,
        streams=streams,
        norm=layers.RmsNorm.of(build, f"{names[-1]}.norm", config),
        markov_embedding=markov_embedding,
        markov_output=markov_output,
    )


def _mtp_layer(build: layers.Builder, config: V4Config) -> layers.HyperMtpLayer | None:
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


def attention_spec(config: V4Config, ratio: int) -> layers.CompressedSpec:
    shapes = config.num_attention_heads, config.head_size, config.qk_rope_head_dim, config.sliding_window
    return layers.CompressedSpec(*shapes, ratio)


def indexer_spec(config: V4Config, ratio: int) -> layers.IndexerSpec:
    rope = config.qk_rope_head_dim
    size = config.index_head_dim
    return layers.IndexerSpec(config.index_topk, config.index_n_heads, size, rope, rope_start=size - rope, ratio=ratio)


def rope_of(config: V4Config, ratio: int) -> RopeConfig:
    return config.rope if ratio else RopeConfig(rope_theta=config.window_rope_theta)


def _attention(build: layers.Builder, name: str, config: V4Config, ratio: int) -> layers.CompressedAttention:
    spec = attention_spec(config, ratio)
    if ratio == config.indexed_ratio:
        spec = replace(spec, overlaps=True, indexer=indexer_spec(config, ratio))
    return layers.CompressedAttention(build, name, config, spec, rope_of(config, ratio), config.output_shape)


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
    if any(index >= config.num_hidden_layers for index in config.dspark_target_layer_ids):
        return "dspark_target_layer_ids should name layers"
    if config.dspark_noise_token_id >= config.vocab_size:
        return "dspark_noise_token_id must be a token"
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
