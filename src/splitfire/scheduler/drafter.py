"""What the scheduler and the loop ask of whatever drafts tokens. This one drafts none."""

from dataclasses import dataclass, field

from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import Row, Step


@dataclass(slots=True)
class Draft:
    """Guesses at the tokens after the one that a decoding sequence feeds in next."""

    tokens: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # who guessed each


class Drafter:
    wants_tokens = False  # whether the next plan should wait until every step in flight is committed

    def propose(self, sequences: list[Sequence], rows: list[Row], limits: list[int], budget: int) -> list[Draft]:
        """A draft for each row, no longer than its limit. Beyond `budget` in all, the last rows lose theirs."""
        return [Draft() for _ in rows]

    def verified(self, sequence: Sequence, row: Row, accepted: int) -> None:
        """The row's first `accepted` drafts held."""

    def finished(self, sequence: Sequence) -> None:
        pass

    def timed(self, step: Step, step_s: float, host_s: float) -> None:
        """The step took `step_s`, and the host worked for `host_s` of a turn."""
