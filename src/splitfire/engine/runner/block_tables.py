"""The device's tables of each slot's window blocks, recent blocks and states, and each layer's view of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from splitfire.engine.runner.host_copies import upload
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import LayerCache
from splitfire.kernels.states import Plane, PlaneView, RecentPlanes, StateCache, StatePlanes
from splitfire.kv.memory import PageMemory, view_cache
from splitfire.kv.spec import KvSpec, UnitPlaces
from splitfire.protocol.groups import CacheGroups
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import NewBlock
from splitfire.sizes import cdiv


class BlockTables:
    """Every entry starts out as the spare page, which takes the writes of padding and of the warm-up.

    An entry changes only while no step in flight reads it, so a pipeline may update the tables for a later step
    before an earlier step has run.
    """

    def __init__(self, capacity: Capacity, groups: CacheGroups, kernels: Kernels, spare_page: int) -> None:
        self._kernels = kernels
        shapes = _shapes(capacity, groups, spare_page)
        self._window, self._recent, self._directory = (
            torch.full(shape, spare_page, dtype=torch.int32, device=kernels.device) for shape in shapes
        )

    @staticmethod
    def bytes_for(capacity: Capacity) -> int:
        shapes = _shapes(capacity, capacity.groups, capacity.pages) if capacity.groups else []
        return 4 * sum(int(np.prod(shape)) for shape in shapes)

    def add(self, blocks: list[NewBlock]) -> None:
        streams = self._kernels.streams
        if window := [(block.slot, block.place, *block.pages) for block in blocks if block.kind == "window"]:
            (rows,) = upload(streams, np.array(window))
            self._window[:, rows[:, 0], rows[:, 1]] = rows[:, 2:].T
        for kind in ("state", "recent"):
            if named := [(block.slot, block.place, *block.pages) for block in blocks if block.kind == kind]:
                (rows,) = upload(streams, np.array(named))
                self._directory[rows[:, 2], : rows.shape[1] - 2] = rows[:, 2:]
                if kind == "recent":
                    self._recent[rows[:, 0], rows[:, 1]] = rows[:, 2]

    def layer_caches(self, spec: KvSpec, memory: PageMemory) -> list[LayerCache | StateCache]:
        """Return each of the rank's caches, in the order of their layers."""
        caches: dict[str, Iterator[LayerCache | StateCache]] = {
            "full": iter(memory.layers),
            "window": self._window_caches(spec, memory),
            "state": (self._state_cache(spec, memory, *places) for places in zip(*spec.state_places, strict=True)),
        }
        return [next(caches[kind]) for kind in spec.local_kinds]

    def _window_caches(self, spec: KvSpec, memory: PageMemory) -> Iterator[LayerCache]:
        parts = [part for part in spec.windows for _ in part.local_layers]
        for part, (page, offset) in zip(parts, spec.window_places, strict=True):
            columns = memory.pages.narrow(1, offset, spec.layer_bytes(part))
            yield replace(view_cache(self._kernels, part, columns), page_table=self._window[page])

    def _state_cache(
        self, spec: KvSpec, memory: PageMemory, state: list[UnitPlaces], recent: list[UnitPlaces]
    ) -> StateCache:
        assert spec.state

        def view(plane: Plane, places: UnitPlaces) -> PlaneView:
            in_elements = [(page, offset // plane.dtype.itemsize) for page, offset in places]
            on_device = torch.tensor(in_elements, dtype=torch.int32, device=self._kernels.device)
            return PlaneView(memory.pages.view(plane.dtype), on_device, plane.rows, plane.width)

        return StateCache(
            state=StatePlanes(*map(view, spec.state.state, state)),
            recent=RecentPlanes(*map(view, spec.state.recent, recent)),
            directory=self._directory,
            recent_table=self._recent,
        )


def _shapes(capacity: Capacity, groups: CacheGroups, spare_page: int) -> list[tuple[int, ...]]:
    """Return the shapes of the window layers' page tables, of the table of recent blocks and of the directory."""
    # A multiple of four slots starts each window table at a multiple of 16 bytes, or Triton would compile twice.
    table = 4 * cdiv(capacity.slots + 1, 4), cdiv(capacity.context, capacity.page_size)
    return [
        (groups.window_pages, *table),
        table if groups.state_pages else (0,),
        (spare_page + 1, max(groups.state_pages, groups.recent_pages)),
    ]
