"""Paged attention in Triton. One kernel serves prompt chunks, decoding and draft checks; only its tile differs.

A tile's rows are (token, head) pairs that share a KV head, so each page is read once for the whole group.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache, sharing_tokens
from splitfire.kernels.gpu.launch import launch

MAX_SPLITS = 32
_MOST_SHARED_SPLITS = 16


@triton.jit
def _fold_page(
    q: tl.tensor,
    key_page: tl.tensor,
    value_page: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    first_visible: tl.tensor,  # [rows], counted from this page's start
    last_visible: tl.tensor,
    written: tl.tensor,  # how many of this page's positions are
    scale: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    MASKED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one page into a running softmax, which is kept in base 2."""
    places, dims = tl.arange(0, PAGE), tl.arange(0, WIDTH)
    offsets = places[:, None] * HEAD + dims[None, :]
    if MASKED or HEAD != WIDTH:
        present = (places[:, None] < written) & (dims[None, :] < HEAD)
        k, v = tl.load(key_page + offsets, present, 0.0), tl.load(value_page + offsets, present, 0.0)
    else:
        k, v = tl.load(key_page + offsets), tl.load(value_page + offsets)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if MASKED:
        scores = tl.where(places[None, :] <= last_visible[:, None], scores, -float("inf"))
        if CHUNK:
            scores = tl.where(places[None, :] >= first_visible[:, None], scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["split_stride"])
def _attend_shared(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,  # [splits, tokens, heads, WIDTH]
    part_logs: tl.tensor,
    tiles: tl.tensor,
    shared_pages: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    query_stride: int,
    page_stride: int,
    table_stride: int,
    split_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Tokens of several requests attend to the prefix that they have in common. `_attend` carries on from there."""
    own, kv_head, split, splits = (
        tiles + tl.program_id(0) * (ROWS // GROUP),
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
    )
    first = tl.load(own)
    if first < 0:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tokens, heads = tl.load(own + rows // GROUP, rows < ROWS // GROUP * GROUP, -1), kv_head * GROUP + rows % GROUP
    real = (tokens >= 0)[:, None] & (dims < HEAD)[None, :]
    q = tl.load(queries + tokens[:, None] * query_stride + heads[:, None] * HEAD + dims[None, :], real, 0.0)
    table, pages = page_table + tl.load(slots + first) * table_stride, tl.load(shared_pages + first)
    top, total, mixed = (
        tl.full([ROWS], -1e30, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, WIDTH], tl.float32),
    )
    for page in range(pages * split // splits, pages * (split + 1) // splits):
        at = tl.load(table + page).to(tl.int64) * page_stride + kv_head * (PAGE * HEAD)
        top, total, mixed = _fold_page(
            q, keys + at, values + at, top, total, mixed, rows, rows, PAGE, scale, HEAD, WIDTH, PAGE, False, 0
        )
    total, places = tl.maximum(total, 1e-30), split * split_stride + tokens * (KV_HEADS * GROUP) + heads
    tl.store(parts + places[:, None] * WIDTH + dims[None, :], mixed / total[:, None], real)
    tl.store(part_logs + places, top + tl.log2(total), tokens >= 0)


@triton.jit(do_not_specialize=["shared_splits", "split_stride"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # [tiles, kv_heads, splits, ROWS, WIDTH]
    part_logs: tl.tensor,  # [tiles, kv_heads, splits, ROWS]: log2 of each part's softmax denominator
    tiles: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    shared_pages: tl.tensor,  # these five are of `_attend_shared`; with no splits there, the others are not read
    shared_parts: tl.tensor,
    shared_logs: tl.tensor,
    shared_splits: int,
    split_stride: int,
    query_stride: int,
    page_stride: int,
    table_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,  # HEAD, rounded up to a power of two
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,  # 0, or the run of positions that a token sees within
    SHARES: tl.constexpr,
) -> None:
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if count == 0:
        return
    start = tl.load(positions + first)
    table = page_table + tl.load(slots + first) * table_stride
    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tokens = (first + rows // GROUP).to(tl.int64)
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD + dims[None, :]
    real = (rows < count * GROUP)[:, None] & (dims < HEAD)[None, :]
    q = tl.load(queries + tokens[:, None] * query_stride + columns, real, 0.0)

    # The exact length is read here, so a captured graph shares the pages out evenly at any length.
    skipped = start // CHUNK * CHUNK // PAGE if CHUNK else 0
    if SHARES:
        skipped = tl.load(shared_pages + first, shared_splits > 0, 0)
    pages = tl.cdiv(start + count, PAGE) - skipped
    begin, end = skipped + pages * split // splits, skipped + pages * (split + 1) // splits
    clear_end = tl.maximum(begin, tl.minimum(end, (start + 1) // PAGE))  # every row sees all of a page before this
    if CHUNK:  # ... unless the tile's last chunk starts after the first page does, which is seldom
        clear_end = tl.where((start + count - 1) // CHUNK * CHUNK > skipped * PAGE, begin, clear_end)
    top = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which sees nothing makes no NaN
    total, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    if SHARES:
        for part in tl.range(split, tl.where(skipped > 0, shared_splits, 0), splits, num_stages=1):
            places = part * split_stride + tokens * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
            log = tl.load(shared_logs + places, rows < count * GROUP, -1e30)
            shrink, weight = tl.exp2(top - tl.maximum(top, log)), tl.exp2(log - tl.maximum(top, log))
            before = tl.load(shared_parts + places[:, None] * WIDTH + dims[None, :], real, 0.0)
            weight = tl.where(log > -1e29, weight, 0.0)  # a split that had no pages
            mixed = mixed * shrink[:, None] + before * weight[:, None]
            top, total = tl.maximum(top, log), total * shrink + weight
    for page in range(begin, clear_end):
        at = tl.load(table + page).to(tl.int64) * page_stride + kv_head * (PAGE * HEAD)
        top, total, mixed = _fold_page(
            q, keys + at, values + at, top, total, mixed, rows, rows, PAGE, scale, HEAD, WIDTH, PAGE, False, CHUNK
        )
    for page in tl.range(clear_end, end, num_stages=1):
        at = tl.load(table + page).to(tl.int64) * page_stride + kv_head * (PAGE * HEAD)
        last_visible, written = start + rows // GROUP - page * PAGE, start + count - page * PAGE
        first_visible = last_visible - (start + rows // GROUP) % CHUNK if CHUNK else rows
        top, total, mixed = _fold_page(
            q, keys + at, values + at, top, total, mixed, first_visible, last_visible, written, scale,
            HEAD, WIDTH, PAGE, True, CHUNK,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits > 1:
        part_rows = ((tile * KV_HEADS + kv_head) * splits + split) * ROWS + rows
        tl.store(parts + part_rows[:, None] * WIDTH + dims[None, :], mixed, real)
        tl.store(part_logs + part_rows, top + tl.log2(total))
    else:
        tl.store(out + tokens[:, None] * (KV_HEADS * GROUP * HEAD) + columns, mixed.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["splits"])
def join_parts(
    out: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    tiles: tl.tensor,
    splits: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    split, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    for token in range(count):
        rows = ((tile * KV_HEADS + head // GROUP) * splits + split) * ROWS + token * GROUP + head % GROUP
        logs = tl.load(part_logs + rows, split < splits, -float("inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        present = (split < splits)[:, None] & (dims < HEAD)[None, :]
        mixed = tl.sum(tl.load(parts + rows[:, None] * WIDTH + dims[None, :], present, 0.0) * weights[:, None], 0)
        at = ((first + token).to(tl.int64) * (KV_HEADS * GROUP) + head) * HEAD
        tl.store(out + at + dims, (mixed / tl.sum(weights, 0)).to(out.dtype.element_ty), dims < HEAD)


def tile_rows(head_size: int, group: int, dtype: torch.dtype) -> tuple[int, int]:
    """Rows in a short tile and in a long one. Wide heads get fewer, to fit shared memory."""
    least = triton.next_power_of_2(group)
    return max(16, least), max(32 if _is_wide(head_size, dtype) else 128, least)


def attention(q: Tensor, batch: Batch, cache: LayerCache, scale: float, chunk: int, processors: int) -> Tensor:
    """Tiles split their keys until they fill the processors, which a few tokens on a long context could not."""
    _, kv_heads, page_size, head_size = cache.keys.shape
    group, width = q.shape[1] // head_size // kv_heads, max(16, triton.next_power_of_2(head_size))
    short_rows, long_rows = tile_rows(head_size, group, q.dtype)
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    shape = kv_heads, group, head_size, width

    strides = q.stride(0), cache.keys.stride(0), batch.page_table.stride(0)
    scale, wide = scale * math.log2(math.e), _is_wide(head_size, q.dtype)

    def new_parts(rows: int) -> tuple[Tensor, Tensor]:
        return q.new_empty((rows, width), dtype=torch.float32), q.new_empty(rows, dtype=torch.float32)

    def attend_shared(tiles: Tensor, pages: Tensor) -> tuple[Tensor, Tensor, Tensor, int, int]:
        sharing = min(len(q), sharing_tokens(len(batch.short_tiles), short_rows // group))
        # Most steps have one group, so the tiles that a graph is padded with do not count.
        busy = min(len(tiles), -(-len(batch.short_tiles) // tiles.shape[1])) * kv_heads
        splits, stride = min(_MOST_SHARED_SPLITS, max(1, 2 * processors // busy)), sharing * kv_heads * group
        parts, logs = new_parts(splits * stride)
        launch(_attend_shared, len(tiles), kv_heads, splits)(
            q, cache.keys, cache.values, parts, logs, tiles, pages, batch.slots, batch.page_table, *strides, stride,
            scale, *shape, page_size, long_rows, num_warps=4, num_stages=1 if wide else 3,
        )  # fmt: skip
        return pages, parts, logs, splits, stride

    def attend(tiles: Tensor, rows: int, splits: int, stages: int) -> None:
        splits, shares = min(MAX_SPLITS, max(1, splits)), tiles is batch.short_tiles and not chunk
        parts, logs = new_parts(len(tiles) * kv_heads * splits * rows if splits > 1 else 1)
        shared = tiles, parts, logs, 0, 0
        if shares and batch.shared_tiles is not None and batch.shared_pages is not None:
            shared = attend_shared(batch.shared_tiles, batch.shared_pages)
        launch(_attend, len(tiles), kv_heads, splits)(
            q, cache.keys, cache.values, out, parts, logs, tiles, batch.slots, batch.positions, batch.page_table,
            *shared, *strides, scale, *shape, page_size, rows, chunk, shares,
            num_warps=4,  # a long tile spills a few registers, but a similar kernel ran a quarter slower with eight
            num_stages=1 if wide else stages,
        )  # fmt: skip
        if splits > 1:
            launch(join_parts, len(tiles), kv_heads * group)(out, parts, logs, tiles, splits, *shape, rows, MAX_SPLITS)

    # Looking up a page takes half of the stages. Five keep one page loading while another is read; a long tile has
    # no shared memory for that, and overlaps with a second program on its processor instead. Four short ones fit.
    if count := len(batch.long_tiles) * kv_heads:
        attend(batch.long_tiles, long_rows, 2 * processors // count, 3)
    if count := len(batch.short_tiles) * kv_heads:
        attend(batch.short_tiles, short_rows, -(-4 * processors // count), 5)
    return out


def _is_wide(head_size: int, dtype: torch.dtype) -> bool:
    return head_size > 128 or dtype.itemsize > 2
