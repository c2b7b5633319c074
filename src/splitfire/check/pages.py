"""KV pages in which every word has its own number, so that a byte which is copied to the wrong place shows."""

import contextlib
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from splitfire.check.child import CheckFailedError
from splitfire.check.partner import HOST
from splitfire.check.timer import finish_work
from splitfire.checkpoint.config import ModelConfig
from splitfire.engine.setup.machine import machine_id
from splitfire.kernels.choose import choose_kernels
from splitfire.kv.memory import PageMemory
from splitfire.kv.pages import WorkerPages
from splitfire.kv.peers.server import KvServer, Offers
from splitfire.kv.peers.transports import Direct, Tcp, Transport
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.peers import PageQuestion
from splitfire.protocol.request import Peer
from splitfire.scheduler.transfers import Offer
from splitfire.sockets import bind


class NumberedPages:
    """A pool of about `size` bytes, whose pages hold the KV of all of the model's full layers."""

    def __init__(self, device: str, config: ModelConfig, size: int) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        kernels = choose_kernels(self._device, torch.bfloat16, config, threads=1)
        # Without blocks, a page has no bytes that a copy of its KV would leave out.
        spec = replace(build_model(Builder(kernels), config).kv_spec, windows=(), state=None, released=None)
        self.count = max(4, size // spec.page_bytes)
        self.memory = PageMemory(spec, self.count, kernels)
        self._words = self.memory.pages.view(torch.int32)
        self._words.copy_(self._numbers())
        finish_work(self._device)  # copies run on a stream of their own, which does not wait for this one

    def clear(self) -> None:
        self._words.zero_()
        finish_work(self._device)

    def require(self, origins: Sequence[int]) -> None:
        """Fail unless each page `n` now holds the original contents of page `origins[n]`."""
        wrong = int((self._words != self._numbers()[list(origins)]).any(dim=1).sum())
        if wrong:
            raise CheckFailedError(f"{wrong} of {self.count} pages arrived with other bytes than were sent")

    def transport(self, name: str) -> Transport:
        pages = WorkerPages(self.memory, machine_id())
        return Tcp(pages) if name == Tcp.name else Direct(pages, name, Peer("check", HOST, 0, machine_id()))

    def serve(self, secret: str) -> int:
        """Start a server that answers every request with all pages in reverse order, and return its port."""
        names = ["cuda-ipc", Tcp.name] if self._device.type == "cuda" else [Tcp.name]
        listener = bind(HOST, 0)
        KvServer(listener, secret, _AllPages(self.count), list(map(self.transport, names)))
        port: int = listener.getsockname()[1]
        return port

    def _numbers(self) -> torch.Tensor:
        return torch.arange(1, self._words.numel() + 1, dtype=torch.int32, device=self._device).view_as(self._words)


class _AllPages:
    def __init__(self, count: int) -> None:
        self._count = count

    def export_pages(self, question: PageQuestion) -> AbstractContextManager[Offers]:
        return contextlib.nullcontext(self)

    def next(self, wait_s: float) -> tuple[Offer, float]:
        return Offer("check", list(reversed(range(self._count)))), time.monotonic()
