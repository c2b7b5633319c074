"""Holds each constrained request to its grammar, through llguidance, and to its token rules."""

import threading
from concurrent.futures import Future
from functools import cached_property
from itertools import takewhile
from operator import itemgetter
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from splitfire.checkpoint.vocabulary import grammar_tokenizer_source
from splitfire.engine.runner.sampler import Masks
from splitfire.engine.setup.machine import usable_cores
from splitfire.engine.token_rules import Mask, RuleMatcher, mask_of
from splitfire.errors import first_line
from splitfire.protocol.request import Request
from splitfire.scheduler.step import Outcome, Row
from splitfire.sizes import cdiv

_MASK_THREADS = 8
_CACHED_CHARACTERS = 16 << 20  # of the grammars that are kept compiled
_LEAST_CHARACTERS = 1 << 17  # what a grammar counts for at least, since even a short one has a lexer's tables
# The gateway has checked each part of a grammar by itself, under llguidance's usual limits and with a small vocabulary.
# These limits leave room for all of the parts together, for a real vocabulary, and for a long answer.
LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    initial_lexer_fuel=200_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=5_000_000,
    max_lexer_states=2_000_000,
    max_grammar_size=20_000_000,
    verbose_errors=False,
)
_CONFLICT = "allowed_token_ids, bad_words and the output format together leave no token to write"


class Grammars:
    """Holds a matcher for each constrained request. Only `compile`, which is slow, may be called off the loop."""

    def __init__(self, folder: Path, eos_ids: list[int], vocab_size: int) -> None:
        self._source = grammar_tokenizer_source(folder)  # read now, since the folder may be gone by the first use
        self._eos_ids = eos_ids
        self._vocab_size = vocab_size
        self._mask_words = cdiv(vocab_size, 32)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        # By a grammar's text: a matcher that is only ever copied, and the size that it counts for.
        self._compiled: LRUCache[str, tuple[Future[LLMatcher], int]] = LRUCache(_CACHED_CHARACTERS, itemgetter(1))
        self.matchers: dict[str, LLMatcher] = {}
        self.rules: dict[str, RuleMatcher] = {}

    def compile(self, request: Request) -> LLMatcher:
        """Return a matcher that has consumed the request's tokens so far, or raise ValueError with the reason."""
        assert request.grammar is not None
        matcher = self._compile_once(request.grammar).deep_copy()
        matcher.consume_tokens(request.generated)
        if matcher.is_error():
            raise ValueError(_failure(matcher))
        return matcher

    def follow_rules(self, request: Request) -> RuleMatcher | None:
        """Return a matcher for the request's token rules, if it has any. Raises ValueError for impossible rules."""
        return RuleMatcher(request, self._vocab_size) if request.rules else None

    def forget(self, request_id: str) -> None:
        self.matchers.pop(request_id, None)
        self.rules.pop(request_id, None)

    def constrain(self, rows: list[Row]) -> bool:
        """Tell whether any of the rows needs a mask for a token that it samples."""
        if not self.matchers and not self.rules:
            return False
        return any(row.samples and (row.request.id in self.matchers or self._binding_rules(row)) for row in rows)

    def masks(self, rows: list[Row]) -> Masks | None:
        """Return the masks for a step's draws. Every earlier step must be committed.

        A row has a draw after its last token, and one after each of its drafts.
        """
        draws: list[int] = []  # those that get a mask
        with_grammar: list[tuple[LLMatcher, int, list[int]]] = []  # each with its first mask's index, and its drafts
        with_rules: list[tuple[RuleMatcher, int, list[int]]] = []
        without_grammar: list[int] = []  # masks that start out with every token
        first_draw = 0
        for row in rows:
            if not row.samples:
                continue
            matcher = self.matchers.get(row.request.id)
            rules = self._binding_rules(row)
            if matcher or rules:
                drafts = self._allowed_drafts(matcher, row.drafts) if matcher else row.drafts
                if matcher:
                    with_grammar.append((matcher, len(draws), drafts))
                else:
                    without_grammar += range(len(draws), len(draws) + len(drafts) + 1)
                if rules:
                    with_rules.append((rules, len(draws), drafts))
                draws += range(first_draw, first_draw + len(drafts) + 1)
            first_draw += len(row.drafts) + 1
        if not draws:
            return None
        bits = self._grammar_masks(with_grammar, len(draws))
        if without_grammar:
            bits[without_grammar, : self._mask_words] = self._every_token
        for rules, first_mask, drafts in with_rules:
            for count in range(len(drafts) + 1):
                rules.narrow(bits[first_mask + count, : self._mask_words], drafts[:count])
        return Masks(draws, bits)

    def advance(self, request_id: str, outcome: Outcome) -> None:
        """Feed a row's tokens to its grammar and its rules, and cut the outcome where the grammar ends."""
        if matcher := self.matchers.get(request_id):
            for index, token in enumerate(outcome.tokens):
                if not matcher.consume_token(token):
                    break
                if matcher.is_stopped():
                    outcome.tokens = outcome.tokens[: index + 1]
                    outcome.finish = "stop"
                    break
            if matcher.is_error():
                outcome.finish = "refused"
                outcome.error = _failure(matcher)
        rules = self.rules.get(request_id)
        if rules and not outcome.error and not all(map(rules.consume, outcome.tokens)):
            outcome.finish = "refused"
            outcome.error = _CONFLICT

    def _compile_once(self, grammar: str) -> LLMatcher:
        """Return the grammar's matcher from the cache. The first caller compiles it, and any others wait for that."""
        with self._lock:
            if self._tokenizer is None:  # building it takes most of a second, so it is not done at start-up
                self._tokenizer = LLTokenizer(self._source, None, self._eos_ids or None)
            compiled, _ = self._compiled.get(grammar, (None, 0))
            is_first = compiled is None
            if compiled is None:
                compiled = Future()
                self._compiled[grammar] = (compiled, min(max(len(grammar), _LEAST_CHARACTERS), _CACHED_CHARACTERS))
        if is_first:
            try:
                compiled.set_result(LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS))
            except BaseException as error:  # A panic in Rust is no Exception, and the others must not wait for ever.
                compiled.set_exception(error)
        return compiled.result()

    def _binding_rules(self, row: Row) -> RuleMatcher | None:
        rules = self.rules.get(row.request.id)
        return rules if rules and rules.may_bind(row) else None

    def _grammar_masks(self, rows: list[tuple[LLMatcher, int, list[int]]], count: int) -> Mask:
        """Return `count` masks, with those of the given rows filled in on several threads and the others empty."""
        if not rows:
            return np.zeros((count, self._mask_words), np.int32)
        assert self._tokenizer
        bits = np.zeros((count, cdiv(self._tokenizer.vocab_size, 32)), np.int32)
        plain = [(matcher, index) for matcher, index, drafts in rows if not drafts]
        drafted = [(matcher, index, drafts) for matcher, index, drafts in rows if drafts]
        if plain:
            fill_next_token_bitmask_par(self._executor, plain, bits)
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, bits)
        if bits.shape[1] < self._mask_words:
            bits = np.pad(bits, ((0, 0), (0, self._mask_words - bits.shape[1])))
        return bits

    @cached_property
    def _every_token(self) -> Mask:
        return mask_of(range(self._vocab_size), self._vocab_size)

    def _allowed_drafts(self, matcher: LLMatcher, drafts: list[int]) -> list[int]:
        """Return the drafts that need a mask after them. One that the grammar forbids will be rejected."""
        allowed = drafts[: matcher.validate_tokens(drafts)] if drafts else []
        # Nothing follows an end token, and a grammar that has ended does not count it.
        return list(takewhile(lambda draft: draft not in self._eos_ids, allowed))

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(_MASK_THREADS, usable_cores()))


def _failure(matcher: LLMatcher) -> str:
    return f"the output format cannot be enforced: {first_line(ValueError(matcher.get_error()))}"
