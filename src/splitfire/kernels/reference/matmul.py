"""Multiplying by weights, in each of their formats. A backend also decides how its weights lie in memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import LosslessMatrix, Routes
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.lossless import compress, decompress
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv

T = TypeVar("T")

_WIDEN_ELEMENTS = 1 << 19  # weights converted at a time: few enough to still be in cache for the matmul
_GATHERED_ELEMENTS = 1 << 22  # experts' inputs that are sorted at a time, each of which needs an index
_SCALE_DTYPES = {"float32": torch.float32, "e4m3": torch.float8_e4m3fn, "e8m0": torch.uint8}
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is its sign


class Matmul(Backend):
    """The base of the matmul backends, which lays out their weights. The reference keeps the checkpoint's layout."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.precision.device)

    def packed_bytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return math.prod(shape) * dtype.itemsize

    def pack(self, shape: tuple[int, ...], dtype: torch.dtype, parts: Iterable[Tensor]) -> Tensor:
        """Lay out [outputs, inputs] or [experts, outputs, inputs] weights, given as runs of outputs in their order."""
        packed = self.allocate(shape, dtype)
        first = 0
        for part in parts:
            rows = part.flatten(0, -2).to(self.precision.device)  # transposing is faster on the device
            packed.flatten(0, -2)[first : first + len(rows)] = rows
            first += len(rows)
        return packed


class DenseMatmul(Matmul):
    """Multiplies every token by one plain matrix. On a GPU, torch sends these matmuls to cuBLAS."""

    def linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        return _linear(x, packed, bias)

    def exact_linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        """Multiply without rounding the sums to half precision. The bias is not rounded either."""
        exact = self.precision.exact
        if x.is_cpu or x.dtype == exact:
            return self.linear(x.to(exact), packed, outputs, bias)
        out = torch.mm(x, packed.T, out_dtype=exact)
        return out if bias is None else out.add_(bias)

    def embed(self, ids: Tensor, packed: Tensor, local_ids: range | None = None) -> Tensor:
        """Look up rows. With `local_ids`, the table has only those tokens' rows, and all other tokens get zeros."""
        found = _look_up(lambda rows: functional.embedding(rows, packed), ids, local_ids)
        return found.to(self.precision.activation)


class ExpertMatmul(Matmul):
    reads_on_host = True

    def linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes, bias: Tensor | None = None) -> Tensor:
        """Return [choices, outputs]: each choice's input times its expert, plus that expert's row of `bias`.

        `x` has one row per token or per choice. The other formats take their routes and their bias in the same way.
        """
        return _by_expert(x, packed, outputs, routes, _linear, bias)


class QuantizedMatmul(Matmul):
    reads_on_host = True
    scales_each_output = False  # whether the backend needs a scale for each output, not for each block of outputs

    def matrix_bytes(self, spec: MatmulSpec) -> int:
        """Return the size of the matrix that `lay_out` makes. A memory plan asks this before a backend is chosen."""
        return sum(self.packed_bytes(*plane) for plane in planes_of(spec, self.precision.weight).values())

    def lay_out(self, spec: MatmulSpec, parts: Mapping[str, Iterable[Tensor]]) -> QuantizedMatrix:
        """Bring a matrix to the device, in this backend's layout.

        `parts` has each of the tensors that `planes_of` names, as runs of outputs in the reference's layout. They are
        read from the checkpoint as they are taken, so they have to be taken in that order.
        """
        assert spec.coding
        planes = planes_of(spec, self.precision.weight)
        packed = {name: self.pack(shape, dtype, parts[name]) for name, (shape, dtype) in planes.items()}
        return QuantizedMatrix(spec.coding, spec.outputs, **packed)

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Multiply by quantized weights: by one matrix or, with routes, by each token's experts."""
        if not routes:
            return functional.linear(x, decode(codes, x.dtype), bias)
        experts = map(codes.expert, range(len(codes.words)))
        return _by_expert(x, experts, codes.outputs, routes, self.linear, bias)

    def gather_inputs(self, x: Tensor, orders: Tensor, routes: Routes | None = None) -> Tensor:
        """Return `x` with the order of columns that a matrix holds. With routes, the result has a row for each choice.

        `orders` is [experts or 1, columns], and names each column's input. The index after the last input gives zero.
        """
        out = x.new_empty((len(routes.order if routes else x), orders.shape[1]))
        gather_into(out, x, orders, *((routes.order, routes.starts) if routes else ()))
        return out


class LosslessMatmul(Matmul):
    reads_on_host = True
    band = 1  # the number of outputs whose coded weights are stored together

    def free_last(self, tensor: Tensor) -> None:
        """Take back the last tensor from `allocate`, which will not be used after all."""

    def compressed_words(self, inputs: int) -> int:
        """Return the number of 32-bit words in a band."""
        return 3 * cdiv(inputs, 8)

    def compress(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Code a run of outputs into their bands. Return each band's number of outliers, their places and values.

        Return None if this backend would multiply by the coded weights less accurately than by plain weights.
        """
        return compress(weights, words, bases)

    def prime(self, matrix: LosslessMatrix) -> None:
        """Compile whatever any number of rows would need to be multiplied by the matrix."""

    def linear(
        self, x: Tensor, matrix: LosslessMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Multiply by one matrix or, with routes, by each token's experts."""

        def multiply(rows: Tensor, outputs: Tensor) -> Tensor:
            blocks = outputs.split(max(64, _WIDEN_ELEMENTS // matrix.inputs))
            products = [functional.linear(rows, decompress(matrix, block).to(x.dtype)) for block in blocks]
            return torch.cat(products, dim=1)

        experts = torch.arange(len(matrix.words), device=x.device).view(-1, matrix.outputs)
        if routes:
            return _by_expert(x, experts, matrix.outputs, routes, multiply, bias)
        out = multiply(x, experts[0])
        return out if bias is None else out + bias

    def embed(self, ids: Tensor, matrix: LosslessMatrix, local_ids: range | None = None) -> Tensor:
        """Look up rows, as `DenseMatmul.embed` does."""
        return _look_up(lambda rows: self._decode_rows(matrix, rows), ids, local_ids).to(self.precision.activation)

    def _decode_rows(self, matrix: LosslessMatrix, rows: Tensor) -> Tensor:
        return decompress(matrix, rows)


def planes_of(spec: MatmulSpec, model_dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each tensor of a `QuantizedMatrix`, by the name of its field."""
    coding = spec.coding
    assert coding
    experts = (spec.experts,) if spec.experts else ()
    blocks = (*experts, cdiv(spec.outputs, coding.block[0]), cdiv(spec.inputs, coding.block[1]))
    planes = {
        "words": ((*experts, spec.outputs, spec.inputs * coding.bits // 32), torch.int32),
        "scales": (blocks, _SCALE_DTYPES.get(coding.scales, model_dtype)),
    }
    if coding.has_zero_points:
        planes["zero_points"] = blocks, torch.uint8
    if coding.has_factors:
        planes["factors"] = (*experts, spec.outputs, 1), torch.float32
    return planes


def decode(codes: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """Return one quantized matrix, in the reference's layout, as plain weights."""
    coding = codes.coding
    exact = torch.promote_types(dtype, torch.float32)  # many scales are too small for float16
    if coding.codes == "e2m1":
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=exact, device=codes.words.device)
        values = torch.cat([magnitudes, -magnitudes])[_nibbles(codes.words)]
    elif coding.codes == "e4m3":
        values = codes.words.view(torch.float8_e4m3fn).to(exact)
    else:
        values = (_nibbles(codes.words) if coding.bits == 4 else codes.words.view(torch.uint8)).to(exact)

    def for_each_weight(blocks: Tensor) -> Tensor:
        repeated = blocks.to(exact).repeat_interleave(coding.block[0], 0).repeat_interleave(coding.block[1], 1)
        return repeated[: len(values), : values.shape[1]]

    if coding.codes in ("int4", "int8"):
        values -= 2 ** (coding.bits - 1) if codes.zero_points is None else for_each_weight(codes.zero_points)
    values *= for_each_weight(from_e8m0(codes.scales) if coding.scales == "e8m0" else codes.scales)
    if codes.factors is not None:
        values *= codes.factors
    return values.to(dtype)


def from_e8m0(exponents: Tensor) -> Tensor:
    """Return the powers of two that bytes stand for. Each byte is the exponent field of a float32."""
    return (exponents.int() << 23).view(torch.float32)


def gather_into(
    out: Tensor, x: Tensor, orders: Tensor, choices: Tensor | None = None, starts: Tensor | None = None
) -> None:
    """Do `gather_inputs` without reading a value on the host. `choices` and `starts` are those of the routes."""
    if orders.shape[1] > x.shape[1]:
        x = functional.pad(x, (0, 1))
    if choices is None or starts is None:
        torch.index_select(x, 1, orders[0], out=out)
        return
    count = len(out)
    places = torch.arange(count, dtype=starts.dtype, device=x.device)
    place_experts = torch.searchsorted(starts, places, right=True) - 1
    # A choice that reaches no expert here keeps expert 0's order. Its place writes to a spare element.
    is_here = (place_experts >= 0) & (place_experts < len(orders))
    experts = place_experts.new_zeros(count + 1).scatter_(0, choices.long().where(is_here, count), place_experts)
    step = max(1, _GATHERED_ELEMENTS // out.shape[1])
    rows = places // (count // len(x))
    for start in range(0, count, step):
        part = slice(start, min(start + step, count))
        torch.gather(x[rows[part]], 1, orders[experts[part]].long(), out=out[part])


def _nibbles(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(1)


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply, converting the weights to the dtype of `x` a block at a time if they have another."""
    if x.dtype == weights.dtype:
        return functional.linear(x, weights, bias)
    blocks = weights.split(max(64, _WIDEN_ELEMENTS // x.shape[1]))
    out = torch.cat([functional.linear(x, block.to(x.dtype)) for block in blocks], dim=1)
    return out if bias is None else out + bias


def _look_up(find_rows: Callable[[Tensor], Tensor], ids: Tensor, local_ids: range | None) -> Tensor:
    if local_ids is None:
        return find_rows(ids)
    rows = ids.clamp(local_ids.start, local_ids.stop - 1)
    return find_rows(rows - local_ids.start).masked_fill_((rows != ids)[:, None], 0)


def _by_expert(
    x: Tensor,
    experts: Iterable[T],
    outputs: int,
    routes: Routes,
    multiply: Callable[[Tensor, T], Tensor],
    bias: Tensor | None,
) -> Tensor:
    """Multiply each expert by the rows that chose it. A choice of an expert that is not here gets zeros."""
    out = x.new_zeros((len(routes.order), outputs))
    choices_per_row = len(out) // len(x)
    spans = itertools.pairwise(routes.starts.tolist())
    for expert, (weights, (first, last)) in enumerate(zip(experts, spans, strict=True)):
        choices = routes.order[first:last]
        if len(choices):
            results = multiply(x[choices // choices_per_row], weights)
            out[choices] = results if bias is None else results + bias[expert]
    return out
