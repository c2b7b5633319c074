"""The CPU backends for matmuls, and for choosing experts. Each turns its operation into an instruction."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from splitfire.kernels.backend import Precision
from splitfire.kernels.batch import (
    FixedExperts,
    LosslessMatrix,
    Routes,
    Routing,
)
from splitfire.kernels.cpu.backends import PANEL, TYPES, Native
from splitfire.kernels.cpu.library import Argument, Op
from splitfire.kernels.cpu.recorder import Recorder
from splitfire.kernels.quantized import QuantizedMatrix, as_dtype
from splitfire.kernels.reference.matmul import (
    DenseMatmul,
    ExpertMatmul,
    LosslessMatmul,
    Matmul,
    QuantizedMatmul,
    gather_into,
    planes_of,
)
from splitfire.kernels.reference.routing import Router
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv

_SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}
_NOT_COMPRESSED = None, None, None, None, 0  # an empty `LosslessMatrix` struct
_NOT_QUANTIZED = None, None, None, 0, 0  # an empty `Coding` struct
# These repeat constants in csrc/quantized.h.
_CODES = {"int4": 1, "int8": 2, "e2m1": 3, "e4m3": 4}
_SCALE_TYPES = TYPES | {torch.uint8: 3, torch.float8_e4m3fn: 4}
# Packing only moves elements, so int32 words can pass for float32, and any bytes for E8M0.
_ELEMENT_TYPES = _SCALE_TYPES | {torch.int32: TYPES[torch.float32], torch.float8_e4m3fn: _SCALE_TYPES[torch.uint8]}


class _Panels(Native, Matmul):
    """A matmul whose weights lie in panels of 32 outputs, input by input, so that it reads them in one sweep."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(shape, dtype)

    def packed_bytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return super().packed_bytes((*shape[:-2], _whole_panels(shape[-2]), shape[-1]), dtype)

    def pack(self, shape: tuple[int, ...], dtype: torch.dtype, parts: Iterable[Tensor]) -> Tensor:
        *experts, outputs, inputs = shape
        packed = self.allocate((*experts, cdiv(outputs, PANEL), inputs, PANEL), dtype)
        kind = _ELEMENT_TYPES[dtype]
        first = 0
        for part in parts:
            rows = part.flatten(0, -2).to(dtype).contiguous()
            into = packed[first // outputs] if experts else packed
            self._emit(Op.PACK, rows, into, kind, first % outputs, len(rows), inputs)
            first += len(rows)
        return packed

    def _embed(self, ids: Tensor, weights: tuple[Argument, ...], size: int, local_ids: range) -> Tensor:
        out = self._empty(len(ids), size)
        self._emit(Op.EMBED, ids, out, *weights, *out.shape, local_ids.start, local_ids.stop)
        return out

    def _linear(self, x: Tensor, weights: tuple[Argument, ...], outputs: int, bias: Tensor | None) -> Tensor:
        rows, inputs = x.shape
        out = self._empty(rows, _whole_panels(outputs))
        self._emit(Op.LINEAR, x, bias, out, *weights, rows, x.stride(0), inputs, outputs)
        return out[:, :outputs]

    def _routed_linear(
        self, x: Tensor, weights: tuple[Argument, ...], outputs: int, routes: Routes | None, bias: Tensor | None
    ) -> Tensor:
        out = self._empty(len(routes.order if routes else x), _whole_panels(outputs))
        # Without routes, there is a single expert that every row chooses.
        experts = (routes.order, routes.starts, len(routes.starts) - 1) if routes else (None, None, 1)
        choices = len(out)
        choices_per_row = choices // len(x)
        sizes = choices, choices_per_row, x.stride(0), x.shape[1], outputs
        self._emit(Op.ROUTED_LINEAR, x, bias, out, *weights, *experts, *sizes)
        return out[:, :outputs]


class NativeDense(_Panels, DenseMatmul):
    def linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        return self._linear(x, _plain_fields(packed), outputs, bias)

    def embed(self, ids: Tensor, packed: Tensor, local_ids: range | None = None) -> Tensor:
        return self._embed(ids, _plain_fields(packed), packed.shape[1], local_ids or range(len(packed) * PANEL))


class NativeExperts(_Panels, ExpertMatmul):
    def linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return self._routed_linear(x, (*_plain_fields(packed), *_NOT_QUANTIZED), outputs, routes, bias)


class NativeQuantized(_Panels, QuantizedMatmul):
    scales_each_output = True

    def __init__(self, precision: Precision, recorder: Recorder) -> None:
        super().__init__(precision, recorder)
        self._call = recorder.call

    def lay_out(self, spec: MatmulSpec, parts: Mapping[str, Iterable[Tensor]]) -> QuantizedMatrix:
        """Pack 8-bit codes as bytes, not as words, so that one load widens a vector of them."""
        assert spec.coding
        planes = planes_of(spec, self.precision.weight)
        if spec.coding.bits == 8:
            shape, _ = planes["words"]
            planes["words"] = (*shape[:-1], spec.inputs), torch.uint8
            parts = {**parts, "words": (as_dtype(run.flatten(0, -2), torch.uint8) for run in parts["words"])}
        packed = {name: self.pack(shape, dtype, parts[name]) for name, (shape, dtype) in planes.items()}
        return QuantizedMatrix(spec.coding, spec.outputs, **packed)

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        coding = codes.scales, codes.zero_points, codes.factors, _CODES[codes.coding.codes], codes.coding.block[1]
        weights = codes.words, _SCALE_TYPES[codes.scales.dtype], *_NOT_COMPRESSED, *coding
        return self._routed_linear(x, weights, codes.outputs, routes, bias)

    def gather_inputs(self, x: Tensor, orders: Tensor, routes: Routes | None = None) -> Tensor:
        out = self._empty(len(routes.order if routes else x), orders.shape[1])

        def gather(out: Tensor, x: Tensor, *route_lists: Tensor) -> None:
            # A recording hands over its buffers as float32, whatever they hold.
            gather_into(out, x, orders, *(numbers.view(torch.int32) for numbers in route_lists))

        self._call(gather, out, x, *((routes.order, routes.starts) if routes else ()))
        return out


class NativeLossless(_Panels, LosslessMatmul):
    band = PANEL
    fused_rows = 8  # up to this many rows decode weights in registers; more rows share weights that are decoded first

    def free_last(self, tensor: Tensor) -> None:
        self._arena.free_last(tensor)

    def compressed_words(self, inputs: int) -> int:
        return 3 * cdiv(inputs, 4) * PANEL // 2

    def compress(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = len(words), weights.shape[1]
        plain = torch.zeros((*sizes, PANEL), dtype=weights.dtype)
        counts = torch.empty(len(words), dtype=torch.int32)
        self._emit(Op.PACK, weights, plain, TYPES[weights.dtype], 0, *weights.shape)
        # The first pass writes the codes and counts each panel's outliers. The second lists the outliers.
        self._emit(Op.COMPRESS, plain, words, bases, counts, None, None, 0, *sizes)
        places = torch.empty(int(counts.sum()), dtype=torch.int32)
        values = torch.empty(len(places), dtype=weights.dtype)
        if len(places):
            starts = counts.cumsum(0).int() - counts
            self._emit(Op.COMPRESS, plain, words, bases, starts, places, values, 0, *sizes)
        return counts, places, values

    def linear(
        self, x: Tensor, matrix: LosslessMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if routes:
            return self._routed_linear(x, (*self._fields(matrix), *_NOT_QUANTIZED), matrix.outputs, routes, bias)
        return self._linear(x, self._fields(matrix), matrix.outputs, bias)

    def embed(self, ids: Tensor, matrix: LosslessMatrix, local_ids: range | None = None) -> Tensor:
        return self._embed(ids, self._fields(matrix), matrix.inputs, local_ids or range(matrix.outputs))

    def _fields(self, matrix: LosslessMatrix) -> tuple[Argument, ...]:
        """Return an instruction's `packed`, `type` and `lossless` fields."""
        outliers = matrix.starts, matrix.places, matrix.values
        return matrix.words, TYPES[torch.bfloat16], matrix.bases, *outliers, self.fused_rows


class NativeRouter(Native, Router):
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        real_tokens: Tensor | None = None,
        scales: Tensor | None = None,
        fixed: FixedExperts | None = None,
    ) -> Routes:
        """Give each token its experts.

        `real_tokens` is ignored: a CPU has a recording for every size, so its batches have no padding.
        """
        tokens, experts = logits.shape
        weights = self._empty(tokens, routing.top_k)
        chosen = self._empty_ints(weights.numel())
        order = self._empty_ints(weights.numel())
        starts = self._empty_ints(experts + 1)
        rule = routing.top_k, _SCORINGS[routing.scoring], routing.normalise, routing.groups, routing.top_groups
        shape = tokens, experts, logits.stride(0)
        inputs = logits, bias, scales, *(fixed or (None, None))
        self._emit(Op.ROUTE, *inputs, weights, chosen, order, starts, *shape, *rule, float(routing.scale))
        return Routes(weights, order, starts)

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        tokens, top_k = routes.weights.shape
        out = self._empty(tokens, results.shape[1])
        self._emit(Op.COMBINE, results, routes.weights, out, *out.shape, results.stride(0), top_k)
        return out

    def _empty_ints(self, size: int) -> Tensor:
        return self._empty(1, size)[0].view(torch.int32)


def _whole_panels(outputs: int) -> int:
    return cdiv(outputs, PANEL) * PANEL


def _plain_fields(packed: Tensor) -> tuple[Argument, ...]:
    """Return an instruction's `packed`, `type` and `lossless` fields for weights that are not compressed."""
    return packed, TYPES[packed.dtype], *_NOT_COMPRESSED
