"""Granite's mixture of experts. Its multipliers are config values that the shared layers apply."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Routing
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.experts import ExpertNames, Experts


def moe_sublayers(build: Builder, name: str, config: ModelConfig, index: int) -> tuple[Attention, Experts]:
    bias, moe = config.attention_bias, f"{name}.block_sparse_moe"
    names = ExpertNames(f"{moe}.router.layer.weight", f"{moe}.input_linear.weight", None, f"{moe}.output_linear.weight")
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    return (
        Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias),
        Experts(build, names, shape, Routing(config.num_experts_per_tok)),
    )
