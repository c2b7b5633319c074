"""Llama 2 and 3, and the many models saved in their layout."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.mlp import GatedMlp


def sublayers(build: Builder, name: str, config: ModelConfig, index: int) -> tuple[Attention, GatedMlp]:
    bias = config.attention_bias
    return (
        Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias),
        GatedMlp(build, f"{name}.mlp", config.hidden_size, config.intermediate_size, config.mlp_bias),
    )
