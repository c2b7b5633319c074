"""Triton matmuls by BF16 weights in the 12-bit code of `reference/lossless.py`.

An outlier decodes as its output's base, and the matmuls add the difference afterwards. No size of a matrix is a
compile-time constant, so few variants are compiled. The argument `eighth` is an eighth of a row's inputs, rounded up.
"""

import math

import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from splitfire.kernels.batch import LosslessMatrix, Routes
from splitfire.kernels.gpu.launch import launch, only_compiling
from splitfire.kernels.gpu.matmul_kernel import find_block, store_sums
from splitfire.kernels.gpu.matmul_tiles import MatmulTile, lossless_tiles
from splitfire.kernels.gpu.routes import most_blocks, needs_zeros, padded_experts, rows_per_expert
from splitfire.kernels.gpu.splits import add_splits
from splitfire.kernels.gpu.tiles import Card
from splitfire.sizes import cdiv

_VECTOR_COLUMNS = 4
_VECTOR_DEPTH = 512  # four words for each thread, so that a thread's inputs need no shuffling
_DECOMPRESS_DEPTH = 512
_MOST_SPLITS = 8
_SPLIT_WORDS = 32  # the fewest words of each third of a row that a split reads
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
    # These two are read now, so that they have arrived when the weights have.
    begin = tl.load(starts + top)
    end = tl.load(starts + tl.minimum(top + COLUMNS, outputs))
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for first in range(0, eighth, DEPTH):
        j = first + tl.arange(0, DEPTH)[None, :]
        pairs = _unpack(words + rows * 3 * eighth + j, base, eighth, real & (j < eighth))
        for n in tl.static_range(8):
            k = n * eighth + j
            sums += _half(pairs[n // 2], n % 2, tl.float32) * tl.load(x + k, (j < eighth) & (k < inputs), 0.0)
    total = tl.sum(sums, axis=1, keep_dims=True)
    for outliers in range(begin, end, 16):
        listed = outliers + tl.arange(0, 16)[None, :]
        factors = tl.load(x + tl.load(places + listed, listed < end, 0), listed < end, 0.0)
        total += tl.sum(_outliers(starts, values, rows, real, base, listed) * factors, axis=1, keep_dims=True)
    tl.store(out + rows, total.to(out.dtype.element_ty), real)


@triton.jit(
    do_not_specialize=["choices_per_row", "count", "experts", "together"],
    do_not_specialize_on_alignment=["expert_starts"],
)
def _lossless_linear(
    x: tl.tensor,
    words: tl.tensor,
    bases: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,  # this and the next two may be None
    expert_starts: tl.tensor,
    bias: tl.tensor,  # [experts, outputs]
    out: tl.tensor,
    parts: tl.tensor,  # float32 [splits, count, outputs], which takes the place of `out` if the inputs are split
    x_stride: int,
    choices_per_row: int,
    count: int,
    experts: int,
    together: int,  # how many blocks of rows run side by side, and so share the weights in the L2 cache
    outputs: int,
    inputs: int,
    eighth: int,
    FACTOR: tl.constexpr,  # a power of two that divides `eighth`, or 0 if Triton needs no telling
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # in words, so it covers eight times as many inputs
) -> None:
    """Multiply on the tensor cores. The weights are the left operand, which they take straight from registers."""
    if FACTOR:  # without this, a width such as gpt-oss's 2880 is loaded word by word, and spills registers
        eighth = eighth // FACTOR * FACTOR
    top = tl.program_id(0) // together * COLUMNS
    block = tl.program_id(1) * together + tl.program_id(0) % together
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    if order is None:
        expert, first, end = 0, block * ROWS, count
    else:
        expert, first, end = find_block(expert_starts, experts, block, ROWS, EXPERTS)
    if first >= end:
        return
    above = tl.cast(expert, tl.int64) * outputs  # the matrix's rows that belong to earlier experts
    columns = top + tl.arange(0, COLUMNS)[:, None]
    rows = above + columns
    real = columns < outputs
    base = tl.load(bases + rows, real, 0).to(tl.uint32)
    indices = first + tl.arange(0, ROWS)[None, :]
    choices = indices if order is None else tl.load(order + indices, indices < end, 0)
    tokens = x + (choices // choices_per_row).to(tl.int64) * x_stride
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for word in range(split * DEPTH, eighth, splits * DEPTH):
        j = tl.multiple_of(word, DEPTH) + tl.arange(0, DEPTH)
        pairs = _unpack(words + rows * 3 * eighth + j[None, :], base, eighth, real & (j[None, :] < eighth))
        for n in tl.static_range(8):
            k = n * eighth + j[:, None]
            tile = tl.load(tokens + k, (indices < end) & (j[:, None] < eighth) & (k < inputs), 0.0)
            sums = tl.dot(_half(pairs[n // 2], n % 2, tile.dtype), tile, sums, input_precision="ieee")
    last = tl.load(starts + above + tl.minimum(top + COLUMNS, outputs))
    for outliers in tl.range(tl.load(starts + above + top) + 16 * split, last, 16 * splits, num_stages=1):
        listed = outliers + tl.arange(0, 16)
        place = tl.load(places + listed[:, None], listed[:, None] < last, 0)
        factors = tl.load(tokens + place, (indices < end) & (listed[:, None] < last), 0.0).to(tl.float32)
        sums += tl.dot(_outliers(starts, values, rows, real, base, listed[None, :]), factors, input_precision="tf32x3")
    if bias is not None:
        sums += tl.load(bias + rows, real & (split == 0), 0.0).to(tl.float32)
    if splits == 1:
        store_sums(out, sums, order, first, end, top, outputs)
    else:
        store_sums(parts + split * count * outputs, sums, order, first, end, top, outputs)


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
    x: Tensor, matrix: LosslessMatrix, routes: Routes | None, card: Card, expert_bias: Tensor | None = None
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

    def run(tile: MatmulTile) -> None:
        blocks = most_blocks(routes, tile.rows) if routes else cdiv(count, tile.rows)
        programs = blocks * cdiv(outputs, tile.columns)
        # A narrow matrix has too few blocks of outputs to occupy every processor, so its inputs are split too.
        resident = 1 if tile is tiles.many else 2
        splits = max(1, min(resident * card.processors // programs, eighth // _SPLIT_WORDS, _MOST_SPLITS))
        parts = allocate((splits, count, outputs) if splits > 1 else (1, 0), dtype=torch.float32)
        routing = (routes.order, routes.starts) if routes else (None, None)
        experts = len(routes.starts) - 1 if routes else 1
        factor = math.gcd(eighth, _NOTICED_MULTIPLE) % _NOTICED_MULTIPLE
        together = 1 if routes else blocks
        launch(_lossless_linear, programs // blocks * together, blocks // together, splits)(
            x, *_tensors(matrix), *routing, expert_bias, out, parts,
            x.stride(0), count // len(x), count, experts, together, outputs, inputs, eighth,
            factor, padded_experts(experts), tile.rows, tile.columns, tile.depth // 8,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if splits > 1 or only_compiling.get():
            add_splits(parts, out)

    tiles = lossless_tiles(x.itemsize, card.shared_bytes)
    if only_compiling.get():  # the warm-up's steps may not reach every tile
        for tile in astuple(tiles):
            run(tile)
    else:
        run(tiles.for_rows(rows_per_expert(routes) if routes else count, routed=routes is not None))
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
