"""The messages between two workers. A connection carries one question and its answers, and closing it takes it back."""

import msgspec
from msgspec import Struct

from splitfire.protocol.request import Request


class Want(Struct, tag=True):
    """Asks for as many of these pages as are cached, in order."""

    transport: str
    keys: list[bytes]
    following: list[int]  # the token after each page


class Prefill(Struct, tag=True):
    """Asks for the KV of all of a request's tokens but the last, from page `first` on."""

    transport: str
    space: bytes
    request: Request
    first: int


class Attach(Struct, tag=True):
    """Asks for a `Handle` on the worker's pages, which is good until the connection closes."""

    transport: str


class Handle(Struct):
    data: bytes


class Pages(Struct):
    """The next pages, by their places in the sender's memory; the transport's part follows. None is a heartbeat."""

    places: list[int] = []
    cached_tokens: int = 0
    last: bool = False
    age_s: float = 0.0  # since they were computed


Question = Want | Prefill | Attach

decode_question = msgspec.msgpack.Decoder(Question).decode
decode_handle = msgspec.msgpack.Decoder(Handle).decode
decode_pages = msgspec.msgpack.Decoder(Pages).decode
