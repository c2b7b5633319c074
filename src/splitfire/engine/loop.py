"""The engine's one loop: plan a step and launch it, then commit the oldest once enough are in flight."""

import time
from collections import deque
from collections.abc import Callable

from llguidance import LLMatcher

from splitfire.engine.grammar import Grammars
from splitfire.engine.runner import Begun, Launched, Runner
from splitfire.kv.memory import Fence
from splitfire.kv.pages import WorkerPages
from splitfire.protocol.request import Event, Request
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.step import Step


class Engine:
    """At depth 2 the host plans and reports one step while the device runs another, unless the drafter prefers not.

    In a pipeline, each earlier stage has one more step before those.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        pages: WorkerPages,
        grammars: Grammars,
        depth: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.pages = pages
        self.grammars = grammars
        self.blocked = True  # whether another turn would do nothing, unless something arrives first
        self.planned: Callable[[], None] = lambda: None  # called between planning a step and running it
        self._depth = depth
        self._absorbed: Fence = None  # of the last step that was committed
        # Steps in the earlier stages, then those that are sampled, each with the seconds that launching it took.
        self._passing: deque[tuple[Step, Begun, float]] = deque()
        self._in_flight: deque[tuple[Step, Launched, float]] = deque()
        self._clock = clock
        self._mark_s = 0.0  # since when the oldest step in flight has had the device to itself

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
        idled = not self._in_flight and not self._passing
        while self._in_flight and self.scheduler.drafter.wants_tokens:
            events += self._commit_oldest()
        started_s = self._clock()
        if step := self.scheduler.plan([one for one, _, _ in self._passing]):
            self.planned()
            self._mark_s = self._mark_s if self._in_flight or self._passing else started_s
            self._passing.append((step, self.runner.begin(step), self._clock() - started_s))
        if arrived := len(self._passing) >= (self.scheduler.capacity.stages if step else 1):
            events += self._sample_oldest()
        if len(self._in_flight) >= (self._depth if step or arrived else 1):
            events += self._commit_oldest()
        self.blocked = idled and not step
        return events

    def fence(self) -> Fence:
        """Once it has passed, committed steps write to no page. Only a draft head's work outlasts a commit."""
        if not self.runner.drafting or self._absorbed:
            return self._absorbed
        self.runner.catch_up()
        return self.runner.memory.fence()

    def _sample_oldest(self) -> list[Event]:
        (step, begun, launching_s), events, started_s = self._passing.popleft(), [], self._clock()
        forward, masks = self.runner.forward(begun), None
        launching_s += self._clock() - started_s
        if self.grammars.constrain(step.rows):  # masks need the last tokens; the forward pass runs meanwhile
            while self._in_flight:
                events += self._commit_oldest()
            forward.guesses.reveal()
            masks = self.grammars.masks(step.rows)
        started_s = self._clock()
        launched = self.runner.sample(forward, masks)
        self._in_flight.append((step, launched, launching_s + self._clock() - started_s))
        return events

    def _commit_oldest(self) -> list[Event]:
        step, launched, launching_s = self._in_flight.popleft()
        outcomes, arrived_s = launched.outcomes(), self._clock()
        self._absorbed = launched.absorbed
        if self.grammars.matchers:
            for row, outcome in zip(step.rows, outcomes, strict=True):
                self.grammars.advance(row.request.id, outcome)
        events = self.scheduler.commit(step, outcomes)
        for event in events:
            if event.finish:
                self.grammars.matchers.pop(event.id, None)
        now_s = self._clock()
        self.scheduler.drafter.timed(step, now_s - self._mark_s, launching_s + now_s - arrived_s)
        self.scheduler.pace.observe(step, now_s - self._mark_s)
        self._mark_s = now_s
        return events
