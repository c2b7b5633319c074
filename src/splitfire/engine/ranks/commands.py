"""The commands that a leader sends to its worker's other ranks. They execute them in order, and decide nothing."""

from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from splitfire.engine.runner.stage_step import StageStep
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start
from splitfire.protocol.ranks import RankPlacement
from splitfire.protocol.request import Request
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import Admission, Fold, NewBlock, Row, RowImages, SharedPrefix, Step, StepSize


class InitDevice(Struct, tag=True):
    """Take a device. The answer is `DeviceReady`."""

    start: Start
    place: RankPlacement
    leaders_machine: str


class LoadWeights(Struct, tag=True):
    """Join the process groups of that name, and load the rank's layers. The answer is `Loaded`."""

    name: str
    layout: Layout
    cuts: list[int]  # each stage's first layer, and the end
    lossless: bool
    mtp: bool
    images: bool
    graph_sizes: tuple[int, ...]  # the leader's, since all ranks must pad a batch alike
    mixed_sizes: tuple[int, ...]
    alone: bool  # every rank has a GPU to itself, so what leaves its free memory is its own


class WarmUp(Struct, tag=True):
    """Make the slots, and run every path without KV memory. The answer is `Warmed`."""

    capacity: Capacity
    alone: bool  # as in `LoadWeights`
    addresses: list[tuple[str, int]]  # of every rank, so that the leader of a replica can reach the others


class Allocate(Struct, tag=True):
    """Make the pages, and capture the graphs. The answer is `Allocated`."""

    pages: int


class Lead(Struct, tag=True):
    """Build an engine for the replica that this rank leads, and serve gateways with it. The answer is `Serving`."""

    capacity: Capacity
    depth: int
    worker: msgspec.Raw  # the replica's description as a worker, which the engine does not look into


class BeginStep(Struct, tag=True):
    """Call `Runner.begin`, on a rank of the leader's stage. The next three commands are the runner's other calls."""

    rows: list[tuple[int, int, int, bool, int, int, list[int], Fold | None]]  # admissions bring the requests
    admissions: list[Admission]
    new_pages: list[tuple[int, int, int]]
    shared: list[SharedPrefix]
    eager: bool
    new_blocks: list[NewBlock]
    replicas: list[StepSize]
    images: list[RowImages | None]  # of each row

    @classmethod
    def of(cls, step: Step, eager: bool) -> Self:
        rows = [
            (row.slot, row.start, row.count, row.samples, row.scores.start, row.scores.stop, row.drafts, row.fold)
            for row in step.rows
        ]
        admissions = []
        for admission in step.admissions:
            # Only the leader needs these fields.
            request = replace(admission.request, grammar=None, rules=None, generated=[], images=[])
            admissions.append(Admission(admission.slot, request, admission.tokens, admission.computed))
        images = [row.images for row in step.rows]
        return cls(rows, admissions, step.new_pages, step.shared, eager, step.new_blocks, step.replicas, images)

    def step(self, requests: dict[int, Request]) -> Step:
        """Rebuild the step. `requests` keeps each slot's request from one step to the next, and is updated here."""
        requests.update((admission.slot, admission.request) for admission in self.admissions)
        rows = [
            Row(requests[slot], slot, start, count, samples, range(first, end), drafts, fold=fold, images=images)
            for (slot, start, count, samples, first, end, drafts, fold), images in zip(
                self.rows, self.images, strict=True
            )
        ]
        return Step(rows, self.admissions, self.new_pages, self.shared, self.new_blocks, self.replicas)


class RunForward(Struct, tag=True):
    pass


class RunSampling(Struct, tag=True):
    """Only the leader draws tokens, so the other ranks need no grammar masks."""


class CatchUp(Struct, tag=True):
    pass


Command = (
    InitDevice | LoadWeights | WarmUp | Allocate | Lead | StageStep | BeginStep | RunForward | RunSampling | CatchUp
)

decode_command = msgspec.msgpack.Decoder(Command).decode
