"""Describes a page's contents, for sizing the pool and for telling whether two pages can be the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import torch

from splitfire.kernels.kv_format import head_planes, plane_bytes, row_planes, token_bytes
from splitfire.kernels.states import Plane, RecentPlanes, StatePlanes
from splitfire.kv.blocks import BlockLayout
from splitfire.kv.spans import Spans
from splitfire.protocol.groups import BlockKind, CacheGroups
from splitfire.sizes import cdiv

CacheKind = Literal["full", "window", "state"]  # what a layer caches: every token, the last few, or a recurrent state
UnitPlaces = list[tuple[int, int]]  # for each unit, which of a block's pages holds it, and from which byte

_PAGE_ALIGNMENT = 256  # bytes, for a page that also holds blocks of other dtypes


@dataclass(frozen=True)
class KvPart:
    """A run of layers that cache the same shape: keys and values of [heads, page_size, head_size].

    With latent attention there are only keys, whose first `latent` numbers are the values too. A draft head's row
    also depends on the next token, so the last row of a page depends on a token outside the page.
    """

    kind: Literal["gqa", "mla", "draft"]
    layers: int
    heads: int
    head_size: int
    local_heads: range  # the heads that this rank holds
    latent: int = 0
    local_layers: range = range(1)  # the layers that this rank holds, counted among this part's
    window: int = 0  # this field and the next are as in `CacheGroups`
    chunked: bool = False
    index_size: int = 0  # the width of an indexer's key, which follows each layer's latents in a page
    # If this is set, the part has only keys, which serve as values too, and one of them for each `ratio` tokens. A key
    # lies in the page of its last token.
    ratio: int = 0
    is_exact: bool = False  # whether the part stays out of FP8; only with a `ratio`

    @property
    def shape_text(self) -> str:
        index = f"+{self.index_size}" if self.index_size else ""
        ratio = f"/{self.ratio}" if self.ratio else ""
        return f"{self.layers}x{self.heads}x{self.head_size}{index}{ratio}"

    @property
    def halves(self) -> int:
        """How many times a layer has each head: once for its keys, and once for any values."""
        return 1 if self.latent or self.ratio else 2


@dataclass(frozen=True)
class StatePart:
    """The recurrent layers. Ranks divide them by key heads, and the planes have this rank's units."""

    layers: int
    heads: int
    local_heads: range
    state: StatePlanes[Plane]
    recent: RecentPlanes[Plane]
    local_layers: range = range(1)

    def all_units(self, plane: Plane) -> int:
        """Return how many units of the plane all ranks have together."""
        return plane.units // len(self.local_heads) * self.heads


@dataclass(frozen=True)
class KvSpec:
    """The contents of a KV page and of each kind of block, and which of them this rank holds.

    `parts` fill the pages that cache every token. The window layers and the recurrent layers use blocks of such pages.
    """

    parts: tuple[KvPart, ...]
    page_size: int
    dtype: torch.dtype
    transposed_keys: bool
    windows: tuple[KvPart, ...] = ()  # they share their blocks, which are kept for the longest window
    state: StatePart | None = None
    kinds: tuple[CacheKind, ...] = ()  # of each of the model's caches; most layers have one
    layers: range = range(0)  # which of those caches this rank holds
    # The page of release 0.1.0, if that ran the model with another. It had every layer's KV, and no MTP layer's.
    released: "KvSpec | None" = None
    fp8: bool = False  # whether keys and values are FP8, as `kernels/kv_format.py` describes; states never are

    @property
    def local_kinds(self) -> tuple[CacheKind, ...]:
        return self.kinds[self.layers.start : self.layers.stop]

    @cached_property
    def page_bytes(self) -> int:
        """The size of a page on this rank. It exceeds `kv_bytes` only if a unit of some block needs more room."""
        if not self.windows and not self.state:
            return self.kv_bytes
        # A stage without a full layer still has room for one, so that its blocks do not take a great many pages.
        units = [self.kv_bytes, *(self.layer_bytes(part) for part in self.parts + self.windows)]
        if self.state:
            units += [plane.unit_bytes for plane in (*self.state.state, *self.state.recent)]
        return cdiv(max(units), _PAGE_ALIGNMENT) * _PAGE_ALIGNMENT

    @property
    def kv_bytes(self) -> int:
        """The size of this rank's `spans`, which lie at the start of a page."""
        return sum(len(part.local_layers) * self.layer_bytes(part) for part in self.parts)

    @property
    def spans(self) -> Spans:
        """The pieces of a whole page that this rank holds, with adjacent pieces merged.

        A whole page goes part by part and layer by layer. A layer has its keys and then any values, head by head.
        """
        spans: list[tuple[int, int]] = []
        part_start = 0
        for part in self.parts:
            head_bytes = self.head_bytes(part)
            blocks_per_layer = part.halves  # a block is one layer's keys, or its values
            for block in range(part.local_layers.start * blocks_per_layer, part.local_layers.stop * blocks_per_layer):
                start = part_start + (block * part.heads + part.local_heads.start) * head_bytes
                size = len(part.local_heads) * head_bytes
                if spans and sum(spans[-1]) == start:  # the previous span ends where this span starts
                    start, previous_size = spans.pop()
                    size += previous_size
                spans.append((start, size))
            part_start += part.layers * blocks_per_layer * part.heads * head_bytes
        return spans

    @property
    def window_places(self) -> UnitPlaces:
        """Where each of this rank's window layers lies in a window block."""
        return self._window_packing[1]

    @property
    def state_places(self) -> list[list[list[UnitPlaces]]]:
        """For a state and then for a recent block: where the units of each plane of each of this rank's layers lie."""
        return [places for _, places in self._state_packings]

    def block_layout(self, kind: BlockKind) -> BlockLayout:
        """Return how this rank holds a block.

        A whole window block is ordered as a whole page is. A whole state goes layer by layer, plane by plane, and then
        unit by unit.
        """
        return self._window_packing[0] if kind == "window" else self._state_packings[kind == "recent"][0]

    def bytes_for(self, tokens: int) -> int:
        """Return the size, on this rank, of enough pages for a request of that many tokens."""
        groups = cache_groups([self])
        return (groups.request_pages(tokens) if groups else cdiv(tokens, self.page_size)) * self.page_bytes

    @property
    def layout(self) -> str:
        """The text that is hashed into page keys. A model keeps the one that it had in an earlier release."""
        return self.released.byte_layout if self.released and not self.fp8 else self.byte_layout

    @property
    def byte_layout(self) -> str:
        """The shapes of a whole page and of whole blocks, as text. They do not depend on the sharding."""
        parts = [f"{part.kind}:{part.shape_text}" for part in self.parts]
        parts += [f"window:{part.shape_text}" for part in self.windows]
        if state := self.state:
            planes = (f"{state.all_units(plane)}x{plane.rows}x{plane.width}x{plane.dtype}" for plane in state.state)
            parts.append(f"state:{state.layers}x({'+'.join(planes)})")
        suffix = " transposed" if self.transposed_keys else ""
        if self.fp8:
            suffix += " fp8"
        return f"{' '.join(parts)} {self.page_size} {self.dtype}{suffix}"

    def head_bytes(self, part: KvPart) -> int:
        """Return the size of one head's keys, or of its values, in a page. All of the head's planes are counted."""
        if part.ratio:
            planes = row_planes(part.head_size, self.dtype, self.fp8 and not part.is_exact, part.index_size)
            return sum(plane_bytes(plane, cdiv(self.page_size, part.ratio)) for plane in planes)
        return self.page_size * token_bytes(
            head_planes(part.head_size, part.latent, self.dtype, self.fp8, part.index_size)
        )

    def layer_bytes(self, part: KvPart) -> int:
        """Return the size of one layer in a page, on this rank."""
        return part.halves * len(part.local_heads) * self.head_bytes(part)

    @cached_property
    def _window_packing(self) -> tuple[BlockLayout, UnitPlaces]:
        """A layer is one unit, because attention kernels find all of its heads from one page table."""
        sizes = [part.layers * part.halves * part.heads * self.head_bytes(part) for part in self.windows]
        layout = BlockLayout(self.page_bytes, sum(sizes))
        places = []
        for part, part_start in zip(self.windows, accumulate(sizes, initial=0), strict=False):
            head_bytes = self.head_bytes(part)
            for layer in part.local_layers:
                halves = range(part.halves * layer, part.halves * (layer + 1))
                starts = [part_start + (half * part.heads + part.local_heads.start) * head_bytes for half in halves]
                places.append(layout.add((start, len(part.local_heads) * head_bytes) for start in starts))
        return layout, places

    @cached_property
    def _state_packings(self) -> list[tuple[BlockLayout, list[list[UnitPlaces]]]]:
        part = self.state
        if not part:
            return [(BlockLayout(self.page_bytes, 0), [])] * 2
        return [self._pack_planes(part, planes) for planes in (part.state, part.recent)]

    def _pack_planes(self, part: StatePart, planes: Sequence[Plane]) -> tuple[BlockLayout, list[list[UnitPlaces]]]:
        layer_bytes = sum(part.all_units(plane) * plane.unit_bytes for plane in planes)
        layout = BlockLayout(self.page_bytes, part.layers * layer_bytes)
        places: list[list[UnitPlaces]] = []
        for layer in part.local_layers:
            places.append([])
            start = layer * layer_bytes
            for plane in planes:
                first_unit = part.local_heads.start * plane.units // len(part.local_heads)
                starts = (start + (first_unit + unit) * plane.unit_bytes for unit in range(plane.units))
                places[-1].append([layout.add([(whole, plane.unit_bytes)]) for whole in starts])
                start += part.all_units(plane) * plane.unit_bytes
        return layout, places


def cache_groups(stages: Sequence[KvSpec]) -> CacheGroups | None:
    """Return the sizes of a worker's blocks. Each rank has its part in the same pages, so the fullest stage decides."""
    spec = stages[0]
    if not spec.windows and not spec.state:
        return None

    def pages(kind: BlockKind) -> int:
        return max(stage.block_layout(kind).pages for stage in stages)

    return CacheGroups(
        page_size=spec.page_size,
        window=max((part.window for part in spec.windows), default=0),
        chunked=any(part.chunked for part in spec.windows),
        window_pages=pages("window"),
        state_pages=pages("state"),
        recent_pages=pages("recent"),
    )
