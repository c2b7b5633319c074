"""How much one step may take, so that every stage of a pipeline has a step of about the same size."""

from collections.abc import Iterable
from itertools import islice

from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import Step

_SMALLEST_CHUNK = 16  # as a fraction of a full step: smaller ones would spend their time on reading weights
_MOST_COUNTED = 64
_ROUNDS = 4
_GROWTH = 1.2


def decode_share(ready: int, passing: list[Step], stages: int) -> int:
    """Of the sequences that could decode now. `passing` are the steps that have yet to reach the last stage."""
    everyone = ready + sum(row.samples for step in passing for row in step.rows)
    return min(-(-everyone // stages), -(-ready // max(1, stages - len(passing))))


def prefill_share(
    prompts: Iterable[Sequence], passing: list[Step], stages: int, step_tokens: int, streaming: bool
) -> int:
    """Of the prompts' tokens. Even a single prompt is cut so that its chunks follow each other through the stages.

    While others are `streaming` it is spread more thinly: a stage waits out any step that is longer than its own.
    """
    tokens = sum(len(sequence.tokens) - sequence.planned for sequence in islice(prompts, _MOST_COUNTED))
    tokens += sum(row.count for step in passing for row in step.rows if row.count > 1)
    share = -(-tokens // (stages * (_ROUNDS if streaming else 1)))
    if passing:  # for the same reason, steps grow only by degrees
        share = min(share, int(_GROWTH * max(sum(row.width for row in step.rows) for step in passing)))
    return max(share, step_tokens // _SMALLEST_CHUNK, 1)
