"""Lists the GPU's backends for experts, quantized weights and routing."""

from splitfire.kernels.gpu.experts import TritonExperts, TritonQuantized
from splitfire.kernels.gpu.routing import TritonRouter
from splitfire.kernels.gpu.shapes import GpuShapes


def offer_matmuls(kernels: GpuShapes) -> None:
    precision = kernels.precision
    experts = TritonExperts(precision, kernels.card)
    quantized = TritonQuantized(precision, kernels.card)
    kernels.offer(experts=experts, quantized=quantized, routing=TritonRouter(precision))
