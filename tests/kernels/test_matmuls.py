"""The fast matmuls and routers against the float64 reference."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from splitfire.kernels.batch import (
    Routing,
)
from splitfire.kernels.quantized import Coding, QuantizedMatrix
from splitfire.kernels.reference.matmul import decode, planes_of
from splitfire.kernels.specs import MatmulSpec

from support.engines import make_kernels
from support.kernel_cases import BUILDS, CPU_CASES, EXACT, assert_close, each_fast, exact, randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pack(kernels, parts, dtype=None):
    """Joined along their outputs."""
    runs = [run for own in zip(*parts, strict=True) for run in own] if parts[0].dim() == 3 else parts
    return kernels.dense.pack(torch.cat(parts, dim=-2).shape, dtype or kernels.weight_dtype, runs)


@pytest.mark.parametrize(("name", "dtype"), [*CPU_CASES, ("torch", torch.bfloat16)], ids=str)
def test_linear_and_embed(name, dtype):
    kernels = make_kernels(name, dtype)
    for heights, inputs in [([5], 7), ([40, 9, 51], 129), ([700], 1700)]:
        parts = [(torch.randn(height, inputs) / math.sqrt(inputs)).to(dtype) for height in heights]
        packed, weight, outputs = pack(kernels, parts), torch.cat(parts).double(), sum(heights)
        assert packed.dtype == dtype and packed.nbytes == kernels.dense.packed_bytes((outputs, inputs), dtype)
        assert torch.equal(kernels.dense.embed(torch.arange(outputs, dtype=torch.int32), packed).double(), weight)
        for rows in [*range(1, 14), 97, 200]:
            x, bias = torch.randn(rows, inputs + 3)[:, :inputs], torch.randn(outputs) if rows % 2 else None
            expected = EXACT.dense.linear(exact(x), weight, outputs, exact(bias))
            assert_close(kernels.dense.linear(x, packed, outputs, bias), expected, torch.float32)


@pytest.mark.parametrize("name", BUILDS)
def test_a_rows_result_does_not_depend_on_its_batch(name):
    kernels = make_kernels(name, torch.bfloat16)
    packed, x = pack(kernels, [torch.randn(70, 2000)]), torch.randn(100, 2000)
    assert torch.equal(kernels.dense.linear(x[:1], packed, 70), kernels.dense.linear(x, packed, 70)[:1])


@each_fast
@pytest.mark.parametrize(("tokens", "experts", "top_k", "inputs"), [(1, 6, 2, 1600), (70, 3, 3, 40), (37, 9, 1, 7)])
def test_experts(name, dtype, tokens, experts, top_k, inputs):
    kernels = make_kernels(name, dtype)
    parts = [(torch.randn(experts, height, inputs) / math.sqrt(inputs)).to(dtype) for height in (40, 35)]
    packed, weights = pack(kernels, parts), torch.cat(parts, dim=1).double()
    logits = (torch.rand(tokens, experts).argsort(dim=1) / 4).to(kernels.device)  # no ties
    best, chosen = exact(logits).topk(top_k)
    routes = kernels.routing.route(logits, Routing(top_k))
    for rows in (tokens, tokens * top_k):
        x = randn(kernels, rows, inputs)
        each = exact(x).view(tokens, -1, inputs).expand(-1, top_k, -1)
        expected = torch.einsum("tk,tki,tkoi->to", best.softmax(dim=1), each, weights[chosen])
        assert_close(kernels.routing.combine(kernels.experts.linear(x, packed, 75, routes), routes), expected, x.dtype)
    spoilt = kernels.routing.route(logits.fill_(math.nan), Routing(top_k))  # a graph's padding may hold anything
    assert sorted(spoilt.order.tolist()) == list(range(tokens * top_k)) and spoilt.starts[-1] == tokens * top_k


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize(
    "routing", [Routing(3, normalise=False), Routing(1, True, False), Routing(4, True, True, 2.5, 4, 2)]
)
def test_each_way_of_routing(name, routing):
    kernels, logits = make_kernels(name, torch.float32), torch.randn(50, 12) * 2
    bias = torch.randn(12) / 4 if routing.groups > 1 else None
    ours, theirs = (
        kernels.routing.route(logits, routing, bias),
        EXACT.routing.route(exact(logits), routing, exact(bias)),
    )
    assert_close(ours.weights, theirs.weights, torch.float32)
    assert torch.equal(ours.starts, theirs.starts)
    for first, last in itertools.pairwise(ours.starts.tolist()):
        assert set(ours.order[first:last].tolist()) == set(theirs.order[first:last].tolist())


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("codes", ["int4", "int8", "e2m1", "e4m3"])
def test_the_cpu_multiplies_every_coding(build, codes):
    kernels = make_kernels(build, torch.bfloat16)
    reference = make_kernels("torch", torch.bfloat16).quantized
    x = randn(kernels, 9, 200)
    routes = kernels.routing.route(torch.rand(9, 3) + torch.tensor([1, 0.5, 0]), Routing(2))
    scales = ["model", "float32", "e4m3", "e8m0"]
    for kind, group, extras in itertools.product(scales, [8, 128], [False, True]):
        coding = Coding(codes, (1, group), kind, has_zero_points=extras and "int" in codes, has_factors=extras)
        spec = MatmulSpec("quantized", 75, 200, experts=3, coding=coding)
        planes = {name: random_plane(name, *plane) for name, plane in planes_of(spec, torch.bfloat16).items()}
        found = kernels.quantized.linear(x, kernels.quantized.lay_out(spec, planes), routes)
        expected = reference.linear(x.double(), reference.lay_out(spec, planes), routes)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max())
        # A few rows are multiplied in another way than many, which must not change a bit of their results.
        dense = kernels.quantized.lay_out(replace(spec, experts=0), {name: one[:1] for name, one in planes.items()})
        together = kernels.quantized.linear(x, dense, bias=x[0, :75])
        for rows in range(1, 5):
            assert torch.equal(kernels.quantized.linear(x[:rows], dense, bias=x[0, :75]), together[:rows])


def random_plane(name, shape, dtype):
    if name == "words":
        return torch.randint(-(2**31), 2**31, shape, dtype=dtype) & ~0x02010201  # without E4M3's NaN
    if name == "zero_points":
        return torch.randint(256, shape, dtype=dtype)
    return torch.randint(124, 128, shape, dtype=dtype) if dtype == torch.uint8 else torch.rand(shape).to(dtype)


@each_fast
@pytest.mark.parametrize(("bits", "block", "inputs"), [(4, (1, 32), 160), (4, (1, 8), 24), (8, (32, 128), 196)])
def test_quantized_weights(name, dtype, bits, block, inputs):
    kernels, outputs = make_kernels(name, dtype), 75
    codes = torch.randint(256, (3, outputs, inputs * bits // 8), dtype=torch.uint8)
    words = codes.masked_fill_((codes & 127 == 127) & (bits == 8), 1).view(torch.int32)  # but not E4M3's NaN
    kind = dtype if bits == 4 else torch.float32
    scales = (torch.rand(3, -(-outputs // block[0]), -(-inputs // block[1])) / (30 if bits == 4 else 1000)).to(kind)
    coding = Coding("int4", block, "model") if bits == 4 else Coding("e4m3", block, "float32")
    weights = torch.stack(
        [decode(QuantizedMatrix(coding, outputs, *one), torch.float64) for one in zip(words, scales, strict=True)]
    )
    if kernels.quantized.scales_each_output:
        scales = scales.repeat_interleave(block[0], dim=1)[:, :outputs]
        coding = replace(coding, block=(1, block[1]))

    def packed(experts):
        spec = MatmulSpec("quantized", outputs, inputs, 0 if experts == 0 else 3, coding)
        runs = slice(1) if experts == 0 else experts
        return kernels.quantized.lay_out(spec, {"words": words[runs], "scales": scales[runs]})

    x, bias = randn(kernels, 53, inputs + 8)[:, :inputs], randn(kernels, outputs)
    assert_close(kernels.quantized.linear(x, packed(0), bias=bias), exact(x) @ weights[0].T + exact(bias), x.dtype)
    logits = torch.rand(53, 3, device=kernels.device)
    expected = torch.einsum("ti,tkoi->tko", exact(x), weights[logits.cpu().topk(2).indices]).flatten(0, 1)
    assert_close(
        kernels.quantized.linear(x, packed(slice(None)), kernels.routing.route(logits, Routing(2))), expected, x.dtype
    )
