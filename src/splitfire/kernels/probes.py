"""Runs one operation on made-up inputs. Any kernels get the same numbers, so that their results can be compared."""

from dataclasses import replace

import torch
from torch import Tensor

from splitfire.kernels import specs
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import (
    HeadNorm,
)
from splitfire.kernels.probe_delta import delta_probe
from splitfire.kernels.probe_inputs import Probe, ProbeInputs, Workload, written_pages
from splitfire.kernels.probe_matmuls import matmul_probe, routing_probe
from splitfire.kernels.probe_ngrams import ngram_probe
from splitfire.kernels.probe_sparse import compressed_probe, hyper_probe, sparse_mla_probe
from splitfire.kernels.reference.attention import SoftmaxPart
from splitfire.kernels.reference.residuals import MixWeights
from splitfire.sizes import cdiv

_EPS = 1e-5
_CONTROLS = [(0, 1, 0), (1, 1, 0), (0.8, 0.6, 0), (1.5, 0.95, 0.05)]  # temperature, top_p and min_p, row by row


def make_probe(
    spec: specs.Spec, kernels: Kernels, workload: Workload, source: torch.device | None = None, *, timed: bool = False
) -> Probe:
    """Make the inputs for the backend that the kernels now use. Random numbers are drawn on `source`, or the CPU.

    A `timed` probe runs only the operation's main work, and leaves out what is there just to be compared.
    """
    inputs = ProbeInputs(kernels, workload, source or torch.device("cpu"), timed)
    match spec:
        case specs.MatmulSpec():
            return matmul_probe(spec, kernels, inputs)
        case specs.RoutingSpec():
            return routing_probe(spec, kernels, inputs)
        case specs.NormSpec():
            return _norm(spec, kernels, inputs)
        case specs.MixSumsSpec():
            return _mix_sums(spec, kernels, inputs)
        case specs.ActivationSpec():
            return _activation(spec, kernels, inputs)
        case specs.RopeSpec():
            return _rope(spec, kernels, inputs)
        case specs.AttentionSpec():
            return _attention(spec, kernels, inputs)
        case specs.SparseMlaSpec():
            return sparse_mla_probe(spec, kernels, inputs)
        case specs.CompressedSpec():
            return compressed_probe(spec, kernels, inputs)
        case specs.HyperSpec():
            return hyper_probe(spec, kernels, inputs)
        case specs.MlaSpec(has_other_keys=True):
            return _mla_with_other_keys(spec, kernels, inputs)
        case specs.MlaSpec():
            return _mla(spec, kernels, inputs)
        case specs.DeltaSpec():
            return delta_probe(spec, kernels, inputs)
        case specs.NgramSpec():
            return ngram_probe(spec, kernels, inputs)
        case specs.SampleSpec():
            return _sample(spec, kernels, inputs)
        case specs.MaskSpec():
            return _mask(spec, kernels, inputs)


def _norm(spec: specs.NormSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    residual = inputs.rows(spec.size)
    update = inputs.rows(spec.size)
    weight = inputs.normal(spec.size)
    if inputs.timed:
        return lambda: [kernels.rms_norm(residual, update, weight, _EPS, 0.5)]
    exact_weight = weight.to(kernels.exact_dtype)
    return lambda: [
        kernels.rms_norm(residual, None, weight, _EPS),
        kernels.rms_norm(residual, None, exact_weight, _EPS),
        kernels.rms_norm(residual, update, weight, _EPS, 0.5),
        residual,
    ]


def _mix_sums(spec: specs.MixSumsSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    sums = inputs.rows(spec.sums, spec.size, scale=3)
    update = inputs.rows(spec.size)
    weights = MixWeights(*(inputs.normal(spec.size, scale=scale) for scale in (1, spec.size**-0.5, 1)))
    if inputs.timed:
        return lambda: [kernels.mix_sums(sums, update, weights, _EPS)]
    return lambda: [
        kernels.mix_sums(sums[:, :1], None, weights, _EPS),
        kernels.mix_sums(sums[:, :2], None, weights, _EPS),
        kernels.mix_sums(sums, update, weights, _EPS),
        sums,
    ]


def _activation(spec: specs.ActivationSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    gate_up = inputs.rows(2 * spec.size)
    if spec.activation.limit:  # every other row reaches the limit, and the rest show the curve near zero
        gate_up[::2] = inputs.rows(2 * spec.size, scale=2 * spec.activation.limit)[::2]
    return lambda: [kernels.silu_mul(gate_up, spec.activation)]


def _rope(spec: specs.RopeSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    plain = _rope_call(spec, kernels, inputs, kernels.activation_dtype, other_columns=0)
    if inputs.timed:
        return plain
    # The spec does not tell whether a layer's norm weights are exact, whether `qkv` is part of a wider tensor, or
    # whether rope has offsets.
    sliced = _rope_call(spec, kernels, inputs, kernels.exact_dtype, other_columns=spec.head_size)
    return lambda: [*plain(), *sliced()]


def _rope_call(
    spec: specs.RopeSpec, kernels: Kernels, inputs: ProbeInputs, norm_dtype: torch.dtype, other_columns: int
) -> Probe:
    batch, pages = inputs.batch()
    cache = inputs.empty_cache(pages, spec.kv_heads, spec.head_size)
    columns = (spec.heads + 2 * spec.kv_heads) * spec.head_size
    # Heads of unit scale would look the same with a norm as without one.
    qkv = inputs.rows(columns + other_columns, scale=2)[:, :columns]
    cos_sin = spec.nope_scaling or inputs.cos_sin(2 * spec.pairs or spec.head_size)
    norm = None
    if spec.normed:
        query_weight = inputs.normal(spec.head_size, dtype=norm_dtype)
        key_weight = inputs.normal(spec.head_size, dtype=norm_dtype)
        norm = HeadNorm(query_weight, key_weight, _EPS, spec.norms_values)
    if other_columns:
        batch = replace(batch, rope_offsets=-(batch.positions // 2))
    written = written_pages(cache, pages)
    return lambda: [kernels.rope_and_cache(qkv, batch, cache, cos_sin, norm, pair_gap=spec.pair_gap), *written]


def _attention(spec: specs.AttentionSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    batch, pages = inputs.batch(spec)
    cache = inputs.empty_cache(pages, spec.kv_heads, spec.head_size)
    inputs.fill(cache, batch, spec)
    # Large queries give each head a few keys that matter, so that a key which is wrongly seen or missed shows. The
    # highest scores also come near enough to any cap for it to show.
    scale = max(3, spec.cap / 4)
    q = inputs.rows((spec.heads + 2 * spec.kv_heads) * spec.head_size, scale=scale)[:, : spec.heads * spec.head_size]
    sinks = inputs.normal(spec.heads, scale=scale, dtype=kernels.exact_dtype) if spec.sinks else None
    # Layers of one spec may have different page tables, so the plan is made with a table that leads nowhere.
    planned = replace(batch, page_table=torch.full_like(batch.page_table, pages - 1))
    batch = replace(batch, plans={spec: kernels.attention.prepare(spec, planned)})
    return lambda: [kernels.attention(spec, q, batch, cache, spec.head_size**-0.5, sinks)]


def _mla(spec: specs.MlaSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    batch, pages = inputs.batch()
    width = spec.latent + spec.rope
    cache = inputs.empty_cache(pages, 1, width, spec.latent)
    inputs.fill(cache, batch)
    q = inputs.rows(spec.heads, spec.nope + spec.rope, scale=2)
    up = inputs.normal(spec.heads, spec.nope + spec.value, spec.latent, scale=spec.latent**-0.5)
    scale = (spec.nope + spec.rope) ** -0.5
    latents = inputs.rows(width)
    cos_sin = inputs.cos_sin(spec.rope)
    weight = inputs.normal(spec.latent)
    batch = replace(batch, plans={spec: kernels.mla.prepare(spec, batch)})
    if inputs.timed:
        return lambda: [kernels.mla(spec, q, up, batch, cache, scale)]

    def run() -> list[Tensor]:
        # Attention comes first, so that it reads the same KV whichever way a backend rounds what it writes.
        out = kernels.mla(spec, q, up, batch, cache, scale)
        kernels.mla.rope_and_cache(q[..., spec.nope :], latents, batch, cache, cos_sin, weight, _EPS)
        return [out.flatten(1), q.flatten(1), *written_pages(cache, pages)]

    return run


def _mla_with_other_keys(spec: specs.MlaSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    batch, pages = inputs.batch()
    width = spec.latent + spec.rope
    cache = inputs.empty_cache(pages, 1, width, spec.latent)
    inputs.fill(cache, batch)
    absorbed = inputs.rows(spec.heads, spec.latent, scale=2)
    rotated = inputs.rows(spec.heads, width, scale=2)[..., spec.latent :]
    exact = kernels.exact_dtype
    # The other keys weigh about as much as a few hundred in the pages.
    others = SoftmaxPart(inputs.rows(spec.heads, spec.latent).to(exact), inputs.rows(spec.heads).to(exact) + 7)
    batch = replace(batch, plans={spec: kernels.mla.prepare(spec, replace(batch, pasts=None))})
    return lambda: [kernels.mla.mix(spec, absorbed, rotated, batch, cache, width**-0.5, others).flatten(1)]


def _sample(spec: specs.SampleSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    rows = inputs.workload.tokens
    logits = inputs.normal(rows, spec.vocab_size, scale=3, dtype=kernels.exact_dtype)
    settings = [_CONTROLS[row % len(_CONTROLS)] for row in range(rows)]
    controls = torch.tensor(settings, dtype=torch.float32, device=kernels.device)
    seeds = inputs.words(rows, 2).contiguous()
    positions = torch.arange(rows, dtype=torch.int32, device=kernels.device) * 1000
    return lambda: [kernels.sample(logits, controls, seeds, positions)]


def _mask(spec: specs.MaskSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    count = inputs.workload.tokens
    logits = inputs.normal(count + 1, spec.vocab_size, dtype=kernels.exact_dtype)
    rows = torch.arange(count, 0, -1, dtype=torch.int32, device=kernels.device)  # the first row has no mask
    bits = inputs.words(count, cdiv(spec.vocab_size, 32)).contiguous()

    def run() -> list[Tensor]:
        kernels.mask(logits, rows, bits)
        return [logits]

    return run
