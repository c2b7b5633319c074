"""Lets a worker's leader start the other ranks, send them commands, and notice when any of them ends."""

import secrets
import select
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol, TypeVar

import msgspec

from splitfire.parallel.calls import Call, Caller, answer
from splitfire.parallel.followers import Followers, send_to_all
from splitfire.parallel.groups import StoreServer
from splitfire.protocol.messages import HEARTBEAT_S, Failed
from splitfire.protocol.ranks import Heartbeat, Hello, RankArgs, RankPlacement, ToLeader, decode_to_leader
from splitfire.protocol.wire import Channel, accept
from splitfire.sockets import bind

T = TypeVar("T")

_SILENCE_S = 5.0  # a rank that is silent for this long counts as dead
_STARTING_SILENCE_S = 120.0  # the limit during start-up, when loading a library from a cold disk delays heartbeats
_EXIT_S = 0.5  # the time that a launcher gets to report how a rank ended

_decode_first = msgspec.msgpack.Decoder(Hello | Call).decode


class Launcher(Protocol):
    """Starts and ends the processes of a worker's ranks, other than the leader."""

    host: str  # the address at which the other ranks reach the leader
    places: Sequence[RankPlacement]  # the placement of every rank, starting with the leader

    def launch(self, all_rank_args: Sequence[RankArgs], ended: Callable[[str], None]) -> None:
        """Start the ranks. When a rank ends, `ended` is called, from any thread, with a description of how."""

    def kill(self) -> None:
        """End the ranks, even frozen ranks, because the leader is about to exit."""


class RankGroup:
    """The leader's connections to the other ranks. The constructor starts the ranks and waits for them to connect.

    If the worker cannot go on, `lost` is called once, from any thread, with the cause. It should end the process.
    However the leader ends, each of the other ranks exits as soon as its connection to the leader closes.
    """

    def __init__(self, launcher: Launcher, lost: Callable[[str], None]) -> None:
        self.host = launcher.host
        self.places = launcher.places
        self.store_server = StoreServer()
        self._silence_s = _STARTING_SILENCE_S
        self._kill = launcher.kill
        self._on_failure = lost
        self._failure_lock = threading.Lock()  # never released, so that only the first cause is reported
        others = range(1, len(self.places))
        secret = secrets.token_hex()
        self._joined: dict[int, Future[tuple[Hello, Channel]]] = {rank: Future() for rank in others}
        self._replies: dict[int, SimpleQueue[ToLeader]] = {rank: SimpleQueue() for rank in others}
        self._listener = bind(self.host, 0)
        accept(self._listener, secret, self._serve)
        leader_address = (self.host, self._listener.getsockname()[1])
        launcher.launch([RankArgs(leader_address, secret, rank) for rank in others], self._lose)
        deadline = threading.Timer(_STARTING_SILENCE_S, self._lose, [f"not every rank has reached {self.host}"])
        deadline.daemon = True
        deadline.start()
        joined = [future.result() for future in self._joined.values()]
        deadline.cancel()
        self.pids = [hello.pid for hello, _ in joined]
        self.addresses = [leader_address, *(hello.address for hello, _ in joined)]  # where each rank takes calls
        self.secret = secret
        self._callers = {hello.rank: Caller(hello.address, secret) for hello, _ in joined}
        self._channels = {hello.rank: channel for hello, channel in joined}

    def send(self, message: msgspec.Struct, ranks: Iterable[int] | None = None) -> None:
        """Send a command to `ranks`, by default to all the other ranks. Only one thread may call this."""
        send_to_all(message, [self._channels[rank] for rank in (self._channels if ranks is None else ranks)])

    def followers(self, ranks: Sequence[int]) -> Followers:
        return Followers([self._channels[rank] for rank in ranks], [self._callers[rank] for rank in ranks])

    def replies(self, kind: type[T], ranks: Iterable[int] | None = None) -> list[T]:
        """Wait for the next reply of each of `ranks`, by default of all the other ranks, and return them in order."""
        replies = [self._replies[rank].get() for rank in (self._replies if ranks is None else ranks)]
        assert all(isinstance(reply, kind) for reply in replies)
        return [reply for reply in replies if isinstance(reply, kind)]

    def started(self) -> None:
        """Mark the end of start-up. Nothing slow is left to do, so from now on a short silence means a dead rank."""
        self._silence_s = _SILENCE_S

    def _serve(self, channel: Channel) -> None:
        """Serve one connection, which carries either calls to the store or a rank's messages."""
        first = channel.receive(_decode_first)
        if isinstance(first, Call):
            answer(channel, lambda: self.store_server, first)
            return
        self._joined[first.rank].set_result((first, channel))
        self._watch(first.rank, channel)

    def _watch(self, rank: int, channel: Channel) -> None:
        """Receive a rank's messages. End the worker if the rank falls silent or its connection breaks."""
        readable = select.poll()
        readable.register(channel.socket, select.POLLIN)
        channel.socket.settimeout(_STARTING_SILENCE_S)
        # Silence is counted in polls and not timed, so that a pause of this process is not blamed on the rank.
        silent_beats = 0
        try:
            while silent_beats * HEARTBEAT_S < self._silence_s:
                if readable.poll(1000 * HEARTBEAT_S):
                    self._take(rank, channel.receive(decode_to_leader))
                    silent_beats = 0
                else:
                    silent_beats += 1
            self._lose(f"rank {rank} has not answered for {self._silence_s:g} s")
        except OSError:
            time.sleep(_EXIT_S)
            self._lose(f"rank {rank} has gone")

    def _take(self, rank: int, message: ToLeader) -> None:
        if isinstance(message, Failed):
            self._lose(f"{message.message} (rank {rank})")
        elif not isinstance(message, Heartbeat):
            self._replies[rank].put(message)

    def _lose(self, cause: str) -> None:
        """Kill the ranks and report the cause. Only the first call has any effect."""
        if self._failure_lock.acquire(blocking=False):
            self._kill()
            self._on_failure(cause)
