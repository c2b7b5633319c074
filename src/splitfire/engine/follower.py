"""A rank other than the leader: it carries out orders."""

import gc
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from splitfire.checkpoint.hub import locate_copy
from splitfire.checkpoint.identity import draft_fingerprint, fingerprint
from splitfire.engine.blueprint import Blueprint
from splitfire.engine.build import load_model, reserve_step, within_memory
from splitfire.engine.host import machine_id, settle
from splitfire.engine.memory import step_bytes
from splitfire.engine.orders import Begin, Build, CatchUp, Order, Pass, RunForward, Sample, Settle
from splitfire.engine.runner import Begun, Runner
from splitfire.engine.sampler import Masks
from splitfire.engine.stage import Stage
from splitfire.kv.shard import Shard
from splitfire.parallel.groups import Rendezvous, connect, prepare_nccl
from splitfire.protocol.ranks import Built, Holds, Placed, ToLeader
from splitfire.protocol.request import Request
from splitfire.sockets import is_loopback


class Follower:
    """`host` is its own address."""

    def __init__(self, rank: int, host: str, rendezvous: Rendezvous, tell: Callable[[ToLeader], None]) -> None:
        self._rank, self._host = rank, host
        self._rendezvous = rendezvous
        self._tell = tell
        self._requests: dict[int, Request] = {}
        self._begun: deque[Begun] = deque()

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
            case Settle():
                self._tell(self._settle(order))
            case Build():
                with within_memory():
                    self._build(order)
                self._tell(Built())

    def _settle(self, order: Settle) -> Placed:
        start, draft = order.start, order.start.options.draft
        options = replace(start.options, draft=draft and str(locate_copy(Path(draft))))
        self._start = start = replace(start, folder=str(locate_copy(Path(start.folder))), options=options)
        if machine_id() != order.leaders_machine:
            threading.Thread(target=self._identify, name="identify", daemon=True).start()
        prepare_nccl(self._host, self._rank, order.place.crowded)
        self._kernels, placed = settle(start, order.place)
        return placed

    def _identify(self) -> None:
        draft = self._start.options.draft
        self._tell(Holds((fingerprint(Path(self._start.folder)), draft_fingerprint(Path(draft)) if draft else "")))

    def _build(self, order: Build) -> None:
        kernels, stage = self._kernels, order.layout.stage_of(self._rank)
        kernels.graph_sizes = order.graph_sizes
        mesh, ring = connect(self._rendezvous, order.name, order.layout, self._rank, kernels.device, self._host)
        model = Blueprint.read(self._start, kernels).build(mesh, range(*order.cuts[stage : stage + 2]))
        load_model(model, Path(self._start.folder), quiet=True)
        self._begun.clear()
        if ring and not model.is_last:
            self._stage = Stage(model, order.capacity, ring)
            memory = self._stage.memory
        else:
            self._runner = Runner(model, order.capacity, self._start.vocab_size, ring)
            memory = self._runner.memory
        reserve_step(kernels, step_bytes(model, order.capacity))
        self.shard = Shard(memory, machine_id(), None if is_loopback(self._host) else self._host)
        gc.freeze()
