"""Explains why a conversation's turn reused much less of the cache than it could have.

Clients need not say which conversation a request belongs to. A turn's predecessor is the remembered turn that it
has most messages in common with. Only hashes are kept, never text.

Other gateways may have served some of a conversation's turns, so the predecessor that is found here can be an older
turn, or a turn of a similar conversation. Only the tokens that must have been cached in any case count as reusable.
"""

import math
import struct
import threading
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
from cachetools import LRUCache

from splitfire.api.job import CacheMiss
from splitfire.gateway.requests.page_holders import PageHolder, Route
from splitfire.protocol.request import Image
from splitfire.text.conversation import Conversation, Message
from splitfire.text.encoder import shared_length
from splitfire.text.image_parts import IMAGE_TAG
from splitfire.text.results import in_call_order

MEMORY_BYTES = 64 << 20
_BLOCK_TOKENS = 16  # Tokens are hashed in blocks of this size.
_MAX_NOTE_TOKENS = 128  # The note that forbids calls starts within this many tokens of its prompt's end.
_UNIQUE_CHARACTERS = 40  # A shorter answer may well recur in another conversation.
_MESSAGE_MARKUP_TOKENS = 12  # A template adds at most about this many tokens to a message, or around an image.
_MOST_CANDIDATES = 4  # The search for a predecessor goes back through a conversation until it has found this many.
# Two sets of instructions may be edits of each other if their sizes differ by no more than either of these.
_EDIT_CHARACTERS = 200
_EDIT_SHARE = 0.25
# A miss is explained only if it loses both this many tokens (two of the largest pages) and this share of the
# tokens that could have been reused. If the client changed its request, a single page is enough in place of the first.
_MIN_LOST_TOKENS = 128
_MIN_LOST_SHARE = 0.1

_Blame = tuple[str, str | None, str]  # a miss's cause, the part of the request that it lies in, and the words for it


@dataclass(frozen=True)
class _Blocks:
    """A hash for each full block of some tokens."""

    hashes: "array[int]" = field(default_factory=lambda: array("q"))
    checksum: int = 0  # of all the tokens in those blocks

    @property
    def tokens(self) -> int:
        return len(self.hashes) * _BLOCK_TOKENS

    def is_start_of(self, ids: "array[int]") -> bool:
        return len(ids) >= self.tokens and zlib.crc32(memoryview(ids)[: self.tokens]) == self.checksum

    def extended(self, ids: "array[int]") -> "_Blocks":
        """Return these blocks followed by the full blocks of `ids`."""
        whole = ids[: len(ids) - len(ids) % _BLOCK_TOKENS]
        blocks = struct.iter_unpack(f"{_BLOCK_TOKENS * ids.itemsize}s", whole)
        return _Blocks(self.hashes + array("q", map(hash, blocks)), zlib.crc32(whole, self.checksum))


@dataclass(frozen=True)
class _Turn:
    """The hashes that describe one turn of a conversation."""

    tools: int
    options: int  # the hash of the template's options
    messages: tuple[int, ...]
    dialogue: tuple[int, ...]  # the same hashes, without those of the system messages
    instruction_characters: int  # the size of the tools and the system messages
    has_note: bool  # whether the prompt ended with a note that forbids calls
    images: tuple[tuple[int, int], ...] = ()  # the first token of each image, and the hash of its digest
    blocks: _Blocks = field(default_factory=_Blocks)  # of the prompt and, once the turn has ended, of the answer
    answers: tuple[tuple[int, int], ...] = ()  # the message index and first token of each answer generated here
    answer: int = 0  # the hash of this turn's answer, once the turn has ended
    holder: PageHolder | None = None  # set once the turn has ended

    def extends(self, other: "_Turn") -> bool:
        """Whether this turn has all of the other turn's messages unchanged, leaving aside the system messages."""
        return self.dialogue[: len(other.dialogue)] == other.dialogue

    def edits_instructions_of(self, other: "_Turn") -> bool:
        """Whether this turn is the other with an edited system prompt, and not another task on the same question."""
        sizes = (self.instruction_characters, other.instruction_characters)
        is_alike = max(sizes) - min(sizes) <= max(_EDIT_CHARACTERS, _EDIT_SHARE * max(sizes))
        return is_alike and self.tools == other.tools and self.extends(other)


class TurnHistory:
    """Remembers finished turns. Any thread may use it.

    A turn is stored under up to three anchors: the hashes of its answer, its last message and its first question.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_anchor: LRUCache[tuple[str, int], _Turn] = LRUCache(MEMORY_BYTES, _size)

    def begin(
        self, conversation: Conversation, ids: "array[int]", salt: str, *, has_note: bool, images: Sequence[Image] = ()
    ) -> "OpenTurn":
        """Hash a new turn and look for its predecessor."""
        if not _has_results_in_order(conversation.messages):
            conversation = replace(conversation, messages=in_call_order(conversation.messages))  # as in the prompt
        messages = conversation.messages
        hashes = tuple(map(hash, messages))
        tools = msgspec.json.encode([tool.function for tool in conversation.tools])
        system_characters = sum([len(message.content) for message in messages if message.role == "system"])
        turn = _Turn(
            tools=hash(tools),
            options=hash(repr(conversation.template_options)),
            messages=hashes,
            dialogue=tuple([one for one, message in zip(hashes, messages, strict=True) if message.role != "system"]),
            instruction_characters=len(tools) + system_characters,
            has_note=has_note,
            images=tuple([(image.start, hash(image.digest)) for image in images]),
        )
        previous = self._find_previous(turn, messages, salt)
        # A prompt usually starts with all of the last turn's tokens, whose blocks need not be hashed again.
        known = previous.blocks if previous and previous.blocks.is_start_of(ids) else turn.blocks
        turn = replace(turn, blocks=known.extended(ids[known.tokens :]))
        return OpenTurn(
            history=self, salt=salt, conversation=conversation, ids=ids, turn=turn, previous=previous, images=images
        )

    def remember(self, salt: str, anchors: list[int], turn: _Turn) -> None:
        if _size(turn) <= self._by_anchor.maxsize:
            with self._lock:
                self._by_anchor.update(((salt, anchor), turn) for anchor in anchors)

    def _find_previous(self, turn: _Turn, messages: list[Message], salt: str) -> _Turn | None:
        """Return the remembered turn that `turn` most likely follows or repeats, or None."""
        answers: dict[int, Message] = {}  # the answers that the search has passed, by their hashes
        candidates: dict[int, _Turn] = {}  # by identity, since several anchors may lead to one turn
        with self._lock:
            for message, message_hash in zip(reversed(messages), reversed(turn.messages), strict=True):
                anchor = message_hash
                if message.role == "assistant":
                    anchor = _answer_hash(message)
                    answers[anchor] = message
                if candidate := self._by_anchor.get((salt, anchor)):
                    candidates[id(candidate)] = candidate
                    if len(candidates) == _MOST_CANDIDATES:
                        break
        hashes = set(turn.messages)

        def likeness(other: _Turn) -> tuple[int, int]:
            """Score a candidate. The first figure is 0 if it cannot be the predecessor, and the second breaks ties."""
            shared = sum(map(hashes.__contains__, other.messages))
            answer = answers.get(other.answer)  # the candidate's answer, if the new turn contains it
            continues = len(messages) > len(other.messages) or turn.messages[-1] == other.messages[-1]
            mostly_shared = answers and continues and 2 * shared >= len(other.messages)
            has_unique_answer = answer and (answer.calls or len(answer.content) >= _UNIQUE_CHARACTERS)
            # Without an answer, nothing but the question ties the turn to an earlier one.
            is_asked_again = not answers and turn.edits_instructions_of(other)
            score = 0
            if mostly_shared or other.messages == turn.messages or (has_unique_answer and continues) or is_asked_again:
                score = shared + 1 if answer else shared
            return score, shared - len(other.messages)

        best = max(candidates.values(), key=likeness, default=None)
        return best if best and likeness(best)[0] else None


@dataclass(frozen=True)
class OpenTurn:
    """A turn that is being answered, with its predecessor if one was found."""

    history: TurnHistory
    salt: str
    conversation: Conversation
    ids: "array[int]"
    turn: _Turn
    previous: _Turn | None
    images: Sequence[Image]

    def explain(self, hits: dict[str, int], route: Route, matched_tokens: int = 0) -> CacheMiss | None:
        """Return why the turn reused much less than it could have, or None. `hits` counts cached tokens by tier.

        `matched_tokens` is how far cached KV matched, if the hit ended earlier for want of a snapshot.
        """
        cached = sum(hits.values())
        previous = self.previous
        if not previous or previous.blocks.tokens - cached < route.page_size:
            return None
        shared_tokens = self._shared_tokens(previous)
        if image := self._changed_image(previous):  # Another image of the same size has the same tokens.
            shared_tokens = min(shared_tokens, image.start)
        reusable = min(max(shared_tokens, self._tokens_computed_before(previous)), len(self.ids))
        matched = max(cached, min(matched_tokens, reusable))

        # First comes whatever would have been blamed if the KV alone had made a hit.
        blame = self._blame_kv(previous, route, matched, shared_tokens, reusable)
        unusable = matched - cached
        no_snapshot = f"cached KV matched {matched} tokens, but had no snapshot to resume from"
        # A template's dropping of reasoning is foreseen, so it does not account for a snapshot's absence.
        if blame and blame[0] == "answer_changed" and unusable > reusable - matched:
            blame = None
        if blame:
            cause, at, why = blame
            if unusable >= _MIN_LOST_TOKENS and cause != "no_snapshot":
                why += f"; {no_snapshot}"
        elif unusable and reusable - cached >= max(_MIN_LOST_TOKENS, _MIN_LOST_SHARE * reusable):
            cause, at, why = "no_snapshot", None, no_snapshot
            if edit := self._find_edit(previous):
                _, at, change = edit
                why += f"; {change}"
        else:
            return None
        message = f"Reused {cached} of {reusable} possible tokens{_describe_tiers(hits)}: {why}."
        return CacheMiss(
            cause=cause,
            at=at,
            reusable_tokens=reusable,
            cached_tokens=cached,
            tiers=hits,
            message=message,
        )

    def _blame_kv(self, previous: _Turn, route: Route, matched: int, shared: int, reusable: int) -> _Blame | None:
        """Say why cached KV matched only that far, or return None if it came close to `reusable`.

        `shared` counts the tokens that the prompt has in common with the previous turn.
        """
        page_size = route.page_size
        if previous.blocks.tokens - matched < page_size or reusable - matched < _MIN_LOST_SHARE * reusable:
            return None
        # The missing pages are blamed if they lost at least as many tokens as the changes to the prompt did.
        lacks_pages = shared - matched >= reusable - shared
        edit = None if lacks_pages else self._find_edit(previous)
        # A prompt's last token is always computed, and so is the page that holds it.
        lost_pages = min(reusable, len(self.ids) - 1) // page_size - math.ceil(matched / page_size)
        if reusable - matched < _MIN_LOST_TOKENS and not (edit and lost_pages > 0):
            return None
        if not lacks_pages:
            return edit or self._blame_rendering(previous, shared)
        assert previous.holder
        skipped_turns = len(self._answers_after(previous)) > 1
        cause, why = route.why_absent(previous.holder, matched, skipped_turns=skipped_turns)
        return cause, None, why

    def _shared_tokens(self, previous: _Turn) -> int:
        return shared_length(previous.blocks.hashes, self.turn.blocks.hashes) * _BLOCK_TOKENS

    def _changed_image(self, previous: _Turn) -> Image | None:
        """Return the image that stands where the previous turn had another, if nothing before it has changed."""
        for (start, digest), (earlier_start, earlier_digest), image in zip(
            self.turn.images, previous.images, self.images, strict=False
        ):
            if start != earlier_start:
                break
            if digest != earlier_digest:
                return image if start < self._shared_tokens(previous) + 2 * _BLOCK_TOKENS else None
        return None

    def _tokens_computed_before(self, previous: _Turn) -> int:
        """Return how many tokens the conversation's last turn is sure to have computed, whichever gateway served it."""
        all_tokens = previous.blocks.tokens
        answers = self._answers_after(previous)
        follows = len(answers) == 1 and _answer_hash(answers[0]) == previous.answer
        if follows and answers[0].calls:  # No other turn's answer has the same call ids.
            return all_tokens
        tokens = min(all_tokens, self._tokens_through_last_answer())
        if self.turn.extends(previous) and (follows or not answers):
            # A similar conversation may have had the same turn, with shorter instructions.
            removed = max(0, previous.instruction_characters - self.turn.instruction_characters)
            _, prompt_tokens = previous.answers[-1]
            tokens = max(tokens, (all_tokens if follows else prompt_tokens) - removed)
        return tokens

    def _answers_after(self, previous: _Turn) -> list[Message]:
        """Return the answers that come after the previous turn's messages."""
        dialogue = [message for message in self.conversation.messages if message.role != "system"]
        return [message for message in dialogue[len(previous.dialogue) :] if message.role == "assistant"]

    def _tokens_through_last_answer(self) -> int:
        """Return a lower bound on the prompt's tokens up to the end of its last answer. A token has a byte at least."""
        later_tokens = len(self.conversation.prefill.encode()) + _MAX_NOTE_TOKENS * self.turn.has_note
        later_images = 0
        for message in reversed(self.conversation.messages):
            later_tokens += _MESSAGE_MARKUP_TOKENS
            if message.role == "assistant":
                images = self.images[max(0, len(self.images) - later_images) :]
                later_tokens += sum(image.end - image.start + _MESSAGE_MARKUP_TOKENS for image in images)
                return len(self.ids) - later_tokens
            text, image_count = IMAGE_TAG.subn("", message.content)
            later_tokens += len(text.encode())
            later_images += image_count
        return 0

    def _find_edit(self, previous: _Turn) -> _Blame | None:
        """Return the first part of the request that the client has changed, or None."""
        if previous.tools != self.turn.tools:
            return "tools_changed", "tools", "the tool list changed since the last turn"
        if previous.options != self.turn.options:
            return "template_changed", None, "the template's options, such as thinking, changed"
        if image := self._changed_image(previous):
            return "image_changed", image.origin, f"the image at {image.origin} changed since the last turn"
        changed = self._first_change(previous)
        if changed is None:
            return None
        at = self.conversation.messages[changed].origin
        return "message_changed", at, f"{at} changed since the last turn"

    def _blame_rendering(self, previous: _Turn, shared_tokens: int) -> _Blame:
        """Say why the prompt differs after `shared_tokens`, though the client sent the same messages."""
        messages = self.conversation.messages
        last_index, last_start = previous.answers[-1]
        if previous.has_note and last_index < len(messages) and last_start <= shared_tokens + _MAX_NOTE_TOKENS:
            at = messages[last_index].origin
            return "answer_changed", at, f"{at} followed the note for tool_choice none, which is now gone"
        # The suspect is the last answer that starts before or near the first difference.
        suspects = [index for index, start in previous.answers if start <= shared_tokens + 2 * _BLOCK_TOKENS]
        if not suspects or suspects[-1] >= len(messages):
            return "template_changed", None, "the template wrote the same messages differently"
        at = messages[suspects[-1]].origin
        why = f"{at} differs from what was generated; the client or the template may have dropped its reasoning"
        return "answer_changed", at, why

    def end(self, generated: list[int], message: Message, route: Route) -> None:
        """Add the turn to the history, with its answer as tokens and as the message that a client will send back."""
        turn = self.turn
        messages = self.conversation.messages
        answers = []
        if self.previous and self._first_change(self.previous) is None:
            answers = [(index, start) for index, start in self.previous.answers if index < len(messages)]
        answers.append((len(messages), len(self.ids)))
        unhashed = self.ids[turn.blocks.tokens :] + array("i", generated)
        answer = _answer_hash(message)
        blocks = turn.blocks.extended(unhashed)
        ended = replace(turn, blocks=blocks, answers=tuple(answers), answer=answer, holder=route.holder())

        anchors = [answer, turn.messages[-1]]
        for message_hash, earlier in zip(turn.messages, messages, strict=True):
            if earlier.role == "user":
                anchors.append(message_hash)
                break
        self.history.remember(self.salt, anchors, ended)

    def _first_change(self, previous: _Turn) -> int | None:
        """Return the index of the first message that changed, or None. Going back to an earlier turn is no change."""
        shared = shared_length(previous.messages, self.turn.messages)
        return shared if shared < min(len(previous.messages), len(self.turn.messages)) else None


def _has_results_in_order(messages: list[Message]) -> bool:
    """Whether each call's result follows it in the calls' order, as is usual. This is much quicker than sorting."""
    awaited: list[str] = []  # the ids of the calls that have no result yet, the last call first
    for message in messages:
        if message.role == "tool":
            if not awaited or awaited.pop() != message.call_id:
                return False
        elif awaited:
            return False
        else:
            for call in reversed(message.calls):
                awaited.append(call.id)
    return True


def _describe_tiers(hits: dict[str, int]) -> str:
    """Say which tiers the cached tokens came from, unless all came from the device."""
    if not hits.keys() - {"device"}:
        return ""
    sources = ", ".join(f"{tokens} from the {tier}" for tier, tokens in hits.items())
    return f" ({sources})"


def _answer_hash(message: Message) -> int:
    """Hash the parts of an answer that every client sends back unchanged: its text and the ids of its calls."""
    return hash((message.content.strip(), *(call.id for call in message.calls)))


def _size(turn: _Turn) -> int:
    """Estimate the bytes of memory that a remembered turn takes."""
    return 900 + 8 * len(turn.blocks.hashes) + 48 * len(turn.messages) + 64 * len(turn.answers) + 128 * len(turn.images)
