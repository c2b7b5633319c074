"""Latent attention for long prompts, with every head's keys and values computed from the cached latents.

That takes under a third of the absorbed form's arithmetic for each pair of a token and a key. The context is expanded
in blocks of bounded size, and a row's results are carried from block to block with their softmax's denominators.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, Ints, LayerCache
from splitfire.kernels.gpu.fp8_kv import scales_after, widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.mla_tiles import Segment
from splitfire.kernels.gpu.softmax import empty_softmax, fold_part, fold_scores
from splitfire.kernels.gpu.tiles import Tile, padded_width
from splitfire.kernels.specs import MlaSpec
from splitfire.kernels.streams import Streams

_PAGE_FIELDS = tl.constexpr(2)
_TILE_FIELDS = tl.constexpr(6)
_GATHER_KEYS = 16


class _Block(NamedTuple):
    """Where a block's entries lie in `ExpandedWork.entries`."""

    first_page_field: int
    pages: int
    first_tile_field: int
    tiles: int


@dataclass(frozen=True)
class ExpandedWork:
    tile: Tile
    blocks: list[_Block]
    entries: Tensor  # int32: for each block, the entries of `_gather_latents` and then those of `_attend_expanded`


@triton.jit(do_not_specialize=["first_field", "table_stride"])
def _gather_latents(
    latents: tl.tensor,
    rope_keys: tl.tensor,
    block_latents: tl.tensor,
    block_rope_keys: tl.tensor,
    entries: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    first_field: int,
    table_stride: int,
    latent_page_stride: int,
    rope_page_stride: int,
    LATENT_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,  # each `_UP` size is rounded up to a power of two
    ROPE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Copy a share of one page into the block. The host may have overrated a row's length, and the rest gets zeros."""
    entry = entries + first_field + tl.program_id(0) * _PAGE_FIELDS
    row = tl.load(entry)
    index = tl.load(entry + 1)
    length = tl.load(positions + tl.load(row_starts + row + 1) - 1) + 1
    page = tl.load(page_table + tl.load(row_slots + row) * table_stride + index, index * PAGE < length, 0).to(tl.int64)
    places = (tl.program_id(1) * KEYS + tl.arange(0, KEYS))[:, None]
    written = index * PAGE + places < length
    targets = tl.program_id(0) * PAGE + places

    dims = tl.arange(0, LATENT_UP)[None, :]
    latents += page * latent_page_stride
    latent = tl.load(latents + places * LATENT_STRIDE + dims, written & (dims < LATENT), 0.0)
    if latent.dtype == tl.uint8:
        latent = widen(latent, tl.float32) * tl.load(scales_after(latents, PAGE * LATENT) + places, written, 0.0)
    tl.store(block_latents + targets * LATENT + dims, latent, dims < LATENT)

    turned = tl.arange(0, ROPE_UP)[None, :]
    rope = tl.load(rope_keys + page * rope_page_stride + places * ROPE_STRIDE + turned, written & (turned < ROPE), 0.0)
    tl.store(block_rope_keys + targets * ROPE + turned, rope, turned < ROPE)


@triton.jit
def _load_columns(starts: tl.tensor, SIZE: tl.constexpr, SIZE_UP: tl.constexpr) -> tl.tensor:
    """Load SIZE elements from each of the [rows] pointers, and pad them with zeros."""
    dims = tl.arange(0, SIZE_UP)[None, :]
    return tl.load(starts[:, None] + dims, dims < SIZE, 0.0)


@triton.jit(do_not_specialize=["first_field"])
def _attend_expanded(
    queries: tl.tensor,
    expanded: tl.tensor,  # [keys, heads, nope + value]
    rope_keys: tl.tensor,  # [keys, rope]
    out: tl.tensor,
    parts: tl.tensor,  # [tokens, heads, value]: this and the next hold the results of the blocks so far
    part_logs: tl.tensor,
    entries: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    first_field: int,
    token_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    NOPE_UP: tl.constexpr,
    ROPE_UP: tl.constexpr,
    VALUE_UP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend for one tile and one head. A head's tiles are neighbours, so that its keys stay in the L2 cache."""
    entry = entries + first_field + tl.program_id(0) * _TILE_FIELDS
    head = tl.program_id(1)
    row = tl.load(entry)
    first = tl.load(row_starts + row) + tl.load(entry + 1)
    first_position = tl.load(entry + 2)  # this and the next three describe the row's segment
    first_key = tl.load(entry + 3)
    segment_keys = tl.load(entry + 4)
    is_last = tl.load(entry + 5) > 0
    count = tl.minimum(ROWS, tl.load(row_starts + row + 1) - first)
    start = tl.load(positions + first) - first_position  # negative for a tile that begins before the segment
    if (start + count <= 0) & ~is_last:
        return

    rows = tl.arange(0, ROWS)
    places = tl.arange(0, KEYS)
    tokens = (first + tl.minimum(rows, count - 1)).to(tl.int64)
    query_starts = queries + tokens * token_stride + head * (NOPE + ROPE)
    q = _load_columns(query_starts, NOPE, NOPE_UP)
    q_rope = _load_columns(query_starts + NOPE, ROPE, ROPE_UP)
    top, total, mixed = empty_softmax(ROWS, VALUE_UP)
    clear_end = tl.minimum(tl.maximum(start + 1, 0), segment_keys) // KEYS  # every row sees all of these blocks
    end = tl.cdiv(tl.minimum(tl.maximum(start + count, 0), segment_keys), KEYS)
    for masked in tl.static_range(2):
        for block in range(clear_end if masked else 0, end if masked else clear_end):
            keys = first_key + block * KEYS + places
            key_starts = expanded + (keys * HEADS + head) * (NOPE + VALUE)
            k = _load_columns(key_starts, NOPE, NOPE_UP)
            v = _load_columns(key_starts + NOPE, VALUE, VALUE_UP)
            rope = _load_columns(rope_keys + keys * ROPE, ROPE, ROPE_UP)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(rope), scores, input_precision="ieee")
            if masked:
                scores = tl.where((block * KEYS + places)[None, :] <= (start + rows)[:, None], scores, -float("inf"))
            top, total, mixed = fold_scores(scores, scale, v, None, top, total, mixed)

    dims = tl.arange(0, VALUE_UP)[None, :]
    pairs = tokens * HEADS + head
    offsets = pairs[:, None] * VALUE + dims
    real = (rows < count)[:, None] & (dims < VALUE)
    if first_position > 0:
        top, total, mixed = fold_part(
            tl.load(parts + offsets, real, 0.0), tl.load(part_logs + pairs), top, total, mixed
        )
    mixed = mixed / total[:, None]
    if is_last:
        tl.store(out + offsets, mixed.to(out.dtype.element_ty), real)
    else:
        tl.debug_barrier()  # every thread has to have read the old results
        tl.store(parts + offsets, mixed, real)
        tl.store(part_logs + pairs, top + tl.log2(total), rows < count)


def plan_expanded(
    packed: list[list[Segment]], widths: Ints, tile: Tile, page_size: int, streams: Streams
) -> ExpandedWork:
    """List each block's pages and tiles, and send the lists to the device without waiting for it."""
    fields: list[int] = []
    blocks = []
    for segments in packed:
        pages = [(one.row, one.first_page + page) for one in segments for page in range(one.pages)]
        tiles = [
            (one.row, offset, one.first_page * page_size, one.place * page_size, one.pages * page_size, one.is_last)
            for one in segments
            for offset in reversed(range(0, widths[one.row], tile.rows))  # the last tiles see the most keys
        ]
        blocks.append(_Block(len(fields), len(pages), len(fields) + len(pages) * _PAGE_FIELDS.value, len(tiles)))
        fields += [field for entry in (*pages, *tiles) for field in entry]
    entries = streams.host_buffer((len(fields),), torch.int32)
    entries.numpy()[:] = np.array(fields, np.int32)
    return ExpandedWork(tile, blocks, streams.upload(entries))


def attend_expanded(
    spec: MlaSpec, work: ExpandedWork, q: Tensor, up: Tensor, out: Tensor, batch: Batch, cache: LayerCache, scale: float
) -> None:
    """Write the results of the work's rows to `out`. `scale` is for scores in base 2."""
    page_size = cache.values.shape[2]
    most_keys = max(block.pages for block in work.blocks) * page_size
    latents = q.new_empty((most_keys, spec.latent))
    rope_keys = q.new_empty((most_keys, spec.rope))
    expanded = q.new_empty((most_keys, spec.heads * (spec.nope + spec.value)))
    parts = q.new_empty(out.shape, dtype=torch.float32)
    part_logs = q.new_empty(out.shape[:2], dtype=torch.float32)
    projection = up.flatten(0, 1).T
    head_sizes = spec.nope, spec.rope, spec.value
    tile = work.tile
    for block in work.blocks:
        launch(_gather_latents, block.pages, page_size // _GATHER_KEYS)(
            cache.values, cache.keys, latents, rope_keys, work.entries,
            batch.row_starts, batch.row_slots, batch.positions, batch.page_table, block.first_page_field,
            batch.page_table.stride(0), cache.values.stride(0), cache.keys.stride(0),
            cache.values.stride(2), cache.keys.stride(2), spec.latent, spec.rope,
            padded_width(spec.latent), padded_width(spec.rope), page_size, _GATHER_KEYS,
        )  # fmt: skip
        keys = block.pages * page_size
        torch.mm(latents[:keys], projection, out=expanded[:keys])
        launch(_attend_expanded, block.tiles, spec.heads)(
            q, expanded, rope_keys, out, parts, part_logs, work.entries, batch.row_starts, batch.positions,
            block.first_tile_field, q.stride(0), scale, spec.heads, *head_sizes, *map(padded_width, head_sizes),
            tile.rows, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
