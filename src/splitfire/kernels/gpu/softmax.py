"""The inner step of attention, which folds one block of keys into a running softmax.

The softmax is kept in base 2. For each row, `total` is the sum of the weights and `mixed` is the weighted sum of the
values, both relative to the score `top`.
"""

import math

import triton
import triton.language as tl

from splitfire.kernels.gpu.fp8_kv import scales_after, widen

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`top` starts out finite, so that a row which sees nothing makes no NaN."""
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def fold_scores(
    scores: tl.tensor,  # [rows, keys], yet to be multiplied by `scale`
    scale: tl.tensor,
    values: tl.tensor,  # [keys, width]
    value_scales: tl.tensor | None,  # [keys], for values that were widened from FP8
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if value_scales is None:
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    else:
        # A weight times its value's scale has to fit float16. Counting the scale's exponent in `top` keeps the largest
        # such product between 1 and 2, however large or small the values are.
        exponents = ((value_scales.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
        new_top = tl.maximum(top, tl.max(scores * scale + exponents[None, :], 1))
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    factors = weights
    if value_scales is not None:
        factors = weights * value_scales[None, :]
    mixed = tl.dot(factors.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), mixed


@triton.jit
def fold_part(
    part: tl.tensor, log: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in the result for some other keys. `log` is log2 of its softmax's denominator."""
    new_top = tl.maximum(top, log)
    shrink = tl.exp2(top - new_top)
    weight = tl.where(log > -1e29, tl.exp2(log - new_top), 0.0)  # a part that had no keys counts for nothing
    return new_top, total * shrink + weight, mixed * shrink[:, None] + part * weight[:, None]


@triton.jit
def fold_block(
    q: tl.tensor,
    keys: tl.tensor,  # this and the next point to one head's part of the first page
    values: tl.tensor,
    table: tl.tensor,  # one request's row of the page table
    block: tl.tensor,  # a block is a page, or an equal share of one
    page_stride: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    first_visible: tl.tensor,  # [rows], counted from this block's start
    last_visible: tl.tensor,
    written: tl.tensor,  # how many of this block's positions hold KV
    scale: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    LOCAL: tl.constexpr,  # whether `first_visible` counts
    CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one block of grouped-query attention's keys."""
    BLOCKS: tl.constexpr = PAGE // KEYS
    page_start = tl.load(table + block // BLOCKS).to(tl.int64) * page_stride
    keys += page_start
    values += page_start
    places = tl.arange(0, KEYS)
    in_page = block % BLOCKS * KEYS + places
    dims = tl.arange(0, WIDTH)
    offsets = in_page[:, None] * HEAD + dims[None, :]
    if MASKED or HEAD != WIDTH:
        present = (places[:, None] < written) & (dims[None, :] < HEAD)
        k = tl.load(keys + offsets, present, 0.0)
        v = tl.load(values + offsets, present, 0.0)
    else:
        k = tl.load(keys + offsets)
        v = tl.load(values + offsets)
    scores = tl.dot(q, tl.trans(widen(k, q.dtype)), input_precision="ieee")
    value_scales = None
    if k.dtype == tl.uint8:
        scores *= tl.load(scales_after(keys, PAGE * HEAD) + in_page, places < written, 1.0)[None, :]
        value_scales = tl.load(scales_after(values, PAGE * HEAD) + in_page, places < written, 1.0)
    if CAP > 0:
        # This is CAP * tanh(score / CAP) in base e. The GPU's own tanh is off by 2^-11, which the cap would multiply.
        scores = CAP - 2 * CAP / (1 + tl.exp2(scores * (scale * (2 / CAP))))
        scale = LOG2_E
    if MASKED:
        scores = tl.where(places[None, :] <= last_visible[:, None], scores, -float("inf"))
        if LOCAL:
            scores = tl.where(places[None, :] >= first_visible[:, None], scores, -float("inf"))
    top, total, mixed = fold_scores(scores, scale, widen(v, q.dtype), value_scales, top, total, mixed)
    return top, total, mixed
