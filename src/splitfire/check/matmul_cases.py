"""The matmuls that are checked beside the models' own, their descriptions, and the least work that they take."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.base import Kernels
from splitfire.kernels.probe_matmuls import EXPERTS_PER_TOKEN
from splitfire.kernels.quantized import Coding
from splitfire.kernels.specs import MatmulSpec

_LOSSLESS_BITS = 12


def other_formats(config: ModelConfig, kernels: Kernels) -> list[MatmulSpec]:
    """Return matmuls at the shape of a model's experts, in the formats that the model itself may not have."""
    shape = 2 * config.moe_intermediate_size, config.hidden_size
    fp8_block = 1 if kernels.quantized.scales_each_output else 128, 128
    return [
        MatmulSpec("quantized", *shape, config.num_local_experts, Coding("int4", (1, 32), "model")),
        MatmulSpec("quantized", *shape, coding=Coding("e4m3", fp8_block, "float32", fp8_inputs=True)),
        MatmulSpec("lossless", *shape, config.num_local_experts),
    ]


def describe_matmul(spec: MatmulSpec) -> list[str]:
    parts = [f"{spec.outputs} x {spec.inputs}"]
    if spec.experts:
        parts.append(f"{spec.experts} experts")
    if coding := spec.coding:
        parts.append(f"{coding.bits} bits in blocks of {coding.block[0]} x {coding.block[1]}")
    return parts


def matmul_work(spec: MatmulSpec, tokens: int, kernels: Kernels) -> tuple[float, float]:
    weights = spec.outputs * spec.inputs
    bits = spec.coding.bits if spec.coding else 8 * kernels.weight_dtype.itemsize
    if spec.operation == "lossless":
        bits = _LOSSLESS_BITS
    choices = tokens
    matrices = 1.0
    if spec.experts:
        each = min(EXPERTS_PER_TOKEN, spec.experts)
        choices = tokens * each
        matrices = spec.experts * (1 - (1 - each / spec.experts) ** tokens)  # expected to be chosen by some token
    activations = (tokens * spec.inputs + choices * spec.outputs) * kernels.activation_dtype.itemsize
    return matrices * weights * bits / 8 + activations, 2 * choices * weights
