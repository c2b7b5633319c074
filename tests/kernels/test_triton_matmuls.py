"""The Triton matmul in every coding, with every tile, against float64."""

import dataclasses
import math

import pytest
import torch

from splitfire.kernels.batch import Routing
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.matmul import decode
from splitfire.kernels.specs import MatmulSpec
from splitfire.kernels.verify import compare

from support.codings import CODINGS, by_experts, random_matrix
from support.engines import HAS_GPU, TRITON_HALF, make_kernels
from support.kernel_cases import assert_close, exact, randn
from support.spread import exhaustive_only

DTYPES = [TRITON_HALF, exhaustive_only(torch.float32)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels_with(dtype=TRITON_HALF, *, fp8_cores=False, processors=4):
    kernels = make_kernels("triton", dtype)
    if fp8_cores and HAS_GPU and not kernels.quantized.has_fp8_cores:
        pytest.skip("this GPU has no FP8 tensor cores")
    kernels.quantized.has_fp8_cores = fp8_cores
    kernels.card.processors = processors
    return kernels


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CODINGS)
def test_each_coding_dense_and_by_experts(name, dtype):
    """The first matrix has its inputs split. The rows of the second are not whole runs of words."""
    kernels = kernels_with(dtype)
    matrix, weights = random_matrix(kernels.quantized, MatmulSpec("quantized", 75, 1120, coding=CODINGS[name]))
    x, bias = randn(kernels, 5, 1128)[:, :1120], randn(kernels, 75)
    assert_close(kernels.quantized.linear(x, matrix, bias=bias), exact(x) @ weights[0].T + exact(bias), dtype)

    matrix, weights = random_matrix(kernels.quantized, MatmulSpec("quantized", 130, 200, 3, CODINGS[name]))
    x, bias, logits = randn(kernels, 19, 200), randn(kernels, 3, 130), torch.rand(19, 3, device=kernels.device)
    actual = kernels.quantized.linear(x, matrix, kernels.routing.route(logits, Routing(2)), bias)
    assert_close(actual, by_experts(x, weights, logits, 2, exact(bias)), dtype)


@pytest.mark.parametrize("dtype", [TRITON_HALF, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["int4", "int8 with zero points", "mxfp4", "fp8 weights only"])
def test_every_code_decodes_exactly_in_every_place(name, dtype):
    """Float32 decodes with BF16's constants, which the interpreter cannot otherwise try."""
    kernels = kernels_with(dtype)
    spec = MatmulSpec("quantized", 256, 32, coding=CODINGS[name])
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(4 * spec.coding.bits)).to(torch.uint8)
    codes.masked_fill_((codes & 127 == 127) & (spec.coding.codes == "e4m3"), 0)
    groups = math.ceil(32 / spec.coding.block[1])
    kind = {"model": dtype, "e8m0": torch.uint8, "float32": torch.float32}[spec.coding.scales]
    tensors = {
        "words": codes.view(torch.int32),
        "scales": torch.full((256, groups), 128 if name == "mxfp4" else 2).to(kind),
    }
    if spec.coding.has_zero_points:
        tensors["zero_points"] = torch.randperm(256).to(torch.uint8)[:, None]
    expected = decode(QuantizedMatrix(spec.coding, 256, **tensors), torch.float64)
    matrix = kernels.quantized.lay_out(spec, {name: [tensor] for name, tensor in tensors.items()})
    identity = torch.eye(32, dtype=dtype, device=kernels.device)
    assert torch.equal(exact(kernels.quantized.linear(identity, matrix)), expected.T)


@pytest.mark.parametrize("name", ["int4 with zero points", "nvfp4"])
@pytest.mark.parametrize("rows", [64, 1100])
def test_the_larger_tiles(name, rows):
    """The second has more blocks of rows than run together, and not a multiple of those."""
    kernels = kernels_with()
    matrix, weights = random_matrix(kernels.quantized, MatmulSpec("quantized", 260, 128, coding=CODINGS[name]))
    x = randn(kernels, rows, 128)
    assert_close(kernels.quantized.linear(x, matrix), exact(x) @ weights[0].T, x.dtype)


@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_one_busy_expert_among_idle_ones(tokens):
    kernels = kernels_with()
    weights = randn(kernels, 9, 40, 72) / 8
    x, logits = randn(kernels, tokens, 72), torch.rand(tokens, 9, device=kernels.device)
    logits[:, 7] += 1
    logits[:, [0, 3, 8]] -= 1
    actual = kernels.experts.linear(x, weights, 40, kernels.routing.route(logits, Routing(2)))
    assert_close(actual, by_experts(x, exact(weights), logits, 2), x.dtype)


@pytest.mark.parametrize("processors", [1, 132])
@pytest.mark.parametrize("top_k", [1, 3])
def test_padding_and_other_ranks_choices_add_nothing(top_k, processors, monkeypatch):
    """With many processors the inputs are split. A single choice's result may be used without `combine`."""
    kernels = kernels_with(processors=processors)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(math.nan))
    weights = randn(kernels, 7, 24, 256) / 16
    x, logits = randn(kernels, 12, 256), torch.rand(12, 7, device=kernels.device)
    is_real = torch.tensor([1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1], dtype=torch.bool)
    best, chosen = exact(logits).topk(top_k)
    counted = is_real[:, None] & (chosen >= 2) & (chosen < 5)
    each = by_experts(x, exact(weights), logits, top_k).view(12, top_k, 24) * counted[..., None]
    x[~is_real], logits[~is_real] = math.nan, math.nan

    routes = kernels.routing.route(logits, Routing(top_k), real_tokens=torch.tensor([3, 0, 4], device=kernels.device))
    routes = dataclasses.replace(routes, starts=routes.starts[2:6])
    results = kernels.experts.linear(x, weights[2:5], 24, routes)
    assert_close(kernels.routing.combine(results, routes), torch.einsum("tk,tko->to", best.softmax(1), each), x.dtype)
    if top_k == 1:
        assert_close(results, each[:, 0], x.dtype)


@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 sharded", "fp8 channels"])
@pytest.mark.parametrize("tokens", [3, 90])
def test_fp8_cores_multiply_each_rows_own_rounding(name, tokens):
    kernels = kernels_with(fp8_cores=True)
    spec = MatmulSpec("quantized", 140, 288, 2, CODINGS[name])
    matrix, weights = random_matrix(kernels.quantized, spec)
    # These rows are exact in FP8, each with another scale, so the results show no more than the usual rounding.
    codes = (100 * torch.randn(tokens, 288)).clamp(-400, 400).to(torch.float8_e4m3fn).float()
    codes[:, -1] = 448
    sizes = 2.0 ** torch.randint(-9, -6, (tokens, 1))
    x = (codes * sizes).to(kernels.device, TRITON_HALF)
    x[0], x[1] = math.inf, 0
    bias, logits = randn(kernels, 2, 140), torch.rand(tokens, 2, device=kernels.device)
    actual = kernels.quantized.linear(x, matrix, kernels.routing.route(logits, Routing(2)), bias)
    assert_close(actual[2:], by_experts(x, weights, logits, 2, exact(bias))[2:], x.dtype)
    assert kernels.quantized.input_rounding(spec) > 0
    assert kernels.quantized.input_rounding(dataclasses.replace(spec, coding=CODINGS["fp8 weights only"])) == 0


@pytest.mark.parametrize(("tokens", "experts", "processors"), [(40, 0, 132), (140, 0, 4), (3, 3, 132), (100, 3, 4)])
def test_each_tile_for_lossless_weights(tokens, experts, processors):
    """With many processors the inputs are split. The probe's weights have an outlier in every output."""
    spec = MatmulSpec("lossless", 140, 520, experts, biased=bool(experts))
    compare(spec, kernels_with(processors=processors), Workload(((0, tokens),)))
