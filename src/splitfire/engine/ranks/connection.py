"""Connects a rank to the worker's leader before torch is imported, and passes it the commands that arrive."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

import msgspec

from splitfire.engine.ranks.commands import Command, decode_command
from splitfire.errors import SplitfireError
from splitfire.gc_freeze import importing
from splitfire.parallel.calls import Call, Caller, answer, dial
from splitfire.protocol.messages import GIVE_UP_S, HEARTBEAT_S, Failed
from splitfire.protocol.ranks import Commands, Heartbeat, Hello, RankArgs, Rounds, ToLeader
from splitfire.protocol.relay import Relay
from splitfire.protocol.wire import Channel, accept
from splitfire.sockets import bind

if TYPE_CHECKING:
    from splitfire.engine.ranks.follower import Replica


_decode_first = msgspec.msgpack.Decoder(Call | Commands | Rounds).decode


def follow(rank_args: RankArgs, dismissed: Callable[[], None], lead: Callable[["Replica"], None]) -> None:
    """Execute the leader's commands. Another thread calls `dismissed` as soon as the leader has gone.

    If this rank is told to lead a replica, `lead` serves with that replica for as long as the other replicas last.
    """
    channel = dial(rank_args.leader, rank_args.secret)
    channel.end_if_unacknowledged(GIVE_UP_S)
    relay = Relay(channel)
    commands: SimpleQueue[Command | None] = SimpleQueue()
    earlier_replicas: SimpleQueue[tuple[int, Channel]] = SimpleQueue()

    def tell(message: ToLeader) -> None:
        relay.send(message, heartbeat=Heartbeat())

    def beat() -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(HEARTBEAT_S)
                tell(Heartbeat())

    def take_commands(leader: Channel) -> None:
        with contextlib.suppress(OSError):
            while True:
                commands.put(leader.receive(decode_command))

    def serve(caller: Channel) -> None:
        caller.socket.settimeout(None)
        first = caller.receive(_decode_first)
        if isinstance(first, Call):
            answer(caller, lambda: follower.shard, first)
        elif isinstance(first, Commands):
            take_commands(caller)
        else:  # the caller's socket is closed when this returns
            earlier_replicas.put((first.replica, Channel(caller.socket.dup())))

    def listen() -> None:
        take_commands(channel)
        dismissed()
        commands.put(None)
        relay.close()

    host = channel.socket.getsockname()[0]
    listener = bind(host, 0)
    accept(listener, rank_args.secret, serve)
    tell(Hello(rank_args.rank, os.getpid(), (host, listener.getsockname()[1])))
    for work in (beat, listen):
        threading.Thread(target=work, name=work.__name__, daemon=True).start()
    # Importing torch takes seconds, so it comes after the heartbeats have started.
    with importing():
        from splitfire.engine.ranks.follower import Follower
        from splitfire.parallel.groups import Rendezvous

    rendezvous = Rendezvous(Caller(rank_args.leader, rank_args.secret))
    follower = Follower(rank_args, host, rendezvous, tell, iter(earlier_replicas.get, None), lead)
    try:
        while command := commands.get():
            follower.execute(command)
    except SplitfireError as error:
        tell(Failed(str(error)))
