"""Serves an engine to gateways: takes in requests between steps, and reports each step's events."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Self

from llguidance import LLMatcher
from msgspec.structs import replace

from splitfire.engine.loop import Engine
from splitfire.engine.ranks.lockstep import Lockstep, ReplicaGoneError
from splitfire.engine.setup.digests import Digests
from splitfire.engine.transfers.dispatch import KvTransfers
from splitfire.parallel.rank_group import RankGroup
from splitfire.parallel.waiting import ERROR_DELAY_S
from splitfire.protocol.keys import short_key
from splitfire.protocol.messages import (
    HEARTBEAT_S,
    Abort,
    Changes,
    ExpectReturn,
    Ready,
    Report,
    SetRole,
    Start,
    Submit,
    ToWorker,
)
from splitfire.protocol.notes import Note
from splitfire.protocol.request import Event, Request
from splitfire.sizes import cdiv
from splitfire.worker.compiling import GrammarQueue
from splitfire.worker.gateways import Gateways
from splitfire.worker.link import GatewayLink
from splitfire.worker.startup import start_engine
from splitfire.worker.tiers import add_tiers, check_tiers
from splitfire.worker.timings import StartupTimings

STALL_S = 60.0  # if one turn of the loop takes longer than this, the worker counts as frozen


class Worker:
    """Runs the step loop of an engine for any number of gateways, which come and go while the cache stays."""

    def __init__(self, engine: Engine, ready: Ready, digests: Digests) -> None:
        self.engine = engine
        self.ready = ready
        # Each item is a link and its message, which is None if the link has closed. A bare None only wakes the loop.
        self._inbox: SimpleQueue[tuple[GatewayLink, ToWorker | None] | None] = SimpleQueue()
        self.kv_transfers = KvTransfers(engine, self._wake)
        self._is_asked_to_drain = False
        self.gateways = Gateways(self._state())
        self.rank_group: RankGroup | None = None
        self._digests = digests
        self._compiling = GrammarQueue(engine.grammars, self._wake)
        self._turned_s: float | None = None  # when the loop last finished a turn, if it has started
        self._needs_check = False  # whether anything has changed since the scheduler's last integrity check
        self.problem = ""  # why the worker has given up, if it has
        self.is_first = True  # false for the other replicas of a worker, which work on until the first one exits

    @classmethod
    def start(cls, start: Start, digests: Digests, lost: Callable[[str], None], timings: StartupTimings) -> Self:
        """Return a worker with a warm engine and its tiers. `lost` is called, with the cause, if a rank has gone."""
        check_tiers(start.options, start.info)
        engine, ready, rank_group = start_engine(start, digests, lost, timings)
        worker = cls(engine, ready, digests)
        worker.rank_group = rank_group
        worker.add_tiers(start, replica=0)
        return worker

    def add_tiers(self, start: Start, replica: int) -> None:
        """Add the tiers. The replicas of a worker divide the host memory that the operator has given to those."""
        replicas = self.ready.layout.dp
        tiers = start.options.tiers
        tiers = replace(tiers, host_bytes=cdiv(tiers.host_bytes, replicas), store_bytes=tiers.store_bytes // replicas)
        index, workers = start.info.share
        info = replace(start.info, share=(index * replicas + replica, workers * replicas))
        self.ready = replace(self.ready, tiers=add_tiers(self.kv_transfers, tiers, info))

    def keep_in_step(self, lockstep: Lockstep) -> None:
        """Take every step together with the other replicas, and drain when any of them does."""
        self.engine.lockstep = lockstep
        lockstep.wake = self._wake

    @property
    def draining(self) -> bool:
        lockstep = self.engine.lockstep
        return self._is_asked_to_drain or bool(lockstep and lockstep.draining)

    @property
    def is_stalled(self) -> bool:
        return self._turned_s is not None and time.monotonic() - self._turned_s >= STALL_S

    def drain(self) -> None:
        """Ask the gateways to move the requests away and then close their links. Safe in a signal handler."""
        self._is_asked_to_drain = True
        if self.engine.lockstep:
            self.engine.lockstep.draining = True
        self._wake()

    def give_up(self, problem: str) -> None:
        """Stop because no gateway can be joined. Any thread may call this."""
        self.problem = problem
        self.drain()

    def add_link(self, link: GatewayLink) -> None:
        """Start reporting to a gateway, whose messages then go to `deliver`. Any thread may call this."""
        self.gateways.add(link)
        self._wake()

    def deliver(self, link: GatewayLink, message: ToWorker | None) -> None:
        """Take a message from a link's thread. None means that the link has closed."""
        if isinstance(message, Note):  # A note does not wait for the end of a step.
            self.gateways.take_note(link, message)
            return
        self._inbox.put((link, message))
        if message is None:
            self.gateways.remove(link)
            self._wake()

    def serve(self) -> None:
        """Run the step loop until the worker is draining and has no link left."""
        if self.rank_group:
            self.rank_group.started()
        self._turned_s = time.monotonic()
        ended = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=[ended], name="heartbeat", daemon=True).start()
        try:
            self._loop()
        except ReplicaGoneError:
            if self.is_first:
                time.sleep(ERROR_DELAY_S)  # another thread is about to report which rank has gone
                raise
        finally:
            ended.set()

    def _loop(self) -> None:
        while not self.is_first or self.gateways.links or not self.draining or not self._inbox.empty():
            events = self._take_messages()
            for request, matcher in self._compiling.take_ready():
                events += self._add(request, matcher)
            events += map(Event, self.kv_transfers.receive())
            # Report new requests before the step, so that if one of them kills this worker, the gateway knows of it.
            if events:
                self._report(events, {})
            for link in self.gateways.take_uninformed():
                self._report([], self.kv_transfers.take_changes())  # these changes are in the contents too
                self.gateways.inform(link, _shorten(self.kv_transfers.list_contents()), self.ready.identity)
            events = self.kv_transfers.exports.without_failures(self.engine.turn())
            self.kv_transfers.dispatch()
            self._turned_s = time.monotonic()
            self._report(events, self.kv_transfers.take_changes())

    def _wake(self) -> None:
        self._inbox.put(None)

    def _state(self) -> Report:
        role = self.ready.role if self.ready.auto_role else None
        return Report(self.kv_transfers.load(), draining=self.draining, role=role)

    def _report(self, events: list[Event], changes: dict[str, dict[bytes, bool]]) -> None:
        """Send the gateways the events, the cache changes and the worker's state, unless nothing is new."""
        identity = self._digests.complete(self.ready.identity)
        new_identity = None
        if identity is not self.ready.identity:  # the real digests have just replaced the provisional digest
            self.ready = replace(self.ready, identity=identity)
            self.engine.scheduler.namespace = identity.namespace
            new_identity = identity
        state = self._state()
        if events or changes or new_identity or state != self.gateways.state:
            self._needs_check = True
            self.gateways.report(state, events, _shorten(changes), new_identity)

    def _send_heartbeats(self, ended: threading.Event) -> None:
        """Send heartbeats until the loop ends. They go on through a long step, but stop if the loop has stalled."""
        while not ended.wait(HEARTBEAT_S):
            self.gateways.beat(is_stalled=self.is_stalled)

    def _take_messages(self) -> list[Event]:
        """Handle the messages in the inbox, and return the events that they cause.

        If the engine has nothing to run, first wait for a message, up to one heartbeat interval.
        """
        events: list[Event] = []
        wait = self.engine.blocked
        if wait and self.engine.lockstep:
            self.engine.lockstep.wake_for_next_round()
        while wait or not self._inbox.empty():
            try:
                delivery = self._inbox.get(timeout=HEARTBEAT_S)
                wait = False
            except Empty:
                # The integrity check walks every page, so it runs only after a whole interval without work.
                if self._needs_check and self.engine.scheduler.idle:
                    self.engine.scheduler.check()
                    self._needs_check = False
                break
            if delivery:
                events += self._handle(*delivery)
        return events

    def _handle(self, link: GatewayLink, message: ToWorker | None) -> list[Event]:
        owners = self.gateways.owners
        if isinstance(message, Submit):
            request = message.request
            owners[request.id] = link
            if request.grammar is None:
                return [Event(request.id), *self._add(request, None)]
            self._compiling.add(request)
            return [Event(request.id)]
        if isinstance(message, Abort):
            self._abort(message.id)
        elif isinstance(message, ExpectReturn):
            self.engine.scheduler.expect_return(message.id)
        elif isinstance(message, SetRole) and self.ready.auto_role:
            self.ready = replace(self.ready, role=message.role)
        elif message is None:
            for request_id in [request_id for request_id, owner in owners.items() if owner is link]:
                self._abort(request_id)
        return []

    def _abort(self, request_id: str) -> None:
        self.gateways.owners.pop(request_id, None)
        self._compiling.abort(request_id)
        self.engine.abort(request_id)

    def _add(self, request: Request, matcher: LLMatcher | ValueError | None) -> list[Event]:
        """Add a request to the engine. Return its refusal if the request or its grammar is invalid."""
        try:
            if isinstance(matcher, ValueError):
                raise matcher
            self.engine.add(request, matcher)
        except ValueError as error:
            return [Event(request.id, finish="refused", error=str(error))]
        return []


def _shorten(changes: dict[str, dict[bytes, bool]]) -> dict[str, Changes]:
    """Return each cache's changes as the short keys that gateways route by."""
    shortened = {}
    for cache, keys in changes.items():
        stored = [short_key(key) for key, present in keys.items() if present]
        evicted = [short_key(key) for key, present in keys.items() if not present]
        shortened[cache] = Changes(stored=stored, evicted=evicted)
    return shortened
