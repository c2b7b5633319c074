"""Lets the leaders of data-parallel replicas agree on each step, without waiting for any device.

A replica that has a step starts a round by telling all the others its size. Each of them answers everyone with the size
of its own step, which may be empty. While no replica has work, there are no rounds.
"""

import select
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

import msgspec

from splitfire.parallel.calls import dial
from splitfire.protocol.ranks import Rounds
from splitfire.protocol.wire import Channel, frame
from splitfire.scheduler.step import StepSize


class ReplicaGoneError(Exception):
    """The connection to another replica has ended. The worker's leader is about to report why, and to end all ranks."""


class _Round(msgspec.Struct, array_like=True):
    size: StepSize
    draining: bool


_decode_round = msgspec.msgpack.Decoder(_Round).decode


class Lockstep:
    """One replica's connections to the others. Only the step loop's thread may call these methods."""

    def __init__(self, replica: int, channels: Mapping[int, Channel]) -> None:
        self.replica = replica
        self.draining = False  # any thread may set this; it then spreads to all replicas
        self.wake: Callable[[], None] = lambda: None
        self._told_draining = False
        self._channels = channels
        self._arrivals = self._new_poll()
        self._is_sleeping = threading.Event()
        threading.Thread(target=self._watch, name="lockstep", daemon=True).start()

    @property
    def is_due(self) -> bool:
        """Whether this replica has to take part in a round even if it has no step."""
        return self.draining != self._told_draining or bool(self._arrivals.poll(0))

    def exchange(self, size: StepSize) -> list[StepSize]:
        """Take part in a round, and return the size of every replica's step."""
        self._told_draining = self.draining
        rounds = {self.replica: _Round(size, self._told_draining)}
        message = frame(rounds[self.replica])
        try:
            for channel in self._channels.values():
                channel.socket.sendall(message)
            for replica, channel in self._channels.items():
                rounds[replica] = channel.receive(_decode_round)
        except OSError:
            raise ReplicaGoneError from None
        if any(answer.draining for answer in rounds.values()):
            self.draining = True
            self._told_draining = True
        return [rounds[replica].size for replica in range(len(rounds))]

    def wake_for_next_round(self) -> None:
        """Have `wake` called when another replica starts a round. A busy loop needs no thread to tell it that."""
        self._is_sleeping.set()

    def close(self) -> None:
        """End the rounds. Any thread may call this."""
        for channel in self._channels.values():
            channel.interrupt()

    def _watch(self) -> None:
        arrivals = self._new_poll()
        while self._is_sleeping.wait():
            arrivals.poll()
            self._is_sleeping.clear()
            self.wake()

    def _new_poll(self) -> "select.poll":
        poll = select.poll()
        for channel in self._channels.values():
            poll.register(channel.socket, select.POLLIN)
        return poll


def join_replicas(
    replica: int, addresses: Sequence[tuple[str, int]], secret: str, callers: Iterable[tuple[int, Channel]] = ()
) -> Lockstep:
    """Connect to the leaders of the other replicas, which have those addresses.

    A replica calls those after it. `callers` yields the number and the channel of each one before it, as it calls.
    """
    channels = {}
    for other in range(replica + 1, len(addresses)):
        channels[other] = dial(addresses[other], secret)
        channels[other].send(Rounds(replica))
    channels.update(islice(callers, replica))
    return Lockstep(replica, channels)
