"""Divides a step's prompt tokens among the tenants by weight, and admits the prompts that get some.

The tokens are dealt in small portions, each to the tenant that has had the fewest for its weight. A tenant's portions
go to its most urgent priority, and there by turns to the oldest prompt and to the shortest. A short prompt therefore
never waits for a long one, and a long one gets at least half of its tenant's tokens however many short ones arrive.
"""

import math
from heapq import heappop, heappush

from splitfire.scheduler.admission import Admitter, Verdict
from splitfire.scheduler.cache import PrefixCache
from splitfire.scheduler.queues import Queues, TenantQueue, by_priority
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.state import RequestState
from splitfire.scheduler.waiting import choose_next, choose_short

_PORTIONS = 8  # in a step


def divide_prompt_tokens(
    budget: int, prefilling: list[Sequence], queues: Queues, admitter: Admitter | None, cache: PrefixCache
) -> dict[Sequence, int]:
    """Return how many tokens each prompt gets in this step. Without `admitter`, only those `prefilling` get any."""
    tenants = list(queues.tenants.values())
    prompts = {queue: _TenantPrompts(queue, admitter, cache) for queue in tenants if queue.waiting}
    for sequence in prefilling:
        queue = queues.of(sequence)
        if queue not in prompts:
            prompts[queue] = _TenantPrompts(queue, admitter, cache)
        prompts[queue].left[sequence] = sequence.demand
    # A heap of the tenants that may want more, each as the tokens that it has had and its place in `tenants`.
    contenders = sorted((queue.prefilled, place) for place, queue in enumerate(tenants) if queue in prompts)
    portion = max(1, budget // _PORTIONS)
    counts: dict[Sequence, int] = {}
    while budget and contenders:
        _, place = heappop(contenders)
        queue = tenants[place]
        if chosen := prompts[queue].choose():
            count = prompts[queue].take(chosen, min(portion, budget))
            counts[chosen] = counts.get(chosen, 0) + count
            budget -= count
            queue.prefilled += count / queue.weight
            heappush(contenders, (queue.prefilled, place))

    # Every count falls by the least served contender's, so a tenant earns no credit while it has no prompt, and a new
    # tenant, which starts at zero, is served at once. It falls at least by a fair part of this step, or new tenants
    # would hold it at zero.
    fall = contenders[0][0] if contenders else math.inf
    if counts:
        fall = max(fall, sum(counts.values()) / sum(queue.weight for queue in prompts))
    queues.lower_prefilled(fall)
    return counts


class _TenantPrompts:
    """One tenant's prompts, for the length of one step's planning."""

    def __init__(self, queue: TenantQueue, admitter: Admitter | None, cache: PrefixCache) -> None:
        self.left: dict[Sequence, int] = {}  # the tokens that each admitted prompt still needs, the oldest prompt first
        self._queue = queue
        self._admitter = admitter
        self._cache = cache
        self._deferred = 0  # how many sequences at the front of the queue let later ones pass
        self._tried: set[Sequence] = set()  # those that could not be admitted
        self._blocked: Sequence | None = None  # the sequence that is next in order, if there is no room for it
        self._has_room = True  # for a short sequence
        self._unpassed_tokens = 0  # no queued sequence is short enough to pass a prompt of this length

    def choose(self) -> Sequence | None:
        """Return the prompt that gets the tenant's next portion, admitting it if need be."""
        self._admit_in_order()
        oldest = min(self.left, key=by_priority, default=None)
        self._queue.is_short_turn = not self._queue.is_short_turn
        if oldest and not self._queue.is_short_turn:
            return oldest
        self._admit_short()
        return min(self.left, key=lambda sequence: (sequence.priority, self.left[sequence]), default=None)

    def take(self, sequence: Sequence, most: int) -> int:
        """Give a prompt up to `most` tokens, and return how many it takes."""
        count = min(most, self.left[sequence])
        self.left[sequence] -= count
        if not self.left[sequence]:
            del self.left[sequence]
        return count

    def _admit_in_order(self) -> None:
        """Admit queued sequences until a prompt is under way whose priority is as good as any in the queue."""
        admitter = self._admitter
        waiting = self._queue.waiting
        while admitter and not self._blocked and self._deferred < len(waiting) and admitter.may_admit(self._queue):
            sequence = waiting[self._deferred]
            if any(prompt.priority <= sequence.priority for prompt in self.left):
                return
            found = admitter.find_prefix(sequence)
            if not isinstance(found, Verdict):
                if choose_next(waiting, self._deferred, self._cache) is not sequence:
                    continue
                found = admitter.admit(sequence, found)
            self._note(sequence, found)
            if found is Verdict.DEFERRED:
                self._deferred += 1
            elif found is Verdict.NO_ROOM:
                self._blocked = sequence

    def _admit_short(self) -> None:
        """Admit the shortest queued sequence if it is much shorter than whatever it would have to wait for."""
        admitter = self._admitter
        if not admitter or not self._has_room or not admitter.may_admit(self._queue):
            return
        ahead = min(self.left, key=lambda sequence: (sequence.priority, self.left[sequence]), default=self._blocked)
        if not ahead:
            return
        tokens = self.left.get(ahead, ahead.uncached_tokens)
        if tokens <= self._unpassed_tokens:
            return
        if short := choose_short(self._queue.waiting, ahead, tokens, self._tried):
            verdict = admitter.admit(short)
            self._note(short, verdict)
            self._has_room = verdict is not Verdict.NO_ROOM
        else:
            self._unpassed_tokens = tokens

    def _note(self, sequence: Sequence, verdict: Verdict) -> None:
        if verdict is not Verdict.ADMITTED:
            self._tried.add(sequence)
        elif sequence.state is RequestState.ADMITTED:  # and is not waiting for pages from elsewhere
            self.left[sequence] = sequence.demand
