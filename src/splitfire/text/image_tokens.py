"""Expands each image's placeholder in a tokenised prompt to the tokens that the model expects for that image.

This is done with ids, after the encoder. What the encoder caches is therefore the same for an image of any size.
"""

import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from cachetools import LRUCache, cached

from splitfire.errors import RequestError, SplitfireError
from splitfire.text.controls import Controls
from splitfire.text.encoder import EncodedPrompt
from splitfire.text.tokenizer import Tokenizer, too_long
from splitfire.vision.base import ImageLayout, Vision

Runs = list[tuple[int, int]]  # the position and the length of each run of tokens that take an image's embeddings

_CACHED_TOKENS = 1 << 22
_SAMPLE_SIZE = (640, 480)


class Expansion(NamedTuple):
    """The tokens that take the place of one placeholder."""

    ids: "array[int]"
    runs: Runs
    columns: int


class ImageTokens:
    """It is safe to call from many threads."""

    def __init__(self, vision: Vision, tokenizer: Tokenizer, controls: Controls) -> None:
        """Raises SplitfireError if the tokenizer lacks the tokens with which this kind of model writes an image."""
        self.vision = vision
        self.fingerprint = vision.fingerprint
        self._tokenizer = tokenizer
        expansions: LRUCache[object, Expansion] = LRUCache(_CACHED_TOKENS, lambda expansion: len(expansion.ids))
        self.expansion = cached(expansions, lock=threading.Lock())(self._expansion)
        sample = vision.layout(*_SAMPLE_SIZE)
        if vision.placeholder not in controls.ids or self._tokenise(sample).count(vision.token_id) != sample.tokens:
            raise SplitfireError(f"its tokenizer and its config do not agree on the token {vision.placeholder}")
        self._placeholder_id = controls.ids[vision.placeholder]

    def expand(
        self, prompt: EncodedPrompt, expansions: Sequence[Expansion], context: int
    ) -> tuple[EncodedPrompt, list[Runs]]:
        """Return the prompt with its placeholders expanded, and each image's runs in that prompt."""
        if prompt.ids.count(self._placeholder_id) != len(expansions):
            raise RequestError(f"The prompt has {self.vision.placeholder} where it has no image.", param="messages")
        total = len(prompt.ids) + sum(len(expansion.ids) - 1 for expansion in expansions)
        if total >= context:
            raise too_long(context, str(total))
        ids = array("i")
        counts = list(prompt.counts)
        all_runs = []
        done = 0
        for expansion in expansions:
            place = prompt.ids.index(self._placeholder_id, done)
            ids += prompt.ids[done:place]
            all_runs.append([(len(ids) + start, count) for start, count in expansion.runs])
            ids += expansion.ids
            done = place + 1
            for index, count in enumerate(prompt.counts):
                if count > place:
                    counts[index] += len(expansion.ids) - 1
        return replace(prompt, ids=ids + prompt.ids[done:], counts=counts), all_runs

    def _expansion(self, width: int, height: int) -> Expansion:
        """Lay out an image of that size. Raises ValueError, with the reason, if the model cannot take it."""
        layout = self.vision.layout(width, height)
        ids = self._tokenise(layout)
        runs = []
        position = 0
        for token, run in groupby(ids):
            count = len(list(run))
            if token == self.vision.token_id:
                runs.append((position, count))
            position += count
        return Expansion(ids, runs, layout.columns)

    def _tokenise(self, layout: ImageLayout) -> "array[int]":
        return array("i", self._tokenizer.encode(layout.text, add_bos=False))
