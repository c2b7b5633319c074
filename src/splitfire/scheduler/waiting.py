"""The requests that have yet to be admitted, and which of them is next."""

from collections import deque
from itertools import islice

from splitfire.scheduler.cache import PrefixCache
from splitfire.scheduler.sequence import Sequence

MOST_PASSES = 32
_CONSIDERED = 64


def choose_next(waiting: deque[Sequence], cache: PrefixCache) -> Sequence:
    """Bring the next one to the front. That is the oldest, unless admitting it would evict pages that are spoken for.

    Then it is the one with most of its prompt cached: taking turns in order would evict each conversation just before
    it is needed. No request is passed more than `MOST_PASSES` times.
    """
    if len(waiting) > 1 and cache.lacks(waiting[0].keys) > cache.device.spare:
        shares = []
        for sequence in islice(waiting, _CONSIDERED):
            shares.append(cache.lacks(sequence.keys) / (len(sequence.keys) or 1))
            if sequence.passes >= MOST_PASSES:
                break
        best = waiting[place := shares.index(min(shares))]
        for passed in islice(waiting, place):
            passed.passes += 1
        del waiting[place]
        waiting.appendleft(best)
    return waiting[0]
