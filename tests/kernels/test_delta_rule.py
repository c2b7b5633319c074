"""The gated delta rule's backends match transformers and each other, and its probe shows a backend's faults."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers.models.glm5_next.configuration_glm5_next import Glm5NextTextConfig
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextLinearAttention, recurrent_kimi_delta_attention
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from splitfire.check import backends, timings
from splitfire.check.cases import describe_spec, list_workloads, model_specs
from splitfire.check.child import Findings
from splitfire.check.models import LLAMA_8B
from splitfire.check.subject import CPU_SIZES, Subject
from splitfire.check.timer import Rates
from splitfire.kernels.batch import BatchShape
from splitfire.kernels.gpu.shapes import delta_cuts
from splitfire.kernels.probe_delta import DeltaWorkload, Fold, StatePool
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.reference.delta import DeltaRule
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import NO_STATE, DeltaInputs, DeltaWeights
from splitfire.kernels.verify import DisagreementError, compare, small_workloads

from support.engines import TRITON_HALF, make_kernels
from support.spread import exhaustive_only

SPEC = DeltaSpec(key_heads=2, value_heads=6, key_size=16, value_size=24, conv_width=4)
HIDDEN = 32


def kimi_spec(heads, size, conv_width=4, bound=0.0):
    return DeltaSpec(heads, heads, size, size, conv_width, channel_decays=True, sigmoid_gate=True, decay_bound=bound)


KIMI = kimi_spec(2, 24)
BOUNDED = kimi_spec(1, 12, conv_width=3, bound=-5.0)


def make_kimi_net(spec):
    """Return transformers' Kimi delta attention, with the attributes that `run_in_steps` reads from Qwen's layer."""
    config = Glm5NextTextConfig(
        hidden_size=HIDDEN,
        linear_num_heads=spec.key_heads,
        linear_head_dim=spec.key_size,
        linear_conv_kernel_dim=spec.conv_width,
    )
    net = Glm5NextTextLinearAttention(config, 0).requires_grad_(False)
    forget = net.forget_gate
    forget.safe_gate_lower_bound = spec.decay_bound or None
    net.A_log = forget.A_log.copy_(torch.linspace(0.5, -0.5, spec.key_heads))
    # A head's channels go from a memory of several pages to decays whose inverse overflows within a page.
    net.dt_bias = forget.dt_bias.copy_(torch.linspace(-9, 3, spec.key_size).repeat(spec.key_heads))
    net.norm = net.o_norm
    net.norm.weight.normal_()
    net.in_proj_qkv = lambda x: torch.cat([net.q_proj(x), net.k_proj(x), net.v_proj(x)], dim=1)
    net.in_proj_z = lambda x: net.g_b_proj(net.g_a_proj(x))
    net.in_proj_a = lambda x: forget.f_b_proj(forget.f_a_proj(x))
    net.in_proj_b = net.b_proj
    net.o_proj = torch.nn.Identity()
    return net


def make_net(spec):
    torch.manual_seed(0)
    if spec.channel_decays:
        return make_kimi_net(spec)
    config = Qwen3_5TextConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=4,
        linear_num_key_heads=spec.key_heads,
        linear_num_value_heads=spec.value_heads,
        linear_key_head_dim=spec.key_size,
        linear_value_head_dim=spec.value_size,
        linear_conv_kernel_dim=spec.conv_width,
    )
    net = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    net.A_log.copy_(torch.linspace(-6, 1, spec.value_heads))  # from a memory of several pages to one of a token
    net.dt_bias.normal_()
    net.norm.weight.normal_()
    net.out_proj = torch.nn.Identity()
    return net


def by_key_head(spec, qkv):
    """Split [rows, channels] as transformers orders them into queries, keys and values."""
    keys = spec.key_heads * spec.key_size
    return [part.unflatten(1, (spec.key_heads, -1)) for part in qkv.tensor_split([keys, 2 * keys], dim=1)]


def run_in_steps(spec, kernels, net, hidden, rng, widths=(1, 1, 2, 3, 13, 17, 150)):
    """Return the outputs for a request, from steps with random widths, folds and rejected drafts."""
    page = kernels.page_size
    pages = len(hidden) // page + 2
    pool = StatePool(spec, kernels, pages + 2, (2, pages))
    *recents, own, other = pool.blocks
    convolution = torch.cat(by_key_head(spec, net.conv1d.weight[:, 0].T), dim=2).transpose(0, 1).contiguous()
    small = (part.to(kernels.device) for part in (convolution, net.A_log, net.dt_bias, net.norm.weight))
    weights = DeltaWeights(*small, net.layer_norm_epsilon)
    outputs = []
    start, base, source = 0, 0, NO_STATE
    while start < len(hidden):
        accepted = min(rng.choice([*widths, page - start % page]), len(hidden) - start)
        x = torch.cat([hidden[start : start + accepted], torch.randn(rng.choice([0, 0, 3]), HIDDEN)])
        target = rng.randrange(base, start + accepted + 1, page)
        if target > base and rng.random() < 0.5:
            own, other = other, own
        pool.cache.recent_table.fill_(pool.stale)
        for position in (*range(base, start), *range(max(start, target), start + len(x))):
            pool.cache.recent_table[0, position // page] = recents[position // page]
        batch, _ = ProbeInputs(kernels, Workload(((start, len(x)),)), torch.device("cpu"), False).batch()
        batch = kernels.prepare(replace(batch, folds=pool.ints([[base, target, source, own]])), [spec])
        others = (part(x).unflatten(1, (spec.key_heads, -1)) for part in (net.in_proj_z, net.in_proj_b, net.in_proj_a))
        parts = *by_key_head(spec, net.in_proj_qkv(x)), *others
        inputs = DeltaInputs(*(part.to(kernels.device, kernels.activation_dtype) for part in parts))
        outputs.append(kernels.delta_rule(spec, inputs, weights, batch, pool.cache)[:accepted].float().cpu())
        if target > base:
            base, source = target, own
        start += accepted
    return torch.cat(outputs)


@pytest.mark.parametrize("spec", [SPEC, DeltaSpec(1, 1, 8, 8, conv_width=2), KIMI, BOUNDED], ids=describe_spec)
@pytest.mark.parametrize("page_size", [4, 32])
def test_any_split_into_steps_matches_transformers(spec, page_size):
    kernels = make_kernels("torch", torch.float32)
    kernels.page_size = page_size
    net = make_net(spec)
    hidden = torch.randn(300, HIDDEN)
    expected = net(hidden[None])[0]
    for seed in range(6):
        actual = run_in_steps(spec, kernels, net, hidden, random.Random(seed))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kernels", ["native", "triton"])
@pytest.mark.parametrize("seed", [0, *map(exhaustive_only, range(1, 8))])
def test_the_fast_kernels_steps_match_transformers(seed, kernels):
    spec = DeltaSpec(1, 1 + seed % 3, 16, 8, conv_width=4 - seed % 3)
    net = make_net(spec)
    hidden = torch.randn(200, HIDDEN)
    actual = run_in_steps(spec, make_kernels(kernels, torch.float32), net, hidden, random.Random(seed))
    torch.testing.assert_close(actual, net(hidden[None])[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kernels", ["native", "triton"])
@pytest.mark.parametrize("seed", [0, *map(exhaustive_only, range(1, 6))])
def test_the_fast_kernels_steps_match_kimi_delta_attention(seed, kernels):
    spec = KIMI if seed % 2 else BOUNDED
    net = make_net(spec)
    hidden = torch.randn(200, HIDDEN)
    actual = run_in_steps(spec, make_kernels(kernels, torch.float32), net, hidden, random.Random(seed))
    torch.testing.assert_close(actual, net(hidden[None])[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kernels", ["torch", "native", "triton"])
def test_huge_decays_among_small_ones_lose_no_accuracy(kernels):
    """One token in ten forgets everything. The oracle goes token by token, as transformers' chunks round too much."""
    spec = kimi_spec(1, 16)
    net = make_net(spec)
    net.forget_gate.f_a_proj.weight[:, 0] = 1e5
    net.forget_gate.f_b_proj.weight.abs_()
    hidden = torch.randn(140, HIDDEN)
    hidden[:, 0] = torch.rand(140) < 0.1
    actual = run_in_steps(spec, make_kernels(kernels, torch.float32), net, hidden, random.Random(0), widths=[5, 70])
    module = "transformers.models.glm5_next.modeling_glm5_next"
    with mock.patch(f"{module}.chunk_kimi_delta_attention", recurrent_kimi_delta_attention):
        torch.testing.assert_close(actual, net(hidden[None])[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("spec", [DeltaSpec(1, 1, 16, 8, conv_width=4), kimi_spec(1, 16)], ids=describe_spec)
def test_a_repeated_token_stays_accurate_in_half_precision(spec):
    """Equal keys with high rates and little decay make the hardest triangular system."""
    net = make_net(spec)
    token = torch.randn(1, HIDDEN)
    net.in_proj_b.weight.copy_(4 * token / token.square().sum())
    hidden = token + 0.01 * torch.randn(192, HIDDEN)
    actual = run_in_steps(spec, make_kernels("triton", TRITON_HALF), net, hidden, random.Random(0), widths=[150])
    expected = net(hidden[None])[0]
    assert (actual - expected).abs().max() < 8 * torch.finfo(TRITON_HALF).eps * expected.abs().max()


# Each is a row's start and width, and its fold.
EDGE_ROWS = [
    ((66, 2), Fold(64, 64)),  # the convolution reads the history, a recent block and the row
    ((127, 3), Fold(64, 64)),  # a chunk of one token, and then another
    ((128, 1), Fold(64, 128)),  # the target is the start
    ((126, 2), Fold(64, 128)),  # the target is the end, and the new history is partly recent and partly new
    ((330, 4), Fold(64, 192, in_place=False)),  # several recent blocks on each side of the target
    ((129, 17), Fold(0, 128)),  # a prompt that folds from no state, before its own tokens
    ((191, 67), Fold(128, 256)),  # a prompt whose first and last chunks are short
]


def edge_workload(padding):
    rows, folds = zip(*EDGE_ROWS, strict=True)
    return DeltaWorkload(rows, padding=padding, folds=folds)


@pytest.mark.parametrize(
    ("spec", "dtype", "padding"),
    [
        pytest.param(DeltaSpec(2, 4, 16, 24, 4), torch.float32, 2),
        pytest.param(kimi_spec(2, 12), torch.float32, 2),
        *(
            pytest.param(spec, dtype, padding, marks=pytest.mark.exhaustive)
            for spec in (DeltaSpec(2, 6, 128, 128, 4), DeltaSpec(3, 3, 12, 20, 3), kimi_spec(2, 128), BOUNDED)
            for dtype, padding in ((torch.float32, 0), (TRITON_HALF, 3))
        ),
    ],
)
def test_triton_matches_the_reference_at_every_edge(spec, dtype, padding):
    compare(spec, make_kernels("triton", dtype), edge_workload(padding))


@pytest.mark.parametrize("build", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize(
    "spec", [SPEC, DeltaSpec(1, 1, 8, 5, conv_width=2), DeltaSpec(1, 3, 128, 128, 4), KIMI, BOUNDED], ids=describe_spec
)
def test_the_c_kernel_matches_the_reference_at_every_edge(spec, build):
    compare(spec, make_kernels(build, torch.bfloat16), edge_workload(2))


def test_launches_have_room_for_every_row_and_chunk():
    rng = np.random.default_rng(0)
    for _ in range(500):
        widths = rng.choice([1, 2, 16, 17, 65, 66, 130, 1000], rng.integers(1, 6)).astype(np.int32)
        chunks = (63 + widths - 1) // 64 + 1  # for rows that start at the end of a page
        padding = int(rng.integers(3))
        shape = BatchShape(int(widths.sum()) + padding, len(widths) + padding, int(widths.max()))
        for known in (widths, None):
            cuts = delta_cuts(shape, known)
            chosen = [np.array([int(width) in cut.widths for width in widths]) for cut in cuts]
            assert (sum(chosen) == 1).all()
            for cut, rows in zip(cuts, chosen, strict=True):
                assert cut.max_rows >= rows.sum() and cut.max_chunks >= chunks[rows].sum()


def writes_between_units(cache, run):
    out = run(cache)
    cache.recent.decays.elements[0, -1] = 0
    return out


def forgets(kind, name):
    """Return a fault that undoes the writes to one plane, and so leaves the output right."""

    def fault(cache, run):
        planes = getattr(cache, kind)
        plane = getattr(planes, name)
        copy = replace(plane, elements=plane.elements.clone())
        return run(replace(cache, **{kind: planes._replace(**{name: copy})}))

    return pytest.param(fault, id=f"forgets_{name}")


@pytest.mark.parametrize(
    "fault",
    [
        writes_between_units,
        *(forgets("state", name) for name in ("matrix", "history")),
        *(forgets("recent", name) for name in ("inputs", "keys", "updates", "decays")),
    ],
)
def test_a_wrong_write_shows_in_bf16s_tolerance(fault):
    class Faulty(DeltaRule):
        def __call__(self, spec, inputs, weights, batch, cache):
            return fault(cache, lambda cache: DeltaRule.__call__(self, spec, inputs, weights, batch, cache))

    kernels = make_kernels("triton", torch.bfloat16)
    for workload in small_workloads(SPEC):
        kernels.use("delta_rule", DeltaRule(kernels.precision))
        assert compare(SPEC, kernels, workload) > 0
        kernels.use("delta_rule", Faulty(kernels.precision))
        with pytest.raises(DisagreementError):
            compare(SPEC, kernels, workload)


@pytest.mark.parametrize("spec", [SPEC, KIMI], ids=describe_spec)
def test_the_reference_reads_and_writes_only_what_a_row_has(spec):
    kernels = make_kernels("torch", torch.float32)
    for workload in (*small_workloads(spec), *list_workloads(spec, CPU_SIZES, kernels.page_size).values()):
        out, *_, blank_elsewhere = make_probe(spec, kernels, workload)()
        out = out[:, :-1]
        real = workload.tokens - workload.padding
        assert out.isfinite().all() and out[:real].any(dim=1).all() and not out[real:].any()
        assert blank_elsewhere


def test_the_floor_of_a_decoding_row_is_about_one_read_of_its_state():
    kernels = make_kernels("triton", torch.bfloat16)
    moved, _ = timings.least_work(DeltaSpec(16, 48, 128, 128, 4), Workload(((kernels.page_size, 1),)), kernels)
    assert moved == pytest.approx(48 * 128 * 128 * 4, rel=0.05)


def test_check_compares_and_times_it(monkeypatch):
    monkeypatch.setattr("splitfire.check.cases.model_specs", lambda subject: [SPEC])
    subject = Subject(torch.device("cpu"), [LLAMA_8B], replace(CPU_SIZES, flush_bytes=1 << 20))
    subject.kernels = make_kernels("torch", torch.float32)
    subject.timer = SimpleNamespace(seconds=lambda probe: len(probe()), rates=lambda *_: Rates(1e9, 1e9, 0))
    compared, rates, timed = Findings(), Findings(), Findings()
    for check, findings in zip(
        (*backends.checks(subject), *timings.checks(subject)), (compared, rates, timed), strict=True
    ):
        check.run(findings)
    assert compared.figures["relative_error"] == 0
    assert len(timed.rows) == 6 and all(row["floor_s"] > 0 for row in timed.rows)


def test_check_tries_both_kinds_of_decay_when_it_is_given_no_model():
    subject = Subject.open("cpu", None)
    subject.kernels = make_kernels("torch", torch.float32)
    found = [spec for spec in model_specs(subject) if isinstance(spec, DeltaSpec)]
    assert [spec.channel_decays for spec in found] == [False, True]
    assert len(set(map(describe_spec, found))) == 2
