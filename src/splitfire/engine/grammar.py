"""Holds each constrained request to its grammar, through llguidance."""

import threading
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from splitfire.checkpoint.vocabulary import tokenizer_source
from splitfire.engine.sampler import Masks
from splitfire.errors import first_line
from splitfire.protocol.request import Request
from splitfire.scheduler.step import Outcome, Row


class Grammars:
    """`compile` is slow and may be called from any thread. The rest belongs to the engine's loop."""

    def __init__(self, folder: Path, eos_ids: list[int], vocab_size: int) -> None:
        self._source = tokenizer_source(folder)  # now, since the folder may be gone by the first use
        self._eos_ids = eos_ids
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self.matchers: dict[str, LLMatcher] = {}

    def compile(self, request: Request) -> LLMatcher:
        """A matcher that has seen what the request has generated so far. Raises ValueError with the reason."""
        assert request.grammar is not None
        with self._lock:
            if self._tokenizer is None:  # most of a second for a large vocabulary, so not at start-up
                self._tokenizer = LLTokenizer(self._source, None, self._eos_ids or None)
        matcher = LLMatcher(self._tokenizer, request.grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.consume_tokens(request.generated)
        if matcher.is_error():
            raise ValueError(_failure(matcher))
        return matcher

    def constrain(self, rows: list[Row]) -> bool:
        return bool(self.matchers) and any(row.samples and row.request.id in self.matchers for row in rows)

    def masks(self, rows: list[Row]) -> Masks | None:
        """Masks for a step's draws. Every earlier step must have been committed."""
        draws: list[int] = []
        bits, first = [], 0
        for row in rows:
            if row.samples and (matcher := self.matchers.get(row.request.id)):
                # A draft that the grammar forbids will be rejected, so the draws after it need no mask.
                own, allowed = [matcher.compute_bitmask()], matcher.validate_tokens(row.drafts) if row.drafts else 0
                for draft in row.drafts[:allowed]:
                    if draft in self._eos_ids:  # nothing follows it, and a grammar that has ended does not count it
                        break
                    matcher.consume_token(draft)
                    own.append(matcher.compute_bitmask())
                if len(own) > 1:
                    matcher.rollback(len(own) - 1)
                draws += range(first, first + len(own))
                bits += [np.frombuffer(mask.ljust(self._mask_bytes, b"\0"), np.int32) for mask in own]
            first += len(row.drafts) + 1 if row.samples else 0
        return Masks(draws, np.stack(bits)) if draws else None

    def advance(self, request_id: str, outcome: Outcome) -> None:
        """Feed a row's tokens to its grammar, if it has one, and cut the outcome where the grammar ends."""
        if not (matcher := self.matchers.get(request_id)):
            return
        for index, token in enumerate(outcome.tokens):
            if not matcher.consume_token(token):
                break
            if matcher.is_stopped():
                outcome.tokens, outcome.finish = outcome.tokens[: index + 1], "stop"
                break
        if matcher.is_error():
            outcome.finish, outcome.error = "refused", _failure(matcher)


def _failure(matcher: LLMatcher) -> str:
    return f"the output format cannot be enforced: {first_line(ValueError(matcher.get_error()))}"
