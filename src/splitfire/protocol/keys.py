"""Computes a KV page's key: a SHA-256 chain over a namespace, a salt, and every token and image up to its end."""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from splitfire.protocol.request import Image

KEY_FORMAT = 1
# This many tokens at the end of a prompt open the answer. A template may write them differently once an answer follows.
OPENER_TOKENS = 4


def key_namespace(*, weights: str, kv_layout: str, draft: str = "") -> bytes:
    """Return a digest of everything that decides a page's bytes, other than the request."""
    return hashlib.sha256(msgspec.json.encode([KEY_FORMAT, weights, draft, kv_layout])).digest()


def root_key(namespace: bytes, salt: str) -> bytes:
    """Return the parent key of a request's first page. The leading byte keeps a salt from posing as tokens."""
    return hashlib.sha256(b"\x00" + namespace + salt.encode()).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(b"\x01" + parent + struct.pack(f"<{len(tokens)}I", *tokens)).digest()


def image_marks(images: Iterable[Image], page_size: int) -> dict[int, bytes]:
    """Return what the images add to the keys of the pages in which they begin, by each such page's index."""
    marks: dict[int, bytes] = {}
    for image in images:
        page, place = divmod(image.start, page_size)
        marks[page] = marks.get(page, b"") + struct.pack("<I", place) + image.digest
    return marks


def extend_keys(
    keys: list[bytes], root: bytes, tokens: Sequence[int], page_size: int, marks: Mapping[int, bytes] | None = None
) -> None:
    """Append to `keys` the keys of the full pages of `tokens` that it does not cover yet."""
    for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
        parent = keys[-1] if keys else root
        if marks and len(keys) in marks:
            parent = hashlib.sha256(b"\x02" + parent + marks[len(keys)]).digest()
        keys.append(page_key(parent, tokens[start : start + page_size]))


def short_key(key: bytes) -> int:
    """Return a key's first 8 bytes as a number. That is enough for routing, where a collision costs only a miss."""
    return int.from_bytes(key[:8])
