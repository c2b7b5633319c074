"""Holds one rank's part of the KV pages, on its device and on its host, and copies pages beside the step loop."""

import logging
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import LayerCache
from splitfire.kernels.cpu.memory import map_bytes
from splitfire.kernels.streams import DeviceEvent
from splitfire.kv.copies import copy_rows, gather_runs
from splitfire.kv.placements import PageRun
from splitfire.kv.spans import ByteRun
from splitfire.kv.spec import KvPart, KvSpec
from splitfire.sizes import cdiv

log = logging.getLogger(__name__)

# A device event that completes once the steps launched before it have finished. A CPU needs no event, and has None.
Fence = DeviceEvent | None

_SLAB_BYTES = 128 << 20  # host memory is pinned in slabs of about this size


class PageMemory:
    """One rank's KV pages on its device.

    A page is one run of bytes that holds all of the rank's layers, so the page can be copied in one piece.
    """

    def __init__(self, spec: KvSpec, count: int, kernels: Kernels) -> None:
        elements = kernels.allocate_pages(count, spec.page_bytes // spec.dtype.itemsize)
        self.pages = elements.view(torch.uint8)  # [count, page_bytes]
        self.kv = self.pages[:, : spec.kv_bytes]  # the columns that hold `spans`; only blocks use any further ones
        layer_parts = [part for part in spec.parts for _ in part.local_layers]
        layer_columns = self.kv.split([spec.layer_bytes(part) for part in layer_parts], dim=1)
        self.layers = [
            view_cache(kernels, part, columns) for columns, part in zip(layer_columns, layer_parts, strict=True)
        ]
        self.page_bytes = spec.page_bytes
        self.spans = spec.spans
        self.spec = spec
        self._streams = kernels.streams

    def fence(self) -> Fence:
        """Return a fence for the steps launched so far. Call this on the step loop's thread."""
        return self._streams.record_event()

    def staging(self, count: int, row_bytes: int) -> Tensor:
        """Return a host buffer of `count` rows.

        torch recycles pinned buffers, so this class keeps no pool of them.
        """
        return self._streams.host_buffer((count, row_bytes), torch.uint8)

    def copy(
        self, source: Tensor, origins: Sequence[int], target: Tensor, places: Sequence[int], slab_rows: int = 0
    ) -> None:
        """Do what `copy_rows` does. This waits for the copy, never for a step."""
        with self._streams.annotate("copy pages"), self._streams.copy_stream(outward=self._is_outside(target)):
            copy_rows(source, origins, target, places, slab_rows)

    def copy_page_runs(self, source: Tensor, target: Tensor, runs: Sequence[PageRun]) -> None:
        """Copy runs of bytes from rows of `source` to rows of `target`. This waits as `copy` does."""
        with self._streams.annotate("copy pages"), self._streams.copy_stream(outward=self._is_outside(target)):
            for run in runs:
                source_bytes = source[run.source_page].narrow(0, run.source, run.size)
                target[run.target_page].narrow(0, run.target, run.size).copy_(source_bytes, non_blocking=True)

    def copy_runs(self, source: Tensor, origins: Sequence[int], places: Sequence[int], runs: list[ByteRun]) -> None:
        """Copy the byte `runs` of rows `origins` of `source` into this memory's pages `places`.

        The device must be able to read `source`. Like `copy`, this waits for the copy but never for a step.
        """
        if runs == [ByteRun(0, 0, self.page_bytes)] and source.shape[1] == self.page_bytes:
            self.copy(source, origins, self.pages, places)
            return
        with self._streams.annotate("copy pages"), self._streams.copy_stream():
            gather_runs(source, origins, self.pages, places, runs)

    def _is_outside(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() != self.pages.untyped_storage().data_ptr()


class HostPages:
    """Host memory for one rank's part of `count` pages. For a GPU, it is pinned a slab at a time."""

    def __init__(self, memory: PageMemory, count: int) -> None:
        page_bytes = memory.page_bytes
        self.rows = map_bytes(count * page_bytes).view(count, -1)
        self._memory = memory
        # Two slabs must not share a page of the operating system, so a slab has a multiple of this many rows.
        aligned_rows = mmap.PAGESIZE // math.gcd(page_bytes, mmap.PAGESIZE)
        self._slab_rows = aligned_rows * max(1, _SLAB_BYTES // page_bytes // aligned_rows)
        self._ready = 0 if memory.pages.is_cuda else count
        self._pinning = True

    def prepare(self, min_pages: int) -> int:
        """Pin slabs until at least `min_pages` pages are ready for use, and return how many are ready."""
        while self._ready < min_pages:
            slab = self.rows[self._ready : self._ready + self._slab_rows]
            # Page faults are most of the cost of pinning. Writing first takes them outside the driver's lock.
            slab.zero_()
            with torch.cuda.device(self._memory.pages.device):
                if self._pinning:
                    error_code = int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.nbytes, 0))
                    if error_code:
                        log.warning("The rest of the host cache cannot be pinned, so it will be slower")
                        self._pinning = False
            self._ready += len(slab)
        return self._ready

    def save(self, pages: Sequence[int], host_pages: Sequence[int]) -> None:
        """Copy the device's `pages` to `host_pages`."""
        self._memory.copy(self._memory.pages, pages, self.rows, host_pages, self._slab_rows)

    def load(self, host_pages: Sequence[int], pages: Sequence[int]) -> None:
        """Copy `host_pages` to the device's `pages`."""
        self._memory.copy(self.rows, host_pages, self._memory.pages, pages, self._slab_rows)


def view_cache(kernels: Kernels, part: KvPart, columns: Tensor) -> LayerCache:
    """View the bytes that one of the part's layers has in every page."""
    if part.ratio:
        rows = cdiv(kernels.page_size, part.ratio)
        return kernels.row_cache(columns, part.head_size, rows, kernels.fp8_kv and not part.is_exact, part.index_size)
    if part.latent:
        return kernels.latent_cache(columns, part.head_size, part.latent, part.index_size)
    return kernels.layer_cache(columns, part.head_size)


def wait_for(fence: Fence) -> None:
    if fence:
        fence.synchronize()
