"""Recognises a request as the next turn of a conversation, and remembers which worker each conversation is on."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
from cachetools import LRUCache, cached

from splitfire.fair_pool import stop_if_cancelled
from splitfire.protocol.keys import OPENER_TOKENS, extend_keys, image_marks, root_key, short_key
from splitfire.protocol.request import Image

_SESSION_HEADERS = ("x-session-affinity", "x-session-id", "thread-id", "session-id", "session_id")
# Some clients send a session's id in this header, and others a single request's, so it is tried last.
_REQUEST_HEADER = "x-client-request-id"
_PARENT_HEADER = "x-parent-session-id"
_MAX_ENTRIES = 1 << 17  # in each of the affinity table's two caches
_RUN_PAGES = 32  # The keys of this many pages in a row are remembered together.
_REMEMBERED_RUNS = 8192  # of 4 KiB each


@dataclass(frozen=True)
class Session:
    """The ids that a client gives for its conversation, and for the conversation that started it."""

    id: str | None = None
    parent: str | None = None

    @classmethod
    def of(cls, headers: Mapping[str, str], prompt_cache_key: str | None) -> Self:
        """Read the session of a request. The first id that is present counts."""
        candidates = [headers.get(name) for name in _SESSION_HEADERS]
        candidates += [prompt_cache_key, headers.get(_REQUEST_HEADER)]
        session_id = next(filter(None, candidates), None)
        return cls(session_id, headers.get(_PARENT_HEADER))


@dataclass(frozen=True)
class KeyChain:
    """The keys of the full pages of a token sequence, as workers will compute them."""

    namespace: bytes = b""
    keys: list[bytes] = field(default_factory=list)
    short_keys: list[int] = field(default_factory=list)

    def extended(
        self, tokens: Sequence[int], salt: str, namespace: bytes, page_size: int, images: Sequence[Image] = ()
    ) -> "KeyChain":
        """Return the chain for `tokens`, which must begin with the tokens that this chain covers."""
        if namespace != self.namespace:
            return KeyChain(namespace).extended(tokens, salt, namespace, page_size, images)
        if len(self.keys) == len(tokens) // page_size:
            return self
        keys = self.keys.copy()
        short_keys = self.short_keys.copy()
        marks = image_marks(images, page_size)
        run_tokens = _RUN_PAGES * page_size
        for start in range(len(keys) * page_size, len(tokens) - page_size + 1, run_tokens):
            stop_if_cancelled()
            parent = keys[-1] if keys else root_key(namespace, salt)
            run = tokens[start : start + run_tokens]
            hash_run = _remembered_run if len(run) == run_tokens else _hash_run
            run_marks = marks and {
                page: marks[len(keys) + page] for page in range(_RUN_PAGES) if len(keys) + page in marks
            }
            run_keys, run_short_keys = hash_run(parent, run, page_size, run_marks)
            keys += run_keys
            short_keys += run_short_keys
        return KeyChain(namespace, keys, short_keys)


def _hash_run(
    parent: bytes, tokens: Sequence[int], page_size: int, marks: dict[int, bytes]
) -> tuple[list[bytes], list[int]]:
    """Return the keys and short keys of the full pages of `tokens`, which follow the page or root `parent`."""
    keys: list[bytes] = []
    extend_keys(keys, parent, tokens, page_size, marks)
    return keys, list(map(short_key, keys))


def _run_digest(parent: bytes, tokens: Sequence[int], page_size: int, marks: dict[int, bytes]) -> bytes:
    """Return a digest of all that `_hash_run` reads. The parent's key covers the salt."""
    return hashlib.sha256(msgspec.msgpack.encode((parent, tokens, page_size, marks), enc_hook=list)).digest()


# A conversation's next turn repeats its pages, and one digest of a run is far quicker than a key for each page.
_remembered_run = cached(LRUCache(_REMEMBERED_RUNS), _run_digest, threading.Lock())(_hash_run)


class AffinityTable:
    """Remembers the worker that each conversation was last sent to.

    A request is recognised as a conversation's next turn if it begins with the whole of an earlier prompt, or else by
    its session id. Sharing only the start of a prompt is not enough, since that may be just a system prompt. A prompt
    has one next turn, so further requests that extend the same prompt count as new conversations.
    """

    def __init__(self) -> None:
        self._by_session: LRUCache[int, str] = LRUCache(_MAX_ENTRIES)
        # Maps the key of a prompt's last full page to the number of tokens after that page, their hash and the worker.
        self._by_ending: LRUCache[int, tuple[int, int, str]] = LRUCache(_MAX_ENTRIES)

    def take(self, session: Session, salt: str, tokens: list[int], keys: list[int], page_size: int) -> str | None:
        """Return the worker of the conversation that `tokens` continue, or None. A prompt that matches is forgotten."""
        for pages in range(len(keys), 0, -1):
            key = keys[pages - 1]
            if key in self._by_ending:
                count, digest, worker_id = self._by_ending[key]
                start = pages * page_size
                if hash(tuple(tokens[start : start + count])) == digest:
                    del self._by_ending[key]
                    return worker_id
        for name in (session.id, session.parent):
            if not name:
                continue
            if session_worker := self._by_session.get(hash((salt, name))):
                return session_worker
        return None

    def put(self, session: Session, salt: str, tokens: list[int], keys: list[int], page_size: int, worker: str) -> None:
        """Record that a prompt was sent to `worker`."""
        if session.id:
            self._by_session[hash((salt, session.id))] = worker
        # The prompt's last tokens are left out, because a template may write them differently in the next turn.
        pages = (len(tokens) - OPENER_TOKENS) // page_size
        if 0 < pages <= len(keys):
            tail = tuple(tokens[pages * page_size : -OPENER_TOKENS])
            self._by_ending[keys[pages - 1]] = (len(tail), hash(tail), worker)
