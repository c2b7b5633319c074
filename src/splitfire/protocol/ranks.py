"""Defines what a rank is told as it starts, and the messages that it sends to its worker's leader."""

import msgspec
from msgspec import Struct

from splitfire.protocol.messages import Failed


class RankArgs(Struct, frozen=True):
    """The arguments of a new rank's process. They include the secret, so they never go on a command line."""

    leader: tuple[str, int]
    secret: str
    rank: int


class RankPlacement(Struct, frozen=True):
    """A rank's part of its machine."""

    device: str
    sharers: int = 1  # the number of ranks, of any worker, that divide the device's memory
    cores: tuple[int, int] = (0, 1)  # the index of the rank's share of the cores, and the number of shares
    threads: int | None = None  # if set, the rank runs this many threads instead of keeping to a share of the cores
    crowded: bool = False  # whether some ranks of this rank's worker share a GPU


class Hello(Struct, tag=True):
    """A rank's first message to its leader."""

    rank: int
    pid: int
    address: tuple[str, int]  # where the rank takes calls


class Commands(Struct, tag=True):
    """Opens the connection over which a rank gets its commands from the leader of its replica."""


class Rounds(Struct, tag=True):
    """Opens the connection over which two replicas agree on their steps."""

    replica: int  # the caller's


class Heartbeat(Struct, tag=True):
    pass


class DeviceReady(Struct, tag=True):
    """A rank's reply to `InitDevice`."""

    device: str
    kernels: str
    free: int  # the bytes that the rank may take on its device
    alone: bool = False  # the rank has a GPU to itself, so any drop in that GPU's free memory is the rank's doing


class Loaded(Struct, tag=True):
    """A rank's reply to `LoadWeights`."""

    weights: int  # the bytes of all its weights
    compressed: tuple[int, int]  # the bytes of its lossless weights, and the bytes that they would take if dense
    quantized: int  # the bytes of its quantized weights
    unplanned: int  # the bytes that it took beyond what its shapes implied; this can be negative
    backends: dict[str, str]  # the backend for each operation
    # The digests of the weights and the draft head, if the rank is not on the leader's machine.
    digests: tuple[str, str] | None = None


class Warmed(Struct, tag=True):
    """A rank's reply to `WarmUp`."""

    kv_room: int | None  # the bytes that are really left for KV, if the rank could measure them


class Allocated(Struct, tag=True):
    """A rank's reply to `Allocate`."""


class Serving(Struct, tag=True):
    """A rank's reply to `Lead`."""

    gateway_address: tuple[str, int] | None  # where the replica waits for the gateway that started the worker


ToLeader = Hello | Heartbeat | DeviceReady | Loaded | Warmed | Allocated | Serving | Failed

decode_rank_args = msgspec.msgpack.Decoder(RankArgs).decode
decode_to_leader = msgspec.msgpack.Decoder(ToLeader).decode
