"""The messages between a gateway and a worker, and their framing: a length, then MessagePack."""

import struct

import msgspec
from msgspec import Struct

from splitfire.protocol.request import Event, Request

HEADER = struct.Struct("<I")
HEARTBEAT_S = 0.5


class WorkerOptions(Struct, frozen=True):
    """The operator's choices. None leaves one to the engine."""

    device: str = "auto"
    dtype: str = "auto"
    context: int | None = None
    kv_bytes: int | None = None
    speculate: bool = True
    draft: str | None = None  # an EAGLE-3 head; by the time that a worker sees it, a folder


class Start(Struct, tag=True):
    folder: str
    vocab_size: int  # the tokenizer's: the embedding may have padding rows beyond it
    eos_ids: list[int]
    options: WorkerOptions


class Submit(Struct, tag=True):
    requests: list[Request]


class Abort(Struct, tag=True):
    ids: list[str]


class Load(Struct, frozen=True):
    """A worker's state. The last three are totals since it started."""

    running: int = 0
    waiting: int = 0
    pages_leased: int = 0
    pages_cached: int = 0
    prefilled_tokens: int = 0
    preemptions: int = 0
    drafts: dict[str, tuple[int, int]] = {}  # for each drafter, tokens checked and accepted


class Ready(Struct, tag=True):
    context: int
    pages: int
    page_size: int
    device: str
    dtype: str
    kernels: str


class Failed(Struct, tag=True):
    """The worker could not start, for a reason that the user can fix."""

    message: str


class Report(Struct, tag=True):
    """One step's events. Without any, it says that the engine's loop is still turning."""

    events: list[Event]
    load: Load


ToWorker = Start | Submit | Abort
ToGateway = Ready | Failed | Report

decode_to_worker = msgspec.msgpack.Decoder(ToWorker).decode
decode_to_gateway = msgspec.msgpack.Decoder(ToGateway).decode


def frame(message: ToWorker | ToGateway) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
