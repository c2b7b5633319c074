"""Decides which tokens of which requests each step computes.

There are no prefill steps and decode steps. Every request has tokens that are known and tokens whose KV is computed,
and a step moves the second count toward the first. That one rule covers a chunk of a prompt, a decode (one token
behind), a cache hit (which starts further along) and draft tokens (which run ahead, and may be rejected).

A step's token budget goes first to decoding requests, then to their drafts, and last to prompts. Tenants share the
slots and the prompt tokens by weight, and a request is pre-empted when another needs its slot or its pages more.
"""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain

from cachetools import FIFOCache
from msgspec.structs import replace

from splitfire.protocol.messages import WorkerLoad
from splitfire.protocol.request import Event, Request, Sources
from splitfire.scheduler.admission import Admitter
from splitfire.scheduler.allocator import Allocator
from splitfire.scheduler.backoff import Backoff
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.drafter import Drafter
from splitfire.scheduler.images import EncodingWork, PromptImages
from splitfire.scheduler.pipeline import decode_share, prefill_share
from splitfire.scheduler.prefill_budget import PrefillBudget
from splitfire.scheduler.prompts import divide_prompt_tokens
from splitfire.scheduler.queues import Queues
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.shares import Shares
from splitfire.scheduler.sharing import find_shared
from splitfire.scheduler.state import ACTIVE, ENDED, RequestState
from splitfire.scheduler.step import Admission, Outcome, Row, Step
from splitfire.scheduler.transfers import Fetch, FetchProgress, Offer, Transfer
from splitfire.scheduler.utilization import Utilization
from splitfire.scheduler.victims import victim_for_growth
from splitfire.sizes import cdiv

_REMEMBERED_ENDS = 256  # finished requests that `expect_return` can still be called for
_MAX_FAILED_STEPS = 10  # for one request without a new token; that many halvings reach the smallest step
_NO_MEMORY = "the GPU keeps running out of memory: free some, or lower --kv-memory"


class Scheduler:
    """Call `plan` for each step, and `commit` for each in the same order. Any number of steps may be in flight."""

    def __init__(
        self,
        capacity: Capacity,
        namespace: bytes,
        drafter: Drafter | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.namespace = namespace  # for the page keys of requests that are added from now on
        self.allocator = Allocator(capacity)
        self.cache = self.allocator.cache
        self.pool = self.cache.device
        self.vocab_size: int | None = None  # set where there is a model, because its kernels trust their token ids
        self.drafter = drafter or Drafter()
        self.replicas_are_streaming = False  # their streams wait for this replica's prompts too
        self.prefill_budget = PrefillBudget(capacity.budget_tokens, capacity.page_size)
        self.utilization = Utilization(capacity, clock)
        self._backoff = Backoff(capacity.budget_tokens)
        self._clock = clock
        self.encoding_work: list[EncodingWork] = []  # what the last `plan` has left of its budget for images

        self._open: dict[str, Sequence] = {}  # every sequence that has not ended
        self._queues = Queues()
        self._running = self._queues.running
        self._admitter = Admitter(capacity, self._queues, self.allocator, self._on_admitted, self.preempt)
        self._ended: FIFOCache[str, tuple[bytes, list[bytes]]] = FIFOCache(_REMEMBERED_ENDS)  # anchor and page keys

        # Totals for `load`
        self._prefilled_tokens = 0
        self._generated_tokens = 0
        self._received_pages = 0
        self._preemptions = 0
        self._drafted: Counter[str] = Counter()
        self._accepted: Counter[str] = Counter()

    @property
    def idle(self) -> bool:
        return not (self._open or self.allocator.by_slot or self.cache.offers or self.cache.spills)

    def load(self) -> WorkerLoad:
        return WorkerLoad(
            running=len(self._running),
            waiting=self._queues.waiting_count,
            pages_leased=self.pool.leased,
            pages_cached=len(self.pool.keys),
            host_pages=self.cache.host.size,
            host_pages_cached=len(self.cache.host.keys),
            prefilled_tokens=self._prefilled_tokens,
            generated_tokens=self._generated_tokens,
            received_pages=self._received_pages,
            preemptions=self._preemptions,
            out_of_memory_steps=self._backoff.failures,
            drafts={source: (count, self._accepted[source]) for source, count in self._drafted.items()},
            prefill_s=self.utilization.prefill_s,
            decode_s=self.utilization.decode_s,
            receive_s=self.utilization.receive_s,
        )

    def add(self, request: Request, offer_from: int | None = None, snapshot_after: int = 0) -> None:
        """Queue a request. Raises ValueError for one that could never run.

        With `offer_from`, the request is a prefill for another worker. It samples nothing, and its pages from that
        index on are offered as soon as they are computed. If the model needs snapshots, the prefill ends at its last
        page boundary, and the snapshot there is offered too, less the blocks that one at `snapshot_after` has.
        """
        capacity = self.capacity
        if request.id in self._open:
            raise ValueError("a request with this id is already open")
        if not request.prompt or len(request.generated) >= request.max_tokens:
            raise ValueError("the request has no prompt, or no tokens left to generate")
        length = len(request.prompt) + request.max_tokens
        if length > capacity.context or capacity.request_pages(length) > capacity.pages:
            raise ValueError("the request is longer than the context or the KV memory")
        biased = (token for token, _ in request.sampling.logit_bias)
        if self.vocab_size and max(chain(request.prompt, request.generated, biased)) >= self.vocab_size:
            raise ValueError("the request has a token id beyond the vocabulary")
        if capacity.groups and offer_from is not None:
            past_boundary = (len(request.prompt) - 1) % capacity.page_size
            request = replace(request, prompt=request.prompt[: len(request.prompt) - past_boundary])
        sequence = Sequence(request, self.namespace, capacity.page_size, self._clock(), offer_from)
        if request.images:
            sequence.images = PromptImages(request, capacity, is_cut=sequence.hands_over)
        sequence.offered_snapshot = snapshot_after
        sequence.serial = self._admitter.arrivals
        self._admitter.arrivals += 1
        self._open[request.id] = sequence
        self._queues.add(sequence)
        self.allocator.keep_cached_pages(sequence)
        self.allocator.plan_shared_snapshots(self._running, [sequence])

    def abort(self, request_id: str) -> None:
        if sequence := self._open.get(request_id):
            self._finish(sequence)

    def preempt(self, request_id: str) -> None:
        """Take an active request's pages and queue it again, ahead of its tenant's requests that have not started."""
        sequence = self._open.get(request_id)
        if sequence is None or sequence.state not in ACTIVE:
            return
        self._preemptions += 1
        sequence.move_to(RequestState.PREEMPTED)
        self._queues.requeue(sequence)
        self.allocator.keep_cached_pages(sequence)
        self.allocator.stop(sequence)

    def expect_return(self, request_id: str) -> None:
        """Keep the pages of a request that has just ended in a tool call, since its conversation is about to go on."""
        if ended := self._ended.pop(request_id, None):
            anchor, keys = ended
            self.cache.retention.retain(anchor, keys, self._clock())

    def take_transfers(self) -> list[Transfer]:
        """Return the transfers to start. Report a fetch's end to `fetched`, and an offer's or a spill's to `cache`."""
        transfers = self.allocator.transfers.copy()
        self.allocator.transfers.clear()
        return transfers

    def fetched(self, fetch: Fetch, progress: FetchProgress) -> None:
        sequence = self.allocator.fetched(fetch, progress)
        if progress.ended:
            self._received_pages += progress.received_pages
        if sequence.state in ACTIVE:
            self._hand_over(sequence)

    def withhold(self, fetch: Fetch, pages: list[int]) -> Offer:
        """Keep pages out of use because a fetch's write to them cannot be stopped. The request starts again on others.

        Pass the result to `cache.settle` once the write is over.
        """
        sequence = self.allocator.fetching[fetch]
        sequence.sources = Sources()
        if sequence.state in ACTIVE:
            self.preempt(sequence.request.id)
        return self.cache.withhold(pages)

    def plan(self, passing: list[Step] | None = None) -> Step | None:
        """Return the next step, or None when nothing can run until a commit, a transfer or an arrival.

        `passing` are the steps in flight that have yet to reach a pipeline's last stage, so no token can follow them.
        """
        capacity = self.capacity
        passing = passing or []
        self.encoding_work = []
        if self.cache.retention.retained:
            self.cache.retention.expire(self._clock())
        if self._queues.waiting_count:
            self._admitter.make_way()
        prefilling, decoding, is_streaming = self._sort_running(passing)
        has_prompts = bool(prefilling or self._queues.waiting_count)
        step = Step()
        preemptions = self._preemptions
        budget = self._backoff.step_tokens

        # Decoding requests come first, so that no prompt can crowd them out.
        most_rows = min(budget, decode_share(len(decoding), passing, capacity.stages))
        if len(decoding) >= budget and len(self._queues.tenants) > 1:  # nor may one tenant's rows fill a small step
            decoding = self._queues.interleave(decoding)
            most_rows = min(most_rows, cdiv(3 * budget, 4) if has_prompts else budget)
        lacks_pages = False
        for sequence in decoding[:most_rows]:
            if sequence.state in ACTIVE:  # making room for an earlier one may have pre-empted it
                if self._make_room(sequence):
                    budget -= self._add_row(step, sequence, budget)
                else:
                    lacks_pages = True
        if capacity.drafts and step.rows and not lacks_pages:
            budget -= self._add_drafts(step, budget // 2 if has_prompts else budget)  # prompts keep half of the budget
        if capacity.min_shared_pages and len(step.rows) > 1:
            step.shared = find_shared(self._sequences_of(step), capacity.min_shared_pages)

        # Prompts get the rest of the budget, or as much of it as keeps the streams and the pipeline even.
        if capacity.paced and (is_streaming or self.replicas_are_streaming):
            budget = min(budget, self.prefill_budget.prompt_tokens)
        if capacity.stages > 1:
            prompts = chain(prefilling, self._queues.waiting())
            budget = min(budget, prefill_share(prompts, passing, capacity.stages, capacity.step_tokens, is_streaming))
        if has_prompts or self._queues.waiting_count:
            prefilling = [sequence for sequence in prefilling if sequence.state in ACTIVE]
            self._admitter.measure_again()
            admitter = None if lacks_pages else self._admitter
            self._add_prompts(step, divide_prompt_tokens(budget, prefilling, self._queues, admitter, self.cache))

        self._spill_ahead_of_need()
        if not step.rows and capacity.groups and self._preemptions > preemptions:
            return self.plan(passing)  # another request may fit now
        return step if step.rows else None

    def commit(self, step: Step, outcomes: list[Outcome]) -> list[Event]:
        """Take in a step's results, one for each row, and return the events that report them."""
        self._backoff.succeeded()
        events = []
        for row, outcome in zip(step.rows, outcomes, strict=True):
            sequence = self.allocator.by_slot[row.slot]
            sequence.in_flight -= row.width
            if self.takes_outcome(row) and (event := self._accept(sequence, row, outcome)):
                events.append(event)
                if event.finish:
                    self._finish(sequence)
            self._hand_over(sequence)
            if sequence.state not in ACTIVE:
                self.allocator.release_if_unused(sequence)
        return events

    def takes_outcome(self, row: Row) -> bool:
        """Tell whether the outcome of a row in flight still counts."""
        state = self.allocator.by_slot[row.slot].state
        return state is RequestState.RUNNING or state is RequestState.PREEMPTED

    def abandon(self, step: Step) -> list[Event]:
        """Call in place of `commit` for a step that ran out of memory. Its requests start again, in smaller steps.

        They keep their committed tokens, and find their committed pages in the cache.
        """
        events = []
        for row in reversed(step.rows):
            sequence = self.allocator.by_slot[row.slot]
            if sequence.blocks:
                sequence.blocks.is_spoilt = True
            if not self.takes_outcome(row):
                continue
            sequence.failed_steps += 1
            if sequence.failed_steps < _MAX_FAILED_STEPS:
                self.preempt(row.request.id)
                sequence.move_to(RequestState.RETRYING)
            else:
                events.append(Event(row.request.id, finish="error", error=_NO_MEMORY))
                self._finish(sequence)
        self.commit(step, [Outcome() for _ in step.rows])
        self._backoff.failed(step.most_tokens)
        return events

    def check(self) -> None:
        """Raise AssertionError if anything has leaked, or if a sequence's state and its place disagree."""
        self.allocator.check()
        wanted = [sequence.wanted for sequence in self._queues.waiting()]
        wanted += [sequence.blocks.protected for sequence in self.allocator.by_slot.values() if sequence.blocks]
        self.cache.retention.check(chain.from_iterable(wanted))
        self._queues.check(len(self._open))

    def _sequences_of(self, step: Step) -> list[Sequence]:
        return [self.allocator.by_slot[row.slot] for row in step.rows]

    def _sort_running(self, passing: list[Step]) -> tuple[list[Sequence], list[Sequence], bool]:
        """Return the sequences that can prefill now, those that can decode now, and whether any is streaming."""
        slots_in_earlier_stages = {row.slot for step in passing for row in step.rows}
        prefilling = []
        decoding = []
        is_streaming = False
        for sequence in self._running:
            if sequence.is_prefilling:
                prefilling.append(sequence)
            elif sequence.state is RequestState.RUNNING and sequence.planned + 1 < sequence.limit:
                is_streaming = True
                if sequence.slot not in slots_in_earlier_stages:
                    decoding.append(sequence)
        return prefilling, decoding, is_streaming

    def _add_prompts(self, step: Step, counts: dict[Sequence, int]) -> None:
        """Give each prompt a row for its part of the budget. A whole image may take more, and so goes first."""
        capacity = self.capacity
        room = capacity.step_tokens - step.tokens
        for sequence in sorted(counts, key=lambda one: not one.images) if capacity.whole_images else counts:
            count = min(counts[sequence], room)
            least = 1
            if sequence.images and sequence.state in ACTIVE:
                start = sequence.planned
                count = sequence.images.fit_row(start, min(count, sequence.unplanned), room)
                least = sequence.images.fit_row(start, 1, room)
                if sequence.images.ready_until(start) is not None:  # the encoder gets the rest of the prompt's budget
                    left = max(0, counts[sequence] - count)
                    self.encoding_work.append(EncodingWork(sequence.images.upcoming(start), left))
            if count and capacity.groups:
                count = self._fit_chunk(sequence, count, least)
            if count:
                room -= self._add_row(step, sequence, count)

    def _make_room(self, sequence: Sequence, count: int = 1) -> bool:
        """See that pages are available for the sequence's next `count` tokens, pre-empting sequences if need be."""
        if not sequence.blocks and sequence.planned < len(sequence.pages) * self.capacity.page_size:
            return True
        needed = self.allocator.pages_for(sequence, count)
        if not needed:
            return True
        if sequence.blocks and sequence.in_flight and self.pool.available < needed:
            return False  # its own step in flight may be about to free a block
        while self.pool.available < needed:
            stopped_sequences_hold_pages = len(self.allocator.by_slot) > len(self._running)
            if stopped_sequences_hold_pages or self.cache.spills:  # pages are about to come back
                return False
            victim = victim_for_growth(Shares(self._queues, self.cache))
            self.preempt(victim.request.id)
            if victim is sequence:
                return False
        return self.cache.vacate(needed, needed=True)

    def _fit_chunk(self, sequence: Sequence, count: int, least: int) -> int:
        """Shorten a prompt's chunk to what its snapshots and the pages for its blocks allow. The result may be 0.

        `least` is the shortest chunk that the prompt can take.
        """
        allocator = self.allocator
        if sequence.state not in ACTIVE:  # making room for an earlier one may have pre-empted it
            return 0
        assert allocator.blocks and sequence.blocks
        if last_end := sequence.blocks.last_end():
            count = min(count, last_end - sequence.planned)
        # A long chunk takes many window blocks for one step, which must leave the other requests room to grow.
        spare = self.pool.available - len(self._running) * allocator.room_to_grow
        allowed = min(
            self.pool.available, max(spare, allocator.blocks.owed(sequence), allocator.pages_for(sequence, least))
        )
        if not self.cache.vacate(min(allowed, allocator.pages_for(sequence, count)), needed=True):
            allowed = min(allowed, self.cache.takeable)
        if allocator.pages_for(sequence, count) > allowed:
            count = bisect_right(range(1, count), allowed, key=partial(allocator.pages_for, sequence))
            if count < self.capacity.page_size and sequence.in_flight:
                return 0  # a commit is about to make room for more
        if sequence.images:
            count = sequence.images.fit_row(sequence.planned, count, count)
        is_stuck = not count and not any(other.in_flight for other in allocator.by_slot.values())
        return least * self._make_room(sequence, least) if is_stuck else count

    def _add_row(self, step: Step, sequence: Sequence, budget: int) -> int:
        """Plan as much of the sequence as the budget allows, and return the number of tokens planned."""
        assert sequence.slot is not None
        request = sequence.request
        if sequence.state is RequestState.ADMITTED:
            sequence.move_to(RequestState.RUNNING)
            step.admissions.append(Admission(sequence.slot, request, sequence.tokens.copy(), sequence.computed))
            if sequence.prefilled_s is not None:
                sequence.handoff_s = self._clock() - sequence.prefilled_s
                sequence.prefilled_s = None
        start = sequence.planned
        pending = sequence.unplanned
        count = min(pending, budget)
        scored_to = min(start + count, len(request.prompt) - 1) if request.score_prompt else 0
        scores = range(max(start, sequence.scored), scored_to)
        samples = count == pending and not sequence.hands_over
        row = Row(request, sequence.slot, start, count, samples, scores)
        if sequence.images:
            sequence.images.add_to(row)
        self.allocator.add_row(sequence, step, row)
        return count

    def _add_drafts(self, step: Step, budget: int) -> int:
        """Add drafts to the step's rows, which all decode, as far as pages and budget allow. Return how many."""
        capacity = self.capacity
        sequences = self._sequences_of(step)
        budget = min(budget, capacity.step_drafts)
        limits = [min(capacity.drafts, budget, sequence.limit - sequence.planned - 1) for sequence in sequences]
        drafts = self.drafter.propose(sequences, step.rows, limits, budget)
        added = 0
        for sequence, row, draft in zip(sequences, step.rows, drafts, strict=True):
            if not draft.tokens:
                continue
            pages = len(sequence.pages) + self.cache.takeable // self.allocator.growth_pages
            room = pages * capacity.page_size - sequence.planned
            count = min(budget - added, room)
            row.drafts = draft.tokens[:count]
            row.sources = draft.sources[:count]
            self.allocator.extend(sequence, step, len(row.drafts))
            added += len(row.drafts)
        return added

    def _on_admitted(self, sequence: Sequence) -> None:
        if sequence.queued_s is None:
            sequence.queued_s = self._clock() - sequence.arrived_s
        self.allocator.plan_shared_snapshots([sequence], self._queues.waiting())
        self._hand_over(sequence)

    def _spill_ahead_of_need(self) -> None:
        """Start moving idle pages to the host, so that growing requests and most new ones find free pages."""
        step_pages = self.capacity.step_tokens // self.capacity.page_size
        reserve = min(self.pool.size // 16, (len(self._running) + step_pages) * self.allocator.growth_pages)
        if self._running and 2 * self.pool.free < reserve:
            self.cache.vacate(reserve, needed=False)

    def _hand_over(self, sequence: Sequence) -> None:
        """If the sequence is a prefill for another worker, offer its new pages, and finish it after the last."""
        if sequence.hands_over and sequence.state not in ENDED and self.allocator.offer_pages(sequence):
            self._finish(sequence)

    def _accept(self, sequence: Sequence, row: Row, outcome: Outcome) -> Event | None:
        """Apply one row's outcome to its sequence. Return an event if there is anything to report."""
        request = sequence.request
        if outcome.error:
            if sequence.blocks:
                sequence.blocks.is_spoilt = True
            return Event(request.id, finish=outcome.finish, error=outcome.error)
        event = sequence.take(outcome)
        accepted_drafts = max(0, len(event.tokens) - 1)
        if row.drafts:
            event.drafts = len(row.drafts)
            self._drafted.update(row.sources)
            self._accepted.update(row.sources[:accepted_drafts])
            self.drafter.verified(sequence, row, accepted_drafts)
        if row.count > 1 or row.start < len(request.prompt):
            self._prefilled_tokens += row.count
        self._generated_tokens += len(event.tokens)
        sequence.computed += row.count + accepted_drafts
        self.allocator.publish(sequence)
        if self.allocator.blocks:
            self.allocator.blocks.commit(sequence, row)
        return event if event.tokens or event.prompt_logprobs else None

    def _finish(self, sequence: Sequence) -> None:
        """End a sequence, whether it is complete, has failed or is aborted."""
        was_active = sequence.state in ACTIVE
        sequence.move_to(RequestState.FINISHED if sequence.state is RequestState.WAITING else RequestState.FINISHING)
        del self._open[sequence.request.id]
        self._queues.remove(sequence)
        self.drafter.finished(sequence)
        if was_active:
            if anchor := sequence.anchor:
                self._ended[sequence.request.id] = anchor, self.allocator.kept_keys(sequence)
            self.allocator.stop(sequence)
        else:
            self.cache.retention.unwant(sequence.wanted)
