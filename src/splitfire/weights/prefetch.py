"""Brings a checkpoint's pieces to a GPU ahead of their use: threads read them through small pinned buffers.

A large mixture of experts has over 100,000 pieces on each rank. They therefore travel in batches, so that many pieces
share an allocation, an event and a copy, and taking a piece costs the loader's thread only a view.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.kernels.streams import DeviceEvent, Streams
from splitfire.sizes import cdiv
from splitfire.weights.extents import ByteSource, Extent, add_extents, in_groups, read_extents, rows_of
from splitfire.weights.pieces import Piece

_THREADS = 8
# Each thread's pinned buffer. Pinning memory is slow, but a smaller buffer would mean more Python calls for each byte.
_BUFFER_BYTES = 16 << 20
_AHEAD_BYTES = 256 << 20  # reading ahead pauses once the batches after the current one have this much
_BATCHES_AHEAD = 4  # a batch is closed once it has this fraction of `_AHEAD_BYTES`
_ALIGNMENT = 16  # bytes; a kernel that is given a piece may then use its widest loads


class Location(NamedTuple):
    """Where a tensor's bytes begin."""

    source: ByteSource
    offset: int
    dtype: torch.dtype


class _Placed(NamedTuple):
    """A piece's place in its batch."""

    piece: Piece
    dtype: torch.dtype
    shape: tuple[int, ...]  # in the checkpoint's order
    start: int  # in elements


@dataclass
class _Batch:
    """Consecutive pieces that share one tensor on the device."""

    pieces: deque[_Placed]  # those that have not been taken
    memory: Tensor
    copies: list[Future[None]]  # the copies that fill `memory`
    views: dict[torch.dtype, Tensor] = field(default_factory=dict)  # of all of `memory`


class WeightPrefetcher:
    """Copies pieces from their files to the device before the loader asks for them.

    `pieces` must be in the order in which they will be taken. `locate` returns None for a piece to skip.
    """

    def __init__(self, pieces: Iterable[Piece], locate: Callable[[Piece], Location | None], streams: Streams) -> None:
        self._upcoming = iter(pieces)
        self._locate = locate
        self._current: _Batch | None = None  # the batch that is being taken, whose copies have all ended
        self._ahead: deque[_Batch] = deque()
        self._streams = streams
        self._threads = ThreadPoolExecutor(_THREADS, "prefetch")
        self._thread_state = threading.local()

    def take(self, piece: Piece) -> Tensor | None:
        """Wait for a piece and return its values on the device. Return None if it has to be read some other way.

        The values share their memory with other pieces, so a weight should keep a copy of them.
        """
        batch = self._current or self._next_batch()
        if not batch or batch.pieces[0].piece != piece:
            return None
        _, dtype, shape, start = batch.pieces.popleft()
        if not batch.pieces:
            self._current = None
        if dtype not in batch.views:
            batch.views[dtype] = batch.memory.view(dtype)
        return piece.arrange(batch.views[dtype].as_strided(shape, _strides(shape), start))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _next_batch(self) -> _Batch | None:
        """Make the next batch the current one, and wait until it is on the device."""
        self._read_ahead()
        if not self._ahead:
            return None
        batch = self._ahead.popleft()
        self._read_ahead()  # even a batch that is larger than the limit must not leave the threads without work
        for copy in batch.copies:
            copy.result()
        self._current = batch
        return batch

    def _read_ahead(self) -> None:
        """Start copying the next batches, until `_AHEAD_BYTES` are waiting to be taken."""
        while sum(batch.memory.nbytes for batch in self._ahead) < _AHEAD_BYTES:
            pieces, extents, size = self._plan_batch()
            if not pieces:
                return
            memory = torch.empty(size, dtype=torch.uint8, device=self._streams.device)
            # The memory may have just been freed, with work on it still queued. The copies wait for that work.
            freed = self._streams.record_event()
            groups = in_groups(extents, _BUFFER_BYTES)
            copies = [self._threads.submit(self._copy, group, memory, freed) for group in groups]
            self._ahead.append(_Batch(pieces, memory, copies))

    def _plan_batch(self) -> tuple[deque[_Placed], list[Extent], int]:
        """Return the next batch's pieces, the extents that fill it, and its size."""
        pieces: deque[_Placed] = deque()
        extents: list[Extent] = []
        size = 0
        for piece in self._upcoming:
            location = self._locate(piece)
            if not location:
                continue
            source, offset, dtype = location
            ranges = piece.stored_ranges
            shape = tuple(map(len, ranges))
            add_extents(extents, source, offset, rows_of(piece.stored_shape, ranges, dtype.itemsize), size)
            pieces.append(_Placed(piece, dtype, shape, size // dtype.itemsize))
            size += cdiv(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
            if size * _BATCHES_AHEAD >= _AHEAD_BYTES:
                break
        return pieces, extents, max(size, _ALIGNMENT)

    def _copy(self, extents: list[Extent], memory: Tensor, freed: DeviceEvent | None) -> None:
        """Read the extents into a batch's memory, through this thread's pinned buffer."""
        if not hasattr(self._thread_state, "buffer"):
            self._thread_state.buffer = self._streams.host_buffer((_BUFFER_BYTES,), torch.uint8)
        target = memory[extents[0].target : extents[-1].target_end]
        buffer = self._thread_state.buffer[: len(target)]
        read_extents(extents, buffer.numpy())
        if freed:
            freed.synchronize()
        # Leaving this block waits for the copy, so the buffer can then be used again.
        with self._streams.copy_stream():
            target.copy_(buffer, non_blocking=True)


@lru_cache(4096)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor."""
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))
