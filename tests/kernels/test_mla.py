"""Latent attention: the reference against its definition, and the Triton kernels' absorbed and expanded forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import BatchShape
from splitfire.kernels.gpu import mla_tiles
from splitfire.kernels.gpu.mla_tiles import pack_blocks
from splitfire.kernels.gpu.tiles import Card
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.reference.rowwise import read_pages
from splitfire.kernels.specs import MlaSpec
from splitfire.kernels.verify import compare

from support.engines import CPU, TRITON_HALF, make_engine, make_kernels
from support.large import write_large
from support.logits import assert_matches_transformers, every_logprob
from support.spread import exhaustive_only

SMALL = MlaSpec(heads=3, latent=40, rope=12, nope=20, value=24)
EXPANDING = replace(SMALL, heads=2, expanded_width=20, expanded_pages=3)
KIMI = MlaSpec(heads=64, latent=512, rope=64, nope=128, value=128)
each_kv = pytest.mark.parametrize("fp8_kv", [False, True], ids=["plain", "fp8"])


@each_kv
def test_the_reference_equals_attention_with_each_heads_keys_and_values(fp8_kv):
    kernels = Kernels(CPU, torch.float64, fp8_kv=fp8_kv)
    inputs = ProbeInputs(kernels, Workload(((70, 9),)), CPU, timed=False)
    batch, pages = inputs.batch()
    cache = inputs.empty_cache(pages, 1, 52, SMALL.latent)
    inputs.fill(cache, batch)
    q, up = inputs.rows(3, 32), inputs.normal(3, 44, 40, scale=0.2)
    latents = read_pages(cache.values, cache.value_scales, batch.page_table[0], 79, torch.float64)
    rope_keys = read_pages(cache.keys, None, batch.page_table[0], 79, torch.float64)
    keys, values = (latents @ up.mT).split([SMALL.nope, SMALL.value], dim=2)
    keys = torch.cat([keys, rope_keys.expand(3, -1, -1)], dim=2)
    causal = torch.ones(9, 79, dtype=torch.bool).tril(70)
    expected = torch.nn.functional.scaled_dot_product_attention(q.transpose(0, 1), keys, values, causal, scale=0.3)
    actual = kernels.mla(SMALL, q, up, kernels.prepare(batch, [SMALL]), cache, 0.3)
    torch.testing.assert_close(actual, expected.transpose(0, 1))


CASES = {
    "decoding": (SMALL, Workload(((270, 1), (63, 1), (64, 1)), padding=1)),
    "drafts and a short prompt": (SMALL, Workload(((60, 23), (190, 5), (0, 2)))),
    "more heads than a program holds": (replace(SMALL, heads=70), Workload(((130, 2), (70, 1)), shared_pages=1)),
    "a shared prefix in splits": (SMALL, Workload(((400, 3), (30, 17), (256, 1)), shared_pages=4, padding=2)),
    "one token a row, sharing": (SMALL, Workload(((130, 1), (140, 1)), shared_pages=2)),
    "expanded among absorbed rows": (EXPANDING, Workload(((9, 1), (0, 30), (70, 18), (100, 150), (3, 2)))),
    "expanded, with an overrated length": (EXPANDING, Workload(((170, 22), (0, 20)), overrated=70)),
}


@each_kv
@pytest.mark.parametrize("dtype", [TRITON_HALF, exhaustive_only(torch.float32)], ids=str)
@pytest.mark.parametrize(("spec", "workload"), CASES.values(), ids=CASES)
def test_the_triton_kernels_match_the_reference(spec, workload, dtype, fp8_kv):
    compare(spec, make_kernels("triton", dtype, fp8_kv), workload)


def test_an_engine_expands_each_chunk_of_a_prompt_and_matches_transformers(tmp_path, monkeypatch):
    kernels = make_kernels("triton", torch.float32)
    kernels.mixed_sizes = ()
    monkeypatch.setattr(mla_tiles, "expanded_width", lambda *_: 30)
    monkeypatch.setattr(mla_tiles, "expanded_pages", lambda *_: 1)
    packed = []
    monkeypatch.setattr(mla_tiles, "pack_blocks", lambda *given: packed.append(given[0]) or pack_blocks(*given))
    folder, plain = write_large(tmp_path, "deepseek-without-query-rank")
    engine = make_engine(folder, kernels, step_tokens=50)
    packed.clear()
    assert_matches_transformers(plain, *every_logprob(engine, count=1), 1e-3)
    assert packed == [{0: 1}, {0: 2}]


def plan_on_an_h100(spec, workload):
    kernels = make_kernels("triton", TRITON_HALF)
    kernels.card.processors = 132
    batch, _ = ProbeInputs(kernels, workload, CPU, timed=True).batch()
    return kernels.mla.prepare(spec, batch)


def test_long_prompts_are_expanded_and_a_few_tokens_on_a_long_context_are_not():
    plan = plan_on_an_h100(KIMI, Workload(((500, 4), (9000, 2000), (100_000, 100), (0, 300))))
    assert plan.absorbed_runs == [slice(0, 4), slice(2004, 2104)]
    block_pages = [block.pages for block in plan.expanded.blocks]
    assert sum(block_pages) == 172 + 5
    assert max(block_pages) * 64 * KIMI.heads * 256 * 2 <= 128 << 20
    assert plan_on_an_h100(KIMI, Workload(((0, 300),), padding=1)).expanded is None


def test_few_heads_need_a_longer_prompt_to_fill_the_gpu():
    widths = [mla_tiles.expanded_width(Card(), replace(KIMI, heads=heads), torch.bfloat16) for heads in (128, 64, 8)]
    assert widths == [171, 199, 742]


@pytest.mark.parametrize(("heads", "drafts", "tiles"), [(8, 7, 1), (16, 3, 1), (64, 3, 4)])
def test_a_request_and_its_drafts_read_each_page_at_one_time(heads, drafts, tiles):
    """They are in one tile or, where the registers cannot hold that, in tiles whose items are neighbours."""
    work = plan_on_an_h100(replace(KIMI, heads=heads), Workload(((64 * 400, 1 + drafts),))).decode
    items = work.items.view(-1, 8).cpu()
    splits = items[items[:, 1] > 0, 4].numpy()
    assert len(splits) >= 100
    assert np.array_equal(splits, np.arange(len(splits)) // tiles)


def test_a_shared_prefix_is_read_for_a_whole_tile_and_skipped_by_its_rows():
    plan = plan_on_an_h100(replace(KIMI, heads=8), Workload(((64 * 300 + 5, 1),) * 8, shared_pages=300))
    assert plan.shared.splits[:2].tolist() == [128, 1]
    assert plan.decode.items.view(-1, 8)[:, 1].count_nonzero() == 8


def test_the_memory_plan_allows_for_a_block_of_expanded_keys_in_a_small_step():
    backend = make_kernels("triton", TRITON_HALF).mla
    backend.card.processors = 132
    narrow, wide = (backend.workspace_bytes(KIMI, BatchShape(600, 4, width)) for width in (150, 600))
    assert wide - narrow > (120 << 20) - 600 * 64 * 2 * 512 * 2
