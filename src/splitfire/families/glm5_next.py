"""GLM-5.3 Flash: three layers of Kimi delta attention for each layer of sparse latent attention, which has no rope.

Its indexer chooses whole pools of tokens. The blocks share several residual streams, but the MTP layer has only one.
"""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from splitfire import layers
from splitfire.checkpoint.config import Count, Positive, layer_types_problem
from splitfire.checkpoint.families import NESTED_PREFIX, Family, Values
from splitfire.checkpoint.names import DecoderNames
from splitfire.families import deepseek, deepseek_v32, kimi_linear

_SPARSE_TYPES = ("deepseek_sparse_attention", "indexed_attention")  # the published name, and transformers'
_POOL_SIZES = (1, 2, 4, 8, 16, 32)  # those that divide a page on every device
_LINEAR_SPELLINGS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_OTHER_LINEAR_KEYS = {"safe_gate", "kda_layers", "full_attn_layers"}  # the lists only repeat `layer_types`
_USUAL_BOUND = -5.0


class Glm5NextConfig(kimi_linear.KimiLinearConfig, frozen=True):
    index_topk: Count = 2048  # counts tokens, and not pools
    index_n_heads: Count = 32
    index_head_dim: Count = 128
    index_kpool: Count = 16
    indexer_types: tuple[Literal["full", "shared"], ...] = ()  # a shared layer has no indexer of its own
    hc_mult: Annotated[int, Meta(gt=0, le=16)] = 4
    hc_eps: Positive = 1e-6
    hc_sinkhorn_iters: Annotated[int, Meta(gt=0, le=1000)] = 20
    swiglu_limit: Positive = 10.0


def block(build: layers.Builder, name: str, config: Glm5NextConfig, index: int) -> layers.HyperBlock:
    mixer: layers.SparseMlaAttention | layers.DeltaNet
    if config.layer_types[index] == "linear_attention":
        mixer = kimi_linear.delta_attention(build, f"{name}.self_attn", config)
    else:
        mixer = _attention(build, name, config, has_indexer=config.indexer_types[index] == "full")
    return layers.HyperBlock(
        (_connection(build, name, "attn", config), _connection(build, name, "ffn", config)),
        (
            layers.RmsNorm.of(build, f"{name}.input_layernorm", config),
            layers.RmsNorm.of(build, f"{name}.post_attention_layernorm", config),
        ),
        mixer,
        _mlp(build, name, config, index),
    )


def mtp_block(build: layers.Builder, name: str, config: Glm5NextConfig, index: int) -> layers.PreNormBlock:
    attention = _attention(build, name, config, has_indexer=True)
    return layers.PreNormBlock(build, name, config, attention, _mlp(build, name, config, index))


def streams(build: layers.Builder, names: DecoderNames, config: Glm5NextConfig, is_last: bool) -> layers.HyperStreams:
    return layers.HyperStreams(build.kernels, _hyper_spec(config), ending=None)


def _attention(
    build: layers.Builder, layer: str, config: Glm5NextConfig, *, has_indexer: bool
) -> layers.SparseMlaAttention:
    pool = config.index_kpool
    pools = config.index_topk // pool
    indexer = layers.IndexerSpec(pools, config.index_n_heads, config.index_head_dim, rope=0, ratio=pool)
    return layers.SparseMlaAttention(build, f"{layer}.self_attn", config, indexer, has_indexer)


def _mlp(build: layers.Builder, layer: str, config: Glm5NextConfig, index: int) -> layers.GatedMlp | layers.Experts:
    return deepseek.mlp(build, f"{layer}.mlp", config, index, layers.Activation("limited", config.swiglu_limit))


def _connection(build: layers.Builder, layer: str, sublayer: str, config: Glm5NextConfig) -> layers.HyperConnection:
    resaved = f"{layer}.{sublayer}_hc."  # by transformers, with `save_original_format=False`
    name = resaved if build.is_stored(f"{resaved}fn") else f"{layer}.hc_{sublayer}_"
    return layers.HyperConnection(build, name, _hyper_spec(config))


def _hyper_spec(config: Glm5NextConfig) -> layers.HyperSpec:
    return layers.HyperSpec(
        config.hc_mult, config.hidden_size, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters
    )


def _derive(values: Values) -> Values:
    derived = deepseek_v32.derive(values) | {"head_dim": None}  # a config gives the size of rope, which is 0
    kinds = values.get("layer_types")
    if kinds is None:
        indices = range(deepseek_v32.layer_count(values))
        kinds = ["full_attention" if index % 4 == 3 else "linear_attention" for index in indices]
    if isinstance(kinds, list):
        derived["layer_types"] = ["full_attention" if kind in _SPARSE_TYPES else kind for kind in kinds]
    linear = values.get("linear_attn_config")
    if isinstance(linear, dict):
        derived |= {field: linear[key] for key, field in _LINEAR_SPELLINGS.items() if key in linear}
        if linear.get("safe_gate", True) and (values | derived).get("linear_lower_bound") is None:
            derived["linear_lower_bound"] = _USUAL_BOUND
    if isinstance(quantization := values.get("quantization_config"), dict):
        derived["quantization_config"] = _with_matching_names(quantization)
    return derived


def _with_matching_names(quantization: dict[str, Any]) -> dict[str, Any]:
    """The published list of plain modules says `model.layers`, but the tensors are in `model.language_model.layers`."""
    skipped = quantization.get("modules_to_not_convert")
    if not isinstance(skipped, list):
        return quantization
    names = [name.removeprefix("model.") if isinstance(name, str) and "*" not in name else name for name in skipped]
    return quantization | {"modules_to_not_convert": names}


def _problem(config: Glm5NextConfig, values: Values) -> str | None:
    linear = values.get("linear_attn_config", {})
    if not isinstance(linear, dict):
        return "linear_attn_config should be an object"
    if unknown := sorted(linear.keys() - _LINEAR_SPELLINGS.keys() - _OTHER_LINEAR_KEYS):
        return f"linear_attn_config.{unknown[0]} is not supported"
    if len(config.layer_types) != config.num_hidden_layers:
        return "layer_types should have an entry for each layer"
    return (
        layer_types_problem(config, "linear_attention")
        or kimi_linear.shapes_problem(config, values)
        or _indexer_problem(config)
    )


def _indexer_problem(config: Glm5NextConfig) -> str | None:
    if config.index_kpool not in _POOL_SIZES or config.index_topk % config.index_kpool:
        return f"index_kpool must be a power of two that divides index_topk, and at most {_POOL_SIZES[-1]}"
    if not config.q_lora_rank:
        return "q_lora_rank must be above 0, because the indexer's queries come from that projection"
    if len(config.indexer_types) != config.num_hidden_layers:
        return "indexer_types should have an entry for each layer"
    previous = None
    for kind, indexer in zip(config.layer_types, config.indexer_types, strict=True):
        if kind == "full_attention" and indexer == "shared" and previous != kind:
            return "an attention layer can be 'shared' in indexer_types only if the layer just before it has attention"
        previous = kind
    return None


FAMILIES = [
    Family(
        "glm5_next_text",
        block,
        Glm5NextConfig,
        wrappers={"glm5_next": NESTED_PREFIX},
        defaults=deepseek.DEFAULTS
        | {
            "max_position_embeddings": 1 << 20,
            "rms_norm_eps": 1e-5,
            "qk_nope_head_dim": 256,
            "qk_rope_head_dim": 0,
            "v_head_dim": 256,
            "num_local_experts": 288,
            "n_group": 1,
            "topk_group": 1,
            "linear_num_heads": 64,
            "linear_lower_bound": _USUAL_BOUND,
        },
        only_values={
            "attention_bias": False,
            "index_kpool_always_select_tail": True,
            "index_kpool_compress": True,
            "mhc": True,
            "mla_use_nope": True,
            "moe_layer_freq": 1,
            "qk_rope_head_dim": 0,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
        derive=_derive,
        problem=_problem,
        mtp=partial(deepseek.mtp, block=mtp_block),
        streams=streams,
    )
]
