"""Calls from one rank of a worker to another, beside its steps. Arguments and results are plain data."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from splitfire.errors import SplitfireError, first_line
from splitfire.protocol.wire import Channel

_CONNECT_S = 10.0
_ERRORS: dict[str, type[Exception]] = {"user": SplitfireError, "os": OSError, "other": RuntimeError}


class Call(msgspec.Struct, tag=True):
    method: str
    arguments: tuple[Any, ...]


class _Reply(msgspec.Struct):
    value: Any
    error: str | None = None


decode_call = msgspec.msgpack.Decoder(Call).decode
_decode_reply = msgspec.msgpack.Decoder(_Reply).decode


def dial(address: tuple[str, int], secret: str) -> Channel:
    with contextlib.ExitStack() as unless_greeted:
        channel = unless_greeted.enter_context(Channel(socket.create_connection(address, _CONNECT_S)))
        channel.socket.settimeout(None)  # a rank that stays silent ends its worker, and so this wait
        channel.greet_listener(secret)
        unless_greeted.pop_all()
        return channel


def answer(channel: Channel, target: Callable[[], object], call: Call | None = None) -> None:
    """Run a connection's calls on the public methods of `target()`, until it closes."""
    channel.socket.settimeout(None)
    while True:
        call = call or channel.receive(decode_call)
        try:
            reply = _Reply(getattr(target(), call.method.lstrip("_"))(*call.arguments))
        except Exception as error:
            kind = next((name for name, one in _ERRORS.items() if isinstance(error, one)), "other")
            reply = _Reply(first_line(error), kind)
        channel.send(reply)
        call = None


class Caller:
    """For any number of threads at once. It raises SplitfireError, OSError or RuntimeError as the method did."""

    def __init__(self, address: tuple[str, int], secret: str) -> None:
        self._address, self._secret = address, secret
        self._idle: list[Channel] = []

    def __call__(self, method: str, *arguments: object) -> Any:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = dial(self._address, self._secret)
        with contextlib.ExitStack() as unless_answered:
            unless_answered.enter_context(channel).send(Call(method, arguments))
            reply = channel.receive(_decode_reply)
            unless_answered.pop_all()
        self._idle.append(channel)
        if reply.error:
            raise _ERRORS[reply.error](reply.value)
        return reply.value
