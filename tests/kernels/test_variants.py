"""The fast kernels against the references, for windows, sinks, caps, large heads, partial rope and each activation."""

import math
from dataclasses import replace

import pytest
import torch

from splitfire.check.timings import least_work
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Activation
from splitfire.kernels.cpu import backends as native
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.reference.attention import PagedAttention
from splitfire.kernels.reference.rowwise import RopeAndCache, SiluMul
from splitfire.kernels.specs import ActivationSpec, AttentionSpec, NormSpec, RopeSpec
from splitfire.kernels.verify import choose_backends, compare, small_workloads

from support.engines import CPU, TRITON_HALF, make_kernels
from support.spread import exhaustive_only

BUILDS = ["portable", "avx2", "avx512"]
each_fast = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((build, torch.bfloat16) for build in BUILDS),
        ("native", torch.float32),
        ("triton", TRITON_HALF),
        exhaustive_only("triton", torch.float32),
    ],
    ids=str,
)
CLAMPED = Activation("clamped", limit=7.0, alpha=1.702)
WINDOW = AttentionSpec(4, 1, 16, window=100)
ATTENTION_CASES = {
    "a window that starts at and around page edges": (WINDOW, Workload(((162, 1), (163, 1), (355, 1), (99, 2)))),
    "a prompt that is longer than its window": (replace(WINDOW, window=33), Workload(((270, 90),))),
    "a window of one": (replace(WINDOW, window=1), Workload(((63, 3), (250, 17)))),
    "a window whose keys are split": (replace(WINDOW, window=400, sinks=True), Workload(((700, 5),), padding=1)),
    "a window in rows that share a prefix": (WINDOW, Workload(((200, 1), (140, 3)), shared_pages=2)),
    "a chunk that starts within a page": (AttentionSpec(2, 1, 16, chunk=100), Workload(((399, 1), (290, 20)))),
    "sinks and a cap, with a shared prefix": (
        AttentionSpec(6, 2, 24, sinks=True, cap=30.0),
        Workload(((200, 1), (130, 3), (0, 17)), shared_pages=2, padding=1),
    ),
    "heads of 256": (AttentionSpec(2, 1, 256, window=70), Workload(((200, 1), (140, 20)))),
    "heads of 512": (AttentionSpec(8, 1, 512), Workload(((100, 1), (64, 2), (20, 17)), shared_pages=1)),
    "heads of 512 in a window": (AttentionSpec(2, 1, 512, window=90), Workload(((250, 3), (200, 17)))),
}


@each_fast
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention(name, dtype, case):
    spec, workload = ATTENTION_CASES[case]
    compare(spec, make_kernels(name, dtype), workload)


@each_fast
@pytest.mark.parametrize(
    "spec",
    [
        RopeSpec(6, 1, 256, normed=True, pairs=32),  # Qwen3.5
        RopeSpec(8, 1, 512, normed=True, norms_values=True, pairs=64, pair_gap=256),  # Gemma 4's full layers
        RopeSpec(4, 2, 256, normed=True, norms_values=True),  # and its window layers
        RopeSpec(3, 1, 80, pairs=10, pair_gap=25),
        ActivationSpec(100, Activation("gelu")),
        ActivationSpec(100, CLAMPED),
        NormSpec(72),
    ],
    ids=str,
)
def test_rowwise(name, dtype, spec):
    (workload,) = small_workloads(spec)
    compare(spec, make_kernels(name, dtype), workload)


@pytest.mark.parametrize(("name", "dtype"), [("native", torch.float32), ("triton", TRITON_HALF)], ids=str)
@pytest.mark.parametrize("activation", [Activation("gelu"), CLAMPED], ids=["gelu", "clamped"])
def test_activations_of_huge_inputs(name, dtype, activation):
    kernels = make_kernels(name, dtype)
    gate_up = torch.tensor([[-30000, -200, 0, 200, 30000, 1, 1, 30000, -1, 1]]).to(kernels.activation_dtype)
    actual = kernels.silu_mul(gate_up.to(kernels.device), activation)
    torch.testing.assert_close(actual.cpu(), Kernels(CPU, gate_up.dtype).silu_mul(gate_up, activation))


@pytest.mark.parametrize("name", ["native", "triton"])
def test_pages_may_lie_any_multiple_of_256_bytes_apart(name, monkeypatch):
    def spaced_pages(inputs, pages, token_size, packed_pages=ProbeInputs.empty_pages):
        packed = packed_pages(inputs, pages, token_size)
        return torch.nn.functional.pad(packed, (256, 0), value=255)[:, -packed.shape[1] :]

    monkeypatch.setattr(ProbeInputs, "empty_pages", spaced_pages)
    for spec in (WINDOW, RopeSpec(4, 1, 16)):
        compare(spec, make_kernels(name, TRITON_HALF), Workload(((190, 3),)))


@pytest.mark.parametrize("build", BUILDS)
def test_a_windowed_token_is_rounded_alike_in_a_prompt_and_alone(build):
    kernels = make_kernels(build, torch.bfloat16)
    inputs = ProbeInputs(kernels, Workload(((270, 90),)), CPU, timed=False)
    batch, pages = inputs.batch()
    cache = inputs.empty_cache(pages, 1, 16)
    inputs.fill(cache, batch)
    q = inputs.rows(64)
    alone = replace(batch, positions=batch.positions[-1:], row_starts=torch.tensor([0, 1], dtype=torch.int32))
    last = kernels.attention(WINDOW, q, batch, cache, 0.25)[-1:]
    assert torch.equal(kernels.attention(WINDOW, q[-1:], alone, cache, 0.25), last)


def test_the_cpu_leaves_heads_that_are_too_large_to_torch():
    kernels = make_kernels("native", torch.bfloat16)
    assert kernels.supports(torch.bfloat16, native.MAX_HEAD, 8)
    assert choose_backends(kernels, [AttentionSpec(1, 1, native.MAX_HEAD + 32)]) == {"attention": "torch"}


@pytest.mark.parametrize("width", [1, 5, 300])
def test_a_windows_work_on_a_gpu_does_not_grow_with_the_context(width):
    kernels = make_kernels("triton", TRITON_HALF)
    kernels.card.processors = 132

    def items(past):
        batch, _ = ProbeInputs(kernels, Workload(((past, width),)), CPU, timed=True).batch(WINDOW)
        plan = kernels.attention.prepare(WINDOW, batch)
        tokens = (plan.decode or plan.prefill).items.view(-1, 8)[:, 1]
        return tokens.count_nonzero().item()

    assert items(131_072) == items(256)


@pytest.mark.parametrize("change", [{"window": 30}, {"chunk": 32}, {"sinks": True}, {"cap": 5.0}, {"head_size": 512}])
def test_varlen_attn_leaves_what_it_cannot_do_to_triton(change, monkeypatch):
    kernels = make_kernels("triton", TRITON_HALF)
    monkeypatch.setattr("splitfire.kernels.gpu.varlen.load_varlen_attn", lambda device: pytest.fail)
    spec = replace(AttentionSpec(2, 1, 16), **change)
    kernels.use("attention", kernels.candidates["attention"][0])
    kernels.attention.activate([spec])
    assert kernels.attention.name == "varlen_attn"
    compare(spec, kernels, Workload(((20, 20),)))


def attention_that_changes(**changes):
    class Careless(PagedAttention):
        def __call__(self, spec, q, batch, cache, scale, sinks=None):
            other = replace(spec, **{name: change(getattr(spec, name)) for name, change in changes.items()})
            batch = replace(batch, plans={other: batch.plans[spec]})
            return super().__call__(other, q, batch, cache, scale, sinks if other.sinks else None)

    return Careless


class KeepsThePageTable(PagedAttention):
    def prepare(self, spec, batch):
        self.page_table = batch.page_table
        return super().prepare(spec, batch)

    def __call__(self, spec, q, batch, *others):
        return super().__call__(spec, q, replace(batch, page_table=self.page_table), *others)


class ReadsPagesThatAreGone(PagedAttention):
    def __call__(self, spec, q, batch, cache, *others):
        first_values = cache.values[batch.page_table[batch.slots, 0], 0, 0, :1]
        is_real = torch.arange(len(q), device=q.device) < batch.row_starts[-1]
        return super().__call__(spec, q, batch, cache, *others) + torch.where(is_real[:, None], 0 * first_values, 0)


class IgnoresTheGap(RopeAndCache):
    def __call__(self, *given, pair_gap=0):
        return super().__call__(*given)


class LeavesValuesAlone(RopeAndCache):
    def __call__(self, qkv, batch, cache, cos_sin, norm, pair_gap=0):
        return super().__call__(qkv, batch, cache, cos_sin, replace(norm, values=False), pair_gap)


class IgnoresTheStride(RopeAndCache):
    def __call__(self, qkv, *others, pair_gap=0):
        return super().__call__(qkv.as_strided(qkv.shape, (qkv.shape[1], 1)), *others, pair_gap)


def activation_that_changes(**changes):
    class Careless(SiluMul):
        def __call__(self, gate_up, activation):
            return super().__call__(gate_up, replace(activation, **changes))

    return Careless


MISTRAL = AttentionSpec(8, 2, 16, window=4096)
GEMMA_ROPE = RopeSpec(2, 1, 512, normed=True, norms_values=True, pairs=64, pair_gap=256)
FAULTS = {
    "no window": (MISTRAL, attention_that_changes(window=lambda window: 0)),
    "a window that is one too long": (MISTRAL, attention_that_changes(window=lambda window: window + 1)),
    "a window that is one too short": (MISTRAL, attention_that_changes(window=lambda window: window - 1)),
    "no chunks": (AttentionSpec(2, 1, 16, chunk=8192), attention_that_changes(chunk=lambda chunk: 0)),
    "no sinks": (AttentionSpec(8, 1, 64, window=128, sinks=True), attention_that_changes(sinks=lambda sinks: False)),
    "no cap": (AttentionSpec(2, 1, 16, cap=50.0), attention_that_changes(cap=lambda cap: 0.0)),
    "a plan that keeps the page table": (MISTRAL, KeepsThePageTable),
    "a weight of zero for pages that are gone": (MISTRAL, ReadsPagesThatAreGone),
    "no gap": (GEMMA_ROPE, IgnoresTheGap),
    "no norm of values": (GEMMA_ROPE, LeavesValuesAlone),
    "no stride": (GEMMA_ROPE, IgnoresTheStride),
    "silu for gelu": (ActivationSpec(15360, Activation("gelu")), activation_that_changes(kind="silu")),
    "no limit": (ActivationSpec(2880, CLAMPED), activation_that_changes(limit=math.inf)),
    "no alpha": (ActivationSpec(2880, CLAMPED), activation_that_changes(alpha=1.0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_start_up_catches_a_backend_with(fault, caplog):
    spec, faulty = FAULTS[fault]
    kernels = make_kernels("triton", torch.bfloat16)  # for a GPU's pages and tolerance; no Triton kernel runs
    reference = kernels.candidates[spec.operation][-1]
    sound = type(reference)(kernels.precision)
    kernels.candidates[spec.operation] = [faulty(kernels.precision), sound, reference]
    choose_backends(kernels, [spec])
    assert kernels.backend(spec.operation) is sound
    assert "differs from the reference" in caplog.text


def test_a_windows_floor_does_not_grow_with_the_context():
    kernels = Kernels(CPU, torch.float32)
    full = replace(MISTRAL, window=0)
    assert least_work(MISTRAL, Workload(((100_000, 1),)), kernels) == least_work(full, Workload(((4095, 1),)), kernels)


def test_a_probe_of_a_window_holds_only_the_pages_that_are_seen():
    kernels = make_kernels("native", torch.bfloat16)
    workload = Workload(((1_000_000, 1),))
    assert ProbeInputs(kernels, workload, CPU, timed=True).batch(WINDOW)[1] <= 6
    assert make_probe(WINDOW, kernels, workload, timed=True)()[0].isfinite().all()
