"""The Triton kernel for the matmuls that cuBLAS cannot do: by each token's experts, by quantized weights, or both.

The weights are the left operand, which Hopper's tensor cores take straight from registers. A matrix's sizes are not
compile-time constants, so all matrices with one coding share a few compiled kernels.
"""

import triton
import triton.language as tl

from splitfire.kernels.gpu.weight_codes import code_unit, decode_codes, decode_scales


@triton.jit
def find_block(
    starts: tl.tensor, experts: int, block: tl.tensor, rows: int, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Cut each expert's choices into blocks of that many rows, and find one of the blocks.

    Return its expert, where it begins in the routes' order, and where that expert's choices end. A block that does not
    exist begins at that end or later.
    """
    each = tl.arange(0, EXPERTS)
    counts = tl.load(starts + each + 1, each < experts, 0) - tl.load(starts + each, each < experts, 0)
    ends = tl.cumsum(tl.cdiv(counts, rows), axis=0)
    is_earlier = (ends <= block) & (each < experts - 1)
    expert = tl.sum(is_earlier.to(tl.int32))
    earlier_blocks = tl.max(tl.where(is_earlier, ends, 0))
    return expert, tl.load(starts + expert) + (block - earlier_blocks) * rows, tl.load(starts + expert + 1)


@triton.jit
def _load_step(at: tl.tensor, real: tl.tensor, places: tl.tensor, end: int, EVEN: tl.constexpr) -> tl.tensor:
    """Load one step's part of some rows. `EVEN` says that no step reaches past the rows' `end`."""
    return tl.load(at, real if EVEN else real & (places < end), 0.0)


@triton.jit
def _spread(groups: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Repeat [columns, groups] values for each of a group's inputs."""
    COLUMNS: tl.constexpr = groups.shape[0]
    GROUPS: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], [COLUMNS, GROUPS, DEPTH // GROUPS]), [COLUMNS, DEPTH])


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,  # [columns, groups], or None if they are applied to the sums
    zero_points: tl.tensor,  # the same shape, or None
    CODES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return [columns, depth] weights. Each is rounded only once."""
    values = decode_codes(words, CODES, INTERLEAVED, dtype)
    DEPTH: tl.constexpr = values.shape[1]
    UNIT: tl.constexpr = code_unit(CODES, dtype)
    if zero_points is not None:
        values -= _spread((zero_points.to(tl.float32) * UNIT).to(values.dtype), DEPTH)
    elif CODES == "int4" or CODES == "int8":
        values -= tl.full([], (8 if CODES == "int4" else 128) * UNIT, values.dtype)
    if scales is not None:
        # Half precision multiplies two weights at once, but has to hold the scale exactly.
        FITS: tl.constexpr = scales.dtype == dtype or (scales.dtype.is_int() and dtype == tl.bfloat16)
        exact: tl.constexpr = dtype if FITS and values.dtype == dtype else tl.float32
        values = values.to(exact) * _spread(decode_scales(scales).to(exact) * tl.full([], 1 / UNIT, exact), DEPTH)
    return values.to(dtype)


@triton.jit
def store_sums(
    out: tl.tensor, sums: tl.tensor, order: tl.tensor, first: int, end: int, left_column: int, outputs: int
) -> None:
    """Store [columns, rows] sums. The choices are read again, so that they take no registers during the matmul."""
    places = first + tl.arange(0, sums.shape[1])[:, None]
    choices = places if order is None else tl.load(order + places, places < end, 0)
    columns = left_column + tl.arange(0, sums.shape[0])[None, :]
    targets = out + choices.to(tl.int64) * outputs + columns
    tl.store(targets, tl.trans(sums.to(out.dtype.element_ty)), (places < end) & (columns < outputs))


@triton.jit(
    do_not_specialize=["rows", "choices_per_row", "experts", "together"], do_not_specialize_on_alignment=["starts"]
)
def _routed_linear(
    x: tl.tensor,
    x_scales: tl.tensor,  # one for each row, if `x` and `weights` are FP8; this and other unused tensors are None
    weights: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,  # [experts, outputs]
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # float32 [splits, rows, outputs], which takes the place of `out` if the inputs are split
    x_stride: int,
    outputs: int,
    inputs: int,
    rows: int,  # of `out`
    choices_per_row: int,  # of `x`
    experts: int,
    together: int,  # how many blocks of rows run side by side, and so share the weights in the L2 cache
    CODES: tl.constexpr,  # as in `Coding`, or None for weights that the tensor cores take as they are
    INTERLEAVED: tl.constexpr,
    BAND: tl.constexpr,  # how many outputs share a scale
    GROUP: tl.constexpr,  # how many inputs share a scale
    RUN: tl.constexpr,  # for how many inputs a step loads a scale; it divides `DEPTH` and `GROUP`
    TRANSPOSED: tl.constexpr,  # whether `with_outputs_adjacent` has laid out the scales and zero points
    SCALES_SUMS: tl.constexpr,  # whether an output has only one scale, which can wait until the end
    MULTIPLE: tl.constexpr,  # a power of two, up to `DEPTH`, that divides `inputs`
    EXPERTS: tl.constexpr,  # a power of two that is at least `experts`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program multiplies one block of rows by one block of outputs, over one split of the inputs."""
    EACH: tl.constexpr = 1 if CODES is None else 8 if CODES == "int4" or CODES == "e2m1" else 4  # in an element
    EVEN: tl.constexpr = MULTIPLE == DEPTH
    block = tl.program_id(1) * together + tl.program_id(0) % together
    if starts is None:
        expert, first, end = 0, block * ROWS, rows
    else:
        expert, first, end = find_block(starts, experts, block, ROWS, EXPERTS)
    if first >= end:
        return
    expert = tl.cast(expert, tl.int64)
    places = first + tl.arange(0, ROWS)[None, :]
    real_rows = places < end
    choices = places if order is None else tl.load(order + places, real_rows, 0)
    x_rows = (choices // choices_per_row).to(tl.int64)
    left_column = tl.program_id(0) // together * COLUMNS
    columns = left_column + tl.arange(0, COLUMNS)[:, None]
    real = columns < outputs
    width = inputs // MULTIPLE * (MULTIPLE // EACH)  # written so that Triton sees that the rows are aligned
    inputs = width * EACH
    weight_rows = weights + (expert * outputs + columns) * width
    groups = tl.cdiv(inputs, GROUP)
    if TRANSPOSED:
        bands, group_stride = expert * outputs * groups + columns, outputs
    else:
        bands, group_stride = (expert * tl.cdiv(outputs, BAND) + columns // BAND) * groups, 1

    steps = tl.cdiv(inputs, DEPTH)
    split = tl.program_id(2)
    split_steps = tl.cdiv(steps, tl.num_programs(2))
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in tl.range(split * split_steps, tl.minimum(steps, (split + 1) * split_steps), num_stages=STAGES):
        k = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        tile = _load_step(x + x_rows * x_stride + k, real_rows, k, inputs, EVEN)
        j = step * (DEPTH // EACH) + tl.arange(0, DEPTH // EACH)[None, :]
        left = _load_step(weight_rows + j, real, j, width, EVEN)
        group = (step * (DEPTH // RUN) + tl.arange(0, DEPTH // RUN)[None, :]) // (GROUP // RUN)
        scale = None
        zero = None
        if scales is not None and not SCALES_SUMS:
            scale = _load_step(scales + bands + group * group_stride, real, group, groups, EVEN)
        if zero_points is not None:
            zero = _load_step(zero_points + bands + group * group_stride, real, group, groups, EVEN)
        if x_scales is not None:
            # FP8 tensor cores add with less than float32's precision, so each step's products start from zero.
            if SCALES_SUMS:
                sums = tl.dot(left, tile, sums, max_num_imprecise_acc=DEPTH)
            else:
                sums += tl.dot(left, tile) * decode_scales(scale)
        else:
            if CODES is not None:
                left = _dequantize(left, scale, zero, CODES, INTERLEAVED, tile.dtype)
            sums = tl.dot(left, tile, sums, input_precision="ieee")

    if x_scales is not None:
        sums *= tl.load(x_scales + x_rows, real_rows, 0.0)
    if SCALES_SUMS:
        sums *= decode_scales(tl.load(scales + bands, real, 0)).to(tl.float32) / code_unit(CODES, x.dtype.element_ty)
    if factors is not None:
        sums *= tl.load(factors + expert * outputs + columns, real, 0.0)
    if bias is not None:
        sums += tl.load(bias + expert * outputs + columns, real & (split == 0), 0.0)
    if parts is None or tl.num_programs(2) == 1:
        store_sums(out, sums, order, first, end, left_column, outputs)
    else:
        store_sums(parts + split * rows * outputs, sums, order, first, end, left_column, outputs)
