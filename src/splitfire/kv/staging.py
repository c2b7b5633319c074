"""Provides host buffers that a machine's ranks share, and describes the part of such a buffer that a rank fills."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Range = tuple[int, int]  # the offset and the size of some bytes in a rank's pool of pages

CAN_SHARE = hasattr(os, "memfd_create")


class BufferHandle(NamedTuple):
    """What another process needs to map a buffer."""

    name: str
    token: str  # random, so that a process on another machine cannot mistake one of its own files for this one
    pid: int
    descriptor: int
    size: int


class HostBuffer:
    """Host memory through which pages pass. Tiers and sockets touch only such buffers, never the device's pages.

    A shared buffer is an anonymous file. Unlike one in /dev/shm, it has no small quota in a container, only its user
    can open it, and it ends with the last process that maps it.
    """

    def __init__(self, name: str, region: mmap.mmap, handle: BufferHandle | None = None) -> None:
        self.name = name
        self.handle = handle  # set if the buffer is shared
        self.tensor = torch.frombuffer(region, dtype=torch.uint8)
        self.array: Bytes = np.frombuffer(region, np.uint8)
        self.retired = False
        self.is_mirrored = False  # each of the worker's other machines has the same bytes in its own buffer
        self._region = region

    @classmethod
    def private(cls, name: str, size: int) -> Self:
        return cls(name, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))

    @classmethod
    def shared(cls, name: str, size: int) -> Self:
        token = f"splitfire-{os.urandom(16).hex()}"
        descriptor = os.memfd_create(token)
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            buffer = cls(name, mmap.mmap(descriptor, size), BufferHandle(name, token, os.getpid(), descriptor, size))
        except OSError:
            os.close(descriptor)
            raise
        weakref.finalize(buffer, os.close, descriptor)
        return buffer

    @classmethod
    def open(cls, handle: BufferHandle) -> Self:
        """Map another process's buffer. Raises OSError if that process is on another machine, or hidden from this."""
        path = Path(f"/proc/{handle.pid}/fd/{handle.descriptor}")
        if handle.token not in path.readlink().name:
            raise FileNotFoundError("the buffer belongs to a process on another machine")
        with path.open("r+b", buffering=0) as file:
            return cls(handle.name, mmap.mmap(file.fileno(), handle.size), handle)

    def retire(self) -> None:
        """Free the memory but never use its addresses again, because an abandoned read may still write there."""
        self.retired = True
        with contextlib.suppress(OSError):  # some sandboxes cannot, and then the memory is freed with the buffer
            self._region.madvise(mmap.MADV_REMOVE if self.handle else mmap.MADV_DONTNEED)


class Box(NamedTuple):
    """Evenly spaced runs of bytes: where they lie among a part's packed bytes, and where they lie in a buffer."""

    shape: tuple[int, ...]
    packed_start: int
    packed_strides: tuple[int, ...]
    buffer_start: int
    buffer_strides: tuple[int, ...]


class Part(NamedTuple):
    """One rank's share of a copy between the pool and a buffer.

    The `ranges` cross between the device and the host packed end to end, so that they take few copies. The host then
    moves the `boxes` between the packed bytes and the buffer.
    """

    ranges: list[Range]
    boxes: list[Box]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.ranges)


def unpack(boxes: Sequence[Box], packed: Bytes, buffer: Bytes) -> None:
    for in_packed, in_buffer in _views(boxes, packed, buffer):
        in_buffer[...] = in_packed


def pack(boxes: Sequence[Box], buffer: Bytes, packed: Bytes) -> None:
    for in_packed, in_buffer in _views(boxes, packed, buffer):
        in_packed[...] = in_buffer


def _views(boxes: Sequence[Box], packed: Bytes, buffer: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
    """Yield the two sides of each box. numpy refuses a box that does not fit."""
    for shape, packed_start, packed_strides, buffer_start, buffer_strides in boxes:
        in_packed: Bytes = np.ndarray(shape, np.uint8, packed, packed_start, packed_strides)
        yield in_packed, np.ndarray(shape, np.uint8, buffer, buffer_start, buffer_strides)
