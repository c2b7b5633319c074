"""The gateway's end of a worker's socket: its open requests, its load and its health."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from splitfire.errors import SplitfireError
from splitfire.protocol.messages import (
    HEADER,
    HEARTBEAT_S,
    Abort,
    Failed,
    Load,
    Ready,
    Report,
    Start,
    Submit,
    decode_to_gateway,
    frame,
)
from splitfire.protocol.request import Event, Request

Listener = Callable[[Event], None]

# Silence is counted in our own ticks, so a pause of this process is not held against the worker.
_UNHEALTHY_BEATS = 8
_GIVE_UP_BEATS = 40


class WorkerLink:
    role = "both"

    def __init__(self, worker_id: str, pid: int) -> None:
        self.id = worker_id
        self.pid = pid
        self.load = Load()
        self.reserved_tokens = 0
        self.closed = asyncio.Event()
        self._open: dict[str, tuple[Listener, int]] = {}
        self._silent_beats = 0

    @property
    def healthy(self) -> bool:
        return not self.closed.is_set() and self._silent_beats < _UNHEALTHY_BEATS

    @property
    def open_requests(self) -> int:
        return len(self._open)

    async def start(self, connection: socket.socket, start: Start) -> None:
        """Returns when the worker is ready. Raises ConnectionError if it dies first."""
        self._reader, self._writer = await asyncio.open_connection(sock=connection)
        self._writer.write(frame(start))
        try:
            reply = decode_to_gateway(await self._read_frame())
            if isinstance(reply, Failed):
                raise SplitfireError(reply.message)
        except BaseException:
            self._writer.close()
            raise
        assert isinstance(reply, Ready)
        self.ready = reply
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._watch())]

    def submit(self, requests: list[tuple[Request, Listener]]) -> None:
        message = frame(Submit([request for request, _ in requests]))
        for request, listener in requests:
            self._open[request.id] = listener, len(request.prompt)
            self.reserved_tokens += len(request.prompt)
        self._writer.write(message)

    def abort(self, request_ids: list[str]) -> None:
        """Harmless for requests that have ended."""
        if (still_open := [one for one in request_ids if self._release(one)]) and not self._writer.is_closing():
            self._writer.write(frame(Abort(still_open)))

    def close(self, reason: str) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._fail_open_requests(reason)
            self._writer.close()
            for task in self._tasks:
                task.cancel()

    def _release(self, request_id: str) -> bool:
        """The one place where load is given back."""
        if entry := self._open.pop(request_id, None):
            self.reserved_tokens -= entry[1]
        return entry is not None

    def _fail_open_requests(self, reason: str) -> None:
        listeners = {request_id: listener for request_id, (listener, _) in self._open.items()}
        self.abort(list(listeners))
        for request_id, listener in listeners.items():
            listener(Event(request_id, finish="lost", error=reason))

    async def _read_frame(self) -> bytes:
        try:
            return await self._reader.readexactly(HEADER.unpack(await self._reader.readexactly(HEADER.size))[0])
        except asyncio.IncompleteReadError:
            raise ConnectionError from None

    async def _receive(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while isinstance(report := decode_to_gateway(await self._read_frame()), Report):
                    self.load, self._silent_beats = report.load, 0
                    for event in report.events:
                        if entry := self._open.get(event.id):
                            if event.finish:
                                self._release(event.id)
                            entry[0](event)
        finally:
            self.close("the worker stopped")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_beats += 1
            if self._silent_beats == _GIVE_UP_BEATS:
                self._fail_open_requests("the worker is not responding")
