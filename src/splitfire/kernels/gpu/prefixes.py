"""Attention to a prefix that several decoding rows have in common, which is read once for a whole tile of them.

The rows' own attention then starts from these partial results, and skips the prefix's pages.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import DECODE_WIDTH, MAX_SHARED_GROUPS, Batch, LayerCache
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.softmax import empty_softmax, fold_block
from splitfire.kernels.gpu.tiles import Cut, shared_items
from splitfire.kernels.gpu.work import Work, max_rows, zeroed
from splitfire.kernels.specs import AttentionSpec


@dataclass(frozen=True)
class SharedWork:
    """The sharing tokens lie in a list, group by group, and each group starts a new tile."""

    cut: Cut
    tokens: Tensor  # [max_tiles * tile_tokens]: one more than the token at each place in the list, or 0
    pages: Tensor  # the same shape: the length of that token's prefix
    places: Tensor  # [rows]: what to add to a sharing row's tokens to get their places in the list
    splits: Tensor  # [2]: among how many items every tile's pages are divided, and how many tiles there are
    parts: Tensor  # [items, kv_heads, rows, width] float32
    part_logs: Tensor  # [items, kv_heads, rows]


@triton.jit(do_not_specialize=["rows", "tile_tokens", "wave_items", "min_pages"])
def _plan_shared(
    tokens: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    splits: tl.tensor,
    row_starts: tl.tensor,
    shared_groups: tl.tensor,
    shared_pages: tl.tensor,
    rows: int,
    tile_tokens: int,
    wave_items: int,
    min_pages: int,
    GROUPS: tl.constexpr,
    MAX_WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MAX_ROWS: tl.constexpr,
) -> None:
    """Each program places the tokens of one row."""
    row = tl.program_id(0)
    row_group = tl.load(shared_groups + row)
    if row_group < 0:
        return
    every = tl.arange(0, MAX_ROWS)
    widths = tl.load(row_starts + every + 1, every < rows, 0) - tl.load(row_starts + every, every < rows, 0)
    groups = tl.load(shared_groups + every, every < rows, -1)
    place = tl.sum(tl.where((groups == row_group) & (every < row), widths, 0), 0)
    tiles = 0
    for group in tl.static_range(GROUPS):
        group_tiles = tl.cdiv(tl.sum(tl.where(groups == group, widths, 0), 0), tile_tokens)
        place += tl.where(group < row_group, group_tiles * tile_tokens, 0)
        tiles += group_tiles
    longest = tl.max(tl.load(shared_pages + every, every < rows, 0), 0)
    # Every program stores the same numbers here.
    tl.store(splits, tl.maximum(tl.minimum(tl.minimum(wave_items // tiles, longest // min_pages), MAX_SPLITS), 1))
    tl.store(splits + 1, tiles)
    start = tl.load(row_starts + row)
    tl.store(places + row, place - start)
    offsets = tl.arange(0, MAX_WIDTH)
    present = start + offsets < tl.load(row_starts + row + 1)
    tl.store(tokens + place + offsets, start + offsets + 1, present)
    tl.store(pages + place + offsets, tl.load(shared_pages + row), present)


@triton.jit(do_not_specialize=["max_tiles", "table_stride"])
def _attend_shared(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    listed_tokens: tl.tensor,
    listed_pages: tl.tensor,
    all_splits: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    max_tiles: int,
    query_stride: int,
    page_stride: int,
    head_stride: int,
    table_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    item = tl.program_id(1)
    splits = tl.maximum(tl.load(all_splits), 1)
    tile = item // splits
    split = item % splits
    first_place = tile * (ROWS // GROUP)
    first = tl.load(listed_tokens + first_place, tile < max_tiles, 0) - 1
    if first < 0:
        return
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    tokens = tl.load(listed_tokens + first_place + rows // GROUP, rows < ROWS // GROUP * GROUP, 0) - 1
    heads = kv_head * GROUP + rows % GROUP
    real = (tokens >= 0)[:, None] & (dims < HEAD)[None, :]
    q = tl.load(queries + tokens[:, None] * query_stride + heads[:, None] * HEAD + dims[None, :], real, 0.0)
    keys += kv_head * head_stride
    values += kv_head * head_stride
    table = page_table + tl.load(slots + first) * table_stride  # every member of the group has the same KV there
    blocks = tl.load(listed_pages + first_place) * (PAGE // KEYS)
    top, total, mixed = empty_softmax(ROWS, WIDTH)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        top, total, mixed = fold_block(
            q, keys, values, table, block, page_stride, top, total, mixed, rows, rows, KEYS, scale,
            HEAD, WIDTH, PAGE, KEYS, False, False, CAP,
        )  # fmt: skip
    total = tl.maximum(total, 1e-30)
    part_rows = (item * KV_HEADS + kv_head) * ROWS + rows
    tl.store(parts + part_rows[:, None] * WIDTH + dims[None, :], mixed / total[:, None], real)
    tl.store(part_logs + part_rows, top + tl.log2(total), tokens >= 0)


def plan_shared(cut: Cut, batch: Batch, width: int) -> SharedWork:
    device = batch.slots.device
    listed = cut.max_tiles * cut.tile_tokens
    tokens, pages, places, splits = zeroed(device, listed, listed, batch.shape.rows, 2)
    launch(_plan_shared, batch.shape.rows)(
        tokens, pages, places, splits, batch.row_starts, batch.shared_groups, batch.shared_pages,
        batch.shape.rows, cut.tile_tokens, cut.wave_items, cut.tile.min_pages,
        MAX_SHARED_GROUPS, DECODE_WIDTH, cut.max_splits, max_rows(batch),
    )  # fmt: skip
    part_rows = shared_items(cut) * cut.item_rows
    parts = torch.empty((part_rows, width), dtype=torch.float32, device=device)
    part_logs = torch.empty(part_rows, dtype=torch.float32, device=device)
    return SharedWork(cut, tokens, pages, places, splits, parts, part_logs)


def shared_arguments(shared: SharedWork | None, work: Work) -> tuple[Tensor | int, ...]:
    """Return what a kernel for the rows' own pages needs of the shared prefixes, and then whether there are any."""
    if shared:
        return shared.places, shared.splits, shared.parts, shared.part_logs, 1
    # Any tensors of the same types will do, so that one compiled kernel serves both cases.
    return work.items, work.items, work.parts, work.part_logs, 0


def attend_shared(
    spec: AttentionSpec, work: SharedWork, q: Tensor, batch: Batch, cache: LayerCache, scale: float
) -> None:
    """Attend to the shared prefixes, leaving partial results in `work`. `scale` is for scores in base 2."""
    tile = work.cut.tile
    launch(_attend_shared, spec.kv_heads, shared_items(work.cut))(
        q, cache.keys, cache.values, work.parts, work.part_logs, work.tokens, work.pages, work.splits,
        batch.slots, batch.page_table, work.cut.max_tiles,
        q.stride(0), *cache.keys.stride()[:2], batch.page_table.stride(0), scale,
        spec.kv_heads, spec.group, spec.head_size, work.parts.shape[1], cache.keys.shape[2], tile.rows,
        tile.keys, spec.cap, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
