"""Runs a matmul, or the choice of experts, on made-up inputs."""

import torch
from torch import Tensor

from splitfire.kernels import specs
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import (
    FixedExperts,
    LosslessMatrix,
    Routes,
    Routing,
)
from splitfire.kernels.probe_inputs import Probe, ProbeInputs
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.matmul import planes_of
from splitfire.kernels.reference.routing import Router
from splitfire.sizes import cdiv

_MANY_EXPERTS = 64
_HASHED_IDS = 50  # the vocabulary of a made-up table of experts
_NEAR_TIE = 1e-3  # of logits
_E8M0_SCALES = range(119, 123)  # 2 ** -8 to 2 ** -5, which keep the results about as large as the bias


def experts_per_token(experts: int) -> int:
    """Return how many of a matrix's experts a probe's token chooses, which is about as many as in real models."""
    return 8 if experts >= _MANY_EXPERTS else min(2, experts)


def matmul_probe(spec: specs.MatmulSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    x = inputs.rows(spec.inputs)
    routes = None
    if spec.experts:
        routing = Routing(experts_per_token(spec.experts))
        routes = Router(kernels.precision).route(inputs.uniform(len(x), spec.experts), routing)
    bias = inputs.normal(spec.experts, spec.outputs) if spec.biased else None
    if spec.operation == "quantized":
        codes = _quantized_weights(spec, kernels, inputs)
        return lambda: [kernels.quantized.linear(x, codes, routes, bias)]
    shape = spec.outputs, spec.inputs
    matrices = (inputs.normal(*shape, scale=spec.inputs**-0.5, dtype=torch.bfloat16) for _ in range(spec.experts or 1))
    ids = torch.tensor([spec.outputs - 1, 0], dtype=torch.int32, device=kernels.device)
    if spec.operation == "lossless":
        matrix = _lossless_weights(spec, kernels, list(matrices))
        if inputs.timed:
            return lambda: [kernels.lossless.linear(x, matrix, routes, bias)]
        return lambda: [kernels.lossless.linear(x, matrix, routes, bias), kernels.lossless.embed(ids, matrix)]
    if routes:
        chosen: Routes = routes
        stacked = kernels.experts.pack((spec.experts, *shape), kernels.weight_dtype, matrices)
        return lambda: [kernels.experts.linear(x, stacked, spec.outputs, chosen, bias)]
    packed = kernels.dense.pack(shape, kernels.weight_dtype, matrices)
    if inputs.timed:
        return lambda: [kernels.dense.linear(x, packed, spec.outputs)]
    return lambda: [kernels.dense.linear(x, packed, spec.outputs), kernels.dense.embed(ids, packed)]


def random_planes(spec: specs.MatmulSpec, model_dtype: torch.dtype, inputs: ProbeInputs) -> dict[str, Tensor]:
    """Return the tensors of a quantized matrix, in the reference's layout."""
    coding = spec.coding
    assert coding
    planes = planes_of(spec, model_dtype)
    tensors = {"words": inputs.words(*planes["words"][0])}
    if coding.codes == "e4m3":
        tensors["words"] &= ~0x01010101  # E4M3's only NaN has every bit set but the sign
    shape, dtype = planes["scales"]
    drawn_shape = (*shape[:-1], 1) if coding.constant_along_inputs else shape
    if coding.scales == "e8m0":
        scales = (_E8M0_SCALES.start + len(_E8M0_SCALES) * inputs.uniform(*drawn_shape)).to(dtype)
    elif coding.scales == "e4m3":
        scales = (1 + 400 * inputs.uniform(*drawn_shape)).to(dtype)
    else:
        scales = inputs.normal(*drawn_shape, scale=0.02 if coding.bits == 4 else 0.001, dtype=dtype).abs()
    tensors["scales"] = scales.expand(shape).contiguous()
    if coding.has_zero_points:
        tensors["zero_points"] = (2**coding.bits * inputs.uniform(*shape)).to(torch.uint8)
    if coding.has_factors:
        tensors["factors"] = (0.5 + inputs.uniform(*planes["factors"][0])) / 10_000
    return tensors


def _quantized_weights(spec: specs.MatmulSpec, kernels: Kernels, inputs: ProbeInputs) -> QuantizedMatrix:
    tensors = random_planes(spec, kernels.weight_dtype, inputs)
    parts = {name: list(tensor) if spec.experts else [tensor] for name, tensor in tensors.items()}
    return kernels.quantized.lay_out(spec, parts)


def _lossless_weights(spec: specs.MatmulSpec, kernels: Kernels, matrices: list[Tensor]) -> LosslessMatrix:
    backend = kernels.lossless
    bands = cdiv(spec.outputs, backend.band)
    words = backend.allocate((len(matrices) * bands, backend.compressed_words(spec.inputs)), torch.int32)
    bases = torch.empty((len(words), backend.band), dtype=torch.int16, device=kernels.device)
    outliers = []
    for matrix, expert_words, expert_bases in zip(matrices, words.split(bands), bases.split(bands), strict=True):
        matrix[:, 1] *= 2**-20  # so that every output has a weight that is too small for the code
        listed = backend.compress(matrix, expert_words, expert_bases)
        assert listed
        outliers.append(listed)
    return LosslessMatrix.of_blocks(words, bases, outliers, spec.outputs, spec.inputs)


def routing_probe(spec: specs.RoutingSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    tokens = inputs.workload.tokens
    logits = 4 * inputs.uniform(tokens, spec.experts)
    bias = inputs.uniform(spec.experts) / 4 if spec.biased else None
    scales = inputs.uniform(spec.experts) + 0.5 if spec.scaled else None
    results = inputs.normal(tokens * spec.routing.top_k, spec.hidden_size)
    fixed = None
    if spec.hashed:
        table = (inputs.uniform(_HASHED_IDS, spec.routing.top_k) * spec.experts).int() % spec.experts
        fixed = FixedExperts(table, (inputs.uniform(tokens) * _HASHED_IDS).int() % _HASHED_IDS)
    if spec.routing.sqrt_softplus:  # its curve is hardest to compute below zero
        logits -= 8 * inputs.uniform(tokens, 1)
    if inputs.timed:
        return lambda: [
            kernels.routing.combine(results, kernels.routing.route(logits, spec.routing, bias, None, scales, fixed))
        ]
    logits = _without_near_ties(logits, spec.routing, bias, inputs)
    real = tokens - tokens // 4
    real_tokens = torch.tensor([real], dtype=torch.int32, device=kernels.device)

    def run() -> list[Tensor]:
        routes = kernels.routing.route(logits, spec.routing, bias, real_tokens, scales, fixed)
        return [_chosen_experts(routes)[:real], routes.weights[:real], kernels.routing.combine(results, routes)[:real]]

    return run


def _chosen_experts(routes: Routes) -> Tensor:
    """Return [tokens, top_k] experts. Routers must agree on these, but may list an expert's choices in any order."""
    places = torch.arange(len(routes.order), device=routes.order.device)
    experts = torch.empty_like(places)
    experts[routes.order] = torch.searchsorted(routes.starts, places, right=True)
    return experts.view(routes.weights.shape)


def _without_near_ties(logits: Tensor, routing: Routing, bias: Tensor | None, inputs: ProbeInputs) -> Tensor:
    """Replace the logits of each token whose choices could change with a router's rounding by another token's."""
    router = Kernels(logits.device, torch.float64).routing
    nudge = _NEAR_TIE * (inputs.uniform(*logits.shape).double() - 0.5)
    one_way = _chosen_experts(router.route(logits + nudge, routing, bias))
    other_way = _chosen_experts(router.route(logits - nudge, routing, bias))
    is_clear = (one_way == other_way).all(dim=1)
    return torch.where(is_clear[:, None], logits, logits.index_select(0, is_clear.int().argmax(0, keepdim=True)))
