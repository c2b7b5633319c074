"""Places a request on the fleet, and moves it when its worker fails or drains.

Failover and draining are the same operation: the request is submitted again, with the tokens generated so far.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.fleet.link import WorkerLink
from splitfire.gateway.routing.affinity import KeyChain, Session
from splitfire.gateway.routing.router import Demand, Placement, can_take, reserve, route
from splitfire.protocol.messages import Abort, ExpectReturn, Submit
from splitfire.protocol.request import Event, FinishReason, Logprob, Request, Sources

WORKER_WAIT_S = 60.0  # how long a request that has no worker to move to waits for a worker to appear
_MAX_LOST_WORKERS = 2  # A request fails once this many workers went down while running it, since it may be the cause.


@dataclass
class RequestGroup:
    """What the choices of one prompt share.

    The choices stay on one worker, so that the prompt is computed once and puts no more than one worker at risk.
    """

    chain: KeyChain = field(default_factory=KeyChain)
    session: Session = field(default_factory=Session)
    vision: str = ""  # if the prompt has images, the `Ready.vision` that its workers must have
    worker: str | None = None  # the worker that a choice was last placed on
    # The id and pid of each worker that went down while running a choice.
    lost_workers: set[tuple[str, int]] = field(default_factory=set)
    workers: dict[str, None] = field(default_factory=dict)  # every worker that has worked on a choice, in order
    moves: int = 0  # the most times that any choice has moved


class RoutedRequest:
    """One request across all of its attempts.

    The listener receives the events of one unbroken run, whichever workers they come from.
    """

    def __init__(self, request: Request, group: RequestGroup, fleet: Fleet, listener: Callable[[Event], None]) -> None:
        self._request = request
        self._group = group
        self._chain = group.chain
        self._fleet = fleet
        self._listener = listener
        self._longest = len(request.prompt) + request.max_tokens
        self._generated: list[int] = []
        self._affine_worker: str | None = None
        self._first_cached_tokens = 0  # how many tokens the router expected to be cached at the first attempt
        self._give_up_timer: asyncio.TimerHandle | None = None  # runs while no worker can take the request
        self._attempts = 0

        # The current attempt. Each attempt has its own id, so that events from a worker that wakes up are ignored.
        self._id = request.id
        self._placement: Placement[WorkerLink] | None = None
        self._reserved_on: list[WorkerLink] = []
        self._started_on: set[WorkerLink] = set()  # the workers that have sent an event
        self._decoding = False  # whether the first token has arrived
        self._prompt_logprobs: list[Logprob] = []

    def start(self) -> None:
        self._fleet.requests[self] = None
        self._place()

    def end(self) -> None:
        """Abort the request and release its load. This does nothing if the request has already ended."""
        self._fleet.requests.pop(self, None)
        self._end_attempt(abort=True)
        if self._give_up_timer:
            self._give_up_timer.cancel()

    def expect_return(self) -> None:
        """Tell the worker that the request ended in a tool call, so that it keeps the pages for the next turn."""
        if not self._affine_worker:
            return
        if worker := self._fleet.workers.get(self._affine_worker):
            worker.send(ExpectReturn(self._id))

    def fail(self, reason: str, finish: FinishReason = "lost") -> None:
        self.end()
        self._listener(Event(self._request.id, finish=finish, error=reason))

    def review(self) -> None:
        """React to a change in the fleet: place the request if it is waiting, or move it off a failing worker."""
        if self not in self._fleet.requests:
            return
        if not self._placement:
            self._place()
            return
        worker = self._placement.worker
        prefiller = None if self._decoding else self._placement.prefiller
        down = {link for link in (worker, prefiller) if link and not link.healthy}
        if not down and not worker.draining:
            return
        # With nowhere to go, the request stays, since its worker might yet recover or finish it.
        if not worker.closed.is_set() and not self._find_eligible_worker():
            return
        # A worker counts against the request if it had started on it, unless the gateway closed it during a drain.
        for link in down:
            if link in self._started_on and not (link.draining and link.close_reason):
                self._group.lost_workers.add((link.id, link.ready.pid))
                break
        if len(self._group.lost_workers) >= _MAX_LOST_WORKERS:
            self.fail("two workers went down while running it, so it was not sent to a third", "error")
            return
        self._fleet.moves["failover" if down else "drain"] += 1
        self._group.moves = max(self._group.moves, self._attempts)
        self._end_attempt(abort=True)
        self._place()

    def _find_eligible_worker(self) -> WorkerLink | None:
        links = self._fleet.workers.values()
        return next((link for link in links if can_take(link, self._longest, self._group.vision)), None)

    def _place(self) -> None:
        """Start an attempt if any worker can take the request. Otherwise wait, for at most PATIENCE_S."""
        eligible = self._find_eligible_worker()
        if not eligible:
            if not self._give_up_timer:
                loop = asyncio.get_running_loop()
                kind = "worker that reads images" if self._group.vision else "worker"
                self._give_up_timer = loop.call_later(WORKER_WAIT_S, self.fail, f"no {kind} is left to run it")
            return
        if self._give_up_timer:
            self._give_up_timer.cancel()
            self._give_up_timer = None
        self._start_attempt(eligible.ready.page_size)

    def _start_attempt(self, page_size: int) -> None:
        """Route the request, reserve its load, and submit it with the tokens generated so far."""
        fleet = self._fleet
        request = self._request
        workers = list(fleet.workers.values())
        tokens = request.prompt + self._generated if self._generated else request.prompt
        self._chain = fleet.chain(tokens, request.salt, request.images, self._chain)
        turn = (self._group.session, request.salt, request.prompt, self._chain.short_keys, page_size)
        # A prompt that is scored must be computed in full by the worker that answers.
        score_prompt = request.score_prompt and not self._generated
        cacheable_pages = 0 if score_prompt else (len(tokens) - 1) // page_size
        demand = Demand(
            tokens=len(tokens),
            longest=self._longest,
            keys=self._chain.short_keys[:cacheable_pages],
            affine_worker=self._affine_worker or fleet.affinity.take(*turn),
            divisible=not score_prompt,
            group_worker=self._group.worker,
            resume_points=request.resume_points,
            vision=self._group.vision,
        )
        placement = route(demand, workers)
        self._placement = placement
        assert placement

        worker = placement.worker
        self._attempts += 1
        self._id = f"{request.id}.{self._attempts}"
        self._affine_worker = worker.id
        self._reserved_on = list(placement.reservations)
        self._group.worker = worker.id
        self._group.workers[worker.id] = None
        if self._attempts == 1:
            self._first_cached_tokens = placement.cached_pages * page_size
        fleet.affinity.put(*turn, worker.id)
        reserve(self._id, placement, workers)
        for link in self._reserved_on:
            link.listeners[self._id] = self._on_event
        attempt = replace(
            request,
            id=self._id,
            generated=self._generated,
            score_prompt=score_prompt,
            sources=_sources(placement),
        )
        worker.send(Submit(attempt))

    def _on_event(self, link: WorkerLink, event: Event) -> None:
        """Check an event from one of the attempt's workers, and pass it to the listener if it has tokens or an end."""
        if self._decoding and self._is_plain(event):
            self._generated += event.tokens
            self._listener(event)
            return
        assert self._placement
        self._started_on.add(link)
        if not self._is_valid(event):
            # This closes the link, which in turn moves the request.
            raise ConnectionError("an event does not fit its request")
        # The prompt's logprobs are held back until the first token, since a new attempt would repeat them.
        self._prompt_logprobs += event.prompt_logprobs
        if not event.tokens and not event.finish:
            self._group.workers[link.id] = None  # An empty event is how a prefiller shows that it was needed.
            return
        if not self._decoding:
            self._decoding = True
            event.prompt_logprobs = self._prompt_logprobs
            self._prompt_logprobs = []
            self._release(keep=link)
            link.state.reserve(self._id, self._placement.decoding)
            if self._attempts > 1:  # Pages that earlier attempts computed do not count as cache hits.
                cached = min(event.cached_tokens or 0, self._first_cached_tokens)
                event.cached_tokens = None if self._generated else cached
                event.matched_tokens = None
        self._generated += event.tokens
        if event.finish:
            self._end_attempt(abort=False)
            self.end()
        self._listener(event)

    def _is_plain(self, event: Event) -> bool:
        """Whether an event after the first token is valid and brings only more tokens. This is the cheap check."""
        count = len(event.tokens)
        return (
            not (event.finish or event.logprobs or event.prompt_logprobs or event.cached_tokens)
            and self._request.logprobs is None
            and 0 < count <= event.drafts + 1
            and count + len(self._generated) <= self._request.max_tokens
        )

    def _is_valid(self, event: Event) -> bool:
        """Whether an event is consistent with the request and with the events before it."""
        request = self._request
        count = len(event.tokens)
        if not count:
            return event.finish not in ("stop", "length")
        expected_logprobs = 0 if request.logprobs is None else count
        expected_prompt_logprobs = 0
        if request.score_prompt and not self._generated:
            expected_prompt_logprobs = len(request.prompt) - 1
        return (
            count <= min(event.drafts + 1, request.max_tokens - len(self._generated))
            and len(event.logprobs) == expected_logprobs
            and len(self._prompt_logprobs) + len(event.prompt_logprobs) == expected_prompt_logprobs
            and (event.cached_tokens or 0) <= len(request.prompt)
        )

    def _end_attempt(self, *, abort: bool) -> None:
        if self._placement and abort:
            self._placement.worker.send(Abort(self._id))
        self._release()
        self._placement = None
        self._started_on = set()
        self._decoding = False
        self._prompt_logprobs = []

    def _release(self, keep: WorkerLink | None = None) -> None:
        """Release the attempt's load on every worker but `keep`, and stop listening to those workers."""
        for link in self._reserved_on:
            if link is not keep:
                link.state.release(self._id)
                del link.listeners[self._id]
        self._reserved_on = [keep] if keep else []


def _sources(placement: Placement[WorkerLink]) -> Sources:
    """Return the peers that the chosen worker can get the prompt's KV from."""
    holder = placement.holder.ready.peer if placement.holder else None
    prefiller = placement.prefiller.ready.peer if placement.prefiller else None
    return Sources(
        holder=holder,
        held_pages=placement.held_pages if holder else 0,
        prefiller=prefiller,
        short_tokens=placement.short_tokens,
    )
