"""Compiles every tile of the Triton matmul at Kimi's shapes for a GPU that need not be there, and prints JSON.

The arguments are the architecture, its shared memory in bytes, and names from `support.codings`, or "plain".
"""

import json
import re
import sys

import torch

from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.kernels import GpuKernels
from splitfire.kernels.reference.matmul import planes_of
from splitfire.kernels.specs import MatmulSpec

from support import dry_run
from support.codings import CODINGS
from support.compile_experts import empty

EXPERTS, OUTPUTS, INPUTS, TOP_K = 384, 4096, 7168, 8


def launch_matmuls(kernels, name):
    for tokens in (1, 1024, 8192):
        x = empty(tokens, INPUTS)
        order, starts = (empty(size, dtype=torch.int32) for size in (tokens * TOP_K, EXPERTS + 1))
        routes = Routes(empty(tokens, TOP_K), order, starts)
        if name == "plain":
            kernels.experts.linear(x, empty(EXPERTS, OUTPUTS, INPUTS), OUTPUTS, routes)
        else:
            spec = MatmulSpec("quantized", OUTPUTS, INPUTS, EXPERTS, CODINGS[name])
            matrix = kernels.quantized.lay_out(spec, dict.fromkeys(planes_of(spec, torch.bfloat16), ()))
            kernels.quantized.linear(x, matrix, routes)


def describe(kernel):
    loop = re.search(r"scf\.for.*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)[0]
    return {
        "rows": dry_run.constant(kernel, "ROWS"),
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": dry_run.spilled_bytes(kernel),
        "matmuls": sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync)\.\S+", kernel.asm["ptx"]))),
        "waits_for_a_load": " tt.load " in loop,
        "decodes_through_shared_memory": "ttg.local_alloc" in loop or "ttg.local_store" in loop,
    }


def main(architecture, shared_bytes, *names):
    dry_run.compile_instead_of_launching(int(architecture))
    kernels = GpuKernels(torch.device("meta"), torch.bfloat16)
    kernels.card.shared_bytes = int(shared_bytes)
    report = {}
    for name in names:
        dry_run.compiled.clear()
        launch_matmuls(kernels, name)
        report[name] = [describe(kernel) for kernel in dry_run.compiled.values() if kernel.name == "_routed_linear"]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
