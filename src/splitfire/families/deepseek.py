"""DeepSeek-V3, and Kimi K2 and K2.5.

Every block has latent attention. The first few have a dense MLP, and the rest have routed experts and a shared expert.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from splitfire import layers
from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import Family, Values


def block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.PreNormBlock:
    attention = layers.MlaAttention(build, f"{name}.self_attn", config)
    return layers.PreNormBlock(build, name, config, attention, mlp(build, f"{name}.mlp", config, index))


def mtp(
    build: layers.Builder, blocks: str, config: ModelConfig, block: Callable[..., Any] = block
) -> layers.MtpLayer | None:
    """The layer follows the model's own. Its embedding and output head are copies of the model's, and are not read."""
    index = config.num_hidden_layers
    name = f"{blocks}.{index}"
    projection = layers.Piece(f"{name}.eh_proj.weight", (config.hidden_size, 2 * config.hidden_size))
    if not build.has(projection, assumed=bool(config.mtp_layers)):
        return None
    return layers.MtpLayer(
        token_norm=layers.RmsNorm.of(build, f"{name}.enorm", config),
        state_norm=layers.RmsNorm.of(build, f"{name}.hnorm", config),
        projection=build.matrix(projection),
        block=block(build, name, config, index),
        norm=layers.RmsNorm.of(build, f"{name}.shared_head.norm", config),
    )


def mlp(
    build: layers.Builder, name: str, config: ModelConfig, index: int, activation: layers.Activation | None = None
) -> layers.GatedMlp | layers.Experts:
    activation = activation or layers.Activation()
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    if index < config.first_k_dense_replace:
        return layers.GatedMlp(build, name, hidden, config.intermediate_size, activation=activation)
    routing = layers.Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        normalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    names = layers.ExpertNames.find(build, name, bias=f"{name}.gate.e_score_correction_bias")
    shared = None
    if config.n_shared_experts:
        shared_inner = config.n_shared_experts * inner
        shared = layers.GatedMlp(build, f"{name}.shared_experts", hidden, shared_inner, activation=activation)
    shape = config.num_local_experts, hidden, inner
    return layers.Experts(build, names, shape, routing, shared=shared, activation=activation)


def derive_mtp(values: Values) -> Values:
    return {"mtp_layers": int(bool(values.get("num_nextn_predict_layers")))}


def derive_layers(values: Values) -> Values:
    """Also read `mlp_layer_types`, which later families have in place of `first_k_dense_replace` or beside it."""
    kinds = values.get("mlp_layer_types")
    return derive_mtp(values) | ({"first_k_dense_replace": kinds.count("dense")} if isinstance(kinds, list) else {})


def layers_problem(config: ModelConfig, values: Values) -> str | None:
    dense = config.first_k_dense_replace
    in_order = ["dense"] * dense + ["sparse"] * (config.num_hidden_layers - dense)
    if values.get("mlp_layer_types", in_order) != in_order:
        return "mlp_layer_types should have an entry for each layer: first the dense ones, and then the sparse ones"
    return latent_problem(config, values)


def latent_problem(config: ModelConfig, values: Values) -> str | None:
    has_latent_sizes = config.kv_lora_rank and config.qk_nope_head_dim and config.v_head_dim
    return None if has_latent_sizes else "kv_lora_rank, qk_nope_head_dim and v_head_dim must be above 0"


DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
ONLY_VALUES = {"attention_bias": False, "rope_interleave": True, "scoring_func": "sigmoid", "moe_layer_freq": 1}
FAMILIES = [
    Family(
        "deepseek_v3",
        block,
        aliases=("kimi_k2",),
        wrappers={"kimi_k25": "language_model."},
        defaults=DEFAULTS,
        only_values=ONLY_VALUES,
        derive=derive_mtp,
        problem=latent_problem,
        mtp=mtp,
        had_whole_pages=True,
    )
]
