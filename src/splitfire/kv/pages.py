"""Presents a worker's KV pages to tiers and peers as whole pages, however the worker's ranks divide them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from torch import Tensor

from splitfire.kv.memory import PageMemory
from splitfire.kv.released import ReleasedPages
from splitfire.kv.shard import RankLayout
from splitfire.kv.shards import Shards, deal
from splitfire.kv.slices import BlockSlices
from splitfire.kv.spans import ByteRun, RunGroup, group_runs, match, size_of
from splitfire.kv.staging import Box, Part

Plan = list[list[RunGroup]]  # for each rank, the runs between its page, as their source, and a whole page


class WorkerPages:
    """Reads and writes whole pages, by having each rank copy its part of them.

    `memory` is the leader's part. Each of `others` is a function that calls the methods of another rank's `Shard`.
    """

    def __init__(self, memory: PageMemory, machine: str, others: Sequence[Callable[..., Any]] = ()) -> None:
        self._memory = memory
        self.shards = Shards(memory, machine, others)
        self.on_each_rank = self.shards.on_each_rank
        self.on_gpu = memory.pages.is_cuda
        self.layouts = self.on_each_rank(lambda shard, _: msgspec.convert(shard.layout(), RankLayout))
        self.spans = [layout.spans for layout in self.layouts]
        self.page_bytes = max(start + size for spans in self.spans for start, size in spans)
        # The bytes of one page on all ranks together. This exceeds `page_bytes` if ranks hold the same heads,
        # or if their pages are made larger for the sake of blocks.
        self.held_bytes = sum(layout.page_bytes for layout in self.layouts)
        self._read_plans = self._plan_reads()
        self._write_plan = [group_runs(_as_source(spans)) for spans in self.spans]
        self._turns = itertools.count()
        self.slices = BlockSlices(memory, self.layouts, self.shards, self.page_bytes)

        # Page keys cover the layout that a model had when it was first released. If its bytes have changed since,
        # `variant` is today's layout, and bytes must be exchanged only with workers that have the same.
        spec = memory.spec
        self.variant = "" if spec.byte_layout == spec.layout else spec.byte_layout
        self.released = ReleasedPages(spec, self.page_bytes) if self.variant else None

    def read(self, pages: Sequence[int], rows: Tensor) -> None:
        """Copy `pages` to the first rows of the host tensor `rows`. Bytes that several ranks hold are copied once."""
        if self.shards.copies_directly(rows):
            self._memory.copy(self._memory.kv, pages, rows, range(len(pages)))
        else:
            shares = deal(len(pages), self._read_plans, next(self._turns))
            self.shards.gather(self._parts(pages, rows, shares), rows)

    def write(self, rows: Tensor, pages: Sequence[int]) -> None:
        """Copy the first rows of the host tensor `rows` to `pages`."""
        if self.shards.copies_directly(rows):
            self._memory.copy(rows, range(len(pages)), self._memory.kv, pages)
        else:
            self.shards.scatter(rows, self._parts(pages, rows, [(self._write_plan, range(len(pages)))]))

    def reading(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Yield each page's bytes, which stay valid until the next page is asked for.

        With a single rank on a CPU, the bytes are the page itself and not a copy.
        """
        if self._is_in_host_memory:
            yield from _row_views(self._memory.kv, pages)
            return
        for rows, batch in self.shards.in_batches(pages, self.page_bytes):
            self.read(batch, rows)
            yield from _row_views(rows, range(len(batch)))

    def writing(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Yield a buffer to fill for each page. The pages hold what was written once the iterator has ended."""
        if self._is_in_host_memory:
            yield from _row_views(self._memory.kv, pages)
            return
        for rows, batch in self.shards.in_batches(pages, self.page_bytes):
            yield from _row_views(rows, range(len(batch)))
            self.write(rows, batch)

    @property
    def _is_in_host_memory(self) -> bool:
        return not self.on_gpu and len(self.shards) == 1

    def _plan_reads(self) -> list[Plan]:
        """Return the ways to assemble a whole page. There are several only if ranks hold the same bytes."""
        plans = []
        for order in self.shards.source_orders():
            matched = match([(0, self.page_bytes)], [self.spans[rank] for rank in order])
            plan = [group_runs(matched[order.index(rank)]) for rank in range(len(order))]
            if plan not in plans:
                plans.append(plan)
        return plans

    def _parts(self, pages: Sequence[int], rows: Tensor, shares: list[tuple[Plan, range]]) -> list[Part]:
        """Return each rank's part of a copy between `pages` and `rows`. Each share is a plan and the rows it is for."""
        parts = []
        for rank, layout in enumerate(self.layouts):
            part = Part([], [])
            kv_bytes = size_of(layout.spans)
            for plan, indices in shares:
                packed_start = len(part.ranges) * kv_bytes
                row_start = int(rows.storage_offset()) + indices.start * rows.stride(0)
                for group in plan[rank]:
                    box = Box(
                        shape=(len(indices), group.number, group.size),
                        packed_start=packed_start + group.source,
                        packed_strides=(kv_bytes, group.source_step, 1),
                        buffer_start=row_start + group.target,
                        buffer_strides=(rows.stride(0), group.target_step, 1),
                    )
                    part.boxes.append(box)
                if plan[rank]:
                    part.ranges.extend((pages[index] * layout.page_bytes, kv_bytes) for index in indices)
            parts.append(part)
        return parts


def _as_source(spans: Sequence[tuple[int, int]]) -> list[ByteRun]:
    """Return the runs from a rank's page to a whole page."""
    offsets = itertools.accumulate((size for _, size in spans), initial=0)
    return [ByteRun(offset, start, size) for offset, (start, size) in zip(offsets, spans, strict=False)]


def _row_views(rows: Tensor, indices: Sequence[int]) -> Iterator[memoryview]:
    array = rows.numpy()
    return (array[index].data for index in indices)
