"""Finds the bytes that a piece takes from its file, and reads them end to end into host memory."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import SplitfireError

Bytes = NDArray[np.uint8]

# Reading through a gap of this size takes about as long as another call of the system would.
_SKIPPED_GAP_BYTES = 64 << 10


class ByteSource(Protocol):
    """Bytes that any number of threads may read at once."""

    window_bytes: int  # how much to read at a time, where only a part of each row is wanted

    def read_into(self, offset: int, target: Bytes) -> None: ...


class FileSource:
    """An open file. It is read and not mapped, because a page fault cannot report an error, and reads less ahead."""

    window_bytes = 1 << 20  # this stays in the processor's cache until the wanted parts have been copied out

    def __init__(self, descriptor: int, path: Path) -> None:
        self._descriptor = descriptor
        self._path = path

    def read_into(self, offset: int, target: Bytes) -> None:
        unfilled = target.data
        while unfilled:
            try:
                count = os.preadv(self._descriptor, [unfilled], offset)
            except OSError as error:
                raise SplitfireError(f"cannot read {self._path}: {error.strerror}") from None
            if not count:
                raise SplitfireError(f"{self._path} became shorter while it was being read")
            unfilled = unfilled[count:]
            offset += count


class MemorySource:
    """Bytes that are in memory already, or mapped into it."""

    window_bytes = FileSource.window_bytes

    def __init__(self, data: Bytes) -> None:
        self._data = data

    def read_into(self, offset: int, target: Bytes) -> None:
        target[:] = self._data[offset : offset + len(target)]


class DecodedSource:
    """A tensor of a bundle. `decode` returns the tensor's bytes between two offsets."""

    window_bytes = 16 << 20  # a read decodes whole chunks of 1 MiB, so short reads would decode many of them twice

    def __init__(self, decode: Callable[[int, int], Bytes]) -> None:
        self._decode = decode

    def read_into(self, offset: int, target: Bytes) -> None:
        target[:] = self._decode(offset, offset + len(target))


class Rows(NamedTuple):
    """Runs of bytes within a tensor: from each of `starts` on, `number` runs of `size` bytes, `stride` apart."""

    starts: tuple[int, ...]
    number: int
    size: int
    stride: int


class Extent(NamedTuple):
    """`number` runs of `size` bytes that begin `stride` apart in a source. They are read to `target`, end to end."""

    source: ByteSource
    offset: int
    target: int
    size: int
    number: int = 1
    stride: int = 0

    @property
    def target_end(self) -> int:
        return self.target + self.number * self.size


@lru_cache(4096)  # every expert of every layer has the same few shapes
def rows_of(shape: tuple[int, ...], ranges: tuple[range, ...], itemsize: int) -> Rows:
    """Return where those ranges of a tensor's dimensions lie among the tensor's bytes."""
    strides = [itemsize * math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
    first = sum(span.start * stride for span, stride in zip(ranges, strides, strict=True))
    # Each step is a dimension's length and stride. Dimensions that continue one another make a single step.
    steps = [(itemsize, 1)]
    for span, stride in zip(reversed(ranges), reversed(strides), strict=True):
        inner_length, inner_stride = steps[-1]
        if inner_length * inner_stride == stride:
            steps[-1] = inner_length * len(span), inner_stride
        elif len(span) != 1:
            steps.append((len(span), stride))
    size, _ = steps[0]
    number, stride = steps[1] if len(steps) > 1 else (1, size)
    outer = (range(0, length * step, step) for length, step in reversed(steps[2:]))
    starts = tuple(first + sum(offsets) for offsets in itertools.product(*outer))
    return Rows(starts, number, size, stride)


def add_extents(extents: list[Extent], source: ByteSource, offset: int, rows: Rows, target: int) -> None:
    """Append the extents that read `rows` of the tensor at `offset` to `target`. Adjacent bytes share one extent."""
    for start in rows.starts:
        extent = Extent(source, offset + start, target, rows.size, rows.number, rows.stride)
        target = extent.target_end
        if extents and _continues(extents[-1], extent):
            extents[-1] = extents[-1]._replace(size=extents[-1].size + extent.size)
        elif target > extent.target:
            extents.append(extent)


def in_groups(extents: list[Extent], limit_bytes: int) -> Iterator[list[Extent]]:
    """Group the extents so that each group's targets span `limit_bytes` at most. Extents are cut where needed."""
    group: list[Extent] = []
    for extent in extents:
        for part in _cut(extent, limit_bytes):
            if group and part.target_end - group[0].target > limit_bytes:
                yield group
                group = []
            group.append(part)
    if group:
        yield group


def read_extents(extents: list[Extent], buffer: Bytes) -> None:
    """Read a group of extents into `buffer`, which begins at the first one's target."""
    origin = extents[0].target
    for extent in extents:
        target = buffer[extent.target - origin : extent.target_end - origin]
        if extent.number == 1:
            extent.source.read_into(extent.offset, target)
        else:
            _gather(extent, target)


def _continues(first: Extent, second: Extent) -> bool:
    """Return whether one read can serve both extents."""
    if first.source is not second.source or first.number != 1 or second.number != 1:
        return False
    return first.offset + first.size == second.offset and first.target_end == second.target


def _cut(extent: Extent, limit_bytes: int) -> Iterator[Extent]:
    """Yield an extent in parts of `limit_bytes` at most."""
    source, offset, target, size, number, stride = extent
    if number * size <= limit_bytes:
        yield extent
    elif size <= limit_bytes:
        step = limit_bytes // size
        for row in range(0, number, step):
            yield Extent(source, offset + row * stride, target + row * size, size, min(step, number - row), stride)
    else:
        for row, start in itertools.product(range(number), range(0, size, limit_bytes)):
            part_size = min(limit_bytes, size - start)
            yield Extent(source, offset + row * stride + start, target + row * size + start, part_size)


def _gather(extent: Extent, target: Bytes) -> None:
    """Read an extent of several runs. Short gaps are read too, many runs at a time, and then left out."""
    source, offset, _, size, number, stride = extent
    if stride - size >= _SKIPPED_GAP_BYTES or stride > source.window_bytes:
        for row, run in enumerate(target.reshape(number, size)):
            source.read_into(offset + row * stride, run)
        return
    step = min(number, source.window_bytes // stride)
    window = np.empty(step * stride, np.uint8)
    run_dtype = np.dtype((np.void, size))  # with a whole run as one element, numpy copies short runs much faster
    window_runs = np.ndarray(step, run_dtype, window, strides=(stride,))
    target_runs = target.view(run_dtype)
    for row in range(0, number, step):
        count = min(step, number - row)
        source.read_into(offset + row * stride, window[: (count - 1) * stride + size])
        target_runs[row : row + count] = window_runs[:count]
