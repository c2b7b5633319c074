"""What the router knows of one worker: the pages that it caches, and the work that it has been given."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    """What one request takes of one worker. The unit of work is the time that prefilling a token takes."""

    work: float = 0
    keys: Sequence[int] = ()  # of the pages that it is about to have


class Ledger:
    def __init__(self) -> None:
        self.cached: set[int] = set()
        self.work = 0.0  # in flight
        self.recent_work = 0.0  # given lately, whether done or not
        self.claims: dict[str, Claim] = {}
        self._expected: Counter[int] = Counter()

    def holds(self, keys: Sequence[int]) -> int:
        """How many pages of a prompt it has. Prefixes are evicted from their ends, so a search by halves will do."""
        return bisect_left(keys, True, key=lambda key: key not in self.cached)

    def will_hold(self, keys: Sequence[int]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self.cached and key not in self._expected)

    def reserve(self, request_id: str, claim: Claim) -> None:
        self.release(request_id)
        self.claims[request_id] = claim
        self.work += claim.work
        self._expected.update(claim.keys)

    def release(self, request_id: str) -> None:
        """The one place where load is given back. Harmless for a request that has no claim."""
        if claim := self.claims.pop(request_id, None):
            self.work = self.work - claim.work if self.claims else 0
            for key in claim.keys:
                self._expected[key] -= 1
                if not self._expected[key]:
                    del self._expected[key]
