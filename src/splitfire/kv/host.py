"""Host memory as a tier. The scheduler keeps its index; this holds the bytes."""

import logging
import math
import mmap
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from splitfire.kernels.cpu.memory import map_bytes
from splitfire.kv.memory import PageMemory
from splitfire.kv.tier import Reading
from splitfire.scheduler.transfers import Save

log = logging.getLogger(__name__)

_SLAB_BYTES = 128 << 20


class HostTier:
    """`grow` is told, from any thread, of each further run of slots that can be used."""

    name = "host"

    def __init__(self, memory: PageMemory, count: int, grow: Callable[[int], None]) -> None:
        self._memory = memory
        self.slots = map_bytes(count * memory.page_bytes).view(count, -1)
        if memory.pages.is_cuda:  # pinning runs at about 1 GB/s, which start-up must not wait for
            threading.Thread(target=self._pin, args=[grow], name="pin", daemon=True).start()
        else:
            grow(count)

    def read(self, reading: Reading) -> None:
        if slots := reading.fetch.slots[reading.progress.pages :]:
            self._memory.copy(self.slots, slots, self._memory.pages, reading.pages[: len(slots)])
            reading.found(self.name, len(slots))

    def write(self, save: Save) -> None:
        self._memory.copy(self._memory.pages, save.pages, self.slots, save.slots)

    def _pin(self, grow: Callable[[int], None]) -> None:
        size = self._memory.page_bytes
        aligned = mmap.PAGESIZE // math.gcd(size, mmap.PAGESIZE)  # two slabs must not share one of the system's pages
        slabs, pinning = self.slots.split(aligned * max(1, _SLAB_BYTES // size // aligned)), True
        with torch.cuda.device(self._memory.pages.device):
            for slab in slabs:
                slab.zero_()  # the page faults are most of the cost, and this takes them outside the driver's lock
                if pinning and not (pinning := _register(slab)):
                    log.warning("The rest of the host cache cannot be pinned, so it will be slower")
                grow(len(slab))


def _register(slab: Tensor) -> bool:
    return int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)) == 0
