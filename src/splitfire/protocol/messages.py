"""Defines the messages between a gateway and a worker.

A message's tag and field names are sent with it, and a fleet may mix releases. A name that differs from the name on
the wire is therefore pinned with `tag=` or `field(name=...)`.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from splitfire.protocol.groups import CacheGroups
from splitfire.protocol.keys import key_namespace
from splitfire.protocol.layout import Layout
from splitfire.protocol.notes import Note
from splitfire.protocol.request import Event, Peer, Request

HEARTBEAT_S = 0.5
GIVE_UP_S = 20.0  # after this much silence, either side treats the link as dead
JOIN_PATH = "/workers/join"
JOIN_UPGRADE = "splitfire"
# The headers in which a gateway's process tells a joining worker its id, and how many processes share its port.
GATEWAY_HEADER = "Splitfire-Gateway"
PROCESSES_HEADER = "Splitfire-Processes"

_Size = Annotated[int, Meta(ge=1, le=2**40)]
Role = Literal["prefill", "decode", "both"]


class TierOptions(Struct, frozen=True):
    """The operator's choice of KV tiers below the device."""

    host_bytes: int = 0
    disk_folder: str | None = None
    disk_bytes: int = 0
    store: tuple[str, int] | None = None  # the address of a Mooncake master
    store_bytes: int = 0  # how much of its memory this worker gives to the store
    store_ssd_folder: str | None = None


class WorkerOptions(Struct, frozen=True):
    """The operator's choices for a worker. None leaves a choice to the engine."""

    device: str = "auto"
    dtype: str = "auto"
    context: int | None = None
    kv_bytes: int | None = None
    speculate: bool = True
    draft: str | None = None  # an EAGLE-3 head; the name is resolved to a folder before a worker sees it
    step_tokens: int | None = None
    transport: str = "auto"
    tiers: TierOptions = TierOptions()
    layout: Layout | None = None
    ray: str | None = None  # the address of the cluster that the ranks are placed in
    weights: str = "auto"
    fp8_kv: bool = False
    images: bool = True  # whether a model's vision tower is loaded


class WorkerInfo(Struct, frozen=True):
    """A worker's place in its fleet."""

    id: str = "worker-0"
    role: Role = "both"
    share: tuple[int, int] = (0, 1)  # the worker's index among the workers that share this machine, and their number
    secret: str | None = None  # for the links to peers; a worker that will have none opens no port
    # Replaces the weights' digest until that is known. With None, the worker waits for the real digest.
    provisional_digest: str | None = field(default=None, name="stand_in")
    auto_role: bool = False  # a gateway may change the role
    gateway: str = ""  # the id of the gateway process that starts the worker
    other_gateway_ports: list[int] = []  # that gateway's other processes, which the worker joins on loopback


class Start(Struct, tag=True):
    """Tells a new worker which model to load, and how."""

    folder: str
    vocab_size: int  # the tokenizer's size; the embedding may have padding rows beyond it
    eos_ids: list[int]
    options: WorkerOptions
    info: WorkerInfo = field(default=WorkerInfo(), name="seat")


class Submit(Struct, tag=True):
    request: Request


class Abort(Struct, tag=True):
    id: str


class ExpectReturn(Struct, tag="Await"):
    """The request has just ended in a tool call, so its pages will be needed again soon."""

    id: str


class SetRole(Struct, tag=True):
    """Gives a worker whose role is automatic another role."""

    role: Role


class Identity(Struct, frozen=True):
    """What a fleet's workers must have in common, so that any worker can carry on from another's tokens and pages."""

    weights: str
    tokenizer: str
    draft: str
    dtype: str
    kv_layout: str
    known: bool = True  # false while the digests are provisional

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_layout.endswith(" fp8")

    @property
    def namespace(self) -> bytes:
        return key_namespace(weights=f"{self.weights} {self.dtype}", draft=self.draft, kv_layout=self.kv_layout)


class WorkerLoad(Struct, frozen=True):
    """A worker's state. The fields from `tier_failures` on are totals since the worker started."""

    running: int = 0
    waiting: int = 0
    pages_leased: int = 0
    pages_cached: int = 0
    host_pages: int = 0
    host_pages_cached: int = 0
    saves: int = 0  # runs of pages on their way to the disk or the store
    tiers_down: list[str] = []  # the persistent tiers that have failed and are being skipped
    tier_failures: dict[str, int] = {}  # failed reads and saves, by tier
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    received_pages: int = 0
    encoded_images: int = 0
    preemptions: int = 0
    out_of_memory_steps: int = 0
    eager_steps: dict[str, int] = {}  # steps that ran without a graph, by cause
    drafts: dict[str, tuple[int, int]] = {}  # for each drafter, tokens checked and accepted
    prefill_s: float = 0.0  # seconds spent on prompts
    decode_s: float = 0.0  # seconds spent on streams, each weighted by how nearly the streams filled the worker
    receive_s: float = 0.0  # seconds during which pages were being copied from other workers


class Ready(Struct, tag=True, kw_only=True):
    """Tells the gateway that a worker can take requests, and describes the worker."""

    id: str
    role: Role
    pid: int
    identity: Identity
    context: _Size
    pages: _Size
    page_size: _Size
    step_tokens: _Size
    device: str
    kernels: str
    backends: dict[str, str] = {}  # the leader's backend for each operation
    started_s: dict[str, float] = {}  # the time that each phase of start-up took
    lossless: bool = False
    weight_bytes: int = 0  # on all ranks
    layout: Layout = Layout()
    other_pids: list[int] = []  # the process ids of ranks 1 and up, each valid on that rank's machine
    peer: Peer | None = None
    # The scope of each tier below the device, by the tier's name. Workers that share a tier give it the same scope.
    tiers: dict[str, str] = {}
    auto_role: bool = False  # a gateway may change the role
    gateways: int = 1  # how many gateways the worker has been told to join
    groups: CacheGroups | None = None  # None if every layer caches every token
    vision: str = ""  # the fingerprint of its `Vision`, if it reads images
    # Each data-parallel replica is a worker of its own to a gateway. They name the first, with which they all fail.
    first_replica: str = ""
    replica_addresses: list[tuple[str, int]] = []  # where the others wait for the gateway that started the first

    def describe_start(self) -> str:
        phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.started_s.items() if seconds >= 0.05)
        return f"Started {self.id} in {sum(self.started_s.values()):.1f} s: {phases}"

    def describe_backends(self) -> str:
        uses = []
        for backend in dict.fromkeys(self.backends.values()):
            operations = [operation for operation, used in self.backends.items() if used == backend]
            uses.append(f"{backend} for {', '.join(operations)}")
        return f"Backends of {self.id}: {'; '.join(uses)}"


class Welcome(Struct, tag=True):
    """The gateway's answer to `Ready`."""


class Failed(Struct, tag=True):
    """The worker could not start, or may not join, for a reason that the user can fix."""

    message: str


class Changes(Struct, array_like=True):
    """The short keys of the pages that have entered a cache, and of the pages that have left it."""

    stored: list[int] = []
    evicted: list[int] = []


class Report(Struct, tag=True, omit_defaults=True):
    """Tells the gateway what has changed. A report with nothing new shows that the engine's loop is still running."""

    load: WorkerLoad
    events: list[Event] = []
    changes: dict[str, Changes] = {}  # for the device and each tier
    identity: Identity | None = None
    draining: bool = False
    role: Role | None = None  # only from a worker whose role is automatic


ToWorker = Start | Welcome | Failed | Submit | Abort | ExpectReturn | SetRole | Note
ToGateway = Ready | Failed | Report | Note

decode_to_worker = msgspec.msgpack.Decoder(ToWorker).decode
decode_to_gateway = msgspec.msgpack.Decoder(ToGateway).decode
