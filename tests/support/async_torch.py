"""Makes torch on a CPU act as on a GPU: each operation runs at once, but counts as queued on its thread's stream."""

import contextlib
import sys
import threading
from collections import deque
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from splitfire.kernels.base import Kernels
from splitfire.kernels.streams import CudaStreams

from support.async_clocks import SOURCE, Clock, Host, Stream, acting_as, forget_accesses, host, is_called_from, operate

_DEVICE_CODE = str(SOURCE / "kernels" / "reference")
_INDEX = torch.ops.aten.index.Tensor
_INDEX_PUT = torch.ops.aten.index_put_.default


class Operations(TorchDispatchMode):
    """Gives each of a thread's operations to the thread's current stream."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would import its compiler, and wrap every call

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        outputs = _tensors([result])
        # A view touches nothing. Some operations that may return one, such as `to`, have made a copy.
        if operation.is_view and (not outputs or outputs[0].untyped_storage() is args[0].untyped_storage()):
            return result
        inputs = _tensors([*args, *kwargs.values()])
        if (operation is _INDEX or operation is _INDEX_PUT) and _is_pages(args[0]):
            pages = [args[0][page] for page in args[1][0].unique().tolist()]  # the others are not touched
            inputs[:1] = pages
            outputs = pages if operation is _INDEX_PUT else outputs
        # An output was either changed in place, or is new. Even `empty` counts as a write, because torch's allocator
        # hands out memory that earlier work on the same stream may still be using.
        operate(host().stream, inputs, outputs)
        return result


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _is_pages(tensor):
    return vars(tensor.untyped_storage()).get("memory") == "pages"


def _on_the_host(method, access):
    """Wrap a method that gives Python a tensor's contents. The reference kernels' calls stand for device code."""

    def checked(tensor):
        if not sys._getframe(1).f_code.co_filename.startswith((_DEVICE_CODE, __file__)):
            operate(None, **{access: [tensor]})
        return method(tensor)

    return checked


class _Event:
    def __init__(self, blocking):
        self._clock = Clock()

    def record(self, stream):
        self._stream = stream
        if not stream.is_told_to_skip():
            self._clock = stream.mark()

    def synchronize(self):
        if not self._stream.is_told_to_skip():
            host().clock.join(self._clock)
            self._stream.awaited = max(self._stream.awaited, self._clock.get(self._stream, 0))


def _launching_on(stream):
    return acting_as(Host(stream, host().clock))


def _pinned(shape, dtype, pin_memory):
    with _launching_on(None):
        return torch.empty(shape, dtype=dtype)


def _current_stream(device):
    stream = host().stream
    return stream if stream and stream.name == "copies" else _step_streams[device]


def _name_range(name):
    AsyncKernels.trial.ranges.add(name)
    return contextlib.nullcontext()


_step_streams = {}  # by device
_TORCH = SimpleNamespace(
    empty=_pinned,
    cuda=SimpleNamespace(
        Event=_Event,
        Stream=lambda device, priority: Stream("copies", _step_streams[device].trial),
        stream=_launching_on,
        current_stream=_current_stream,
        device=lambda device: contextlib.nullcontext(),
        nvtx=SimpleNamespace(range=_name_range),
    ),
)


class _RecyclingStreams(CudaStreams):
    """The real streams, except that the trial's `recycled` site takes its buffers from a ring."""

    def host_buffer(self, shape, dtype):
        return self._from_ring(shape, dtype) if self._recycles() else super().host_buffer(shape, dtype)

    def download(self, tensor):
        if self._recycles():
            return self._from_ring(tensor.shape, tensor.dtype).copy_(tensor)
        return super().download(tensor)

    def _recycles(self):
        return is_called_from(_step_streams[self.device].trial.recycled)

    def _from_ring(self, shape, dtype):
        trial = _step_streams[self.device].trial
        ring = trial.rings.setdefault((threading.current_thread(), tuple(shape), dtype), deque())
        buffer = ring.popleft() if len(ring) == trial.ring_entries else super().host_buffer(shape, dtype)
        buffer.untyped_storage().memory = "recycled"
        ring.append(buffer)
        return buffer


class AsyncKernels(Kernels):
    """The reference kernels on a new pretend GPU, whose default stream becomes this thread's."""

    trial = None  # the one that is running
    made = 0

    def __init__(self):
        # torch copies a tensor from "cpu" to "cpu:1", as it would from the host to a GPU. Indices end at 127.
        AsyncKernels.made += 1
        super().__init__(torch.device("cpu", 1 + self.made % 127), torch.float64)
        self.streams = _RecyclingStreams(self.device)
        _step_streams[self.device] = Stream("steps", self.trial)
        host().stream = _step_streams[self.device]

    def allocate_pages(self, pages, elements):
        memory = super().allocate_pages(pages, elements)
        memory.untyped_storage().memory = "pages"
        forget_accesses(memory)  # a pool is too large for torch's cache, so no earlier work is using its memory
        return memory


PATCHES = {
    "splitfire.kernels.streams.torch": _TORCH,
    "splitfire.engine.setup.machine.choose_kernels": lambda *_, **__: AsyncKernels(),  # for the followers
    "torch.Tensor.tolist": _on_the_host(Tensor.tolist, "reads"),
    "torch.Tensor.numpy": _on_the_host(Tensor.numpy, "writes"),
}
