"""A rank other than the leader, which executes the leader's commands."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from splitfire.checkpoint.hub import locate_copy
from splitfire.engine.ranks.commands import (
    Allocate,
    BeginStep,
    CatchUp,
    Command,
    InitDevice,
    Lead,
    LoadWeights,
    RunForward,
    RunSampling,
    WarmUp,
)
from splitfire.engine.ranks.leader import LeaderRunner
from splitfire.engine.ranks.loading import load_rank
from splitfire.engine.ranks.lockstep import Lockstep, join_replicas
from splitfire.engine.runner.runner import PreparedStep, Runner
from splitfire.engine.runner.stage import StageRunner
from splitfire.engine.runner.stage_step import StageStep
from splitfire.engine.runner.warmup import Rank
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.digests import Digests
from splitfire.engine.setup.kv_sizing import allocate_and_capture, warm_up_and_measure
from splitfire.engine.setup.loading import within_memory
from splitfire.engine.setup.machine import init_device, machine_id
from splitfire.gc_freeze import freeze_gc
from splitfire.kv.shard import Shard
from splitfire.parallel.followers import Followers
from splitfire.parallel.groups import Rendezvous, prepare_nccl
from splitfire.protocol.messages import Start
from splitfire.protocol.ranks import Allocated, DeviceReady, Loaded, RankArgs, ToLeader, Warmed
from splitfire.protocol.request import Request
from splitfire.protocol.wire import Channel
from splitfire.sockets import is_loopback


@dataclass(frozen=True)
class Replica:
    """What a rank needs to build an engine for the data-parallel replica that it leads."""

    command: Lead
    start: Start  # with the folders of this rank's machine
    runner: LeaderRunner
    lockstep: Lockstep
    host: str  # this rank's address
    tell: Callable[[ToLeader], None]


class Follower:
    """`host` is this rank's own address, and `tell` sends a reply to the leader.

    `callers` is as for `join_replicas`, and `lead` serves with a replica.
    """

    def __init__(
        self,
        rank_args: RankArgs,
        host: str,
        rendezvous: Rendezvous,
        tell: Callable[[ToLeader], None],
        callers: Iterable[tuple[int, Channel]],
        lead: Callable[[Replica], None],
    ) -> None:
        self._rank = rank_args.rank
        self._secret = rank_args.secret
        self._callers = callers
        self._lead = lead
        self._host = host
        self._rendezvous = rendezvous
        self._tell = tell
        self._requests: dict[int, Request] = {}
        self._prepared: deque[PreparedStep] = deque()

    def execute(self, command: Command) -> None:
        match command:
            case StageStep():
                self._stage.run(command)
            case BeginStep():
                self._prepared.append(self._runner.begin(command.step(self._requests), eager=command.eager))
            case RunForward():
                self._forward = self._runner.forward(self._prepared.popleft())
            case RunSampling():
                self._runner.sample(self._forward)
                del self._forward
            case CatchUp():
                self._runner.catch_up()
            case InitDevice():
                self._tell(self._init_device(command))
            case LoadWeights():
                self._tell(self._load(command))
            case WarmUp():
                self._tell(self._warm_up(command))
            case Allocate(pages):
                self._allocate(pages)
                self._tell(Allocated())
            case Lead():
                self._lead(self._join_replicas(command))

    def _init_device(self, command: InitDevice) -> DeviceReady:
        start = command.start
        draft = start.options.draft
        options = replace(start.options, draft=draft and str(locate_copy(Path(draft))))
        start = replace(start, folder=str(locate_copy(Path(start.folder))), options=options)
        self._start = start
        # A rank on another machine has its own copy of the weights, which the leader compares by its digest.
        self._digests = Digests.of(start) if machine_id() != command.leaders_machine else None
        prepare_nccl(self._host, self._rank, command.place.crowded)
        self._kernels, ready = init_device(start, command.place)
        return ready

    @within_memory()
    def _load(self, command: LoadWeights) -> Loaded:
        self._layout = command.layout
        self._kernels.graph_sizes = command.graph_sizes
        self._kernels.mixed_sizes = command.mixed_sizes
        blueprint = Blueprint.read(
            self._start, self._kernels, lossless=command.lossless, mtp=command.mtp, images=command.images
        )
        self._model, self._pipeline, loaded = load_rank(
            blueprint, command, self._rank, self._rendezvous, self._host, self._start, quiet=True
        )
        return replace(loaded, digests=self._digests and self._digests.of_weights())

    @within_memory()
    def _warm_up(self, command: WarmUp) -> Warmed:
        self._prepared.clear()
        self._addresses = command.addresses
        leader, *others = self._layout.ranks_of(self._layout.replica_of(self._rank))
        self._part: Rank
        if self._pipeline and not self._model.is_last:
            self._stage = StageRunner(self._model, command.capacity, self._pipeline)
            self._part = self._stage
        elif self._rank == leader:
            followers = Followers.dial([command.addresses[rank] for rank in others], self._secret)
            self._part = LeaderRunner(self._model, command.capacity, self._start.vocab_size, self._pipeline, followers)
        else:
            self._runner = Runner(self._model, command.capacity, self._start.vocab_size, self._pipeline)
            self._part = self._runner
        self._headroom = warm_up_and_measure(self._part, command.capacity, self._model, alone=command.alone)
        return Warmed(self._headroom.kv)

    @within_memory()
    def _allocate(self, pages: int) -> None:
        allocate_and_capture(self._part, pages, self._model, self._headroom)
        self.shard = Shard(self._part.memory, machine_id(), None if is_loopback(self._host) else self._host)
        freeze_gc()

    def _join_replicas(self, command: Lead) -> Replica:
        assert isinstance(self._part, LeaderRunner)
        leaders = [self._addresses[rank] for rank in self._layout.leaders]
        lockstep = join_replicas(self._layout.replica_of(self._rank), leaders, self._secret, self._callers)
        return Replica(command, self._start, self._part, lockstep, self._host, self._tell)
