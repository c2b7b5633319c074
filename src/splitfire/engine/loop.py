"""The engine's one loop: plan a step and launch it, then commit the oldest once enough are in flight."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import torch
from llguidance import LLMatcher

from splitfire.engine.grammar import Grammars
from splitfire.engine.images import ImageEncoder
from splitfire.engine.ranks.lockstep import Lockstep
from splitfire.engine.runner.runner import LaunchedStep, PreparedStep, Runner
from splitfire.kv.memory import Fence, wait_for
from splitfire.kv.pages import WorkerPages
from splitfire.protocol.request import Event, Request
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.step import Outcome, Step

log = logging.getLogger(__name__)

T = TypeVar("T")


class Engine:
    """Runs the scheduler's steps on a runner. The owner calls `turn` in a loop, all on one thread.

    Up to `depth` sampled steps are in flight. At depth 2, the host plans and reports one step while the device runs
    another, unless the drafter gains more from knowing the last step's tokens. In a pipeline, each earlier stage holds
    one further step.

    Data-parallel replicas launch every step together, through `lockstep`. An idle replica's step has no rows.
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
        self.lockstep: Lockstep | None = None
        self.images = ImageEncoder(runner.model) if scheduler.capacity.reads_images else None
        self.blocked = True  # whether another turn would do nothing, unless something arrives first
        self.planned: Callable[[], None] = lambda: None  # called between planning a step and running it
        self.depth = depth
        self._draft_fence: Fence = None  # follows the draft head's work on the last committed step
        # `_passing` has the steps in a pipeline's earlier stages, and `_in_flight` those whose sampling is launched.
        # Each step comes with the runner's state for it, and the seconds that the host took to launch it.
        # A step that ran out of memory while it was being launched has None in place of its state.
        self._passing: deque[tuple[Step, PreparedStep | None, float]] = deque()
        self._in_flight: deque[tuple[Step, LaunchedStep | None, float]] = deque()
        self._clock = clock
        self._mark_s = 0.0  # when the device started on the oldest step in flight, as far as the host knows

    def add(self, request: Request, matcher: LLMatcher | None = None) -> None:
        """Queue a request, or raise ValueError if it cannot run. Without a matcher, any grammar is compiled here."""
        if request.grammar is not None and matcher is None:
            matcher = self.grammars.compile(request)
        rules = self.grammars.follow_rules(request)
        self.scheduler.add(request)
        if rules:
            self.grammars.rules[request.id] = rules
        if matcher:
            self.grammars.matchers[request.id] = matcher

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self.grammars.forget(request_id)

    def turn(self) -> list[Event]:
        """Launch at most one step, commit the steps that are due, and return their events."""
        events: list[Event] = []
        was_idle = not self._in_flight and not self._passing
        while self._in_flight and self.scheduler.drafter.wants_tokens:
            events += self._commit_oldest()
        started_s = self._clock()
        with self.runner.streams.annotate("plan"):
            step = self.scheduler.plan([passing for passing, _, _ in self._passing])
        encoding_tokens = self._encode_images(events) if self.scheduler.encoding_work else 0
        if self.lockstep:
            step = self._agree(self.lockstep, step)
        if step:
            step.encoding_tokens = encoding_tokens
            self.planned()
            if not self._in_flight and not self._passing:
                self._mark_s = started_s
            prepared = self._launch(self.runner.begin, step)
            self._passing.append((step, prepared, self._clock() - started_s))
        # While there are new steps, both queues are kept full. Otherwise they are drained.
        reached_last_stage = len(self._passing) >= (self.scheduler.capacity.stages if step else 1)
        if reached_last_stage:
            events += self._sample_oldest()
        # A step that was cut short may not have set up its slots. No later one may use them, so it is settled now.
        while self._in_flight and self._in_flight[-1][1] is None:
            events += self._commit_oldest()
        if len(self._in_flight) >= (self.depth if step or reached_last_stage else 1):
            events += self._commit_oldest()
        self.blocked = was_idle and not step and not encoding_tokens
        return events

    def fence(self) -> Fence:
        """Return a device event to wait for before copying pages, or None.

        A committed step has written the target's KV, but the draft head may still be writing its own.
        """
        if not self.runner.draft_runner or self._draft_fence:
            return self._draft_fence
        self._launch(self.runner.catch_up)
        return self.runner.memory.fence()

    def _encode_images(self, events: list[Event]) -> int:
        """Launch the planned work on images, and return its worth in tokens. A request whose image has failed ends."""
        assert self.images
        with self.runner.streams.annotate("images"):
            tokens = self.images.advance(self.scheduler.encoding_work)
        for encodings, _ in self.scheduler.encoding_work:
            for encoding in encodings:
                if encoding.failure and encoding.is_wanted:
                    finish, error = encoding.failure
                    events.append(Event(encoding.request.id, finish=finish, error=error))
                    self.abort(encoding.request.id)
                    tokens += 1
        return tokens

    def _agree(self, lockstep: Lockstep, planned: Step | None) -> Step | None:
        """Return this replica's part of the step that all replicas take, or None if none of them has one."""
        # A pipeline is filled or drained by all replicas in the same turn, since its last stage has collectives too.
        if not (planned or self._passing or lockstep.is_due):
            return None
        step = planned or Step()
        with self.runner.streams.annotate("agree"):
            step.replicas = lockstep.exchange(step.size())
        others = (size for replica, size in enumerate(step.replicas) if replica != lockstep.replica)
        self.scheduler.replicas_are_streaming = any(size.is_streaming for size in others)
        return step if step.most_tokens else None

    def _launch(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Call the runner, or return None if the device has no memory for that.

        Ranks handle the large allocations of a step themselves. If one of several fails at a small one, the others
        would wait for it in vain, so the worker ends.
        """
        try:
            return work(*arguments)
        except torch.OutOfMemoryError:
            if not self.runner.is_alone:
                raise
            return None

    def _sample_oldest(self) -> list[Event]:
        step, prepared, launching_s = self._passing.popleft()
        events: list[Event] = []
        started_s = self._clock()
        forward = self._launch(self.runner.forward, prepared) if prepared else None
        launching_s += self._clock() - started_s
        masks = None
        if forward and self.grammars.constrain(step.rows):
            # Grammar masks depend on the last tokens, so earlier steps are committed while the device runs this one.
            while self._in_flight:
                events += self._commit_oldest()
            forward.pending_drafts.reveal()
            with self.runner.streams.annotate("masks"):
                masks = self.grammars.masks(step.rows)
        started_s = self._clock()
        launched = self._launch(self.runner.sample, forward, masks) if forward else None
        self._in_flight.append((step, launched, launching_s + self._clock() - started_s))
        return events

    def _commit_oldest(self) -> list[Event]:
        step, launched, launching_s = self._in_flight.popleft()
        with self.runner.streams.annotate("wait"):
            outcomes = launched.outcomes() if launched else None
        arrived_s = self._clock()
        self._draft_fence = launched.draft_fence if launched else None
        with self.runner.streams.annotate("commit"):
            events = self._abandon(step) if outcomes is None else self._commit(step, outcomes)
        for event in events:
            if event.finish:
                self.grammars.forget(event.id)
        now_s = self._clock()
        if outcomes is not None and step.rows:
            if 2 * step.tokens >= step.most_tokens:  # or else the time is that of another replica's larger step
                if not step.encoding_tokens:
                    self.scheduler.drafter.timed(step, now_s - self._mark_s, launching_s + now_s - arrived_s)
                self.scheduler.prefill_budget.observe(step, now_s - self._mark_s)
            self.scheduler.utilization.observe(step, now_s - self._mark_s, self.scheduler.pool.leased)
        self._mark_s = now_s
        return events

    def _commit(self, step: Step, outcomes: list[Outcome]) -> list[Event]:
        if self.grammars.matchers or self.grammars.rules:
            for row, outcome in zip(step.rows, outcomes, strict=True):
                if self.scheduler.takes_outcome(row):
                    self.grammars.advance(row.request.id, outcome)
        return self.scheduler.commit(step, outcomes)

    def _abandon(self, step: Step) -> list[Event]:
        log.warning("A step of %d tokens ran out of GPU memory, so it is redone in smaller ones", step.most_tokens)
        # Part of the step may still be writing to pages that are about to be freed.
        wait_for(self.runner.memory.fence())
        return self.scheduler.abandon(step)
