"""The messages between two workers. A connection carries one question and its answers, and closing it takes it back."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from splitfire.protocol.request import Request

_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class Want(Struct, tag=True):
    """Asks for as many of these pages as are cached, in order."""

    transport: str
    keys: list[bytes]
    following: list[int]  # the token after each page

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.following):
            raise ValueError("each page needs the token after it")


class Prefill(Struct, tag=True):
    """Asks for the KV of all of a request's tokens but the last, from page `first` on."""

    transport: str
    space: bytes
    request: Request
    first: _Count

    def __post_init__(self) -> None:
        asked = self.request
        if not asked.id or asked != Request(asked.id, asked.prompt, 1, salt=asked.salt, sources=asked.sources):
            raise ValueError("a prefill is of a named prompt, and samples nothing")
        if len(asked.prompt) < 2 or not 0 <= min(asked.prompt) <= max(asked.prompt) < 2**31:
            raise ValueError("a prefill needs two or more token ids")


class Attach(Struct, tag=True):
    """Asks for a `Handle` on the worker's pages, which is good until the connection closes."""

    transport: str


class Handle(Struct):
    data: bytes


class Pages(Struct):
    """The next pages, by their places in the sender's memory; the transport's part follows. None is a heartbeat."""

    places: list[_Count] = []
    cached_tokens: _Count = 0
    last: bool = False
    age_s: Annotated[float, Meta(ge=0, le=1e9)] = 0.0  # since they were computed


Question = Want | Prefill | Attach

decode_question = msgspec.msgpack.Decoder(Question).decode
decode_handle = msgspec.msgpack.Decoder(Handle).decode
decode_pages = msgspec.msgpack.Decoder(Pages).decode
