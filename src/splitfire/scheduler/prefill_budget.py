"""How many tokens of prompts a step may take while others are streaming, learnt from the steps that run."""

from collections import deque

from splitfire.scheduler.step import Step

_SLOWDOWN = 8  # a step with prompts may take this many times as long as a plain decoding step
_UNNOTICED_S = 0.05  # and it may always take this long
_LEAST_SHARE = 8  # prompts get at least an eighth of a full step's tokens


class PrefillBudget:
    def __init__(self, step_tokens: int, page_size: int) -> None:
        self.token_s: float | None = None  # the recent time for a token in steps with prompts; it grows with context
        self._decoding_s: deque[float] = deque(maxlen=16)  # the shortest is used, since others may have stalled
        self._step_tokens = step_tokens
        self._page_size = page_size

    @property
    def prompt_tokens(self) -> int:
        least = max(self._step_tokens // _LEAST_SHARE, 2 * self._page_size)
        if self.token_s is None:
            return 2 * least
        decoding_s = min(self._decoding_s) if len(self._decoding_s) > 2 else 0
        allowed_s = max(_SLOWDOWN * decoding_s, _UNNOTICED_S)
        return max(least, int(allowed_s / self.token_s))

    def observe(self, step: Step, seconds: float) -> None:
        prompt_tokens = sum(row.count for row in step.rows) - len(step.rows) + step.encoding_tokens
        if prompt_tokens >= self._page_size and seconds > 0:
            token_s = seconds / (step.tokens + step.encoding_tokens)
            self.token_s = 0.8 * (self.token_s or token_s) + 0.2 * token_s
        elif not prompt_tokens:
            self._decoding_s.append(seconds)
