"""A rank other than the leader: it carries out orders."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from splitfire.checkpoint.hub import locate_copy
from splitfire.collector import calm_collector
from splitfire.engine.blueprint import Blueprint
from splitfire.engine.host import machine_id, settle
from splitfire.engine.identify import Digests
from splitfire.engine.loading import load_rank, reserve_step, within_memory
from splitfire.engine.memory import step_bytes
from splitfire.engine.orders import Allocate, Begin, CatchUp, Compile, Load, Order, Pass, RunForward, Sample, Settle
from splitfire.engine.runner import Begun, Runner
from splitfire.engine.sampler import Masks
from splitfire.engine.stage import Stage
from splitfire.kv.shard import Shard
from splitfire.parallel.groups import Rendezvous, prepare_nccl
from splitfire.protocol.ranks import Allocated, Loaded, Placed, ToLeader
from splitfire.protocol.request import Request
from splitfire.scheduler.scheduler import Capacity
from splitfire.sockets import is_loopback


class Follower:
    """`host` is its own address."""

    def __init__(self, rank: int, host: str, rendezvous: Rendezvous, tell: Callable[[ToLeader], None]) -> None:
        self._rank, self._host = rank, host
        self._rendezvous = rendezvous
        self._tell = tell
        self._requests: dict[int, Request] = {}
        self._begun: deque[Begun] = deque()
        self._compiling = ExitStack()

    def obey(self, order: Order) -> None:
        match order:
            case Pass():
                self._stage.run(order)
            case Begin():
                self._begun.append(self._runner.begin(order.step(self._requests), eager=order.eager))
            case RunForward():
                self._forward = self._runner.forward(self._begun.popleft())
            case Sample(masked, bits):
                words = np.frombuffer(bytearray(bits), np.int32)
                self._runner.sample(self._forward, Masks(masked, words.reshape(len(masked), -1)) if masked else None)
                del self._forward
            case CatchUp():
                self._runner.catch_up()
            case Compile(on=True):
                self._compiling.enter_context(self._kernels.compiling())
            case Compile():
                self._compiling.close()
            case Settle():
                self._tell(self._settle(order))
            case Load():
                self._tell(self._load(order))
            case Allocate(capacity):
                self._allocate(capacity)
                self._tell(Allocated())

    def _settle(self, order: Settle) -> Placed:
        start, draft = order.start, order.start.options.draft
        options = replace(start.options, draft=draft and str(locate_copy(Path(draft))))
        self._start = start = replace(start, folder=str(locate_copy(Path(start.folder))), options=options)
        self._digests = Digests.of(start) if machine_id() != order.leaders_machine else None
        prepare_nccl(self._host, self._rank, order.place.crowded)
        self._kernels, placed = settle(start, order.place)
        return placed

    @within_memory()
    def _load(self, order: Load) -> Loaded:
        self._kernels.graph_sizes, self._kernels.mixed_sizes = order.graph_sizes, order.mixed_sizes
        blueprint = Blueprint.read(self._start, self._kernels, lossless=order.lossless)
        self._model, self._ring, loaded = load_rank(
            blueprint, order, self._rank, self._rendezvous, self._host, Path(self._start.folder), quiet=True
        )
        return replace(loaded, digests=self._digests and self._digests.of_weights())

    @within_memory()
    def _allocate(self, capacity: Capacity) -> None:
        self._begun.clear()
        if self._ring and not self._model.is_last:
            self._stage = Stage(self._model, capacity, self._ring)
            memory = self._stage.memory
        else:
            self._runner = Runner(self._model, capacity, self._start.vocab_size, self._ring)
            memory = self._runner.memory
        reserve_step(self._kernels, step_bytes(self._model, capacity))
        self.shard = Shard(memory, machine_id(), None if is_loopback(self._host) else self._host)
        calm_collector()
