"""Decides how many tokens a draft head drafts, whether it is EAGLE-3 or the model's own MTP layer.

The device makes those drafts as the step begins, so the host knows only how likely each is to be accepted.
"""

from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import DEVICE_DRAFT
from splitfire.speculate.source import AcceptanceRates, DraftChain, DraftSource

_PRIORS = (0.6, 0.6, 0.6)  # the acceptance rates of the first draft, the second, and any later one
MAX_HEAD_DRAFTS = 7


class EagleSource(DraftSource):
    """The head's drafts always form a chain of their own, which no other source extends."""

    def __init__(self, name: str = "eagle3", block_size: int = 0) -> None:
        """A head that guesses a block of tokens at once has no guesses beyond it."""
        self._most_drafts = min(block_size or MAX_HEAD_DRAFTS, MAX_HEAD_DRAFTS)
        self.name = name
        self._rates = AcceptanceRates(_PRIORS)

    def extend(self, sequence: Sequence, chain: DraftChain, crowd: int) -> None:
        for case in map(_case, range(self._most_drafts)):
            if not chain.offer(DEVICE_DRAFT, self.name, self._rates.chance(sequence, case)):
                break
        self._rates.fade(sequence, case, crowd)

    def verified(self, sequence: Sequence, depth: int, held: bool) -> None:
        self._rates.count(sequence, _case(depth), held)

    def finished(self, sequence: Sequence) -> None:
        self._rates.forget(sequence)


def _case(depth: int) -> int:
    return min(depth, len(_PRIORS) - 1)
