"""CUDA IPC: workers on one machine copy pages from GPU to GPU, or within the one that they share."""

import msgspec
import torch

from splitfire.kv.memory import PageMemory
from splitfire.kv.transports import Attachment, Dial, Direct
from splitfire.protocol.request import Peer

# torch's description of a shared storage: device, handle, size, offset, its counter and offset, an event and its use.
_Shared = tuple[int, bytes, int, int, bytes, int, bytes, bool]


class CudaIpc(Direct):
    name = "cuda-ipc"

    def __init__(self, memory: PageMemory, machine: str) -> None:
        super().__init__(memory)
        self._machine = machine

    def reaches(self, peer: Peer, dial: Dial) -> bool:
        return peer.machine == self._machine and super().reaches(peer, dial)

    def handle(self) -> bytes:
        with torch.cuda.device(self._memory.pages.device):
            return msgspec.msgpack.encode(self._memory.pages.untyped_storage()._share_cuda_())

    def _attach(self, handle: bytes) -> Attachment:
        own = self._memory.pages
        _, *shared, _ = msgspec.msgpack.decode(handle, type=_Shared)
        # Opened on our own device, the memory is read through peer access, and we make no context on the other GPU.
        with torch.cuda.device(own.device):
            storage = torch.UntypedStorage._new_shared_cuda(own.device.index, *shared, False)
        return Mapping(own.new_empty(0).set_(storage).view(-1, own.shape[1]), self._memory)


class Mapping(Attachment):
    """A peer's pages, which are unmapped when this is dropped."""

    def __init__(self, pages: torch.Tensor, own: PageMemory) -> None:
        self._pages = pages
        self._own = own

    def copy(self, theirs: list[int], ours: list[int]) -> None:
        self._own.copy(self._pages, theirs, self._own.pages, ours)
