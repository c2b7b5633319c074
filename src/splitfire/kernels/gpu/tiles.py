"""How attention's work is cut up on a GPU, and what memory that takes. A memory plan needs this without Triton."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from msgspec.structs import replace

from splitfire.kernels.batch import DECODE_WIDTH, MAX_SHARED_GROUPS, MAX_SHARED_TOKENS, BatchShape, Ints
from splitfire.kernels.specs import AttentionSpec
from splitfire.sizes import cdiv

MAX_SPLITS = 64  # the most splits of one tile's keys, because one program joins them all
MAX_SHARED_SPLITS = 16
HOPPER_SHARED_BYTES = 227 << 10

DECODE_WIDTHS = range(1, DECODE_WIDTH + 1)
_PROMPT_WIDTHS = range(DECODE_WIDTH + 1, 1 << 30)
_Count = Annotated[int, Meta(ge=1, le=8)]
_Keys = Literal[16, 32, 64]


class Tile(Struct, frozen=True, kw_only=True):
    """The settings of one attention launch. Any settings give the same result, apart from rounding."""

    rows: Annotated[int, Meta(ge=16, le=256)]  # (token, head) pairs that a program holds; a power of two
    keys: _Keys = 64  # how many keys it reads at a time: a page, or less if the heads are large
    warps: Literal[4, 8] = 4
    # Each KV load depends on a page-table load, and Triton divides the stages between the two. Five stages therefore
    # give two KV buffers, and three give one.
    stages: _Count
    resident: _Count  # programs that fit a processor at once
    waves: _Count  # how many times over long rows' splits may fill the GPU; shorter items even out the end
    min_pages: _Count = 2  # the fewest pages that a split reads
    fused_join: bool = True  # whether the last split to finish joins them all, which saves a launch


class AttentionTiles(Struct, frozen=True):
    decode: Tile  # for steps with one token a row
    verify: Tile  # for rows with drafts: it holds them all, so they read the KV once
    prefill: Tile  # for prompts, and for a prefix that several rows share


@dataclass
class Card:
    """What the backends know of the GPU."""

    processors: int = 132  # an H100's, for plans that are made without a GPU
    shared_bytes: int = HOPPER_SHARED_BYTES  # the most shared memory that one program may use
    tuned: dict[str, AttentionTiles] = field(default_factory=dict)  # by `tuning_key`

    def tiles(self, spec: AttentionSpec, dtype: torch.dtype) -> AttentionTiles:
        return self.tuned.get(tuning_key(spec, dtype)) or default_tiles(spec, dtype, self.shared_bytes)


@dataclass(frozen=True)
class Cut:
    """How one launch cuts the rows of certain widths into work items. An item is one split of one tile's keys."""

    tile: Tile
    widths: range
    tile_tokens: int
    programs: int  # how many programs an item has: one for each KV head, or for MLA each block of rows
    wave_items: int  # how many items fill the GPU once
    max_tiles: int
    max_splits: int = MAX_SPLITS

    @property
    def max_parts(self) -> int:
        """The most items that belong to tiles with several splits. Each leaves a partial result."""
        return min(self.wave_items * self.tile.waves, self.max_tiles * self.max_splits)

    @property
    def max_items(self) -> int:
        return min(self.max_tiles + self.max_parts, self.max_tiles * self.max_splits)

    @property
    def item_rows(self) -> int:
        return self.programs * self.tile.rows

    @property
    def part_rows(self) -> int:
        return self.max_parts * self.item_rows


def tuning_key(spec: AttentionSpec, dtype: torch.dtype) -> str:
    return f"{spec.heads} heads, {spec.kv_heads} KV heads of {spec.head_size}, {str(dtype).removeprefix('torch.')}"


def default_tiles(spec: AttentionSpec, dtype: torch.dtype, shared_bytes: int = HOPPER_SHARED_BYTES) -> AttentionTiles:
    least = max(16, next_power_of_2(spec.group))
    if dtype.itemsize > 2:  # shared memory has room for few rows and one block of keys
        keys: _Keys = 16 if spec.head_size > 256 else 64
        wide = Tile(rows=max(32, least), keys=keys, stages=1, resident=2, waves=2)
        return AttentionTiles(Tile(rows=least, keys=keys, stages=1, resident=3, waves=4), wide, wide)
    if spec.head_size > 256:
        return _tiles_for_512(least, shared_bytes >= HOPPER_SHARED_BYTES)
    if spec.head_size > 128:
        return _tiles_for_256(spec, least, shared_bytes >= HOPPER_SHARED_BYTES)
    # Hopper multiplies 64 rows in less time than it takes to read their keys, so only large groups get more.
    verify_rows = min(next_power_of_2(DECODE_WIDTH * spec.group), 64 if spec.group <= 8 else 128)
    return AttentionTiles(
        decode=Tile(rows=least, stages=5, resident=3, waves=4),
        verify=Tile(rows=max(verify_rows, least), stages=5 if verify_rows <= 64 else 3, resident=2, waves=4),
        # This tile spills a few registers with four warps, but a similar kernel ran a quarter slower with eight.
        prefill=Tile(rows=max(128, least), stages=3, resident=2, waves=3),
    )


def attention_cuts(
    card: Card, spec: AttentionSpec, dtype: torch.dtype, shape: BatchShape, widths: Ints | None = None
) -> tuple[Cut | None, Cut | None]:
    """Return the launches for a batch's decoding rows and for its prompts. Either is None if it has no such rows."""
    tiles = card.tiles(spec, dtype)
    decode = tiles.decode if widest_decode(shape, widths) == 1 else tiles.verify
    return (
        cut_rows(card, decode, DECODE_WIDTHS, decode.rows // spec.group, spec.kv_heads, shape, widths),
        cut_rows(card, tiles.prefill, _PROMPT_WIDTHS, tiles.prefill.rows // spec.group, spec.kv_heads, shape, widths),
    )


def widest_decode(shape: BatchShape, widths: Ints | None) -> int:
    """Return a bound on the tokens of a batch's decoding rows."""
    return shape.max_width if widths is None else int(widths[widths <= DECODE_WIDTH].max(initial=0))


def shared_cut(card: Card, spec: AttentionSpec, dtype: torch.dtype, shape: BatchShape) -> Cut | None:
    """Return the launch for prefixes that rows have in common. Its tiles hold tokens of several rows."""
    if not shape.shared or spec.is_local:
        return None
    tile = card.tiles(spec, dtype).prefill
    return cut_shared(card, tile, tile.rows // spec.group, spec.kv_heads, shape)


def cut_shared(card: Card, tile: Tile, tile_tokens: int, programs: int, shape: BatchShape) -> Cut:
    tokens = min(shape.tokens, MAX_SHARED_TOKENS)
    max_tiles = cdiv(tokens, tile_tokens) + MAX_SHARED_GROUPS - 1
    wave_items = max(1, card.processors * tile.resident // programs)
    return Cut(tile, DECODE_WIDTHS, tile_tokens, programs, wave_items, max_tiles, MAX_SHARED_SPLITS)


def shared_items(cut: Cut) -> int:
    """Return the most items of a `shared_cut`. Every one of them leaves a partial result."""
    return max(cut.max_tiles, min(cut.wave_items, cut.max_tiles * cut.max_splits))


def padded_width(size: int) -> int:
    """Return the width at which a kernel holds a head: `tl.dot` needs a power of two, and at least 16."""
    return max(16, next_power_of_2(size))


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _tiles_for_256(spec: AttentionSpec, least: int, is_roomy: bool) -> AttentionTiles:
    """Return tiles for heads of up to 256. Unless the card `is_roomy`, each takes under 99 KiB of shared memory."""
    # Half a page of these heads is as large as a page of heads of 128, so the smaller tiles run as those do.
    medium = Tile(rows=max(64, least), keys=32, stages=3, resident=2, waves=2)
    small = Tile(rows=32, keys=32, stages=5, resident=2, waves=4)
    return AttentionTiles(
        decode=replace(small, rows=least, resident=3) if least <= small.rows else medium,
        verify=small if DECODE_WIDTH * spec.group <= small.rows else medium,
        # With eight warps, the sums of 128 rows take half of the registers.
        prefill=Tile(rows=max(128, least), warps=8, stages=3, resident=1, waves=3) if is_roomy else medium,
    )


def _tiles_for_512(least: int, is_roomy: bool) -> AttentionTiles:
    """Return tiles for heads of up to 512. Their sums take so many registers that a processor runs one program."""
    if is_roomy:  # 64 rows are the fewest that Hopper's faster matmul instruction takes
        wide = Tile(rows=max(64, least), keys=32, warps=8, stages=3, resident=1, waves=3)
    else:
        wide = Tile(rows=max(32, least), keys=16, warps=8, stages=3, resident=1, waves=3)
    decode = Tile(rows=16, keys=32, warps=8, stages=5 if is_roomy else 3, resident=1, waves=4)
    return AttentionTiles(decode if least == 16 else wide, wide, wide)


def cut_rows(
    card: Card, tile: Tile, row_widths: range, tile_tokens: int, programs: int, shape: BatchShape, widths: Ints | None
) -> Cut | None:
    """Return the launch for a batch's rows of those widths, or None if it cannot have any."""
    if widths is not None:
        chosen = widths[(widths >= row_widths.start) & (widths < row_widths.stop)]
        max_tiles = int(((chosen + tile_tokens - 1) // tile_tokens).sum())
    elif shape.max_width >= row_widths.start:
        rows = min(shape.rows, shape.tokens // row_widths.start)
        tiles_a_row = cdiv(min(shape.max_width, row_widths.stop - 1), tile_tokens)
        max_tiles = min(rows * tiles_a_row, rows + (shape.tokens - rows) // tile_tokens)
    else:
        max_tiles = 0
    wave_items = max(1, card.processors * tile.resident // programs)
    return Cut(tile, row_widths, tile_tokens, programs, wave_items, max_tiles) if max_tiles else None
