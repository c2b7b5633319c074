"""Sparse latent attention: the reference's choice against a plain sort, and Triton's kernels against the reference."""

import math
from dataclasses import replace

import pytest
import torch

from splitfire.kernels.base import Kernels
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.reference.indexer import best_positions
from splitfire.kernels.specs import IndexerSpec, SparseMlaSpec
from splitfire.kernels.verify import DisagreementError, compare

from support.engines import CPU, TRITON_DEVICE, TRITON_HALF, make_kernels
from support.spread import exhaustive_only

SPEC = SparseMlaSpec(3, 24, 8, 16, 16, indexer=IndexerSpec(40, 5, 24, 8))
POOLED = SparseMlaSpec(3, 24, 0, 16, 16, indexer=IndexerSpec(10, 5, 24, 0, ratio=4))
DECODING = Workload(((700, 1), (39, 1), (40, 1)), padding=1)
MIXED = Workload(((170, 3), (0, 2), (36, 7)))


def triton_kernels(dtype=TRITON_HALF, fp8_kv=False):
    return type(make_kernels("triton", dtype))(TRITON_DEVICE, dtype, fp8_kv=fp8_kv)


def tied_scores(rows, length):
    torch.manual_seed(0)
    scores = torch.randint(-3, 4, (rows, length)) * torch.tensor([1e-30, 1, 1e30])[torch.randint(3, (rows, length))]
    scores[:, 5::7] = -0.0
    scores[:, 3] = math.inf
    return scores


def by_sorting(scores, count):
    return scores.sort(descending=True, stable=True).indices[..., :count].sort().values


@pytest.mark.parametrize("count", [1, 40, 150, 299])
def test_the_reference_keeps_the_highest_scores_and_the_earliest_of_equal_ones(count):
    scores = tied_scores(3, 300)
    assert torch.equal(best_positions(scores, count), by_sorting(scores, count))


@pytest.mark.parametrize("max_parts", [1, 16])
def test_triton_keeps_the_same_positions_however_a_row_is_divided(max_parts, monkeypatch):
    kernels = triton_kernels()
    from splitfire.kernels.gpu import top_k

    monkeypatch.setattr(top_k, "_BLOCK", 256)
    lengths = 1000, 101, 100, 7
    inputs = ProbeInputs(kernels, Workload(tuple((length - 1, 1) for length in lengths), padding=1), CPU, False)
    batch, _ = inputs.batch()
    scores = tied_scores(5, 1024)
    places = torch.zeros((5, 100), dtype=torch.int32, device=kernels.device)
    top_k.list_best_places(scores.to(kernels.device), range(5), max_parts, batch, 1, 64, places)
    for row, length in enumerate([*lengths, 0]):
        positions = by_sorting(scores[row, :length], 100)
        expected = batch.page_table.cpu()[row, positions // 64] * 64 + positions % 64
        assert places[row].tolist() == expected.tolist() + [-1] * (100 - len(positions))


@pytest.mark.parametrize(
    ("workload", "dtype", "fp8_kv", "adjacent_pairs"),
    [
        (DECODING, TRITON_HALF, True, False),
        (MIXED, TRITON_HALF, False, True),
        exhaustive_only(DECODING, torch.float32, False, True),
        exhaustive_only(MIXED, torch.float32, True, False),
    ],
)
def test_triton_matches_the_reference(workload, dtype, fp8_kv, adjacent_pairs):
    kernels = triton_kernels(dtype, fp8_kv)
    kernels.card.processors = 16
    kernels.sparse_mla.score_bytes = 5 * 4 * 192  # so that the tokens are scored a few at a time
    compare(replace(SPEC, indexer=replace(SPEC.indexer, adjacent_pairs=adjacent_pairs)), kernels, workload)


@pytest.mark.parametrize(
    ("workload", "dtype", "fp8_kv", "ratio"),
    [
        (MIXED, TRITON_HALF, True, 4),
        exhaustive_only(MIXED, torch.float32, False, 2),
        exhaustive_only(DECODING, TRITON_HALF, False, 4),
        exhaustive_only(Workload(((703, 1), (60, 5), (0, 1)), padding=1), torch.float32, True, 32),
    ],
)
def test_triton_matches_the_reference_with_pools(workload, dtype, fp8_kv, ratio):
    kernels = triton_kernels(dtype, fp8_kv)
    kernels.card.processors = 16
    compare(replace(POOLED, indexer=replace(POOLED.indexer, ratio=ratio)), kernels, workload)


def test_a_single_wrong_choice_fails_the_comparison(monkeypatch):
    kernels = Kernels(CPU, torch.float32)
    select = kernels.sparse_mla.select

    def select_one_wrongly(spec, q, weights, batch, *others):
        select(spec, q, weights, batch, *others)
        batch.plans[spec].places[0, 7] = batch.plans[spec].places[0, 8]

    monkeypatch.setattr(kernels.sparse_mla, "select", select_one_wrongly)
    with pytest.raises(DisagreementError):
        compare(SPEC, kernels, MIXED)


def test_a_prompt_at_a_million_tokens_stays_within_the_workspace(monkeypatch):
    """On the meta device, with launches left out, this counts what the backend allocates for a step of 8,192 tokens."""
    kernels = type(make_kernels("triton", torch.float32))(torch.device("meta"), torch.bfloat16)
    from support.dry_run import Memory

    launches = []
    for module in ("indexer", "top_k"):
        monkeypatch.setattr(
            f"splitfire.kernels.gpu.{module}.launch", lambda *grid: lambda *_, **__: launches.append(grid)
        )
    spec = SparseMlaSpec(8, 512, 64, 192, 256, indexer=IndexerSpec(2048, 32, 128, 64))
    inputs = ProbeInputs(kernels, Workload((((1 << 20) - 8192, 8192),)), CPU, True)
    batch, pages = inputs.batch()
    batch = replace(batch, plans={spec: kernels.sparse_mla.prepare(spec, batch)})
    cache = inputs.empty_cache(pages, 1, 576, 512, 128)
    q = torch.empty((8192, 32, 128), dtype=torch.bfloat16, device="meta")
    weights, cos_sin = q[..., 0], q[0]
    with Memory() as memory:
        kernels.sparse_mla.select(spec, q, weights, batch, cache, cos_sin)
    assert len(launches) == 3 * 8192 // 32
    assert 190 << 20 < memory.peak <= kernels.sparse_mla.workspace_bytes(spec, batch.shape) < 200 << 20
