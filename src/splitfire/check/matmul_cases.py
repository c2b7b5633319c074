"""The matmuls that are checked beside the models' own, their descriptions, and the least work that they take."""

from dataclasses import replace

import torch

from splitfire.check.models import FEW_EXPERTS
from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routing
from splitfire.kernels.probe_matmuls import experts_per_token
from splitfire.kernels.quantized import Coding
from splitfire.kernels.specs import MatmulSpec, RoutingSpec, Spec

_LOSSLESS_BITS = 12
_MOST_PLAIN_WEIGHTS = 1 << 29  # of all of a case's experts, if the reference holds them in float32
_MOST_MEMORY_SHARE = 0.1  # of a GPU, for a case's quantized experts; a probe and a trial hold them several times
_WIDE_OUTPUTS = 6  # times an expert's, which makes a dense matrix that is wide enough for every backend

_INT4 = Coding("int4", (1, 32), "model")
_INT4_WITH_ZERO_POINTS = Coding("int4", (1, 128), "model", has_zero_points=True)
_INT8 = Coding("int8", (1, 128), "model", constant_along_inputs=True)
_MXFP4 = Coding("e2m1", (1, 32), "e8m0")
_NVFP4 = Coding("e2m1", (1, 16), "e4m3", has_factors=True)
_FP8_CHANNELS = Coding("e4m3", (1, 128), "float32", fp8_inputs=True, constant_along_inputs=True)
_KIMI: list[Spec] = [
    MatmulSpec("quantized", 4096, 7168, 384, _INT4),
    MatmulSpec("quantized", 7168, 2048, 384, _INT4),
    RoutingSpec(Routing(8, sigmoid=True, scale=2.827), 384, 7168, biased=True),
]


def other_formats(config: ModelConfig, kernels: Kernels) -> list[Spec]:
    """Return matmuls at the shape of a model's experts in every coding and, for a GPU, Kimi K2.5's experts."""
    outputs = 2 * config.moe_intermediate_size
    routed = MatmulSpec("quantized", outputs, config.hidden_size, config.num_local_experts)
    dense = replace(routed, experts=0)
    fp8_band = 1 if kernels.quantized.scales_each_output else 128
    fp8_blocks = Coding("e4m3", (fp8_band, 128), "float32", fp8_inputs=True)
    found: list[Spec] = [
        replace(routed, coding=_INT4_WITH_ZERO_POINTS),
        replace(routed, coding=_MXFP4, biased=True),
        replace(routed, coding=_NVFP4),
        replace(routed, coding=fp8_blocks),
        replace(routed, coding=_FP8_CHANNELS),
        replace(dense, coding=_INT4, outputs=_WIDE_OUTPUTS * outputs),
        replace(dense, coding=_INT8),
        replace(dense, coding=fp8_blocks),
        replace(dense, coding=replace(fp8_blocks, fp8_inputs=False)),
        replace(dense, coding=_FP8_CHANNELS),
        replace(routed, operation="lossless"),
    ]
    return found if kernels.device.type == "cpu" else found + _KIMI


def limit_experts(spec: Spec, kernels: Kernels) -> Spec:
    """Return the spec with no more experts than a case has room for."""
    if not isinstance(spec, MatmulSpec) or not spec.experts:
        return spec
    if spec.coding and kernels.device.type == "cuda":
        room = _MOST_MEMORY_SHARE * torch.cuda.get_device_properties(kernels.device).total_memory
        fitting = int(room / kernels.quantized.matrix_bytes(replace(spec, experts=1)))
    else:
        fitting = min(FEW_EXPERTS, _MOST_PLAIN_WEIGHTS // (spec.outputs * spec.inputs))
    return replace(spec, experts=min(spec.experts, max(2, fitting)))


def describe_matmul(spec: MatmulSpec) -> list[str]:
    parts = [f"{spec.outputs} x {spec.inputs}"]
    if spec.experts:
        parts.append(f"{spec.experts} experts")
    coding = spec.coding
    if coding:
        blocks = "by channel" if coding.constant_along_inputs else f"in blocks of {coding.block[0]} x {coding.block[1]}"
        parts.append(f"{coding.codes} {blocks}")
        parts += ["zero points"] if coding.has_zero_points else []
        parts += ["FP8 inputs"] if coding.fp8_inputs else []
    return parts


def matmul_work(spec: MatmulSpec, tokens: int, kernels: Kernels) -> tuple[float, float]:
    """Return the bytes that a matmul has to move, scales included, and its FLOPs."""
    weights = spec.outputs * spec.inputs
    bits = _LOSSLESS_BITS if spec.operation == "lossless" else 8 * kernels.weight_dtype.itemsize
    matrix_bytes = kernels.quantized.matrix_bytes(replace(spec, experts=0)) if spec.coding else weights * bits / 8
    choices = tokens
    matrices = 1.0
    if spec.experts:
        each = experts_per_token(spec.experts)
        choices = tokens * each
        matrices = spec.experts * (1 - (1 - each / spec.experts) ** tokens)  # expected to be chosen by some token
    activations = (tokens * spec.inputs + choices * spec.outputs) * kernels.activation_dtype.itemsize
    return matrices * matrix_bytes + activations, 2 * choices * weights
