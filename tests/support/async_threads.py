"""Passes clocks between host threads wherever the engine passes work: by starting one, a future, a queue or a socket.

A new way of passing work needs an entry in `PATCHES`. Without one the device reports a race, and never hides one.
"""

import contextlib
import socket
import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from support.async_clocks import Clock, Host, acting_as, host
from support.async_torch import Operations

_sent = defaultdict(Clock)  # what the sender has known, by a connection's two addresses


def _start(thread, start=threading.Thread.start):
    own = Host(clock=host().clock.snapshot())
    run = thread.run

    def run_watched():
        with acting_as(own), Operations():
            run()

    thread.run = run_watched
    start(thread)


def _submit(pool, work, /, *args, _submit=ThreadPoolExecutor.submit, **kwargs):
    clock = host().clock.snapshot()

    def run():
        host().clock.join(clock)
        try:
            return work(*args, **kwargs)
        finally:
            clock.join(host().clock)

    future = _submit(pool, run)
    future.clock = clock
    return future


def _result(future, timeout=None, result=Future.result):
    value = result(future, timeout)
    host().clock.join(getattr(future, "clock", {}))
    return value


class _Queue(SimpleQueue):
    def put(self, item):
        super().put((item, host().clock.snapshot()))

    def get(self, timeout=None):
        item, clock = super().get(timeout=timeout)
        host().clock.join(clock)
        return item


def _sendall(connection, *args, sendall=socket.socket.sendall):
    with contextlib.suppress(OSError):
        _sent[connection.getsockname(), connection.getpeername()].join(host().clock)
    sendall(connection, *args)


def _recv_into(connection, *args, recv_into=socket.socket.recv_into):
    addresses = None
    with contextlib.suppress(OSError):  # now, because the peer may have closed by the time that the bytes are read
        addresses = connection.getpeername(), connection.getsockname()
    count = recv_into(connection, *args)
    host().clock.join(_sent[addresses])
    return count


PATCHES = {
    "threading.Thread.start": _start,
    "concurrent.futures.ThreadPoolExecutor.submit": _submit,
    "concurrent.futures.Future.result": _result,
    "splitfire.engine.transfers.dispatch.SimpleQueue": _Queue,
    "splitfire.engine.transfers.exports.SimpleQueue": _Queue,
    "splitfire.engine.ranks.connection.SimpleQueue": _Queue,
    "socket.socket.sendall": _sendall,
    "socket.socket.recv_into": _recv_into,
}
