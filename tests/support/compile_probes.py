"""Compiles the kernels that named probes launch, for a GPU that need not be there, and prints what they use as JSON.

The arguments are the architecture, its shared memory in bytes, and the names.
"""

import json
import sys

import torch

from splitfire.kernels.batch import Activation, Routing
from splitfire.kernels.gpu.kernels import GpuKernels
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import (
    ActivationSpec,
    AttentionSpec,
    CompressedSpec,
    HyperSpec,
    IndexerSpec,
    MixSumsSpec,
    MlaSpec,
    NgramSpec,
    RopeSpec,
    RoutingSpec,
    SparseMlaSpec,
)

from support import dry_run

DECODE = Workload(((100, 1),))
EVERY_TILE = [DECODE, Workload(((100, 5), (100, 5), (0, 100)), shared_pages=1)]
EVERY_MLA_TILE = [*EVERY_TILE, Workload(((0, 1000),))]
POOLED_INDEXER = IndexerSpec(512, 32, 128, 0, ratio=4)
GLM_INDEXER = IndexerSpec(2048, 32, 128, 64)
DEEPSEEK_INDEXER = IndexerSpec(2048, 64, 128, 64, adjacent_pairs=False)
V4_INDEXER = IndexerSpec(512, 64, 128, 64, rope_start=64, ratio=4)
V41_PAIRS = IndexerSpec(512, 32, 128, 64, rope_start=64, ratio=2)
V41_BLOCKS = IndexerSpec(512, 32, 128, 64, rope_start=64, candidate_blocks=2048, block_size=8)
PROBES = {
    # One kernel with every option shows that they all compile, in a fraction of the time that the real shapes take.
    "every option": (AttentionSpec(16, 2, 512, window=1024, sinks=True, cap=50.0), [DECODE]),
    "Gemma 4's window": (AttentionSpec(16, 8, 256, window=1024), EVERY_TILE),
    "Gemma 4's full attention": (AttentionSpec(16, 2, 512), EVERY_TILE),
    "Gemma 2's cap": (AttentionSpec(16, 8, 256, cap=50.0), EVERY_TILE),
    "Qwen3.5 27B": (AttentionSpec(24, 4, 256), EVERY_TILE),
    "Qwen3.5 35B": (AttentionSpec(16, 2, 256), EVERY_TILE),
    "gpt-oss's window": (AttentionSpec(64, 8, 64, window=128, sinks=True), EVERY_TILE),
    "gpt-oss's full attention": (AttentionSpec(64, 8, 64, sinks=True), EVERY_TILE),
    "Mistral": (AttentionSpec(32, 8, 128, window=4096), EVERY_TILE),
    "Gemma 4's rope": (RopeSpec(16, 2, 512, normed=True, norms_values=True, pairs=64, pair_gap=256), [DECODE]),
    "Qwen3.5's rope": (RopeSpec(16, 2, 256, normed=True, pairs=32), [DECODE]),
    "Kimi on eight ranks": (MlaSpec(8, 512, 64, 128, 128), EVERY_MLA_TILE),
    "DeepSeek on one rank": (MlaSpec(128, 512, 64, 128, 128), EVERY_MLA_TILE),
    "GLM-5 on one rank": (SparseMlaSpec(64, 512, 64, 192, 256, indexer=GLM_INDEXER), EVERY_TILE),
    "GLM-5 on eight ranks, FP8 KV": (SparseMlaSpec(8, 512, 64, 192, 256, indexer=GLM_INDEXER), EVERY_TILE),
    "GLM-5.3 Flash on one rank": (SparseMlaSpec(64, 512, 0, 256, 256, indexer=POOLED_INDEXER), EVERY_TILE),
    "GLM-5.3 Flash, FP8 KV": (SparseMlaSpec(8, 512, 0, 256, 256, indexer=POOLED_INDEXER), EVERY_TILE),
    "DeepSeek-V3.2, FP8 KV": (SparseMlaSpec(128, 512, 64, 128, 128, indexer=DEEPSEEK_INDEXER), EVERY_TILE),
    "DeepSeek V4's indexed layers": (CompressedSpec(64, 512, 64, 128, 4, True, V4_INDEXER), EVERY_TILE),
    "DeepSeek V4's indexed layers, FP8 KV": (CompressedSpec(8, 512, 64, 128, 4, True, V4_INDEXER), EVERY_TILE),
    "DeepSeek V4's other layers, FP8 KV": (CompressedSpec(64, 512, 64, 128, 128), EVERY_TILE),
    "DeepSeek-V4.1's first half": (CompressedSpec(16, 512, 64, 128, 2, False, V41_PAIRS, False, True), EVERY_TILE),
    "DeepSeek-V4.1's second half, FP8 KV": (
        CompressedSpec(8, 512, 64, 128, 1, False, V41_BLOCKS, False, True),
        EVERY_TILE,
    ),
    "hyper-connections": (HyperSpec(4, 4096, 1e-6, 1e-6, 20), [DECODE]),
    "sparse decoding": (SparseMlaSpec(8, 512, 64, 192, 256, indexer=GLM_INDEXER), [DECODE]),
    "decoding, FP8 KV": (AttentionSpec(32, 8, 128), [DECODE]),
    "Llama, FP8 KV": (AttentionSpec(32, 8, 128), EVERY_TILE),
    "Qwen3.5 35B, FP8 KV": (AttentionSpec(16, 2, 256), EVERY_TILE),
    "Gemma 4's full attention, FP8 KV": (AttentionSpec(16, 2, 512), EVERY_TILE),
    "gpt-oss's window, FP8 KV": (AttentionSpec(64, 8, 64, window=128, sinks=True), EVERY_TILE),
    "Kimi on eight ranks, FP8 KV": (MlaSpec(8, 512, 64, 128, 128), EVERY_MLA_TILE),
    "rope, FP8 KV": (RopeSpec(16, 2, 256, normed=True, pairs=32), [DECODE]),
    "limited": (ActivationSpec(2048, Activation("limited", 10.0)), [DECODE]),
    "V4's router": (RoutingSpec(Routing(6, sqrt_softplus=True), 384, 4096, biased=True), [DECODE]),
    "hash routing": (RoutingSpec(Routing(6, sqrt_softplus=True), 256, 4096, biased=False, hashed=True), [DECODE]),
    "n-grams": (NgramSpec(4, 3, 256, 5120), [DECODE]),
    "situ": (ActivationSpec(3072, Activation("situ", 4.0, 25.0)), [DECODE]),
    "attention residuals": (MixSumsSpec(9, 7168), [DECODE]),
    "Kimi K3's router": (
        RoutingSpec(Routing(16, sigmoid=True), 896, 3584, biased=True),
        [DECODE, Workload(((0, 4096),))],
    ),
    "Kimi K3 on eight ranks": (MlaSpec(12, 512, 64, 128, 128), EVERY_MLA_TILE),
    "Kimi K3's DSpark on eight ranks": (MlaSpec(7 * 8, 512, 64, 128, 128, has_other_keys=True), [DECODE]),
    "gelu": (ActivationSpec(15360, Activation("gelu")), [DECODE]),
    "clamped": (ActivationSpec(2880, Activation("clamped", 7.0, 1.702)), [DECODE]),
}


def main(architecture, shared_bytes, *names):
    dry_run.compile_instead_of_launching(int(architecture))
    for name in names or PROBES:
        kernels = GpuKernels(torch.device("meta"), torch.bfloat16, fp8_kv=name.endswith("FP8 KV"))
        kernels.card.shared_bytes = int(shared_bytes)
        spec, workloads = PROBES[name]
        for workload in workloads:
            make_probe(
                spec, kernels, workload, timed=not isinstance(spec, SparseMlaSpec | CompressedSpec)
            )()  # which also writes its keys
    report = [
        {
            "name": kernel.name,
            "rows": dry_run.constant(kernel, "ROWS"),
            "width": max(dry_run.constant(kernel, name) or 0 for name in ("WIDTH", "LATENT_UP", "SIZE_UP", "VALUE_UP")),
            "shared_bytes": kernel.metadata.shared,
            "spilled_bytes": dry_run.spilled_bytes(kernel),
            "instructions": [name for name in ("wgmma", "mma.sync", "cp.async") if name in kernel.asm["ptx"]],
        }
        for kernel in dry_run.compiled.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
