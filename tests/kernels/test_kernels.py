"""Every fast kernel against the float64 reference: Triton's on a GPU or in its interpreter, and each CPU build."""

import math

import numpy as np
import pytest
import torch

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import (
    Batch,
    BatchShape,
    HeadNorm,
    NopeScaling,
    ramps,
)
from splitfire.kernels.cpu.library import usable_builds
from splitfire.kernels.specs import AttentionSpec

from support.engines import CPU, HAS_GPU, make_kernels
from support.kernel_cases import BUILDS, EXACT, assert_close, each_backend, each_fast, exact, randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.skipif(HAS_GPU, reason="a GPU machine may run from the sources alone")
def test_the_cpu_kernels_are_built():
    assert "portable" in usable_builds()


@each_fast
@pytest.mark.parametrize("size", [7, 72, 1100])
def test_rms_norm_and_silu_mul(name, dtype, size):
    kernels = make_kernels(name, dtype)
    for update in (None, randn(kernels, 19, size)):
        residual, weight = randn(kernels, 19, size), randn(kernels, size)
        total = exact(residual)
        expected = EXACT.rms_norm(total, exact(update), exact(weight), 0.01, 0.7)
        assert_close(kernels.rms_norm(residual, update, weight, 0.01, 0.7), expected, residual.dtype)
        assert_close(residual, total, residual.dtype)
    gate_up = randn(kernels, 19, 2 * size) * 3
    gate_up[0, :2] = torch.tensor([-200, 200])
    assert_close(kernels.silu_mul(gate_up), EXACT.silu_mul(exact(gate_up)), gate_up.dtype)


def layer_cache(kernels, pages, kv_heads, head_size):
    """The middle one of three layers."""
    memory = kernels.allocate_pages(pages, 3 * 2 * kv_heads * kernels.page_size * head_size).fill_(math.nan)
    return kernels.layer_cache(memory.chunk(3, dim=1)[1], head_size)


class Paged:
    """Requests on shuffled pages, each with `past` tokens in the cache and `width` new ones. The rest is NaN."""

    def __init__(self, kernels, spans, group, head_size, kv_heads=2):
        size, (past, widths) = kernels.page_size, np.array(spans, np.int32).T
        per_request = -(-int((past + widths).max()) // size)
        table = torch.randperm(len(spans) * per_request).view(len(spans), -1).int()
        self.cache = layer_cache(kernels, table.numel(), kv_heads, head_size)
        reference = self.reference = Kernels(CPU, torch.float64)
        reference.page_size = size
        self.exact_cache = layer_cache(reference, table.numel(), kv_heads, head_size)
        for ours, theirs in self.halves():
            theirs.fill_(math.nan)
            for pages, length in zip(table, past, strict=True):
                places = torch.arange(length)
                theirs[pages[places // size], :, places % size] = torch.randn(length, kv_heads, head_size).double()
            theirs.copy_(ours.copy_(theirs))
        slots, positions = np.repeat(np.arange(len(spans)), widths), np.repeat(past, widths) + ramps(widths)
        row_slots, row_starts = np.arange(len(spans)), np.cumsum([0, *widths])
        parts = slots, slots, positions, row_starts, row_slots, row_slots * 0 - 1, row_slots * 0, table
        tensors, shape = (
            [torch.as_tensor(part).int() for part in parts],
            BatchShape(len(slots), len(spans), widths.max()),
        )
        self.exact_batch = Batch(shape, *tensors, widths)
        self.batch = Batch(shape, *(part.to(kernels.device) for part in tensors), widths)
        self.qkv = randn(kernels, len(slots), (group + 2) * kv_heads * head_size)

    def halves(self):
        return (self.cache.keys, self.exact_cache.keys), (self.cache.values, self.exact_cache.values)


def attend(kernels, spec, batch, *given):
    *queries, cache, scale = given
    return kernels.backend(spec.operation)(spec, *queries, kernels.prepare(batch, [spec]), cache, scale)


@each_fast
@pytest.mark.parametrize(
    ("spans", "group", "head_size", "normed"),
    [
        pytest.param([(0, 130)], 4, 64, False, id="prefill"),
        pytest.param([(250, 70), (0, 3)], 3, 80, True, id="chunk after a prefix"),
        pytest.param([(700, 1)], 4, 128, True, id="one long stream"),
        pytest.param([(0, 1), (63, 1), (64, 1), (255, 1), (256, 1)], 1, 16, False, id="decoding at page edges"),
        pytest.param([(61, 5), (254, 4), (9, 1)], 7, 32, False, id="drafts across page edges"),
        pytest.param([(40, 2), (3, 9)], 20, 10, True, id="large group"),
    ],
)
def test_rope_and_attention(name, dtype, spans, group, head_size, normed):
    kernels = make_kernels(name, dtype)
    case, angles = Paged(kernels, spans, group, head_size), torch.rand(800, head_size // 2) * 7
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    norm = HeadNorm(randn(kernels, head_size), randn(kernels, head_size), 0.01) if normed else None
    exact_norm = norm and HeadNorm(exact(norm.query), exact(norm.key), norm.eps)

    expected = case.reference.rope_and_cache(exact(case.qkv), case.exact_batch, case.exact_cache, cos_sin, exact_norm)
    q = kernels.rope_and_cache(case.qkv, case.batch, case.cache, cos_sin.to(kernels.device), norm)
    assert_close(q, expected, q.dtype)
    for ours, theirs in case.halves():
        assert torch.equal(ours.isnan().cpu(), theirs.isnan())  # it wrote nowhere else
        assert_close(ours.nan_to_num(), theirs.nan_to_num(), ours.dtype)
        theirs.copy_(ours)

    spec = AttentionSpec(2 * group, 2, head_size)
    expected = attend(case.reference, spec, case.exact_batch, exact(q), case.exact_cache, head_size**-0.5)
    for processors in [1, 24] if name == "triton" else [None]:  # with the keys whole, then split
        if processors:
            kernels.card.processors = processors
        assert_close(attend(kernels, spec, case.batch, q, case.cache, head_size**-0.5), expected, q.dtype)


@each_fast
@pytest.mark.parametrize("chunk", [128, 100])
def test_attention_within_chunks_and_without_rope(name, dtype, chunk):
    kernels = make_kernels(name, dtype)
    case, turn = Paged(kernels, [(380, 24), (299, 2), (511, 1), (5, 1)], 2, 16, kv_heads=1), NopeScaling(0.3, 100)
    expected = case.reference.rope_and_cache(exact(case.qkv), case.exact_batch, case.exact_cache, turn, None)
    q = kernels.rope_and_cache(case.qkv, case.batch, case.cache, turn, None)
    assert_close(q, expected, q.dtype)
    for ours, theirs in case.halves():
        theirs.copy_(ours)
    spec = AttentionSpec(2, 1, 16, chunk)
    expected = attend(case.reference, spec, case.exact_batch, exact(q), case.exact_cache, 0.25)
    assert_close(attend(kernels, spec, case.batch, q, case.cache, 0.25), expected, q.dtype)


@pytest.mark.parametrize("name", ["torch", *BUILDS])
def test_kv_is_rounded_to_float16_as_torch_would_and_never_to_infinity(name):
    kernels = make_kernels(name, torch.bfloat16)
    case = Paged(kernels, [(0, 32)], group=1, head_size=64, kv_heads=1)
    case.qkv *= torch.logspace(-9, 6, 32)[:, None]
    expected = case.qkv[:, 128:].clamp(-65504, 65504).half()
    kernels.rope_and_cache(case.qkv, case.batch, case.cache, torch.ones(32, 64), None)
    assert torch.equal(case.cache.values[0, 0], expected)


def sample(kernels, logits, controls):
    rows = len(logits)
    seeds = torch.randint(-(2**31), 2**31, (rows, 2), generator=torch.Generator().manual_seed(1)).int()
    tensors = logits, torch.tensor(controls, dtype=torch.float32), seeds, torch.arange(rows).int() * 1000
    return kernels.sample(*(tensor.to(kernels.device) for tensor in tensors)).tolist()


@each_backend
@pytest.mark.parametrize("vocab", [5, 1003, 20000])
def test_sample_draws_the_references_tokens(name, vocab):
    controls = [
        (0, 1, 0),
        (1, 1, 0),
        (0.3, 1, 0),
        (2, 0.5, 0),
        (1, 0.05, 0),
        (1, 1, 0.2),
        (1.5, 0.9, 0.01),
        (1, 1, 1),
    ] * 4
    logits = (torch.randn(len(controls), vocab + 3) * 2)[:, :vocab]
    logits[8:16] = logits[8:16].round()  # ties
    logits[16:24, 1::2] = -math.inf
    assert sample(make_kernels(name, torch.float32), logits, controls) == sample(EXACT, logits.double(), controls)


@pytest.mark.parametrize("name", ["torch", "triton", *BUILDS])
def test_sample_reports_broken_rows_and_spares_their_neighbours(name):
    logits = torch.randn(4, 50)
    logits[0, 3], logits[1], logits[2, 7], logits[3, 9] = math.nan, -math.inf, math.inf, 100
    for controls in [(0, 1, 0), (1, 0.9, 0)]:
        assert sample(make_kernels(name, torch.float32), logits, [controls] * 4) == [-1, -1, -1, 9]


def test_a_recording_replays_on_new_inputs_and_reuses_its_buffers():
    kernels = make_kernels("native", torch.bfloat16)
    packed = kernels.dense.pack((64, 32), kernels.weight_dtype, [torch.randn(64, 32) / 4])
    x, addresses = torch.zeros(3, 32), set()

    def program():
        y = x
        for _ in range(6):
            y = kernels.silu_mul(kernels.dense.linear(y, packed, 64))
            addresses.add(y.data_ptr())
        kernels.apply(out.copy_, y)

    out = torch.zeros(3, 32)
    replay = kernels.capture(program)
    assert len(addresses) == 2
    for _ in range(2):
        x.normal_(std=0.5)
        replay()
        replayed = out.clone()
        program()
        assert replayed.any() and torch.equal(replayed, out)
