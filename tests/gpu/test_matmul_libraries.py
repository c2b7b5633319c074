"""The calls to torch's and `humming-kernels`' matmuls, as far as they can run without a GPU."""

import dataclasses
from functools import partial

import pytest
import torch

from splitfire.kernels.backend import UnavailableError
from splitfire.kernels.batch import Routing
from splitfire.kernels.quantized import Coding
from splitfire.kernels.specs import MatmulSpec
from splitfire.kernels.verify import DisagreementError

from support import fake_hopper
from support.codings import CODINGS, by_experts, random_matrix
from support.engines import HAS_GPU, make_kernels
from support.kernel_cases import exact, randn
from support.spread import exhaustive_only

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="these tests stand in for a GPU")

from splitfire.kernels.gpu import humming, humming_matrix, torch_matmuls, trials  # noqa: E402

PER_TENSOR = Coding("e4m3", (128, 128), "float32", fp8_inputs=True, constant_along_inputs=True)


def convert_float(values, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own rounding to FP8 loses the carry into the exponent."""
    if not target.is_fp8e4nv():
        return convert(values, source, target, rounding)
    return torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


@pytest.fixture
def kernels(monkeypatch):
    """BF16 kernels on a pretended H200, where the libraries also take small matrices."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch_matmuls, "_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch_matmuls, "_cuda_version", lambda: (13, 0))
    monkeypatch.setattr(torch_matmuls, "_LEAST_EXPERT_SIDE", 64)
    monkeypatch.setattr(torch_matmuls, "_LEAST_ROWS", 9)
    monkeypatch.setattr(torch_matmuls, "_LEAST_EXPERT_ROWS", 4)
    monkeypatch.setattr(torch_matmuls, "SCRATCH_BYTES", 12_000)  # several chunks
    monkeypatch.setattr(humming, "_LEAST_OUTPUTS", 128)
    monkeypatch.setattr(humming, "_LEAST_EXPERT_OUTPUTS", 128)
    monkeypatch.setattr(humming_matrix, "_ROW_COUNTS", [8, 128, 4096])
    monkeypatch.setattr(humming_matrix, "_TRANSFORMED_BYTES", 70_000)
    monkeypatch.setattr(trials, "_TOKENS", 11)
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    kernels = make_kernels("triton", torch.bfloat16)
    for backend in kernels.candidates["quantized"]:
        backend.has_fp8_cores = True
    return kernels


def backend_named(kernels, operation, name):
    return next(backend for backend in kernels.candidates[operation] if backend.name == name)


def assert_near(actual, expected, input_rounding=0.0):
    assert actual.dtype == torch.bfloat16
    assert (exact(actual) - expected).abs().max() < (0.02 + input_rounding) * expected.abs().max()


def on_meta(function, *arguments, **options):
    """Run torch's own checks of a CUDA call's shapes, strides and dtypes."""
    empty = (torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device="meta") for one in arguments)
    return function(*empty, **options)


def scaled_mm(a, b, a_scales, b_scales, out_dtype, real=torch._scaled_mm):
    out = on_meta(real, a, b, a_scales, b_scales, out_dtype=out_dtype)
    if a_scales.shape[1] == 1:
        return real(a, b, a_scales, b_scales, out_dtype=out_dtype)
    # A CPU has no block scales. These are the strides by which CUDA recognises them, and the sizes that cuBLAS needs.
    assert a_scales.stride() == (1, len(a)) and b_scales.stride() == (1, len(b_scales))
    assert len(a) % 4 == 0 and len(b_scales) % 4 == 0
    each = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
    return ((a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * each)).to(out.dtype)


def scaled_grouped_mm(a, b, a_scales, b_scales, ends, out_dtype, real=torch._scaled_grouped_mm):
    out = on_meta(real, a, b, a_scales, b_scales, ends, out_dtype=out_dtype)
    assert ends[-1] == len(a)
    experts = torch.searchsorted(ends, torch.arange(len(a)), right=True)
    return (torch.einsum("ri,rio->ro", a.float(), b.float()[experts]) * a_scales[:, None] * b_scales[experts]).to(
        out.dtype
    )


def test_grouped_mm_takes_large_steps_in_chunks_and_leaves_the_rest(kernels, monkeypatch):
    backend = backend_named(kernels, "experts", "grouped_mm")
    weights = randn(kernels, 5, 80, 64) / 8
    packed = backend.pack(weights.shape, torch.bfloat16, weights)
    monkeypatch.setattr(backend, "_multiply", lambda *_: "triton")
    x, logits = randn(kernels, 50, 64), torch.rand(50, 5)
    logits[:, 2] = -1
    routes = kernels.routing.route(logits, Routing(2))
    for rows in (x, x.repeat_interleave(2, dim=0)):
        assert_near(backend.linear(rows, packed, 80, routes), by_experts(x, exact(weights), logits, 2))
    assert backend.linear(x, packed, 80, dataclasses.replace(routes, partial=True)) == "triton"
    assert backend.linear(x, packed, 80, routes, randn(kernels, 5, 80)) == "triton"
    assert backend.linear(x[:2], packed, 80, kernels.routing.route(logits[:2], Routing(2))) == "triton"


@pytest.mark.parametrize(
    ("coding", "experts"),
    [
        (CODINGS["fp8 blocks"], 0),
        (CODINGS["fp8 channels"], 0),
        (PER_TENSOR, 0),
        (CODINGS["fp8 channels"], 3),
        (PER_TENSOR, 3),
    ],
)
def test_scaled_mm_gets_each_kind_of_scale_as_it_wants_it(kernels, monkeypatch, coding, experts):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    backend = backend_named(kernels, "quantized", "scaled_mm")
    spec = MatmulSpec("quantized", 208, 512, experts, coding)
    backend.activate([spec])
    matrix, weights = random_matrix(backend, spec)
    monkeypatch.setattr(backend, "_multiply", lambda *_: "triton")
    x, logits, bias = randn(kernels, 13, 512), torch.rand(13, 3), randn(kernels, 208)
    if experts:
        actual = backend.linear(x, matrix, kernels.routing.route(logits, Routing(2)))
        assert_near(actual, by_experts(x, weights, logits, 2), 2**-4)
    else:
        assert_near(backend.linear(x, matrix, bias=bias), exact(x) @ weights[0].T + exact(bias), 2**-4)
        assert backend.linear(x[:8], matrix) == "triton"


def refuse(*arguments, **options):
    raise RuntimeError("no kernel for this shape")


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (refuse, RuntimeError),
        (lambda a, b, *rest, **options: 1.3 * scaled_mm(a, b, *rest, **options), DisagreementError),
    ],
)
def test_a_shape_that_a_library_refuses_or_gets_wrong_goes_to_triton(kernels, monkeypatch, caplog, fault, error):
    monkeypatch.setattr(torch, "_scaled_mm", fault)
    backend = backend_named(kernels, "quantized", "scaled_mm")
    spec = MatmulSpec("quantized", 128, 512, coding=CODINGS["fp8 blocks"])
    for _ in range(2):
        assert not isinstance(random_matrix(backend, spec)[0], torch_matmuls.ScaledMatrix)
    assert caplog.text.count("failed for 128 x 512 weights") == 1
    with pytest.raises(error):  # so that `splitfire check` reports it
        backend.activate([spec])


def test_no_library_is_used_without_a_gpu():
    kernels = make_kernels("triton", torch.bfloat16)
    for spec in (MatmulSpec("experts", 256, 256, 4), MatmulSpec("quantized", 256, 256, 4, CODINGS["fp8 blocks"])):
        *libraries, triton, _ = kernels.candidates[spec.operation]
        assert libraries and kernels.backend(spec.operation) is triton
        for backend in libraries:
            with pytest.raises(UnavailableError):
                backend.activate([spec])


@pytest.fixture
def with_humming(kernels, monkeypatch):
    """Give a function from a spec to the backend, in which the library's launcher is replaced."""
    fake_hopper.pretend_h200(monkeypatch)
    from humming.ops import gemm

    def backend_for(spec):
        monkeypatch.setattr(gemm, "_prepare_kernels_op", lambda inputs, *configs: configs)
        monkeypatch.setattr(gemm, "launch_kernel", partial(fake_hopper.launch_kernel, spec))
        return backend_named(kernels, "quantized", "humming")

    return backend_for


@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("int4", 5),
        ("int4 with zero points", 0),
        ("mxfp4", 5),
        ("nvfp4", 5),
        ("fp8 blocks", 5),
        exhaustive_only("int4 with zero points", 5),
        exhaustive_only("int8", 0),
        exhaustive_only("int8 with zero points", 5),
        exhaustive_only("nvfp4", 0),
        exhaustive_only("fp8 blocks", 0),
    ],
)
def test_humming_gets_each_coding_in_its_layout_within_the_planned_memory(kernels, with_humming, name, experts):
    spec = MatmulSpec("quantized", 256, 256, experts, CODINGS[name], biased=name == "mxfp4")
    backend = with_humming(spec)
    backend._trials.require(spec)
    matrix, weights = random_matrix(backend, spec)
    assert isinstance(matrix, humming_matrix.HummingMatrix)
    tensors = matrix.words, matrix.scales, matrix.zero_points, matrix.factors
    assert sum(one.untyped_storage().nbytes() for one in tensors if one is not None) == backend.matrix_bytes(spec)
    x, rounding = randn(kernels, 20, 256), backend.input_rounding(spec)
    if not experts:
        bias = randn(kernels, 256)
        assert_near(backend.linear(x, matrix, bias=bias), exact(x) @ weights[0].T + exact(bias), rounding)
        return

    # This rank has five of seven experts, and the last tokens are padding.
    logits, bias = torch.rand(20, 7), randn(kernels, 5, 256) if spec.biased else None
    routes = kernels.routing.route(logits, Routing(3), real_tokens=torch.tensor([17]))
    routes = dataclasses.replace(routes, starts=routes.starts[1:7])
    every = torch.nn.functional.pad(weights, (0, 0, 0, 0, 1, 1))
    biases = 0 if bias is None else torch.nn.functional.pad(exact(bias), (0, 0, 1, 1))
    each = by_experts(x, every, logits, 3, biases).view(20, 3, 256)
    expected = torch.einsum("tk,tko->to", exact(routes.weights), each)
    assert_near(kernels.routing.combine(backend.linear(x, matrix, routes, bias), routes), expected, rounding)


def test_humming_leaves_other_matrices_to_triton(with_humming):
    for name, outputs in (("int4 in eights", 256), ("fp8 sharded", 256), ("int4", 192)):
        spec = MatmulSpec("quantized", outputs, 256, 2, CODINGS[name])
        backend = with_humming(spec)
        assert not backend.runs(spec)
        assert not isinstance(random_matrix(backend, spec)[0], humming_matrix.HummingMatrix)
