"""Times one decoding row of GLM-5's sparse attention at two contexts, beside dense attention.

Run: python benchmarks/sparse_attention.py [--device cuda]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from splitfire.check.models import LLAMA_8B
from splitfire.kernels.base import Kernels
from splitfire.kernels.choose import choose_device, choose_kernels
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.specs import IndexerSpec, MlaSpec, SparseMlaSpec

DENSE = MlaSpec(64, 512, 64, 192, 256)
SPARSE = SparseMlaSpec(64, 512, 64, 192, 256, indexer=IndexerSpec(2048, 32, 128, 64))
CONTEXTS = (16_384, 163_840)
REPEATS = 9


def best_ms(work: Callable[[], object], device: torch.device) -> float:
    times_s = []
    for _ in range(REPEATS):
        started_s = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - started_s)
    return 1000 * min(times_s)


def measure(kernels: Kernels, context: int) -> dict[str, float]:
    inputs = ProbeInputs(kernels, Workload(((context - 1, 1),)), kernels.device, timed=True)
    batch, pages = inputs.batch()
    cache = inputs.empty_cache(pages, 1, 576, 512, SPARSE.indexer.size)
    inputs.fill(cache, batch)
    index_keys = cache.index_keys
    index_keys.copy_(inputs.normal(*index_keys.shape))
    batch = replace(
        batch, plans={spec: kernels.backend(spec.operation).prepare(spec, batch) for spec in (DENSE, SPARSE)}
    )
    index_inputs = inputs.rows(32, 128), inputs.uniform(1, 32), batch, cache, inputs.cos_sin(64)
    attention_inputs = inputs.rows(64, 256), inputs.normal(64, 448, 512, scale=0.04), batch, cache, 1 / 16
    parts = {
        "the indexer": lambda: kernels.sparse_mla.select(SPARSE, *index_inputs),
        "sparse attention": lambda: kernels.sparse_mla(SPARSE, *attention_inputs),
        "dense attention": lambda: kernels.mla(DENSE, *attention_inputs),
    }
    return {name: best_ms(work, kernels.device) for name, work in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    kernels = choose_kernels(choose_device(parser.parse_args().device), torch.bfloat16, LLAMA_8B, threads=1)
    torch.set_num_threads(1)
    results = [measure(kernels, context) for context in CONTEXTS]
    print(f"{'ms':28}" + "".join(f"{context:>10,}" for context in CONTEXTS))
    for name in results[0]:
        print(f"{name:28}" + "".join(f"{result[name]:10.2f}" for result in results))


if __name__ == "__main__":
    main()
