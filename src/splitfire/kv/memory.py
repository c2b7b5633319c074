"""The device's pages, and copies to and from them that run beside the step loop."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from splitfire.kernels.reference import Kernels
from splitfire.kv.spec import KvSpec

Fence = torch.cuda.Event | None  # once it has passed, so have the steps before it; a CPU needs none

_STAGING_BYTES = 16 << 20


class PageMemory:
    """A page is one run of bytes with every layer in it, so it moves in one piece, and is sent as it lies."""

    def __init__(self, spec: KvSpec, count: int, kernels: Kernels) -> None:
        elements = kernels.allocate_pages(count, spec.page_bytes // spec.dtype.itemsize)
        layers = [part for part in spec.parts for _ in range(part.layers)]
        columns = elements.split([spec.page_size * part.token_elements for part in layers], dim=1)
        self.layers = [
            kernels.latent_cache(own, part.head_size, part.latent)
            if part.latent
            else kernels.layer_cache(own, part.head_size)
            for own, part in zip(columns, layers, strict=True)
        ]
        self.pages = elements.view(torch.uint8)  # [count, page_bytes]
        self.page_bytes = spec.page_bytes
        # Of another priority than the streams that graphs are captured on, so never the same one.
        self._stream = torch.cuda.Stream(self.pages.device, priority=-1) if self.pages.is_cuda else None

    def fence(self) -> Fence:
        """Call on the step loop's thread."""
        return torch.cuda.current_stream(self.pages.device).record_event() if self._stream else None

    def copy(self, source: Tensor, origins: Sequence[int], target: Tensor, places: Sequence[int]) -> None:
        """Copy rows between this memory and another. It waits for the copy, but never for a step."""
        with self._beside_the_steps():
            for origin, place in zip(origins, places, strict=True):
                target[place].copy_(source[origin], non_blocking=True)

    def reading(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Each page's bytes, good until the next is asked for. On a CPU they are the page itself."""
        for rows, own in self._in_host_memory(pages):
            if rows is not self.pages:
                self.copy(self.pages, own, rows, range(len(own)))
            yield from _views(rows, own if rows is self.pages else range(len(own)))

    def writing(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """A buffer to fill for each page. The pages hold what was written once the iterator has ended."""
        for rows, own in self._in_host_memory(pages):
            yield from _views(rows, own if rows is self.pages else range(len(own)))
            if rows is not self.pages:
                self.copy(rows, range(len(own)), self.pages, own)

    @contextlib.contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        if not self._stream:
            yield
            return
        # A new thread is on GPU 0, and leaving a stream would make a context there.
        with torch.cuda.device(self.pages.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _in_host_memory(self, pages: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """The pages in groups, each with the host's rows that it passes through."""
        if self.pages.is_cpu:
            yield self.pages, pages
            return
        count = max(1, _STAGING_BYTES // self.page_bytes)
        staging = torch.empty((count, self.page_bytes), dtype=torch.uint8, pin_memory=True)  # torch recycles these
        for first in range(0, len(pages), count):
            yield staging, pages[first : first + count]


def wait_for(fence: Fence) -> None:
    if fence:
        fence.synchronize()


def _views(rows: Tensor, indices: Sequence[int]) -> Iterator[memoryview]:
    array = rows.numpy()
    return (array[index].data for index in indices)
