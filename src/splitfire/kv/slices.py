"""Presents blocks to tiers and peers as slices of a whole page's size, however the worker's ranks pack them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from splitfire.kv.blocks import Placement
from splitfire.kv.memory import PageMemory
from splitfire.kv.placements import PageRun, cut, match_placements
from splitfire.kv.shard import RankLayout
from splitfire.kv.shards import Shards
from splitfire.kv.staging import Box, Part
from splitfire.protocol.groups import BlockKind, BlockPages

# For each kind of block, each rank and each slice: the runs between the rank's block, as their source, and the slice.
Plan = dict[BlockKind, list[list[list[PageRun]]]]


class Slice(NamedTuple):
    """The part of a whole block that starts `number` slices into it."""

    block: BlockPages
    number: int


class BlockSlices:
    """Reads and writes slices of whole blocks. A state is far larger than a page, so it never moves in one piece."""

    def __init__(self, memory: PageMemory, ranks: list[RankLayout], shards: Shards, size: int) -> None:
        self._memory = memory
        self._ranks = ranks
        self._shards = shards
        self._size = size
        self._cuts: dict[BlockKind, list[Placement]] = {}
        self._reads: Plan = {}
        self._writes: Plan = {}
        order = shards.source_orders()[0]
        for kind in ranks[0].blocks:
            slices = cut(memory.spec.block_layout(kind).whole_bytes, size)
            self._cuts[kind] = slices
            self._reads[kind] = [[[] for _ in slices] for _ in ranks]
            self._writes[kind] = [[[] for _ in slices] for _ in ranks]
            matched = match_placements(slices, [ranks[rank].blocks[kind] for rank in order])
            for rank, runs in zip(order, matched, strict=True):
                for run in runs:
                    self._reads[kind][rank][run.target_page].append(run)
                for run in match_placements(ranks[rank].blocks[kind], [slices])[0]:
                    self._writes[kind][rank][run.source_page].append(run.reversed())

    def count(self, kind: BlockKind) -> int:
        """Return how many slices a block of that kind has."""
        return len(self._cuts[kind])

    def of(self, blocks: Sequence[BlockPages]) -> list[Slice]:
        return [Slice(block, number) for block in blocks for number in range(self.count(block.kind))]

    def read(self, slices: Sequence[Slice], rows: Tensor) -> None:
        """Copy the slices to the first rows of the host tensor `rows`. A block's last slice is padded with zeros."""
        array = rows.numpy()
        for row, one in enumerate(slices):
            array[row, self._bytes_in(one) :] = 0
        runs = self._runs(self._reads, slices)
        if self._shards.copies_directly(rows):
            self._memory.copy_page_runs(self._memory.pages, rows, runs[0])
        else:
            self._shards.gather(self._parts(runs, rows), rows)

    def write(self, rows: Tensor, slices: Sequence[Slice]) -> None:
        """Copy the first rows of the host tensor `rows` to the slices."""
        runs = self._runs(self._writes, slices)
        if self._shards.copies_directly(rows):
            self._memory.copy_page_runs(rows, self._memory.pages, [run.reversed() for run in runs[0]])
        else:
            self._shards.scatter(rows, self._parts(runs, rows))

    def reading(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        """Yield the whole blocks' bytes a slice at a time. Each slice stays valid until the next is asked for."""
        for rows, batch in self._shards.in_batches(self.of(blocks), self._size):
            self.read(batch, rows)
            yield from self._views(rows, batch)

    def writing(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        """Yield a buffer to fill for each slice. The blocks hold what was written once the iterator has ended."""
        for rows, batch in self._shards.in_batches(self.of(blocks), self._size):
            yield from self._views(rows, batch)
            self.write(rows, batch)

    def _runs(self, plan: Plan, slices: Sequence[Slice]) -> list[list[PageRun]]:
        """Return, for each rank, the runs from its pages to the slices' rows."""
        return [
            [
                run._replace(source_page=block.pages[run.source_page], target_page=row)
                for row, (block, number) in enumerate(slices)
                for run in plan[block.kind][rank][number]
            ]
            for rank in range(len(self._ranks))
        ]

    def _parts(self, runs_by_rank: list[list[PageRun]], rows: Tensor) -> list[Part]:
        parts = []
        for layout, runs in zip(self._ranks, runs_by_rank, strict=True):
            part = Part([], [])
            packed_start = 0
            for page, offset, row, column, size in runs:
                buffer_start = int(rows.storage_offset()) + row * rows.stride(0) + column
                part.ranges.append((page * layout.page_bytes + offset, size))
                part.boxes.append(Box((size,), packed_start, (1,), buffer_start, (1,)))
                packed_start += size
            parts.append(part)
        return parts

    def _views(self, rows: Tensor, slices: Sequence[Slice]) -> Iterator[memoryview]:
        array = rows.numpy()
        return (array[row, : self._bytes_in(one)].data for row, one in enumerate(slices))

    def _bytes_in(self, one: Slice) -> int:
        return self._cuts[one.block.kind][one.number].size
