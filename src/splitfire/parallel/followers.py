"""The connections from the leader of a replica to the replica's other ranks."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from splitfire.parallel.calls import Caller, dial
from splitfire.protocol.ranks import Commands
from splitfire.protocol.wire import Channel, frame


@dataclass(frozen=True)
class Followers:
    """Each list has the replica's ranks in order, without the leader. Without data parallelism, that is every rank."""

    channels: list[Channel]
    callers: list[Caller]

    @classmethod
    def dial(cls, addresses: Sequence[tuple[str, int]], secret: str) -> Self:
        channels = [dial(address, secret) for address in addresses]
        for channel in channels:
            channel.send(Commands())
        return cls(channels, [Caller(address, secret) for address in addresses])


def send_to_all(message: msgspec.Struct, channels: Iterable[Channel]) -> None:
    """Send a command to ranks. Only one thread may use their channels."""
    data = frame(message)
    for channel in channels:
        with contextlib.suppress(OSError):  # the thread that watches the rank reports a broken connection
            channel.socket.sendall(data)
