"""Finds the keys that have each token's highest scores, without sorting.

Four passes over the scores find the lowest score that is kept, a byte at a time, and a fifth lists the positions. In a
step of few tokens, several programs first reduce a part of a long row each, so that one row does not take long.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch
from splitfire.kernels.gpu.launch import launch

_BLOCK = 2048
_WARPS = 8


@triton.jit
def visible_lengths(
    tokens: tl.tensor, end: tl.tensor, positions: tl.tensor, row_starts: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Return how many positions each token sees. That is 0 for padding, and for the tokens from `end` on."""
    return tl.load(positions + tokens, (tokens < end) & (tokens < tl.load(row_starts + rows)), -1) + 1


@triton.jit
def key_places(
    table: tl.tensor, keys: tl.tensor, present: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Return where keys lie, as the reference's `key_places` does."""
    ROWS: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    return tl.load(table + ((keys + 1) * RATIO - 1) // PAGE, present, 0) * ROWS + keys % ROWS


@triton.jit
def _load_ordered(scores: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores, and unsigned integers that are in the same order."""
    values = tl.load(scores, present, 0.0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # minus zero equals zero
    return values, (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _find_cutoff(
    scores: tl.tensor, length: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the lowest of the `count` highest scores, as an ordered integer, and how many of those equal it."""
    digits = tl.arange(0, 256)
    cutoff = tl.full([], 0, tl.uint32)
    for byte in range(4):
        shift = tl.cast(24 - 8 * byte, tl.uint32)
        counts = tl.zeros([256], tl.int32)
        for start in range(0, length, BLOCK):
            at = start + tl.arange(0, BLOCK)
            _, ordered = _load_ordered(scores + at, at < length)
            has_same_start = (ordered ^ cutoff) >> shift < 256
            counts += tl.histogram((ordered >> shift & 255).to(tl.int32), 256, (at < length) & has_same_start)
        higher = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        digit = tl.min(tl.where(higher < count, digits, 255), 0)
        count -= tl.sum(tl.where(digits == digit, higher, 0), 0)
        cutoff |= digit.to(tl.uint32) << shift
    return cutoff, count


@triton.jit
def _keep_block(
    scores: tl.tensor, present: tl.tensor, cutoff: tl.tensor, ties: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a block's scores, which of them are kept and where, and the new `ties` and `kept`.

    `ties` is how many more scores that equal the cutoff are kept, and `kept` is how many have been kept so far.
    """
    values, ordered = _load_ordered(scores, present)
    is_tied = (present & (ordered == cutoff)).to(tl.int32)
    is_kept = (present & (ordered > cutoff)) | ((is_tied > 0) & (tl.cumsum(is_tied, 0) <= ties))
    targets = kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
    return values, is_kept, targets, ties - tl.sum(is_tied, 0), kept + tl.sum(is_kept.to(tl.int32), 0)


@triton.jit
def _count_parts(length: tl.tensor, top_k: tl.tensor, max_parts: tl.tensor) -> tl.tensor:
    """The square root makes a part about as long as all parts' results, and no part shorter than `top_k`."""
    return tl.maximum(1, tl.minimum(max_parts, tl.sqrt((length // top_k).to(tl.float32)).to(tl.int32)))


@triton.jit(do_not_specialize=["first", "rows", "score_stride", "top_k", "max_parts"])
def _reduce_parts(
    scores: tl.tensor,
    best_scores: tl.tensor,  # this and the next are [tokens, max_parts, top_k]
    best_positions: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    first: int,
    rows: int,
    score_stride: int,
    top_k: int,
    max_parts: int,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    part = tl.program_id(1)
    length = visible_lengths(first + index, first + index + 1, positions, row_starts, rows) // RATIO
    parts = _count_parts(length, top_k, max_parts)
    if (parts == 1) | (part >= parts):
        return
    begin = length // parts * part
    length = tl.where(part == parts - 1, length - begin, length // parts)
    scores += index * score_stride + begin
    cutoff, ties = _find_cutoff(scores, length, top_k, BLOCK)
    kept = (index * max_parts + part) * top_k
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values, is_kept, targets, ties, kept = _keep_block(scores + at, at < length, cutoff, ties, kept)
        tl.store(best_scores + targets, values, is_kept)
        tl.store(best_positions + targets, begin + at, is_kept)


@triton.jit(do_not_specialize=["first", "rows", "score_stride", "top_k", "max_parts", "table_stride"])
def _list_places(
    scores: tl.tensor,
    best_scores: tl.tensor,
    best_positions: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    first: int,
    rows: int,
    score_stride: int,
    top_k: int,
    max_parts: int,
    RATIO: tl.constexpr,
    slots: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    places: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    token = first + index
    length = visible_lengths(token, token + 1, positions, row_starts, rows) // RATIO
    table = page_table + tl.load(slots + token).to(tl.int64) * table_stride
    places += token.to(tl.int64) * top_k
    if length <= top_k:  # the token sees every position, and has no scores
        for start in range(0, top_k, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(
                places + at, tl.where(at < length, key_places(table, at, at < length, RATIO, PAGE), -1), at < top_k
            )
        return
    parts = _count_parts(length, top_k, max_parts)
    scores += index * score_stride
    if parts > 1:
        scores = best_scores + index * max_parts * top_k
        length = parts * top_k
    cutoff, ties = _find_cutoff(scores, length, top_k, BLOCK)
    kept = 0
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        _, is_kept, targets, ties, kept = _keep_block(scores + at, at < length, cutoff, ties, kept)
        chosen = tl.load(best_positions + index * max_parts * top_k + at, is_kept & (parts > 1), 0)
        chosen = tl.where(parts > 1, chosen, at)
        tl.store(places + targets, key_places(table, chosen, is_kept, RATIO, PAGE), is_kept)


def list_best_places(
    scores: Tensor, tokens: range, max_parts: int, batch: Batch, ratio: int, page_size: int, places: Tensor
) -> None:
    """Fill those tokens' rows of `places`, as `Selection` describes them. `scores` has a row for each of the tokens."""
    top_k = places.shape[1]
    best_scores = scores.new_empty((len(tokens), max_parts, top_k) if max_parts > 1 else 1)
    best_positions = torch.empty_like(best_scores, dtype=torch.int32)
    common = (
        scores, best_scores, best_positions, batch.positions, batch.row_starts,
        tokens.start, batch.shape.rows, scores.stride(0), top_k, max_parts, ratio,
    )  # fmt: skip
    if max_parts > 1:
        launch(_reduce_parts, len(tokens), max_parts)(*common, _BLOCK, num_warps=_WARPS)
    launch(_list_places, len(tokens))(
        *common, batch.slots, batch.page_table, batch.page_table.stride(0), places, page_size, _BLOCK, num_warps=_WARPS
    )
