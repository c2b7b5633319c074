"""Joins engines of this process to each other, over real sockets."""

import contextlib
import socket
import weakref

from splitfire.kv.remote.base import RemoteMemory
from splitfire.kv.remote.cuda_ipc import MappedRegion
from splitfire.kv.shard import REMOTE_MEMORIES
from splitfire.protocol.messages import TierOptions, WorkerInfo
from splitfire.sockets import bind
from splitfire.worker import peers
from splitfire.worker.server import Worker
from splitfire.worker.tiers import add_tiers

from support.engines import run
from support.scripted import make_ready


class Mapped(RemoteMemory):
    """What CUDA IPC does between processes. Within one, a peer's memory needs no more than looking up."""

    memories = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self, memory, machine, host):
        self._memory = memory

    def handle(self):
        self.memories[id(self)] = self._memory
        return str(id(self)).encode()

    def attach(self, handle, page_bytes, runs):
        return MappedRegion(self.memories[int(handle)].pages.view(-1, page_bytes), self._memory, runs)


REMOTE_MEMORIES["mapped"] = Mapped


class Listener(socket.socket):
    """Remembers its connections, so that it can end them as a worker's exit would."""

    def __init__(self):
        super().__init__(fileno=bind("127.0.0.1", 0).detach())
        self._connections = []

    def accept(self):
        connection, address = super().accept()
        self._connections.append(connection)
        return connection, address

    def hang_up(self):
        """A peer that stayed attached would keep a thread on each side, and each thread would keep its engine."""
        for one in (self, *self._connections):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def on_network(engine, transport="tcp", secret="secret", **tiers):
    """The engine, with a `peer` to name it by and a `kv_transfers` for `run` to turn."""
    worker = Worker(engine, make_ready(), None)
    add_tiers(worker.kv_transfers, TierOptions(**tiers), WorkerInfo())
    with Listener() as listener:
        peers.open_to_peers(worker, listener, "127.0.0.1", secret, transport)
        engine.peer, engine.kv_transfers = worker.ready.peer, worker.kv_transfers
        try:
            yield engine
        finally:
            listener.hang_up()


def evict_all(engine):
    """To the host, if it has a tier there."""
    engine.kv_transfers.receive()
    engine.scheduler.cache.vacate(engine.scheduler.pool.size, needed=True)
    run(engine, [])
    for key in list(engine.scheduler.pool.keys):
        engine.scheduler.pool.forget(key)
