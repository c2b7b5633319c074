"""Chooses which of a tenant's queued requests is admitted next."""

from collections import deque
from collections.abc import Container
from itertools import islice
from operator import attrgetter

from splitfire.scheduler.cache import PrefixCache
from splitfire.scheduler.sequence import Sequence

MOST_PASSES = 32  # how often a request may be overtaken by one that has more of its prompt cached
_CONSIDERED = 64  # requests at the front of the queue
_CONSIDERED_FOR_LENGTH = 512


def choose_next(waiting: deque[Sequence], first: int, cache: PrefixCache) -> Sequence:
    """Move the request to admit next to the place `first` in the queue, and return it. Earlier places are skipped.

    That is the oldest request, unless admitting it would evict pages that other requests are expected to reuse. Then it
    is the request with the largest share of its prompt cached, because admitting in order would evict each
    conversation just before its turn.
    """
    oldest = waiting[first]
    if len(waiting) > first + 1 and cache.would_evict_expected(oldest.keys):
        missing_shares = []
        for sequence in islice(waiting, first, first + _CONSIDERED):
            if sequence.priority != oldest.priority:
                break
            missing_shares.append(cache.missing_share(sequence.keys))
            if sequence.passes >= MOST_PASSES:
                break
        place = first + missing_shares.index(min(missing_shares))
        best = waiting[place]
        for passed in islice(waiting, first, place):
            passed.passes += 1
        del waiting[place]
        waiting.insert(first, best)
    return waiting[first]


def choose_short(waiting: deque[Sequence], ahead: Sequence, tokens: int, tried: Container[Sequence]) -> Sequence | None:
    """Return the shortest queued request if it may pass `ahead`, which has `tokens` left to compute.

    It may if it has at most half as many. Requests of similar lengths keep their order, which is quickest for them all.
    `tokens` may include work on images, which a request that has its own cannot count on passing.
    """
    longest = tokens // 2
    longest_with_images = min(tokens, ahead.unplanned) // 2
    passers = [
        sequence
        for sequence in islice(waiting, _CONSIDERED_FOR_LENGTH)
        if sequence.uncached_tokens <= (longest_with_images if sequence.images else longest)
        and sequence.priority <= ahead.priority
        and sequence not in tried
    ]
    return min(passers, key=attrgetter("priority", "uncached_tokens"), default=None)
