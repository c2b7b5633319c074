"""Compressed attention and hyper-connections in Triton, against the reference."""

from dataclasses import replace

import pytest
import torch

from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.specs import CompressedSpec, HyperSpec, IndexerSpec
from splitfire.kernels.verify import compare

from support.engines import TRITON_DEVICE, TRITON_HALF, make_kernels
from support.spread import exhaustive_only

TWO_LEVELS = IndexerSpec(9, 5, 16, 8, rope_start=8, candidate_blocks=4, block_size=4)
SHARING = {"norms_queries": False, "shares_entries": True}
SPECS = {
    "window": CompressedSpec(3, 24, 8, window=40),
    "indexed": CompressedSpec(
        3, 24, 8, 40, ratio=4, overlaps=True, indexer=IndexerSpec(9, 5, 16, 8, rope_start=8, ratio=4)
    ),
    "shared": CompressedSpec(3, 24, 8, 40, 2, indexer=replace(TWO_LEVELS, ratio=2), **SHARING),
    "shared, an entry for each token": CompressedSpec(3, 24, 8, 40, 1, indexer=TWO_LEVELS, **SHARING),
    "longer than a page": CompressedSpec(3, 24, 8, 40, ratio=128),
}
# Some rows end an entry, one of them the first entry, and some have fewer entries than the indexer chooses.
WORKLOADS = {"decoding": Workload(((383, 1), (3, 1), (130, 1)), padding=1), "mixed": Workload(((254, 3), (0, 4)))}


def triton_kernels(dtype, fp8_kv=False):
    kernels = type(make_kernels("triton", dtype))(TRITON_DEVICE, dtype, fp8_kv=fp8_kv)
    kernels.card.processors = 8
    return kernels


@pytest.mark.parametrize(
    ("spec", "workload", "dtype", "fp8_kv"),
    [
        ("indexed", "mixed", TRITON_HALF, False),
        ("longer than a page", "decoding", TRITON_HALF, True),
        exhaustive_only("indexed", "decoding", torch.float32, True),
        exhaustive_only("longer than a page", "mixed", torch.float32, False),
        ("shared", "mixed", TRITON_HALF, False),
        exhaustive_only("shared", "decoding", torch.float32, True),
        exhaustive_only("shared, an entry for each token", "decoding", TRITON_HALF, False),
        exhaustive_only("shared, an entry for each token", "mixed", torch.float32, True),
        exhaustive_only("window", "decoding", torch.float32, False),
    ],
)
def test_compressed_attention(spec, workload, dtype, fp8_kv):
    compare(SPECS[spec], triton_kernels(dtype, fp8_kv), WORKLOADS[workload])


@pytest.mark.parametrize(("streams", "dtype"), [(3, TRITON_HALF), (4, torch.float32)])
def test_hyper_connections(streams, dtype):
    compare(HyperSpec(streams, 40, 1e-6, 1e-6, 4), triton_kernels(dtype), Workload(((0, 3),)))
