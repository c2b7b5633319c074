"""Random quantized matrices in every coding, with their plain weights."""

import torch

from splitfire.kernels.quantized import Coding, QuantizedMatrix
from splitfire.kernels.reference.matmul import decode, planes_of

from support.kernel_cases import exact

CODINGS = {
    "int4": Coding("int4", (1, 32), "model"),
    "int4 with zero points": Coding("int4", (1, 128), "model", has_zero_points=True),
    "int4 in eights": Coding("int4", (1, 8), "model", has_zero_points=True),
    "int8": Coding("int8", (1, 128), "model", constant_along_inputs=True),
    "int8 with zero points": Coding("int8", (1, 64), "model", has_zero_points=True),
    "mxfp4": Coding("e2m1", (1, 32), "e8m0"),
    "nvfp4": Coding("e2m1", (1, 16), "e4m3", has_factors=True),
    "fp8 blocks": Coding("e4m3", (128, 128), "float32", fp8_inputs=True),
    "fp8 sharded": Coding("e4m3", (24, 32), "float32", fp8_inputs=True),
    "fp8 channels": Coding("e4m3", (1, 128), "float32", fp8_inputs=True, constant_along_inputs=True),
    "fp8 weights only": Coding("e4m3", (1, 16), "float32"),
}


def random_planes(spec, dtype):
    """Return the tensors of a matrix in the reference's layout. Its results are about as large as its inputs."""
    coding = spec.coding
    planes = planes_of(spec, dtype)
    *shape, words = planes["words"][0]
    codes = torch.randint(256, (*shape, 4 * words), dtype=torch.uint8)
    if coding.codes == "e4m3":
        codes.masked_fill_(codes & 127 == 127, 1)  # NaN
    tensors = {"words": codes.view(torch.int32)}
    shape, kind = planes["scales"]
    drawn = 0.5 + torch.rand(*shape[:-1], 1 if coding.constant_along_inputs else shape[-1]).expand(shape)
    typical = spec.inputs**-0.5 / (100 if coding.bits == 8 else 5)
    scales = {"e8m0": 117 + 3 * drawn, "e4m3": 100 * drawn}.get(coding.scales, typical * drawn)
    tensors["scales"] = scales.to(kind).contiguous()
    if coding.has_zero_points:
        tensors["zero_points"] = torch.randint(2**coding.bits, shape, dtype=torch.uint8)
    if coding.has_factors:
        tensors["factors"] = typical / 100 * (0.5 + torch.rand(planes["factors"][0]))
    return tensors


def random_matrix(backend, spec):
    """Return a matrix in the backend's layout, and its [experts or 1, outputs, inputs] weights in float64."""
    tensors = random_planes(spec, backend.precision.weight)
    plain = QuantizedMatrix(spec.coding, spec.outputs, **tensors)
    each = map(plain.expert, range(spec.experts)) if spec.experts else [plain]
    weights = torch.stack([decode(one, torch.float64) for one in each])
    # Runs of outputs need not end where experts do.
    return backend.lay_out(spec, {name: tensor.flatten(0, -2).split(100) for name, tensor in tensors.items()}), weights


def by_experts(x, weights, logits, top_k, bias=0):
    """Return [choices, outputs] in float64."""
    chosen = logits.cpu().topk(top_k).indices
    every = torch.einsum("ti,eoi->teo", exact(x), weights) + bias
    return every[torch.arange(len(x))[:, None], chosen].flatten(0, 1)
