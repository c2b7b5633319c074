"""Qwen2 (and 2.5), which biases queries, keys and values, and Qwen3, which normalises each head instead."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.mlp import GatedMlp


def qwen2_sublayers(build: Builder, name: str, config: ModelConfig) -> tuple[Attention, GatedMlp]:
    return (
        Attention(build, f"{name}.self_attn", config, qkv_bias=True, out_bias=False),
        GatedMlp(build, f"{name}.mlp", config.hidden_size, config.intermediate_size),
    )


def qwen3_sublayers(build: Builder, name: str, config: ModelConfig) -> tuple[Attention, GatedMlp]:
    bias = config.attention_bias
    return (
        Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias, head_norm=True),
        GatedMlp(build, f"{name}.mlp", config.hidden_size, config.intermediate_size),
    )
