"""The plain data that passes between the scheduler and whatever runs its steps."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from splitfire.protocol.groups import BlockKind
from splitfire.protocol.request import FinishReason, Logprob, Request

DEVICE_DRAFT = -1  # stands for a draft token that the draft head has yet to produce on the device


@dataclass(slots=True)
class Admission:
    """A request takes over a slot. Its first `computed` tokens are already in its pages."""

    slot: int
    request: Request
    tokens: list[int]
    computed: int


class Fold(NamedTuple):
    """Has a row move the recurrent state from the position `base` to `target`. A state is named by its first page."""

    base: int
    target: int  # equal to `base` if the state stays where it is
    source_state: int | None  # None at position 0
    target_state: int | None


class NewBlock(NamedTuple):
    """Tells the device of a slot's block for its page of tokens number `place`, or of a state."""

    kind: BlockKind
    slot: int
    place: int
    pages: list[int]


class ImageSpan(NamedTuple):
    """Consecutive tokens that take their embeddings from one image."""

    position: int
    tokens: int
    skipped: int  # how many of the image's tokens come before these
    columns: int  # as in `Image`
    rope_start: int  # the rope position of the image's first token
    rope_offset: int  # for the text after the image

    @property
    def end(self) -> int:
        return self.position + self.tokens


class RowImages(NamedTuple):
    """How its request's images bear on a row."""

    rope_offset: int  # a text token's rope position less its position, up to the first span
    spans: list[ImageSpan]


@dataclass(slots=True)
class Row:
    """One request's share of a step: its next `count` tokens, then `drafts` to verify."""

    request: Request
    slot: int
    start: int  # an upper bound on the first position; exact unless earlier drafts are in flight
    count: int
    samples: bool  # false for a prompt chunk that is not the last
    scores: range  # the positions whose logits give prompt logprobs
    drafts: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # the name of the drafter that proposed each draft
    fold: Fold | None = None  # only for a model with recurrent layers
    images: RowImages | None = None  # only for a request that has images
    embeddings: list[Any] = field(default_factory=list)  # of each of those spans; only the leader's rows have them

    @property
    def width(self) -> int:
        return self.count + len(self.drafts)

    @property
    def is_drafted_on_device(self) -> bool:
        return bool(self.drafts) and self.drafts[0] == DEVICE_DRAFT


@dataclass(slots=True)
class SharedPrefix:
    """A group of decoding rows whose first `pages` pages hold the same KV."""

    rows: list[int]
    pages: int


class PassSize(NamedTuple):
    """What decides the shape of one pass over the layers."""

    tokens: int
    max_width: int  # the most tokens in a row
    shared: bool = False  # whether some rows have a prefix in common
    has_images: bool = False  # whether some tokens are an image's, which no graph can take


class StepSize(NamedTuple):
    """What replicas tell each other about a step, which they all have to launch together."""

    forward: PassSize
    draft_rows: list[int]  # how many rows the draft head runs in each of its passes
    is_streaming: bool  # whether the step has a decoding row


@dataclass(slots=True)
class Step:
    """One forward pass, with the changes to the device's slots and page table that have to precede it."""

    rows: list[Row] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # slot, place in its page table, page
    shared: list[SharedPrefix] = field(default_factory=list)
    new_blocks: list[NewBlock] = field(default_factory=list)
    # Under data parallelism, the size of every replica's step. A replica's step may then have no rows.
    replicas: list[StepSize] = field(default_factory=list)
    encoding_tokens: int = 0  # the vision tower's work just before the step, as prompt tokens that take as long

    @property
    def tokens(self) -> int:
        return sum(row.width for row in self.rows)

    @property
    def most_tokens(self) -> int:
        """The most tokens that any replica has in the step."""
        return max((size.forward.tokens for size in self.replicas), default=self.tokens)

    def size(self) -> StepSize:
        widths = [row.width for row in self.rows]
        has_images = has_image_tokens(row.images for row in self.rows)
        head_drafts = [len(row.drafts) for row in self.rows if row.is_drafted_on_device]
        return StepSize(
            forward=PassSize(sum(widths), max(widths, default=0), bool(self.shared), has_images),
            draft_rows=[sum(count > depth for count in head_drafts) for depth in range(max(head_drafts, default=0))],
            is_streaming=any(row.count == 1 and row.samples for row in self.rows),
        )


@dataclass(slots=True)
class Outcome:
    """What a row produced. It has no tokens if it did not sample, and at most one more than it had drafts."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish: FinishReason | None = None  # "stop" where a grammar ends with the last token, or else a failure
    error: str | None = None


def has_image_tokens(rows: Iterable[RowImages | None]) -> bool:
    return any(row.spans for row in filter(None, rows))
