"""Joins engines of this process to each other, over real sockets."""

import contextlib
import socket
from queue import SimpleQueue
from unittest import mock

from splitfire.engine import network
from splitfire.engine.worker import Worker
from splitfire.kv.transports import Direct
from splitfire.sockets import bind

from support.scripted import make_ready


class Mapped(Direct):
    """What CUDA IPC does between processes. Within one, a peer's memory needs no more than looking up."""

    name = "mapped"
    memories = {}  # noqa: RUF012

    def handle(self):
        self.memories[id(self)] = self._memory
        return str(id(self)).encode()

    def _attach(self, handle):
        pages = self.memories[int(handle)].pages
        return lambda theirs, ours: self._memory.copy(pages, theirs, self._memory.pages, ours)


@contextlib.contextmanager
def on_network(engine, mapped=False, secret="secret"):
    """The engine, with a `peer` to name it by and a `pager` for `run` to turn."""
    worker = Worker(engine, make_ready(), None, SimpleQueue())
    transports = mock.patch.object(network, "choose_transports", lambda name, memory, own: [Mapped(memory)])
    with bind("127.0.0.1", 0) as listener:
        with transports if mapped else contextlib.nullcontext():
            network.open_to_peers(worker, listener, "127.0.0.1", secret, "tcp")
        engine.peer, engine.pager = worker.ready.peer, worker.pager
        try:
            yield engine
        finally:
            listener.shutdown(socket.SHUT_RDWR)
