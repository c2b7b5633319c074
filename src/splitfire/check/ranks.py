"""Checks the collectives between two ranks: over NCCL on two GPUs or one shared GPU, or over gloo on a CPU."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

import msgspec
import torch

from splitfire.check.child import Check, Findings
from splitfire.check.collectives import NAMES, Collectives
from splitfire.check.partner import HOST
from splitfire.check.subject import Subject
from splitfire.parallel.calls import answer
from splitfire.parallel.groups import StoreServer
from splitfire.protocol.wire import accept
from splitfire.sockets import bind

_CONNECT = "connecting two ranks"


def checks(subject: Subject) -> Iterator[Check]:
    ranks = _Ranks(subject)
    subject.kept.append(ranks)  # closing an NCCL group waits for the other rank to do so too
    yield Check(_CONNECT, ranks.connect)
    for name in NAMES:
        yield Check(f"{name} between two ranks", partial(ranks.run, name), needs=_CONNECT)


class _Ranks:
    """This process is rank 0, and its partner is rank 1."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._collectives: Collectives | None = None

    def connect(self, findings: Findings) -> None:
        subject = self._subject
        config = subject.configs[0]
        other_device = f"cuda:{(subject.device.index + 1) % torch.cuda.device_count()}" if subject.on_gpu else "cpu"
        findings.figures["devices"] = f"{subject.device} and {other_device}"
        findings.figures["library"] = "NCCL" if subject.on_gpu else "gloo"
        store_server = StoreServer()
        listener = bind(HOST, 0)
        accept(listener, subject.partner.secret, lambda channel: answer(channel, lambda: store_server))

        def join() -> None:
            self._collectives = Collectives(0, str(subject.device), config, store_server.store)

        self._on_both(join, "join", other_device, msgspec.json.encode(config), listener.getsockname()[1])
        if subject.on_gpu and self._collectives:
            findings.figures["small_all_reduces"] = "one-shot" if self._collectives.has_one_shot else "NCCL"

    def run(self, name: str, findings: Findings) -> None:
        if self._collectives is None:  # this process has replaced the one that connected
            self.connect(Findings())
        assert self._collectives
        self._on_both(partial(self._collectives.run, name), "run_collective", name)

    def _on_both(self, work: Callable[[], None], method: str, *arguments: object) -> None:
        """Run `work` and the partner's `method` at the same time. Raise the first error, without waiting further."""
        errors: SimpleQueue[Exception | None] = SimpleQueue()

        def attempt(side: Callable[[], object]) -> None:
            try:
                side()
            except Exception as error:
                errors.put(error)
            else:
                errors.put(None)

        sides = work, partial(self._subject.partner.call, method, *arguments)
        for side in sides:
            threading.Thread(target=attempt, args=[side], name="rank", daemon=True).start()
        for _ in sides:
            error = errors.get()
            if error:
                self._subject.needs_new_process = True  # the other rank may wait for ever
                raise error
