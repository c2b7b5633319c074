"""MXFP4 weights and the experts' biases, in each backend, against transformers' decoding of the same bytes."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from splitfire.checkpoint.quantization import Quantization
from splitfire.kernels.batch import Routing
from splitfire.kernels.reference.routing import Router
from splitfire.kernels.verify import choose_backends
from splitfire.layers.builder import Builder
from splitfire.weights.pieces import Piece

from support.engines import TRITON_HALF, make_kernels
from support.servers import ENV, ROOT
from support.spread import exhaustive_only

NAME = "mlp.experts.down_proj"
FORMATS = ["mxfp4", "dense", "lossless"]
BACKENDS = [
    ("torch", torch.float32),
    ("triton", TRITON_HALF),
    exhaustive_only("triton", torch.float32),
    *((build, torch.bfloat16) for build in ("portable", "avx2", "avx512")),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def declare(kernels, weight_format, shape):
    quantization = Quantization("mxfp4", (1, 32)) if weight_format == "mxfp4" else None
    build = Builder(kernels, quantization=quantization, lossless=weight_format == "lossless")
    return build.matrix(Piece(NAME, shape, transposed=True), biased_experts=True)


def load(kernels, weight_format, blocks, scales):
    """Return the matrix, and its weights as [experts, inputs, outputs]."""
    weights = convert_moe_packed_tensors(blocks, scales)
    stored = {NAME: weights, f"{NAME}_blocks": blocks, f"{NAME}_scales": scales}
    matrix = declare(kernels, weight_format, tuple(weights.mT.shape))
    matrix.load(lambda piece: piece.cut_from(stored[piece.name]))
    return matrix, weights.double()


@pytest.mark.parametrize("name", ["torch", "triton", "portable", "avx2", "avx512"])
def test_every_code_decodes_exactly_with_every_ordinary_scale(name):
    """The scale 0 stands for a subnormal number, and with a scale above 252 some codes overflow."""
    kernels = make_kernels(name, torch.float32)
    scales = torch.arange(2, 253, dtype=torch.uint8).view(1, -1, 1)
    codes = torch.arange(16, dtype=torch.uint8)
    matrix, weights = load(kernels, "mxfp4", (codes | codes.flip(0) << 4).repeat(*scales.shape, 1), scales)
    x = torch.eye(32, device=kernels.device)
    routes = kernels.routing.route(torch.zeros(32, 1, device=kernels.device), Routing(1))
    assert torch.equal(matrix.multiply_routed(x, routes).cpu().double(), weights[0])


@pytest.mark.parametrize(("name", "dtype"), BACKENDS, ids=str)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_only_real_choices_of_local_experts_get_a_result_and_a_bias(name, dtype, weight_format):
    kernels = make_kernels(name, dtype)
    tokens, real_tokens, outputs, inputs = 21, 18, 75, 160
    blocks = torch.randint(256, (3, outputs, inputs // 32, 16), dtype=torch.uint8)
    matrix, weights = load(
        kernels, weight_format, blocks, torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    )
    x, bias = (torch.randn(shape).to(kernels.activation_dtype) for shape in [(tokens, inputs), (3, outputs)])
    logits = torch.rand(tokens, 5)
    on_device = [tensor.to(kernels.device) for tensor in (x, bias, logits, torch.tensor([real_tokens]))]
    routes = Router(kernels.precision).route(on_device[2], Routing(2), real_tokens=on_device[3])
    routes = dataclasses.replace(routes, starts=routes.starts[1:5])  # this rank has the middle three of five experts

    expected = torch.zeros(tokens, 2, outputs, dtype=torch.float64)
    for token, chosen in enumerate(logits[:real_tokens].topk(2).indices.tolist()):
        for rank, expert in enumerate(chosen):
            if 1 <= expert <= 3:
                expected[token, rank] = x[token].double() @ weights[expert - 1] + bias[expert - 1]
    actual = matrix.multiply_routed(on_device[0], routes, on_device[1]).cpu().double()
    tolerance = max(2e-5, 4 * torch.finfo(x.dtype).eps)
    torch.testing.assert_close(actual, expected.flatten(0, 1), atol=tolerance, rtol=tolerance)


def with_bias_of_next_expert(*arguments):
    return (*arguments[:-1], arguments[-1].roll(1, 0))


def with_other_codes(x, codes, *rest):
    return x, dataclasses.replace(codes, words=codes.words ^ 0x11111111), *rest


def with_doubled_scales(x, codes, *rest):
    return x, dataclasses.replace(codes, scales=codes.scales + 1), *rest


@pytest.mark.parametrize(
    ("weight_format", "fault"),
    [
        *((weight_format, with_bias_of_next_expert) for weight_format in FORMATS),
        ("mxfp4", with_other_codes),
        ("mxfp4", with_doubled_scales),
    ],
)
def test_start_up_notices_a_wrong_code_scale_or_bias(weight_format, fault, monkeypatch):
    kernels = make_kernels("native", torch.bfloat16)
    spec = declare(kernels, weight_format, (32, 2880, 2880)).specs[0]
    assert choose_backends(kernels, [spec]) == {spec.operation: "native"}
    backend = kernels.backend(spec.operation)
    monkeypatch.setattr(backend, "linear", lambda *given, linear=backend.linear: linear(*fault(*given)))
    assert choose_backends(kernels, [spec]) == {spec.operation: "torch"}


@pytest.mark.parametrize(
    "arguments", ["90 mxfp4 1", *map(exhaustive_only, ["90 mxfp4 4 8", "90 all 1", "80 all 1", "89 all 1"])]
)
def test_the_kernels_compile_at_the_real_shapes(arguments):
    pytest.importorskip("triton")
    env = ENV | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "support.compile_experts", *arguments.split()]
    kernels = json.loads(subprocess.check_output(command, env=env, cwd=ROOT / "tests"))
    assert kernels
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 99 << 10, kernel
        assert kernel["spilled_bytes"] < (64 if kernel["name"] == "_lossless_linear" else 32), kernel
        assert kernel["uses_tensor_cores"], kernel
