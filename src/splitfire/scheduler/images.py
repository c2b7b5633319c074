"""Follows the images of one request: which have yet to be encoded, and which of a row's tokens are theirs."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from splitfire.protocol.request import FinishReason, Image, Request
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import ImageSpan, Row, RowImages
from splitfire.sizes import cdiv

_AHEAD = 3  # how many of a request's images may be decoded or encoded before their tokens are computed
# A prompt with an image to encode asks for this many tokens more than it has, since encoding is paid for in tokens.
_ENCODING_TOKENS = 1 << 14


@dataclass(eq=False)
class Encoding:
    """An image on its way to embeddings. The engine's encoder fills in the fields from `pixels` on."""

    request: Request
    image: Image
    is_wanted: bool = True
    pixels: Any = None
    embeddings: Any = None
    failure: tuple[FinishReason, str] | None = None


class EncodingWork(NamedTuple):
    """Asks the encoder to work on a request's next images, for as long as that many prompt tokens would take."""

    encodings: list[Encoding]
    tokens: int


class _Run(NamedTuple):
    image: int  # its index in the request
    span: ImageSpan


class PromptImages:
    def __init__(self, request: Request, capacity: Capacity, *, is_cut: bool) -> None:
        """Raises ValueError if the images could never be computed. A prompt that `is_cut` may end within one."""
        _check(request, capacity, is_cut)
        self._are_whole = capacity.whole_images
        self._request = request
        self._runs: list[_Run] = []
        self._encodings: dict[int, Encoding] = {}
        rope_offset = 0
        for number, image in enumerate(request.images):
            rope_start = image.start + rope_offset
            if image.columns:  # the text goes on after the image's longer side
                rope_offset += max(image.columns, cdiv(image.tokens, image.columns)) - image.tokens
            skipped = 0
            for position, count in image.runs:
                span = ImageSpan(position, count, skipped, image.columns, rope_start, rope_offset)
                self._runs += [_Run(number, span)] if position < len(request.prompt) - 1 else []
                skipped += count
        if any(first.span.end > second.span.position for first, second in pairwise(self._runs)):
            raise ValueError("the request's images overlap")
        self._ends = [run.span.end for run in self._runs]

    def upcoming(self, position: int) -> list[Encoding]:
        """Return the next images that have tokens from that position on, and let go of the earlier ones."""
        run = self._next_run(position)
        numbers = range(run.image, self._runs[-1].image + 1)[:_AHEAD] if run else range(0)
        request = self._request
        self._encodings = {
            number: self._encodings.get(number) or Encoding(request, request.images[number]) for number in numbers
        }
        return list(self._encodings.values())

    def ready_until(self, position: int) -> int | None:
        """Return the first position from this one on whose embedding is missing, or None if there is none."""
        run = self._next_run(position)
        for number in range(run.image, self._runs[-1].image + 1) if run else ():
            if number not in self._encodings or self._encodings[number].embeddings is None:
                return max(position, self._request.images[number].start)
        return None

    def encoding_tokens(self, position: int) -> int:
        return 0 if self.ready_until(position) is None else _ENCODING_TOKENS

    def fit_row(self, start: int, count: int, most: int) -> int:
        """Return the length of a row that would have `count` tokens, and may have `most`. The result may be 0.

        The row stops before any image that is not ready, and never within an image that has to be computed whole.
        """
        ready_until = self.ready_until(start)
        if ready_until is not None:
            count = min(count, ready_until - start)
        image = self.whole_run_across(start + count)
        if not image or not count:
            return count
        return image.stop - start if image.stop - start <= most else max(0, image.start - start)

    def whole_run_across(self, position: int) -> range:
        """Return the positions of an image that has to be computed whole, if it lies on both sides of that position."""
        run = self._next_run(position) if self._are_whole else None
        return range(run.span.position, run.span.end) if run and run.span.position < position else range(0)

    def add_to(self, row: Row) -> None:
        """Tell a row of its images. Their embeddings have to be ready."""
        first = bisect_right(self._ends, row.start)
        end = row.start + row.count
        row.images = RowImages(self._runs[first - 1].span.rope_offset if first else 0, [])
        for image, whole in self._runs[first:]:
            if whole.position >= end:
                break
            skipped = max(0, row.start - whole.position)
            count = min(whole.end, end) - whole.position - skipped
            span = whole._replace(position=whole.position + skipped, tokens=count, skipped=whole.skipped + skipped)
            row.images.spans.append(span)
            row.embeddings.append(self._encodings[image].embeddings[span.skipped :][:count])
        if row.images.spans:
            self.upcoming(end)

    def stop(self) -> None:
        for encoding in self._encodings.values():
            encoding.is_wanted = False
        self._encodings = {}

    def _next_run(self, position: int) -> _Run | None:
        """Return the first run that ends after that position."""
        index = bisect_right(self._ends, position)
        return self._runs[index] if index < len(self._runs) else None


def _check(request: Request, capacity: Capacity, is_cut: bool) -> None:
    last = len(request.prompt) - 1
    if not capacity.reads_images:
        raise ValueError("this worker does not read images")
    if not is_cut and request.images[-1].end > last:
        raise ValueError("the prompt cannot end with an image")
    if not capacity.whole_images:
        return
    if any(image.start < last < image.end for image in request.images):
        raise ValueError("the prompt ends within an image")
    longest = max(image.tokens for image in request.images)
    if longest > capacity.step_tokens:
        raise ValueError(f"an image has {longest} tokens, but this model computes an image in one step")
    window_pages = cdiv(longest, capacity.page_size) * (capacity.groups.window_pages if capacity.groups else 0)
    if capacity.request_pages(len(request.prompt)) + window_pages > capacity.pages:
        raise ValueError("the prompt and its images are too long for the KV memory")
