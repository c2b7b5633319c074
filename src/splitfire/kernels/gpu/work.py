"""Plans attention on the device, once a step: a list of work items of about equal length, from the rows' real lengths.

A tile is a run of one row's tokens. A tile with a long context is split by pages among several items, whose partial
results are joined afterwards. So a single row of 128k tokens keeps the whole GPU busy, and holds up no short row.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.tiles import Cut, next_power_of_2

ITEM_FIELDS = tl.constexpr(8)
_SHORTEST_WAVE = tl.constexpr(16)  # pages; items are not made shorter than this just to get several waves
_JOIN_ELEMENTS = 8192  # how many elements a program holds while it joins: 64 registers a thread


@dataclass(frozen=True)
class Work:
    """One launch's items, and room for their partial results. The layers use it one after another."""

    cut: Cut
    items: Tensor  # [max_items, ITEM_FIELDS], as `load_item` reads them; an unused item has no tokens
    part_items: Tensor  # [max_parts]: one more than the index of the item whose tile's parts start here, or 0
    arrivals: Tensor  # [max_parts, programs]: at a tile's first part, how many of its splits have finished
    parts: Tensor  # [max_parts, programs, rows, width] float32
    part_logs: Tensor  # [max_parts, programs, rows]: log2 of each part's softmax denominator


@triton.jit(
    do_not_specialize=[
        "rows", "min_width", "max_width", "tile_tokens", "wave_items", "waves", "min_pages", "chunk", "window",
        "skips_shared",
    ]
)  # fmt: skip
def _plan_items(
    items: tl.tensor,
    part_items: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    positions: tl.tensor,
    shared_pages: tl.tensor,
    rows: int,
    min_width: int,
    max_width: int,
    tile_tokens: int,
    wave_items: int,
    waves: int,
    min_pages: int,
    chunk: int,
    window: int | None,
    skips_shared: int,
    PAGE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MAX_ROWS: tl.constexpr,
) -> None:
    """Each program works out every row's share, and then writes the items of its own row."""
    row = tl.program_id(0)
    every = tl.arange(0, MAX_ROWS)
    starts = tl.load(row_starts + every, every < rows, 0)
    widths = tl.load(row_starts + every + 1, every < rows, 0) - starts
    chosen = (widths >= min_width) & (widths <= max_width)
    first_positions = tl.load(positions + starts, chosen, 0)
    skipped = tl.load(shared_pages + every, chosen & (skips_shared > 0), 0)
    skipped = tl.where(chunk > 0, (first_positions - first_positions % tl.maximum(chunk, 1)) // PAGE, skipped)
    pages = tl.cdiv(first_positions + widths, PAGE) - skipped
    if window is not None:  # no tile of the row sees more pages than this
        pages = tl.minimum(pages, tl.cdiv(window + tl.minimum(widths, tile_tokens) - 2, PAGE) + 1)
    tiles = tl.where(chosen, tl.cdiv(widths, tile_tokens), 0)

    wave_pages = tl.cdiv(tl.sum(tiles * pages, 0), wave_items)
    item_pages = tl.minimum(wave_pages, tl.maximum(tl.cdiv(wave_pages, waves), _SHORTEST_WAVE))
    # Rounding down keeps the number of parts within `wave_items * waves`.
    all_splits = tl.minimum(tl.maximum(pages // tl.maximum(item_pages, min_pages), 1), MAX_SPLITS)
    counts = tiles * all_splits
    first_item = tl.sum(tl.where(every < row, counts, 0), 0)
    first_part = tl.sum(tl.where((every < row) & (all_splits > 1), counts, 0), 0)
    count = tl.sum(tl.where(every == row, counts, 0), 0)
    if count == 0:
        return

    splits = tl.sum(tl.where(every == row, all_splits, 0), 0)
    row_tiles = count // splits
    start = tl.load(row_starts + row)
    width = tl.load(row_starts + row + 1) - start
    for first in range(0, count, 128):
        index = first + tl.arange(0, 128)
        present = index < count
        # Items that read the same pages are neighbours, so they run together and share those in the L2 cache. A
        # prompt's last tiles see the most keys. Starting them first leaves small ones to even out the end.
        tile = index % row_tiles
        split = index // row_tiles
        offset = (row_tiles - 1 - tile) * tile_tokens
        tile_part = first_part + tile * splits
        item = items + (first_item + index) * ITEM_FIELDS
        tl.store(item, start + offset, present)
        tl.store(item + 1, tl.minimum(tile_tokens, width - offset), present)
        tl.store(item + 2, tl.load(row_slots + row), present)
        tl.store(item + 3, tl.load(positions + start) + offset, present)
        tl.store(item + 4, split, present)
        tl.store(item + 5, splits, present)
        tl.store(item + 6, tile_part, present)
        tl.store(item + 7, row, present)
        tl.store(part_items + tile_part, first_item + index + 1, present & (split == 0) & (splits > 1))


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    item = items + index * ITEM_FIELDS
    first_token = tl.load(item)
    tokens = tl.load(item + 1)
    slot = tl.load(item + 2)
    first_position = tl.load(item + 3)
    split = tl.load(item + 4)
    splits = tl.load(item + 5)
    first_part = tl.load(item + 6)
    row = tl.load(item + 7)
    return first_token, tokens, slot, first_position, split, splits, first_part, row


@triton.jit
def join_rows(
    out: tl.tensor,  # at the tile's first token
    parts: tl.tensor,  # at the tile's first part
    part_logs: tl.tensor,
    splits: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    real_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
) -> tl.tensor:
    """Join the partial results of a few of a tile's rows, and return log2 of their softmax's denominators.

    The loads bypass L1, since other processors wrote the parts.
    """
    rows = first_row + tl.arange(0, JOIN_ROWS)
    dims = tl.arange(0, WIDTH)
    top = tl.full([JOIN_ROWS], -1e30, tl.float32)
    total = tl.zeros([JOIN_ROWS], tl.float32)
    mixed = tl.zeros([JOIN_ROWS, WIDTH], tl.float32)
    for first in tl.range(0, splits, JOIN_PARTS, num_stages=1):
        some = first + tl.arange(0, JOIN_PARTS)
        present = (some < splits)[:, None] & (rows < real_rows)[None, :]
        places = (some * KV_HEADS + kv_head)[:, None] * ROWS + rows[None, :]
        logs = tl.load(part_logs + places, present, -float("inf"), cache_modifier=".cg")
        addresses = parts + places[:, :, None] * WIDTH + dims[None, None, :]
        values = tl.load(addresses, present[:, :, None] & (dims < HEAD)[None, None, :], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 0))
        weights = tl.exp2(logs - new_top[None, :])
        shrink = tl.exp2(top - new_top)
        mixed = mixed * shrink[:, None] + tl.sum(values * weights[:, :, None], 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    heads = rows // GROUP * (KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    total = tl.maximum(total, 1e-30)
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * HEAD + dims[None, :], result, (rows < real_rows)[:, None] & (dims < HEAD)[None, :])
    return top + tl.log2(total)


@triton.jit
def _join_parts(
    out: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    items: tl.tensor,
    part_items: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
) -> None:
    index = tl.load(part_items + tl.program_id(2)) - 1
    if index < 0:
        return
    first_token, tokens, _, _, _, splits, first_part, _ = load_item(items, index)
    first_row = tl.program_id(0) * JOIN_ROWS
    if first_row < tokens * GROUP:
        join_rows(
            out + first_token.to(tl.int64) * (KV_HEADS * GROUP * HEAD),
            parts + first_part * (KV_HEADS * ROWS * WIDTH),
            part_logs + first_part * (KV_HEADS * ROWS),
            splits, tl.program_id(1), first_row, tokens * GROUP,
            KV_HEADS, GROUP, HEAD, WIDTH, ROWS, JOIN_ROWS, JOIN_PARTS,
        )  # fmt: skip


def plan_work(
    cut: Cut, batch: Batch, page_size: int, width: int, *, chunk: int = 0, window: int = 0, skips_shared: bool = False
) -> Work:
    device = batch.slots.device
    items, part_items, arrivals = zeroed(
        device, cut.max_items * ITEM_FIELDS.value, cut.max_parts, cut.max_parts * cut.programs
    )
    launch(_plan_items, batch.shape.rows)(
        items, part_items, batch.row_starts, batch.row_slots, batch.positions, batch.shared_pages,
        batch.shape.rows, cut.widths.start, cut.widths.stop - 1, cut.tile_tokens, cut.wave_items, cut.tile.waves,
        cut.tile.min_pages, chunk, window or None, int(skips_shared), page_size, cut.max_splits, max_rows(batch),
    )  # fmt: skip
    parts = torch.empty((cut.part_rows, width), dtype=torch.float32, device=device)
    part_logs = torch.empty(cut.part_rows, dtype=torch.float32, device=device)
    return Work(cut, items, part_items, arrivals, parts, part_logs)


def join_parts(out: Tensor, work: Work, kv_heads: int, group: int, head_size: int, rows: int) -> None:
    """Join in a launch of its own, which spreads a large tile over many processors."""
    width = work.parts.shape[1]
    block_rows, block_parts = join_block(width)
    launch(_join_parts, triton.cdiv(rows, block_rows), kv_heads, work.cut.max_parts)(
        out, work.parts, work.part_logs, work.items, work.part_items,
        kv_heads, group, head_size, width, rows, block_rows, block_parts,
    )  # fmt: skip


def join_block(width: int) -> tuple[int, int]:
    """Return how many rows, and how many parts of them, a program joins at a time."""
    return min(8, max(1, _JOIN_ELEMENTS // 8 // width)), 8


def max_rows(batch: Batch) -> int:
    """Return a bound on any batch's rows, so that planning kernels are compiled once."""
    return max(512, next_power_of_2(len(batch.page_table)))


def zeroed(device: torch.device, *sizes: int) -> list[Tensor]:
    """Return int32 zeros of those sizes with one launch. Each starts at a multiple of 16 bytes, as Triton prefers."""
    padded = [triton.cdiv(size, 4) * 4 for size in sizes]
    return list(torch.zeros(sum(padded), dtype=torch.int32, device=device).split(padded))
