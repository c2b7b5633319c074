"""Each running request's state on the device, so that a step can be launched before the last one has ended."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from splitfire.engine.transfer import upload
from splitfire.kernels.batch import Batch, Ints, cut_tiles, ramps, sharing_tokens
from splitfire.kernels.reference import Kernels
from splitfire.scheduler.scheduler import Capacity
from splitfire.scheduler.sharing import MOST_GROUPS
from splitfire.scheduler.step import Shared, Step


class SlotPages:
    """One more slot than the scheduler knows of takes a graph's padding. It stays empty and has its own page."""

    def __init__(self, capacity: Capacity, kernels: Kernels, tile_tokens: tuple[int, int]) -> None:
        self._spare = capacity.slots
        self._device = kernels.device
        self._graph_sizes, self._mixed_sizes = kernels.graph_sizes, kernels.mixed_sizes
        self._tile_tokens = tile_tokens
        shape = capacity.slots + 1, -(-capacity.context // capacity.page_size)
        self.page_table = torch.full(shape, capacity.pages, dtype=torch.int32, device=self._device)

    @staticmethod
    def bytes_for(capacity: Capacity) -> int:
        return 4 * (capacity.slots + 1) * -(-capacity.context // capacity.page_size)

    def add_pages(self, new_pages: list[tuple[int, int, int]]) -> None:
        if new_pages:
            slots, places, pages = upload(self._device, *np.array(new_pages).T)
            self.page_table[slots, places] = pages

    def arrange(
        self, slots: Ints, widths: Ints, shared: Sequence[Shared] = (), *, shift: int = 0, eager: bool = False
    ) -> Batch:
        """A batch, padded if a graph can take it, whose ids and positions are only offsets from the end of the KV."""
        token_slots, offsets = np.repeat(slots, widths), ramps(widths) + shift
        short, long = cut_tiles(widths, *self._tile_tokens)
        plain = None if eager or len(long) else _next_size(self._graph_sizes, len(offsets))
        size = plain or (None if eager else _next_size(self._mixed_sizes, len(offsets)))
        if size and (len(long) or size > len(short)):
            # Padding tokens write to the spare slot's page, and belong to no tile: their results are never read.
            token_slots, offsets = _padded(token_slots, size, self._spare), _padded(offsets, size)
            # The fewer tiles there are, the more each splits its keys. So beside a prompt they are padded only so far.
            short = _padded(short, plain or min(_next_power(4, len(short)), size))
            long = _padded(long, _next_power(2, len(long)))
        sharing = self._share(widths, shared, size or 0, len(short)) if shared else ()
        on_slots, on_offsets, on_short, on_long, *more = upload(
            self._device, token_slots, offsets, short, long, *sharing
        )
        return Batch(on_offsets, on_slots, on_offsets, on_short, on_long, self.page_table, bool(size), *more)

    def _share(self, widths: Ints, shared: Sequence[Shared], graph_size: int, short_tiles: int) -> tuple[Ints, Ints]:
        """For a graph, the arrays' sizes depend on its own alone."""
        starts, size, tiles = np.cumsum(widths) - widths, self._tile_tokens[1], []
        pages, most = np.zeros(graph_size or widths.sum(), np.int32), sharing_tokens(short_tiles, self._tile_tokens[0])
        for group in shared:
            rows = np.array(group.rows)
            rows = rows[(widths[rows] <= size) & (starts[rows] + widths[rows] <= most)]  # in short tiles
            tokens = np.repeat(starts[rows], widths[rows]) + ramps(widths[rows])
            pages[tokens] = group.pages
            tiles += [tokens, np.full(-len(tokens) % size, -1)]
        flat = np.concatenate(tiles)
        count = max(len(flat) // size, -(-graph_size // size) + MOST_GROUPS - 1 if graph_size else 1)
        return np.pad(flat, (0, count * size - len(flat)), constant_values=-1).reshape(count, size), pages


class Slots(SlotPages):
    def __init__(self, capacity: Capacity, kernels: Kernels, tile_tokens: tuple[int, int]) -> None:
        super().__init__(capacity, kernels, tile_tokens)
        self.tokens = torch.zeros((capacity.slots + 1, capacity.context), dtype=torch.int32, device=self._device)
        self.lengths = torch.zeros(capacity.slots + 1, dtype=torch.int32, device=self._device)  # of the KV, exactly

    @staticmethod
    def bytes_for(capacity: Capacity) -> int:
        return SlotPages.bytes_for(capacity) + 4 * (capacity.slots + 1) * (capacity.context + 1)

    def update(self, step: Step) -> None:
        for admission in step.admissions:
            tokens, computed = upload(self._device, admission.tokens, [admission.computed])
            self.tokens[admission.slot, : len(tokens)] = tokens
            self.lengths[admission.slot : admission.slot + 1] = computed
        self.add_pages(step.new_pages)

    def batch(
        self, slots: Ints, widths: Ints, shared: Sequence[Shared] = (), *, shift: int = 0, eager: bool = False
    ) -> Batch:
        """That many tokens of each slot, from `shift` past the end of its KV."""
        batch = self.arrange(slots, widths, shared, shift=shift, eager=eager)
        positions = self.lengths[batch.slots] + batch.positions
        return replace(batch, ids=self.tokens[batch.slots, positions], positions=positions)


def _next_size(sizes: tuple[int, ...], tokens: int) -> int | None:
    index = bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


def _next_power(base: int, count: int) -> int:
    """At least `base`, except that none stays none."""
    power = base if count else 0
    while power < count:
        power *= base
    return power


def _padded(rows: Ints, count: int, value: int = 0) -> Ints:
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), value, np.int32)])
