"""How the host hands work to a device and waits for it. Every event, stream and pinned buffer is made here."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from splitfire.errors import SplitfireError
from splitfire.kernels.cpu.memory import map_bytes
from splitfire.sizes import format_size


class DeviceEvent(Protocol):
    def synchronize(self) -> None:
        """Wait, on any thread, until the device has done all that it was given before this event."""


class Streams:
    """The streams of a synchronous device, such as a CPU, which has finished each operation when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return host memory that the device can copy to and from without the host waiting."""
        return torch.empty(shape, dtype=dtype)

    def shared_bytes(self, shape: tuple[int, ...]) -> Tensor:
        """Return host memory that the device's kernels can read in place. It has to outlive those kernels."""
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def upload(self, buffer: Tensor) -> Tensor:
        """Start to copy a host buffer to the device. The host must not write to the buffer again."""
        return buffer.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Start to copy a tensor to the host. The host may read the copy once a later event has passed."""
        return tensor.to("cpu", non_blocking=True, copy=True)

    def record_event(self, *, sleeps: bool = True) -> DeviceEvent | None:
        """Mark the work that this thread has given the device so far. Returns None if that work is already done.

        A thread that waits for the event sleeps, unless `sleeps` is false: spinning takes a core, but wakes sooner.
        """
        return None

    def copy_stream(self, *, outward: bool = False) -> AbstractContextManager[None]:
        """Within this context, work neither waits for the steps nor holds them up. Leaving it waits for the work.

        Copies out of the device's memory are `outward`. They queue apart, so that a load never waits behind a save.
        """
        return contextlib.nullcontext()

    def annotate(self, name: str) -> AbstractContextManager[object]:
        """Name a range of this thread's work for a profiler."""
        return contextlib.nullcontext()


class CudaStreams(Streams):
    """Steps run on the device's default stream, and copies of weights and KV on one other for each direction.

    A new thread starts on GPU 0, where a CUDA call would make a context, so each call here sets the device first.
    """

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return pinned memory. torch recycles the buffer, but only once the copies that use it have run."""
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def shared_bytes(self, shape: tuple[int, ...]) -> Tensor:
        """Pin pages of the system's own, because torch's pinned buffers round their size up to a power of two."""
        pages = map_bytes(math.prod(shape))
        tensor = pages.view(shape)
        tensor.zero_()  # which takes the page faults outside the driver's lock
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
                raise SplitfireError(
                    f"the GPU's driver cannot pin {format_size(tensor.nbytes)} of host memory: make room"
                )
        weakref.finalize(tensor, self._unpin, tensor.data_ptr(), pages).atexit = False
        return tensor

    def record_event(self, *, sleeps: bool = True) -> DeviceEvent:
        return _CudaEvent(self.device, sleeps)

    @contextlib.contextmanager
    def copy_stream(self, *, outward: bool = False) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._copy_streams[outward]):
            try:
                yield
            finally:
                self.record_event().synchronize()

    def annotate(self, name: str) -> AbstractContextManager[object]:
        marked: AbstractContextManager[object] = torch.cuda.nvtx.range(name)
        return marked

    def _unpin(self, address: int, pages: Tensor) -> None:
        """`pages` is passed only so that it stays mapped until now."""
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    @cached_property
    def _copy_streams(self) -> list[torch.cuda.Stream]:
        # torch takes streams from a pool for each priority, so neither is the stream that graphs are captured on.
        return [torch.cuda.Stream(self.device, priority=-1) for _ in range(2)]


class _CudaEvent:
    def __init__(self, device: torch.device, sleeps: bool) -> None:
        self._device = device
        self._event = torch.cuda.Event(blocking=sleeps)
        with torch.cuda.device(device):
            self._event.record(torch.cuda.current_stream(device))

    def synchronize(self) -> None:
        with torch.cuda.device(self._device):
            self._event.synchronize()
