"""Serves an engine to a gateway: takes in requests between steps, and reports each step's events."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty
from typing import NoReturn

from llguidance import LLMatcher

from splitfire.engine.link import GatewayLink
from splitfire.engine.loop import Engine
from splitfire.protocol.messages import HEARTBEAT_S, Abort, Report, Submit
from splitfire.protocol.request import Event, Request

STALL_S = 60.0  # a turn that takes longer counts as frozen
_COMPILE_S = 30.0


class Worker:
    def __init__(self, engine: Engine, link: GatewayLink) -> None:
        self._engine = engine
        self._link = link
        self._compiler = ThreadPoolExecutor(2, "grammar")
        self._compiling: dict[str, tuple[Request, Future[LLMatcher], float]] = {}
        self._load = engine.scheduler.load()
        self._reporting = threading.Lock()  # so that a heartbeat never carries an older load than the last report
        self._turned_s = time.monotonic()
        self._unchecked = False

    def serve(self) -> NoReturn:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        scheduler = self._engine.scheduler
        while True:
            events = self._take_messages(wait=scheduler.idle) + self._take_grammars()
            if not scheduler.idle:
                events += self._engine.turn()
            self._turned_s, load = time.monotonic(), scheduler.load()
            if events or load != self._load:
                with self._reporting:
                    self._load = load
                    self._link.send(Report(events, load))
                if scheduler.idle:
                    self._unchecked = True

    def _beat(self) -> NoReturn:
        """Beats through a long step, but not once the loop has stopped turning."""
        while True:
            time.sleep(HEARTBEAT_S)
            if time.monotonic() - self._turned_s < STALL_S:
                with self._reporting:
                    self._link.send(Report([], self._load))

    def _take_messages(self, wait: bool) -> list[Event]:
        events: list[Event] = []
        inbox = self._link.inbox
        while wait or not inbox.empty():
            try:
                message, wait = inbox.get(timeout=HEARTBEAT_S), False
            except Empty:
                if self._unchecked:  # only in a real lull: it walks every page
                    self._engine.scheduler.check()
                    self._unchecked = False
                break
            if isinstance(message, Abort):
                for request_id in message.ids:
                    if compiling := self._compiling.pop(request_id, None):
                        compiling[1].cancel()
                    self._engine.abort(request_id)
            elif isinstance(message, Submit):
                for request in message.requests:
                    events += self._add(request, None) if request.grammar is None else self._compile(request)
        return events

    def _compile(self, request: Request) -> list[Event]:
        matcher = self._compiler.submit(self._engine.grammars.compile, request)
        matcher.add_done_callback(lambda _: self._link.inbox.put(None))
        self._compiling[request.id] = request, matcher, time.monotonic() + _COMPILE_S
        return []

    def _take_grammars(self) -> list[Event]:
        events = []
        for request, matcher, deadline_s in list(self._compiling.values()):
            if matcher.done():
                events += self._add(request, matcher)
            elif time.monotonic() > deadline_s:
                matcher.cancel()
                events.append(Event(request.id, finish="refused", error="the output format took too long to compile"))
            else:
                continue
            del self._compiling[request.id]
        return events

    def _add(self, request: Request, matcher: Future[LLMatcher] | None) -> list[Event]:
        try:
            self._engine.add(request, matcher.result() if matcher else None)
        except ValueError as error:
            return [Event(request.id, finish="refused", error=str(error))]
        return []
