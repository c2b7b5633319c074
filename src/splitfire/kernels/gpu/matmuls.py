"""Lists the GPU's backends for experts, quantized weights and routing."""

import torch
import triton

from splitfire.kernels.gpu.experts import TritonExperts, TritonQuantized
from splitfire.kernels.gpu.humming import HummingQuantized
from splitfire.kernels.gpu.routing import TritonRouter
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.torch_matmuls import GroupedExperts, ScaledQuantized
from splitfire.kernels.gpu.tuned import load_matmul_tiles


def offer_matmuls(kernels: GpuShapes) -> None:
    tuned = {}
    if kernels.device.type == "cuda":
        tuned = load_matmul_tiles(torch.cuda.get_device_name(kernels.device), triton.__version__)
    shared = kernels.precision, kernels.card, tuned
    kernels.offer(experts=TritonExperts(*shared), quantized=TritonQuantized(*shared))
    kernels.offer(routing=TritonRouter(kernels.precision))
    # The libraries' backends are not used until `choose_backends` has activated them.
    kernels.candidates["experts"].insert(0, GroupedExperts(*shared))
    kernels.candidates["quantized"][:0] = [HummingQuantized(*shared), ScaledQuantized(*shared)]
