"""Triton matmuls by BF16 weights in the 12-bit code of `reference/lossless.py`.

An outlier decodes as its output's base, and the matmuls add the difference afterwards. No size of a matrix is a
compile-time constant, so few variants are compiled. The argument `eighth` is an eighth of a row's inputs, rounded up.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import LosslessMatrix, Routes
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.routes import needs_zeros
from splitfire.kernels.gpu.splits import add_splits
from splitfire.sizes import cdiv

TILE_ROWS = (16, 64)  # the rows that a program multiplies: the first if that holds them all, and otherwise the second
_ROUTED_ROWS = 32
_COLUMNS = 64
_DEPTH = 32  # in words, so it covers eight times as many inputs
_VECTOR_COLUMNS = 4
_VECTOR_DEPTH = 512  # four words for each thread, so that a thread's inputs need no shuffling
_DECOMPRESS_DEPTH = 512
_MOST_SPLITS = 8
_NOTICED_MULTIPLE = 16  # Triton notices by itself when an argument is a multiple of this


@triton.jit
def _unpack(words: tl.tensor, base: tl.tensor, eighth: int, real: tl.tensor) -> tuple[tl.tensor, ...]:
    """Decode three words into four. Their eight halves are BF16 weights, one from each eighth of the row."""
    a = tl.load(words, real, 0).to(tl.uint32, bitcast=True)
    b = tl.load(words + eighth, real, 0).to(tl.uint32, bitcast=True)
    c = tl.load(words + 2 * eighth, real, 0).to(tl.uint32, bitcast=True)
    d = (a >> 11) & 0x000F000F | (b >> 7) & 0x00F000F0 | (c >> 3) & 0x07000700 | (c << 1) & 0x80008000
    both = base * 0x10001
    return (a & 0x87FF87FF) + both, (b & 0x87FF87FF) + both, (c & 0x87FF87FF) + both, d + both


@triton.jit
def _half(pair: tl.tensor, HIGH: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return the BF16 weight in the high or the low half of each word, as `dtype`."""
    if dtype == tl.bfloat16:
        weights = (pair >> 16 * HIGH).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        weights = (pair & 0xFFFF0000 if HIGH else pair << 16).to(tl.float32, bitcast=True).to(dtype)
    return weights


@triton.jit
def _outliers(
    starts: tl.tensor, values: tl.tensor, rows: tl.tensor, real: tl.tensor, base: tl.tensor, listed: tl.tensor
) -> tl.tensor:
    """Return [rows, listed] in float32: each listed outlier minus the base in its own row, and zero in other rows."""
    in_row = (tl.load(starts + rows, real, 0) <= listed) & (listed < tl.load(starts + rows + 1, real, 0))
    value = tl.load(values + listed + 0 * rows, in_row, 0).to(tl.uint16, bitcast=True).to(tl.uint32)
    return tl.where(in_row, _half(value, 0, tl.float32) - _half(base, 0, tl.float32), 0.0)


@triton.jit
def _lossless_vector(
    x: tl.tensor,
    words: tl.tensor,
    bases: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    eighth: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply a single row without the tensor cores, whose detour through shared memory costs more than they save."""
    top = tl.program_id(0) * COLUMNS
    rows = (top + tl.arange(0, COLUMNS)[:, None]).to(tl.int64)
    real = rows < outputs
    base = tl.load(bases + rows, rows < outputs, 0).to(tl.uint32)
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for first in range(0, eighth, DEPTH):
        j = first + tl.arange(0, DEPTH)[None, :]
        pairs = _unpack(words + rows * 3 * eighth + j, base, eighth, real & (j < eighth))
        for n in tl.static_range(8):
            k = n * eighth + j
            sums += _half(pairs[n // 2], n % 2, tl.float32) * tl.load(x + k, (j < eighth) & (k < inputs), 0.0)
    total = tl.sum(sums, axis=1, keep_dims=True)
    end = tl.load(starts + tl.minimum(top + COLUMNS, outputs))
    for outliers in range(tl.load(starts + top), end, 16):
        listed = outliers + tl.arange(0, 16)[None, :]
        factors = tl.load(x + tl.load(places + listed, listed < end, 0), listed < end, 0.0)
        total += tl.sum(_outliers(starts, values, rows, real, base, listed) * factors, axis=1, keep_dims=True)
    tl.store(out + rows, total.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["choices_per_row", "count"], do_not_specialize_on_alignment=["expert_starts"])
def _lossless_linear(
    x: tl.tensor,
    words: tl.tensor,
    bases: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    expert_starts: tl.tensor,
    bias: tl.tensor,  # [experts, outputs]
    out: tl.tensor,
    parts: tl.tensor,  # float32 [splits, count, outputs], which takes the place of `out` if the inputs are split
    x_stride: int,
    choices_per_row: int,
    count: int,
    outputs: int,
    inputs: int,
    eighth: int,
    FACTOR: tl.constexpr,  # a power of two that divides `eighth`, or 0 if Triton needs no telling
    ROUTED: tl.constexpr,  # otherwise the second axis of programs is over blocks of rows, not experts
    BIASED: tl.constexpr,  # only with `ROUTED`, whose inputs are never split
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply on the tensor cores. The weights are the left operand, which they take straight from registers."""
    if FACTOR:  # without this, a width such as gpt-oss's 2880 is loaded word by word, and spills registers
        eighth = eighth // FACTOR * FACTOR
    top = tl.program_id(0) * COLUMNS
    which = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    if ROUTED:
        above = which.to(tl.int64) * outputs  # the matrix's rows that belong to earlier experts
        begin = tl.load(expert_starts + which)
        end = tl.load(expert_starts + which + 1)
    else:
        above = which.to(tl.int64) * 0
        begin = which * ROWS
        end = tl.minimum(count, which * ROWS + ROWS)
    columns = top + tl.arange(0, COLUMNS)[:, None]
    rows = above + columns
    real = columns < outputs
    for first in range(begin, end, ROWS):
        base = tl.load(bases + rows, real, 0).to(tl.uint32)
        indices = first + tl.arange(0, ROWS)[None, :]
        choices = (tl.load(order + indices, indices < end, 0) if ROUTED else indices).to(tl.int64)
        tokens = x + choices // choices_per_row * x_stride
        sums = tl.zeros([COLUMNS, ROWS], tl.float32)
        for word in range(split * DEPTH, eighth, splits * DEPTH):
            j = tl.multiple_of(word, DEPTH) + tl.arange(0, DEPTH)
            pairs = _unpack(words + rows * 3 * eighth + j[None, :], base, eighth, real & (j[None, :] < eighth))
            for n in tl.static_range(8):
                k = n * eighth + j[:, None]
                tile = tl.load(tokens + k, (indices < end) & (j[:, None] < eighth) & (k < inputs), 0.0)
                sums = tl.dot(_half(pairs[n // 2], n % 2, tile.dtype), tile, sums, input_precision="ieee")
        last = tl.load(starts + above + tl.minimum(top + COLUMNS, outputs))
        for outliers in range(tl.load(starts + above + top) + 16 * split, last, 16 * splits):
            listed = outliers + tl.arange(0, 16)
            place = tl.load(places + listed[:, None], listed[:, None] < last, 0)
            factors = tl.load(tokens + place, (indices < end) & (listed[:, None] < last), 0.0).to(tl.float32)
            sums += tl.dot(
                _outliers(starts, values, rows, real, base, listed[None, :]), factors, input_precision="tf32x3"
            )
        if BIASED:
            sums += tl.load(bias + rows, real, 0.0).to(tl.float32)
        if splits == 1:
            tl.store(out + choices * outputs + columns, sums.to(out.dtype.element_ty), real & (indices < end))
        else:
            tl.store(parts + (split * count + choices) * outputs + columns, sums, real & (indices < end))


@triton.jit(do_not_specialize=["first_row"])
def _decompress(
    ids: tl.tensor,
    words: tl.tensor,
    bases: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    first_row: int,
    inputs: int,
    eighth: int,
    LISTED: tl.constexpr,  # whether the rows are those in `ids`, not a run from `first_row`
    DEPTH: tl.constexpr,
) -> None:
    row = (tl.load(ids + tl.program_id(0)) if LISTED else first_row + tl.program_id(0)).to(tl.int64)
    out_row = out + tl.program_id(0).to(tl.int64) * inputs
    base = tl.load(bases + row).to(tl.uint32)
    for first in range(0, eighth, DEPTH):
        j = first + tl.arange(0, DEPTH)
        pairs = _unpack(words + row * 3 * eighth + j, base, eighth, j < eighth)
        for n in tl.static_range(8):
            k = n * eighth + j
            tl.store(out_row + k, _half(pairs[n // 2], n % 2, out.dtype.element_ty), (j < eighth) & (k < inputs))
    tl.debug_barrier()  # another thread may have written the base in an outlier's place, and must do so first
    end = tl.load(starts + row + 1)
    for outliers in range(tl.load(starts + row), end, 128):
        listed = outliers + tl.arange(0, 128)
        value = tl.load(values + listed, listed < end, 0).to(tl.uint16, bitcast=True).to(tl.uint32)
        target = out_row + tl.load(places + listed, listed < end, 0)
        tl.store(target, _half(value, 0, out.dtype.element_ty), listed < end)


def fused_linear(
    x: Tensor, matrix: LosslessMatrix, routes: Routes | None, processors: int, expert_bias: Tensor | None = None
) -> Tensor:
    """Multiply by one matrix or, with routes, by each token's experts, decoding the weights in registers."""
    count = len(routes.order if routes else x)
    outputs = matrix.outputs
    inputs, eighth = _sizes(matrix)
    allocate = x.new_zeros if needs_zeros(routes) else x.new_empty
    out = allocate((count, outputs))
    if count == 1 and not routes:
        launch(_lossless_vector, cdiv(outputs, _VECTOR_COLUMNS))(
            x, *_tensors(matrix), out, outputs, inputs, eighth, _VECTOR_COLUMNS, _VECTOR_DEPTH
        )
        return out

    column_blocks = cdiv(outputs, _COLUMNS)
    if routes:
        rows = _ROUTED_ROWS
        row_blocks = len(routes.starts) - 1  # one for each expert
        splits = 1
        routing = routes.order, routes.starts
    else:
        rows = TILE_ROWS[1] if count > TILE_ROWS[0] else TILE_ROWS[0]
        row_blocks = cdiv(count, rows)
        # A narrow matrix has too few blocks of outputs to occupy every processor, so its inputs are split too.
        splits_to_fill = 2 * processors // (column_blocks * row_blocks)
        splits = max(1, min(splits_to_fill, eighth // _DEPTH, _MOST_SPLITS))
        routing = matrix.starts, matrix.starts  # not read, so any int32 tensors will do
    stages = 1
    if x.itemsize == 2:
        stages = 3 if rows < TILE_ROWS[1] else 2
    parts_shape = (splits, count, outputs) if splits > 1 else (1,)
    parts = torch.empty(parts_shape, dtype=torch.float32, device=x.device)
    factor = math.gcd(eighth, _NOTICED_MULTIPLE) % _NOTICED_MULTIPLE
    bias = x if expert_bias is None else expert_bias  # without a bias it is not read, so any tensor will do
    launch(_lossless_linear, column_blocks, row_blocks, splits)(
        x, *_tensors(matrix), *routing, bias, out, parts,
        x.stride(0), count // len(x), count, outputs, inputs, eighth, factor,
        routes is not None, expert_bias is not None, rows, _COLUMNS, _DEPTH,
        num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        add_splits(parts, out)
    return out


def decompress(matrix: LosslessMatrix, rows: Tensor | range, dtype: torch.dtype) -> Tensor:
    """Return the given rows of the matrix as plain weights."""
    out = torch.empty((len(rows), matrix.inputs), dtype=dtype, device=matrix.words.device)
    if isinstance(rows, range):
        ids = matrix.starts  # not read, so any int32 tensor will do
        first_row = rows.start
    else:
        ids = rows
        first_row = 0
    listed = not isinstance(rows, range)
    launch(_decompress, len(rows))(ids, *_tensors(matrix), out, first_row, *_sizes(matrix), listed, _DECOMPRESS_DEPTH)
    return out


def _tensors(matrix: LosslessMatrix) -> tuple[Tensor, ...]:
    return matrix.words, matrix.bases, matrix.starts, matrix.places, matrix.values.view(torch.int16)


def _sizes(matrix: LosslessMatrix) -> tuple[int, int]:
    """Return the kernels' `inputs` and `eighth` arguments."""
    return matrix.inputs, matrix.words.shape[1] // 3
