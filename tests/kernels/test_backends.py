"""Each operation gets a backend. A broken backend is replaced, which costs speed but never changes a token."""

import logging
import math
from dataclasses import replace

import pytest
import torch

from splitfire.kernels import specs
from splitfire.kernels.backend import UnavailableError
from splitfire.kernels.batch import LayerCache, NopeScaling, Routing
from splitfire.kernels.cpu import backends as native
from splitfire.kernels.cpu import matmuls
from splitfire.kernels.cpu.recorder import Recorder
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.quantized import Coding
from splitfire.kernels.reference.attention import PagedAttention
from splitfire.kernels.reference.rowwise import AddRmsNorm
from splitfire.kernels.verify import DisagreementError, choose_backends, compare, small_workloads
from splitfire.protocol.layout import Layout

from support.engines import TRITON_HALF, make_engine, make_kernels
from support.logits import assert_matches_transformers, every_logprob, on_ranks

ATTENTION = specs.AttentionSpec(heads=4, kv_heads=1, head_size=16)
MLA = specs.MlaSpec(heads=2, latent=32, rope=8, nope=16, value=16)
NORM = specs.NormSpec(72)
SPECS = [
    specs.MatmulSpec("dense", 4096, 4096),
    specs.MatmulSpec("experts", 4096, 4096, experts=64),
    specs.MatmulSpec("quantized", 4096, 4096, coding=Coding("int4", (1, 32), "model")),
    specs.MatmulSpec("quantized", 4096, 4096, experts=64, coding=Coding("e4m3", (1, 128), "float32")),
    specs.MatmulSpec("lossless", 4096, 4096),
    specs.RoutingSpec(Routing(4, sigmoid=True, scale=2.5, groups=4, top_groups=2), 16, 40, biased=True),
    NORM,
    specs.ActivationSpec(100),
    specs.RopeSpec(4, 2, 16, normed=True),
    specs.RopeSpec(4, 2, 16, nope_scaling=NopeScaling(0.1, 32)),
    ATTENTION,
    MLA,
    specs.SparseMlaSpec(2, 32, 8, 16, 16, indexer=specs.IndexerSpec(16, 2, 16, 8)),
    specs.CompressedSpec(heads=2, size=32, rope=8, window=16),
    specs.HyperSpec(streams=2, size=32, norm_eps=1e-6, eps=1e-6, iterations=3),
    specs.NgramSpec(longest=3, heads=2, head_size=32, hidden_size=32),
    specs.MixSumsSpec(sums=3, size=32),
    specs.DeltaSpec(key_heads=1, value_heads=1, key_size=16, value_size=8, conv_width=4),
    specs.SampleSpec(5000),
    specs.MaskSpec(5000),
]


@pytest.mark.parametrize(
    ("name", "dtype", "left_to_torch"),
    [
        (
            "native",
            torch.bfloat16,
            {"mla", "sparse_mla", "compressed_attention", "hyper", "ngrams", "mix_sums", "mask"},
        ),
        ("triton", TRITON_HALF, {"dense"}),
    ],
)
def test_every_fast_backend_passes_its_comparison(name, dtype, left_to_torch, monkeypatch):
    monkeypatch.setattr("splitfire.kernels.verify._SMALL_SIDE", 128)  # the interpreter is slow
    kernels = make_kernels(name, dtype)
    chosen = choose_backends(kernels, SPECS)
    assert chosen.keys() == kernels.candidates.keys()
    assert {operation for operation, backend in chosen.items() if backend == "torch"} == left_to_torch


class Wrong(AddRmsNorm):
    name = "wrong"

    def __call__(self, residual, update, weight, eps, scale=1):
        return super().__call__(residual, update, weight, eps)


class Crashing(AddRmsNorm):
    name = "crashing"

    def __call__(self, *given):
        raise RuntimeError("no kernel image for this device")


class Missing(AddRmsNorm):
    name = "missing"

    def activate(self, needed):
        raise UnavailableError("its wheel is not installed")


def test_backends_that_are_missing_fail_or_disagree_give_way_to_the_next(caplog):
    kernels = make_kernels("native", torch.bfloat16)
    for backend in (Wrong, Crashing, Missing):
        kernels.offer(rms_norm=backend(kernels.precision))
    assert choose_backends(kernels, [NORM]) == {"rms_norm": "native"}
    assert isinstance(kernels.rms_norm, native.NativeRmsNorm)
    crashed, disagreed = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert "crashing backend for rms_norm" in crashed and "no kernel image" in crashed
    assert "wrong backend for rms_norm" in disagreed and "differs from the reference" in disagreed


def blind_to_the_newest_key(batch, cache):
    return replace(batch, positions=(batch.positions - 1).clamp(min=0)), cache


def with_one_page_wrong(batch, cache):
    table = batch.page_table.clone()
    table[0, 0] = table[0, 1]
    return replace(batch, page_table=table), cache


def with_keys_for_values(batch, cache):
    return batch, LayerCache(cache.keys, cache.keys)


@pytest.mark.parametrize("fault", [blind_to_the_newest_key, with_one_page_wrong, with_keys_for_values])
def test_small_faults_of_attention_show_in_bf16s_tolerance(fault):
    class Faulty(PagedAttention):
        def __call__(self, spec, q, batch, cache, *scoring):
            return super().__call__(spec, q, *fault(batch, cache), *scoring)

    kernels = make_kernels("triton", torch.bfloat16)
    spec = specs.AttentionSpec(heads=32, kv_heads=8, head_size=128)
    workload = small_workloads(spec)[0]
    kernels.use("attention", PagedAttention(kernels.precision))
    assert compare(spec, kernels, workload) > 0
    kernels.use("attention", Faulty(kernels.precision))
    with pytest.raises(DisagreementError):
        compare(spec, kernels, workload)


def spoil(monkeypatch, backend, method):
    """Make a native backend return zeros."""
    run = getattr(backend, method)
    monkeypatch.setattr(backend, method, lambda *given, **options: run(*given, **options).zero_())


@pytest.mark.parametrize(
    ("operation", "backend", "method"),
    [
        ("dense", matmuls.NativeDense, "linear"),  # whose weights lie otherwise than the reference's
        ("attention", native.NativeAttention, "__call__"),
        ("sample", native.NativeSample, "__call__"),
    ],
)
def test_an_engine_with_a_broken_backend_still_matches_transformers(tiny, monkeypatch, operation, backend, method):
    expected, _ = every_logprob(make_engine(tiny, make_kernels("native", torch.float32)))
    spoil(monkeypatch, backend, method)
    engine = make_engine(tiny, make_kernels("native", torch.float32), verifies=True)
    tokens, logprobs = every_logprob(engine)
    assert {name for name, used in engine.loaded[0].backends.items() if used == "torch"} == {operation, "mask"}
    assert tokens == expected
    assert_matches_transformers(tiny, tokens, logprobs, 2e-4)


def test_a_backend_that_fails_on_one_rank_is_used_by_none(tiny, monkeypatch):
    kernels = make_kernels("native", torch.float32)
    leaders, calls, run = kernels.silu_mul, [], native.NativeSiluMul.__call__

    def silu_mul(backend, *given):
        calls.append(backend)
        return run(backend, *given) * (backend is leaders)

    monkeypatch.setattr(native.NativeSiluMul, "__call__", silu_mul)
    assert_matches_transformers(tiny, *on_ranks(tiny, Layout(tp=2), kernels), 2e-4)
    assert kernels.silu_mul.name == "torch" and len(calls) == 2


def documented_varlen_attn(out, q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    """What torch's documentation says that it computes. Its own function checks the arguments, on shapes alone."""
    from torch.nn.attention.varlen import varlen_attn_out

    def on_meta(value):
        return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value

    given = out, q, k, v, cu_seq_q, cu_seq_k, max_q, max_k
    varlen_attn_out(*map(on_meta, given), **{name: on_meta(value) for name, value in options.items()})
    lengths, table = options["seqused_k"], options["block_table"]
    assert {cu_seq_q.dtype, lengths.dtype, table.dtype} == {torch.int32} and options["window_size"] == (-1, 0)
    assert cu_seq_q.diff().max() <= max_q and lengths.max() <= max_k and cu_seq_q[-1] == len(q)
    for first, last, length, pages in zip(cu_seq_q, cu_seq_q[1:], lengths, table, strict=False):
        keys, values = (part[pages].flatten(0, 1)[:length].transpose(0, 1).float() for part in (k, v))
        causal = torch.ones(last - first, length, dtype=torch.bool, device=q.device).tril(length - (last - first))
        out[first:last] = torch.nn.functional.scaled_dot_product_attention(
            q[first:last].transpose(0, 1).float(), keys, values, causal, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions have no paged varlen_attn")
def test_prompts_go_to_varlen_attn_where_it_loads(monkeypatch):
    kernels, calls = make_kernels("triton", TRITON_HALF), []

    def varlen_attn(*given, **options):
        calls.append(len(given[1]))
        documented_varlen_attn(*given, **options)

    monkeypatch.setattr("splitfire.kernels.gpu.varlen.load_varlen_attn", lambda device: varlen_attn)
    assert choose_backends(kernels, [ATTENTION]) == {"attention": "varlen_attn"}
    calls.clear()
    compare(ATTENTION, kernels, Workload(((70, 1), (9, 3), (100, 30), (0, 2), (0, 65))))
    assert calls == [30 + 2 + 65]


@pytest.mark.parametrize(("name", "dtype"), [("torch", torch.float32), ("triton", TRITON_HALF)])
@pytest.mark.parametrize("spec", [ATTENTION, MLA], ids=["gqa", "mla"])
def test_padding_tokens_attend_to_nothing(name, dtype, spec):
    out = make_probe(spec, make_kernels(name, dtype), Workload(((70, 1), (5, 2)), padding=5))()[0]
    assert out[:3].any(dim=1).all() and not out[3:].any()


@pytest.mark.parametrize("fp8_kv", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize("name", ["torch", "native", "triton"])
@pytest.mark.parametrize("spec", [ATTENTION, MLA], ids=["gqa", "mla"])
def test_a_batch_of_nothing_but_padding_gives_zeros(name, spec, fp8_kv, monkeypatch):
    def without_rows(inputs, spec=None, with_rows=ProbeInputs.batch):
        batch, pages = with_rows(inputs, spec)
        for tensor, value in ((batch.row_starts, 0), (batch.shared_groups, -1), (batch.shared_pages, 0)):
            tensor.fill_(value)
        return batch, pages

    monkeypatch.setattr(ProbeInputs, "batch", without_rows)
    monkeypatch.setattr(Recorder, "empty", lambda _, *shape: torch.full(shape, math.nan))
    workload = Workload(((70, 1), (0, 17)), shared_pages=1, padding=1)
    assert not make_probe(spec, make_kernels(name, TRITON_HALF, fp8_kv), workload)()[0].any()


def test_padding_tokens_go_to_no_expert():
    kernels = make_kernels("triton", torch.float32)
    logits = torch.randn(16, 8, device=kernels.device)
    logits[9:] = math.nan
    routes = kernels.routing.route(logits, Routing(2), real_tokens=torch.tensor([9], device=kernels.device))
    assert sorted(routes.order[: routes.starts[-1]].tolist()) == list(range(18))
    x, weights = torch.randn(16, 8, device=kernels.device), torch.randn(8, 4, 8, device=kernels.device)
    results = kernels.routing.combine(kernels.experts.linear(x, weights, 4, routes), routes)
    assert results[:9].all() and not results[9:].any()
