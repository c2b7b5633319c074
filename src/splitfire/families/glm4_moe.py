"""GLM-4.5 to 4.7, which have DeepSeek-V3's experts and MTP layer.

They have grouped-query attention that rotates half of each head, except that GLM-4.7 Flash has latent attention.
"""

from __future__ import annotations

from functools import partial

from splitfire import layers
from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import Family
from splitfire.families import deepseek


def block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.PreNormBlock:
    attention = layers.Attention(
        build,
        f"{name}.self_attn",
        config,
        qkv_bias=config.attention_bias,
        head_norm="learnt" if config.use_qk_norm else None,
    )
    return layers.PreNormBlock(build, name, config, attention, deepseek.mlp(build, f"{name}.mlp", config, index))


def latent_block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.PreNormBlock:
    attention = layers.MlaAttention(build, f"{name}.self_attn", config, eps=config.rms_norm_eps)
    return layers.PreNormBlock(build, name, config, attention, deepseek.mlp(build, f"{name}.mlp", config, index))


_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
}
LATENT_DEFAULTS = deepseek.DEFAULTS | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}
_FLASH_DEFAULTS = {
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "num_local_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
FAMILIES = [
    Family("glm4_moe", block, defaults=_DEFAULTS, derive=deepseek.derive_mtp, mtp=partial(deepseek.mtp, block=block)),
    Family(
        "glm4_moe_lite",
        latent_block,
        defaults=LATENT_DEFAULTS | _FLASH_DEFAULTS,
        only_values=deepseek.ONLY_VALUES,
        derive=deepseek.derive_layers,
        problem=deepseek.layers_problem,
        mtp=partial(deepseek.mtp, block=latent_block),
    ),
]
