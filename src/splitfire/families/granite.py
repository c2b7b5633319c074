"""Granite, dense or with experts. The decoder, the block and the attention layer apply its multipliers."""

from __future__ import annotations

from dataclasses import replace

from splitfire import layers
from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import Family
from splitfire.families import llama


def moe_block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.Block:
    bias = config.attention_bias
    attention = layers.Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias)
    moe = f"{name}.block_sparse_moe"
    names = layers.ExpertNames.find(build, moe, router="router")
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    published_router = f"{moe}.router.layer.weight"
    if not build.has(layers.Piece(names.down.format(0), shape), assumed=False):
        names = layers.ExpertNames(
            router=published_router, gate=f"{moe}.input_linear.weight", up=None, down=f"{moe}.output_linear.weight"
        )
    elif build.has(layers.Piece(published_router, shape[:2]), assumed=False):
        names = replace(names, router=published_router)
    experts = layers.Experts(build, names, shape, layers.Routing(config.num_experts_per_tok))
    return layers.PreNormBlock(build, name, config, attention, experts)


_DEFAULTS = {"max_position_embeddings": 2048, "attention_multiplier": 1.0}
FAMILIES = [
    Family("granite", llama.block, defaults=_DEFAULTS),
    Family("granitemoe", moe_block, defaults=_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}),
]
