"""Compiles the matmuls of gpt-oss-120b's experts for a GPU that need not be there, and prints what they use as JSON.

The arguments are the architecture, "mxfp4" or "all" for the weight formats, and the numbers of ranks.
"""

import json
import sys

import torch

from splitfire.checkpoint.quantization import Quantization
from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.kernels import GpuKernels
from splitfire.layers.builder import Builder
from splitfire.parallel.mesh import Mesh
from splitfire.weights.pieces import Piece

from support import dry_run

EXPERTS, WIDTH, TOP_K = 128, 2880, 4


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_matmuls(build, ranks):
    """Launch both matmuls for the first and the last rank, which may differ in their units and in having a bias."""
    routes = Routes(empty(1, TOP_K), empty(TOP_K, dtype=torch.int32), empty(EXPERTS + 1, dtype=torch.int32))
    for rank in {0, ranks - 1}:
        units = len(Mesh(rank, ranks).share_experts(EXPERTS, WIDTH, 32)[1])
        for name, outputs, inputs in (("gate_up", 2 * units, WIDTH), ("down", WIDTH, units)):
            # The kernels do not depend on the number of experts, and one is quicker to load.
            matrix = build.matrix(Piece(f"mlp.experts.{name}_proj", (1, outputs, inputs)))
            matrix.load(lambda piece: empty(*piece.local_shape, dtype=piece.dtype or torch.bfloat16))
            bias = empty(EXPERTS, outputs) if rank == 0 or name == "gate_up" else None
            matrix.multiply_routed(empty(1, inputs), routes, bias)


def main(architecture, formats, *rank_counts):
    dry_run.compile_instead_of_launching(int(architecture))
    kernels = GpuKernels(torch.device("meta"), torch.bfloat16)
    kernels.card.shared_bytes = 99 << 10  # Ada's, which is the least
    kernels.lossless.compress = dry_run.pretend_compress
    kernels.lossless.prime = lambda matrix: None
    builders = [Builder(kernels, quantization=Quantization("mxfp4", (1, 32)))]
    if formats == "all":
        builders += [Builder(kernels), Builder(kernels, lossless=True)]
    for build in builders:
        for ranks in rank_counts:
            launch_matmuls(build, int(ranks))
    report = [
        {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": dry_run.spilled_bytes(kernel),
            "uses_tensor_cores": any(name in kernel.asm["ptx"] for name in ("wgmma", "mma.sync")),
        }
        for kernel in dry_run.compiled.values()
        if kernel.name.endswith("_linear")
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
