"""The gateway's end of a worker's socket: its open requests, its load and its health."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from splitfire.gateway.routing.worker_state import WorkerState
from splitfire.protocol.messages import (
    GIVE_UP_S,
    HEARTBEAT_S,
    Ready,
    Report,
    ToGateway,
    ToWorker,
    WorkerLoad,
    decode_to_gateway,
)
from splitfire.protocol.notes import Note
from splitfire.protocol.request import Event
from splitfire.protocol.wire import HEADER, body_size, frame, unpack

log = logging.getLogger(__name__)

T = TypeVar("T")

# Silence is counted in ticks of the gateway's own timer, so a pause of this process is not held against the worker.
_UNHEALTHY_BEATS = 8
_GIVE_UP_BEATS = int(GIVE_UP_S / HEARTBEAT_S)


async def read_frame(reader: asyncio.StreamReader, decode: Callable[[bytes], T]) -> T:
    """Read one message. Raises OSError if the other end has gone or the message is malformed."""
    try:
        header = await reader.readexactly(HEADER.size)
        body = await reader.readexactly(body_size(header))
    except asyncio.IncompleteReadError:
        raise ConnectionError from None
    return unpack(body, decode)


async def read_message(reader: asyncio.StreamReader) -> ToGateway:
    """Read one message from a worker."""
    message: ToGateway = await read_frame(reader, decode_to_gateway)
    return message


class WorkerLink:
    """The connection to one worker, which receives the worker's reports and watches its heartbeats.

    `changed` is called whenever the worker falls silent, recovers, starts to drain, reports its identity or goes.
    `gateway` is this gateway's id, and `noted` is called with each note from another gateway.
    """

    def __init__(
        self,
        ready: Ready,
        state: WorkerState,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        changed: Callable[["WorkerLink"], None],
        gateway: str,
        noted: Callable[[Note], None],
    ) -> None:
        self.id = ready.id
        self.ready = ready
        self.load = WorkerLoad()
        self.state = state
        self.listeners: dict[str, Callable[[WorkerLink, Event], None]] = {}  # by request id
        self.draining = False
        self.replicas = [self]  # with the worker's other data-parallel replicas, without which it cannot take a step
        self.closed = asyncio.Event()
        self.close_reason = ""  # why the gateway closed the link; empty if the connection ended by itself
        self._writer = writer
        self._changed = changed
        self._gateway = gateway
        self._noted = noted
        self._told_work = 0.0  # the load that the worker's other gateways know this one to have reserved
        self._silent_beats = 0
        self._tasks = [asyncio.create_task(self._receive(reader)), asyncio.create_task(self._watch())]

    @property
    def healthy(self) -> bool:
        return all(not link.closed.is_set() and link._silent_beats < _UNHEALTHY_BEATS for link in self.replicas)

    @property
    def accepting(self) -> bool:
        return self.healthy and not self.draining

    @property
    def _has_drained(self) -> bool:
        return self.draining and not (self.state.reservations or self.state.work or self.load.saves)

    def send(self, message: ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))
            self._tell_work()

    def close(self, reason: str = "") -> None:
        if not self.closed.is_set():
            self.closed.set()
            self.close_reason = reason
            self.load = WorkerLoad()
            # An orderly close would wait for a frozen worker to read what is left in the buffer.
            self._writer.transport.abort()
            for task in self._tasks:
                task.cancel()
            self._changed(self)
            for link in self.replicas:
                link.close(reason or f"its replica {self.id} has gone")

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    message = await read_frame(reader, decode_to_gateway)
                    if isinstance(message, Report):
                        self._take(message)
                    elif isinstance(message, Note):
                        self._take_note(message)
                    else:
                        break
        finally:
            self.close()

    def _take(self, report: Report) -> None:
        """Apply a report, which also counts as a heartbeat, and pass its events to their requests."""
        changed = self._silent_beats >= _UNHEALTHY_BEATS or report.draining != self.draining or report.identity
        self.load = report.load
        self.draining = report.draining
        self._silent_beats = 0
        for tier, changes in report.changes.items():
            self.state.update(tier, changes)
        if report.role and report.role != self.ready.role:
            self.ready = replace(self.ready, role=report.role)
            log.info("%s now has the role %s", self.id, report.role)
        if report.identity:
            self.ready = replace(self.ready, identity=report.identity)
        for event in report.events:
            if listener := self.listeners.get(event.id):
                listener(self, event)
        if changed:
            self._changed(self)
        self._tell_work()

    def _take_note(self, note: Note) -> None:
        if note.left or note.work is not None:
            self.state.set_other_work(note.gateway, note.work)
        self._noted(note)

    def _tell_work(self) -> None:
        """Tell the worker's other gateways, if it has any, of a change in the load that this one has reserved."""
        if self.state.other_work and self.state.own_work != self._told_work:
            self._told_work = self.state.own_work
            self.send(Note(self._gateway, work=self._told_work))

    async def _watch(self) -> None:
        """Count missed heartbeats, and close the link once the worker has been silent too long or has drained."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_beats += 1
            if self._silent_beats == _UNHEALTHY_BEATS:
                self._changed(self)
            elif self._silent_beats == _GIVE_UP_BEATS:
                self.close("it stopped responding")
            elif all(link._has_drained for link in self.replicas):
                self.close("it has drained")
