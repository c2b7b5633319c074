"""FP8 KV in every backend: its codes against torch's own conversion, and attention against the reference."""

import pytest
import torch

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import NopeScaling
from splitfire.kernels.kv_format import from_fp8, to_fp8
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.reference.attention import PagedAttention
from splitfire.kernels.reference.rowwise import RopeAndCache, read_pages
from splitfire.kernels.specs import AttentionSpec, RopeSpec
from splitfire.kernels.verify import DisagreementError, compare, small_workloads

from support.engines import CPU, TRITON_HALF, make_kernels
from support.kernel_cases import BUILDS

NO_ROPE = NopeScaling(0, 1)
each_backend = pytest.mark.parametrize("name", ["triton", *BUILDS])


def one_head(kernels, workload, head_size):
    inputs = ProbeInputs(kernels, workload, CPU, timed=False)
    batch, pages = inputs.batch()
    return batch, inputs.empty_cache(pages, 1, head_size)


@pytest.mark.parametrize("name", ["torch", "triton", *BUILDS])
def test_every_code_and_every_tie_is_rounded_as_torch_does(name):
    kernels = make_kernels(name, torch.float32, fp8_kv=True)
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.zeros(1)])
    rows = torch.stack([exact, ties, ties * 1.0001, ties * 0.9999])
    rows = torch.cat([rows, torch.full((4, 1), 448.0)], dim=1)
    rows = torch.cat([rows, -rows, torch.zeros(1, 128)])
    batch, cache = one_head(kernels, Workload(((0, len(rows)),)), 128)
    kernels.rope_and_cache(
        torch.cat([rows, rows / 64, rows * 8], dim=1).to(kernels.device), batch, cache, NO_ROPE, None
    )
    expected = rows.to(torch.float8_e4m3fn).float()
    for pages, scales, factor in ((cache.keys, cache.key_scales, 1 / 64), (cache.values, cache.value_scales, 8)):
        stored = read_pages(pages, scales, batch.page_table[0], len(rows), torch.float32)
        assert torch.equal(stored[0].cpu(), expected * factor)


def test_a_row_keeps_its_largest_value_and_loses_at_most_a_sixteenth_of_any_other():
    rows = torch.randn(64, 128, dtype=torch.float64) * torch.logspace(-8, 8, 64)[:, None]
    stored = from_fp8(*to_fp8(rows), torch.float64)
    largest = rows.abs().amax(dim=1, keepdim=True)
    torch.testing.assert_close(stored.abs().amax(dim=1, keepdim=True), largest, rtol=1e-6, atol=0)
    assert ((stored - rows).abs() <= rows.abs() / 16 + largest * 1e-5).all()


CASES = {
    "a shared prefix": (AttentionSpec(4, 2, 16), Workload(((330, 5), (130, 1)), shared_pages=2, padding=2)),
    "a prompt with sinks and a cap": (AttentionSpec(6, 2, 24, sinks=True, cap=30.0), Workload(((130, 20), (0, 1)))),
    "a window": (AttentionSpec(2, 1, 256, window=70), Workload(((200, 1), (140, 20)))),
    "chunks": (AttentionSpec(2, 1, 16, chunk=100), Workload(((399, 1), (290, 20)))),
    "rope": (RopeSpec(4, 2, 24, normed=True, norms_values=True, pairs=4), Workload(((0, 1), (62, 3)), padding=1)),
}


@each_backend
@pytest.mark.parametrize(("spec", "workload"), CASES.values(), ids=CASES)
def test_the_kernels_match_the_reference(name, spec, workload):
    compare(spec, make_kernels(name, TRITON_HALF, fp8_kv=True), workload)


@each_backend
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_values_far_outside_the_range_of_float16_keep_their_precision(name, size):
    kernels = make_kernels(name, torch.bfloat16, fp8_kv=True)
    reference = Kernels(kernels.device, torch.float32, fp8_kv=True)
    spec = AttentionSpec(2, 1, 16)
    inputs = ProbeInputs(kernels, Workload(((150, 2),)), CPU, timed=False)
    batch, pages = inputs.batch()
    cache = inputs.empty_cache(pages, 1, 16)
    inputs.fill(cache, batch)
    cache.value_scales.mul_(size)
    q = inputs.rows(32, scale=2)
    actual = kernels.attention(spec, q, kernels.prepare(batch, [spec]), cache, 0.25)
    expected = reference.attention(spec, q.float(), reference.prepare(batch, [spec]), cache, 0.25)
    torch.testing.assert_close(actual.float() / size, expected / size, atol=0.01, rtol=0.01)


class SwapsTheScales(PagedAttention):
    def __call__(self, spec, q, batch, cache, *scoring):
        cache.key_scales.copy_(cache.value_scales)
        return super().__call__(spec, q, batch, cache, *scoring)


class IsTwoCodesOff(RopeAndCache):
    def __call__(self, qkv, batch, cache, *others, pair_gap=0):
        q = super().__call__(qkv, batch, cache, *others, pair_gap)
        codes = cache.values[batch.page_table[0, 0], 0, 0]
        codes[codes & 127 == 126] -= 2
        return q


@pytest.mark.parametrize(
    ("spec", "faulty"), [(AttentionSpec(2, 1, 16), SwapsTheScales), (RopeSpec(2, 1, 16), IsTwoCodesOff)]
)
def test_the_check_at_start_up_catches_a_faulty_backend(spec, faulty):
    kernels = Kernels(CPU, torch.bfloat16, fp8_kv=True)
    compare(spec, kernels, small_workloads(spec)[0])
    kernels.use(spec.operation, faulty(kernels.precision))
    with pytest.raises(DisagreementError):
        compare(spec, kernels, small_workloads(spec)[0])


def test_varlen_attn_is_not_offered():
    kernels = make_kernels("triton", TRITON_HALF, fp8_kv=True)
    assert [backend.name for backend in kernels.candidates["attention"]] == ["triton", "torch"]
