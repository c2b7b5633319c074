"""Carries method calls from one rank of a worker to another, beside the steps. Arguments and results are plain data.

A last argument or a result that is a memoryview follows its message as raw bytes, so that it is never copied to be
encoded. It arrives as a memoryview too.
"""

import contextlib
import socket
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np

from splitfire.errors import SplitfireError, first_line
from splitfire.protocol.wire import Channel

_CONNECT_S = 10.0
# The kinds of error that a reply can name, and the exception that the caller raises for each kind.
_ERRORS: dict[str, type[Exception]] = {"user": SplitfireError, "os": OSError, "other": RuntimeError}

_RawBytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] | None  # how many raw bytes follow a message, if any do


class Call(msgspec.Struct, tag=True):
    method: str
    arguments: tuple[Any, ...]
    raw_bytes: _RawBytes = None


class _Reply(msgspec.Struct):
    value: Any  # the result, or the error's message
    error: str | None = None  # a key of _ERRORS, if the call failed
    errno: int | None = None
    raw_bytes: _RawBytes = None


decode_call = msgspec.msgpack.Decoder(Call).decode
_decode_reply = msgspec.msgpack.Decoder(_Reply).decode


def dial(address: tuple[str, int], secret: str) -> Channel:
    """Connect to another rank and authenticate."""
    with contextlib.ExitStack() as close_on_error:
        channel = close_on_error.enter_context(Channel(socket.create_connection(address, _CONNECT_S)))
        channel.socket.settimeout(None)  # no timeout is needed, because a silent rank ends the whole worker
        channel.handshake_as_caller(secret)
        close_on_error.pop_all()
        return channel


def answer(channel: Channel, target: Callable[[], object], call: Call | None = None) -> None:
    """Run a connection's calls on the public methods of `target()`, until the connection closes.

    `call` is the first call, if it has been read from the connection already.
    """
    channel.socket.settimeout(None)
    while True:
        call = call or channel.receive(decode_call)
        raw = () if call.raw_bytes is None else (_receive_raw(channel, call.raw_bytes),)
        try:
            method = getattr(target(), call.method.lstrip("_"))
            reply = _Reply(method(*call.arguments, *raw))
        except Exception as error:
            kind = next((name for name, error_type in _ERRORS.items() if isinstance(error, error_type)), "other")
            reply = _Reply(first_line(error), kind)
            if isinstance(error, OSError) and error.errno and error.strerror:
                reply = _Reply(error.strerror, kind, error.errno)
        if isinstance(reply.value, memoryview):
            channel.send(_Reply(None, raw_bytes=reply.value.nbytes))
            channel.socket.sendall(reply.value)
        else:
            channel.send(reply)
        call = None
        del raw, reply  # an idle connection should hold no large buffer


class Caller:
    """Calls methods on another rank, for any number of threads at once.

    If the method fails, the call raises SplitfireError or OSError as the method did, and otherwise RuntimeError.
    """

    def __init__(self, address: tuple[str, int], secret: str) -> None:
        self._address = address
        self._secret = secret
        self._idle: list[Channel] = []  # open connections that no call is using

    def __call__(self, method: str, *arguments: object) -> Any:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = dial(self._address, self._secret)
        with contextlib.ExitStack() as close_on_error:
            close_on_error.enter_context(channel)
            if arguments and isinstance(arguments[-1], memoryview):
                channel.send(Call(method, arguments[:-1], arguments[-1].nbytes))
                channel.socket.sendall(arguments[-1])
            else:
                channel.send(Call(method, arguments))
            reply = channel.receive(_decode_reply)
            if reply.raw_bytes is not None:
                reply.value = _receive_raw(channel, reply.raw_bytes)
            close_on_error.pop_all()
        self._idle.append(channel)
        if reply.errno:
            raise OSError(reply.errno, reply.value)
        if reply.error:
            raise _ERRORS[reply.error](reply.value)
        return reply.value


def _receive_raw(channel: Channel, size: int) -> memoryview:
    data = np.empty(size, np.uint8).data  # the system commits this memory only as the bytes arrive
    channel.fill(data)
    return data
