"""Granite's mixture of experts. Its multipliers are config values that the shared layers apply."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.experts import Experts


def moe_sublayers(build: Builder, name: str, config: ModelConfig) -> tuple[Attention, Experts]:
    bias, moe = config.attention_bias, f"{name}.block_sparse_moe"
    return (
        Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias),
        Experts(
            build,
            config,
            router=f"{moe}.router.layer.weight",
            gate_up=f"{moe}.input_linear.weight",
            down=f"{moe}.output_linear.weight",
        ),
    )
