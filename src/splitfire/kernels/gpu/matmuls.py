"""Lists the GPU's backends for experts, quantized weights and routing."""

from splitfire.kernels.gpu.experts import TritonExperts, TritonQuantized
from splitfire.kernels.gpu.shapes import GpuShapes


def offer_matmuls(kernels: GpuShapes) -> None:
    kernels.offer(experts=TritonExperts(kernels.precision), quantized=TritonQuantized(kernels.precision))
