"""How latent attention's work is cut up on a GPU, and which rows attend with expanded keys. This needs no Triton."""

from dataclasses import replace
from typing import NamedTuple

import torch

from splitfire.kernels.batch import DECODE_WIDTH, BatchShape, Ints
from splitfire.kernels.gpu import tiles
from splitfire.kernels.gpu.tiles import Card, Cut, Tile
from splitfire.kernels.specs import MlaSpec
from splitfire.sizes import cdiv

NEVER = 1 << 30  # as a width, which no row has

_MAX_SPLITS = 128  # there is one KV head, so a single long row needs this many to fill a GPU
_EXPANDED_BYTES = 128 << 20  # of the keys and values that exist at one time


class Segment(NamedTuple):
    """A run of one row's pages, whose keys and values are expanded together."""

    row: int
    first_page: int  # counted within the row
    pages: int
    place: int  # how many pages of other rows come before these in the expanded block
    is_last: bool  # whether the row ends here


def absorbed_cuts(
    card: Card, spec: MlaSpec, dtype: torch.dtype, shape: BatchShape, widths: Ints | None = None, limit: int = NEVER
) -> tuple[Cut | None, Cut | None]:
    """Return the launches for a batch's decoding rows, and for its prompts of fewer than `limit` tokens."""
    wide = _wide_tile(card, dtype)
    decode = wide
    if spec.heads <= 16 and tiles.widest_decode(shape, widths) == 1:
        decode = _narrow_tile(card, dtype)

    def cut(tile: Tile, row_widths: range) -> Cut | None:
        found = tiles.cut_rows(card, tile, row_widths, *_tokens_and_programs(spec, tile), shape, widths)
        return found and replace(found, max_splits=_MAX_SPLITS)

    return cut(decode, tiles.DECODE_WIDTHS), cut(wide, range(DECODE_WIDTH + 1, limit))


def shared_cut(card: Card, spec: MlaSpec, dtype: torch.dtype, shape: BatchShape) -> Cut | None:
    """Return the launch for prefixes that rows have in common."""
    if not shape.shared:
        return None
    tile = _wide_tile(card, dtype)
    cut = tiles.cut_shared(card, tile, *_tokens_and_programs(spec, tile), shape)
    # A tile may hold a single token, so that there are many tiles. Shorter items then even out the end.
    return replace(cut, wave_items=cut.wave_items * tile.waves, max_splits=_MAX_SPLITS)


def shared_tile(card: Card, spec: MlaSpec, dtype: torch.dtype) -> tuple[int, int]:
    """Return how many tokens and how many rows a tile of any `shared_cut` has."""
    tile = _wide_tile(card, dtype)
    tokens, programs = _tokens_and_programs(spec, tile)
    return tokens, programs * tile.rows


def sparse_tile(card: Card, heads: int, dtype: torch.dtype) -> Tile:
    """Return the tile of sparse attention, whose rows are the heads of one token."""
    return _narrow_tile(card, dtype) if heads <= 32 else _wide_tile(card, dtype)


def expanded_tile(card: Card, dtype: torch.dtype) -> Tile:
    """Return the tile of attention with expanded keys. Its rows are tokens, because each head has its own keys."""
    if dtype.itemsize > 2:
        return Tile(rows=32, keys=32, stages=1, resident=2, waves=1)
    if card.shared_bytes >= tiles.HOPPER_SHARED_BYTES:
        return Tile(rows=128, keys=64, warps=8, stages=3, resident=1, waves=1)
    return Tile(rows=128, keys=32, warps=8, stages=3, resident=1, waves=1)


def expanded_width(card: Card, spec: MlaSpec, dtype: torch.dtype) -> int:
    """Return the fewest tokens that a row needs for expanded keys to be cheaper, however long its context is.

    The costs are the multiplications for one key of the context and one head.
    """
    if spec.expanded_width:
        return spec.expanded_width
    absorbed = 2 * spec.latent + spec.rope  # for each token of the row, as is the next
    expanded = spec.nope + spec.rope + spec.value
    expanding = spec.latent * (spec.nope + spec.value)
    if expanded >= absorbed:
        return NEVER
    # Expanded keys are not split among programs, so a row that cannot fill the GPU takes as long as one that just does.
    tile = expanded_tile(card, dtype)
    filling_tokens = cdiv(card.processors * tile.resident * tile.rows, spec.heads)
    when_full = cdiv(expanding, absorbed - expanded)
    when_not_full = cdiv(expanding + expanded * filling_tokens, absorbed)
    return max(DECODE_WIDTH + 1, when_full, when_not_full)


def expanded_pages(spec: MlaSpec, dtype: torch.dtype, page_size: int) -> int:
    """Return the most pages in one block of expanded keys and values."""
    return spec.expanded_pages or max(1, _EXPANDED_BYTES // (page_size * expanded_key_bytes(spec, dtype)))


def expanded_key_bytes(spec: MlaSpec, dtype: torch.dtype) -> int:
    """Return what one position takes in a block: its latent and its rope key, and every head's key and value."""
    return (spec.latent + spec.rope + spec.heads * (spec.nope + spec.value)) * dtype.itemsize


def pack_blocks(row_pages: dict[int, int], block_pages: int) -> list[list[Segment]]:
    """Pack that many pages of each row, in order, into blocks. A row has at most one segment in a block."""
    blocks: list[list[Segment]] = []
    used = block_pages
    for row, pages in row_pages.items():
        done = 0
        while done < pages:
            if used == block_pages:
                blocks.append([])
                used = 0
            count = min(pages - done, block_pages - used)
            blocks[-1].append(Segment(row, done, count, used, is_last=done + count == pages))
            done += count
            used += count
    return blocks


def _tokens_and_programs(spec: MlaSpec, tile: Tile) -> tuple[int, int]:
    """A program holds all heads of several tokens or, if there are too many heads for that, some of one token's."""
    return max(1, tile.rows // spec.heads), cdiv(spec.heads, tile.rows)


def _narrow_tile(card: Card, dtype: torch.dtype) -> Tile:
    if dtype.itemsize > 2:  # a block of keys has to fit shared memory beside the queries
        return Tile(rows=16, keys=16, stages=3, resident=2, waves=2)
    stages = 5 if card.shared_bytes >= tiles.HOPPER_SHARED_BYTES else 3
    return Tile(rows=16, keys=32, stages=stages, resident=2, waves=2)


def _wide_tile(card: Card, dtype: torch.dtype) -> Tile:
    """The float32 sums of 64 rows of 512 take half of a processor's registers, so no tile has more rows."""
    if dtype.itemsize > 2:
        return _narrow_tile(card, dtype)
    if card.shared_bytes >= tiles.HOPPER_SHARED_BYTES:  # 64 rows are the fewest that Hopper's faster matmul takes
        return Tile(rows=64, keys=32, warps=8, stages=5, resident=1, waves=2)
    return Tile(rows=32, keys=32, warps=8, stages=3, resident=1, waves=2)
