"""The engine's one loop: plan a step and launch it, then commit the oldest once enough are in flight."""

from collections import deque

from llguidance import LLMatcher

from splitfire.engine.grammar import Grammars
from splitfire.engine.runner import Launched, Runner
from splitfire.protocol.request import Event, Request
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.step import Step


class Engine:
    """At depth 2 the host plans and reports one step while the device runs another."""

    def __init__(self, scheduler: Scheduler, runner: Runner, grammars: Grammars, depth: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.grammars = grammars
        self._depth = depth
        self._in_flight: deque[tuple[Step, Launched]] = deque()

    def add(self, request: Request, matcher: LLMatcher | None = None) -> None:
        """Raises ValueError for a request that cannot run. Without a matcher, any grammar is compiled here."""
        if request.grammar is not None and matcher is None:
            matcher = self.grammars.compile(request)
        self.scheduler.add(request)
        if matcher:
            self.grammars.matchers[request.id] = matcher

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self.grammars.matchers.pop(request_id, None)

    def turn(self) -> list[Event]:
        events: list[Event] = []
        if step := self.scheduler.plan():
            forward, masks = self.runner.forward(step), None
            if self.grammars.constrain(step.rows):  # masks need the last tokens; the forward pass runs meanwhile
                while self._in_flight:
                    events += self._commit_oldest()
                masks = self.grammars.masks(step.rows)
            self._in_flight.append((step, self.runner.sample(forward, masks)))
        if len(self._in_flight) >= (self._depth if step else 1):
            events += self._commit_oldest()
        return events

    def _commit_oldest(self) -> list[Event]:
        step, launched = self._in_flight.popleft()
        outcomes = launched.outcomes()
        if self.grammars.matchers:
            for row, outcome in zip(step.rows, outcomes, strict=True):
                self.grammars.advance(row.request.id, outcome)
        events = self.scheduler.commit(step, outcomes)
        for event in events:
            if event.finish:
                self.grammars.matchers.pop(event.id, None)
        return events
