"""The leader's runner, which has every other rank do its part of each call."""

import contextlib
from collections.abc import Iterator

from splitfire.engine.orders import Begin, CatchUp, Compile, Pass, RunForward, Sample
from splitfire.engine.runner import Begun, Forward, Launched, Runner
from splitfire.engine.sampler import Masks
from splitfire.models.decoder import Decoder
from splitfire.parallel.crew import Crew
from splitfire.parallel.groups import Ring
from splitfire.scheduler.scheduler import Capacity
from splitfire.scheduler.step import Step


class LeadRunner(Runner):
    """The ranks of its own stage repeat its calls, sampling included. Noise depends only on seed and position, so
    they all come to the same tokens without sending any.
    """

    def __init__(self, model: Decoder, capacity: Capacity, vocab_size: int, ring: Ring | None, crew: Crew) -> None:
        super().__init__(model, capacity, vocab_size, ring)
        self._crew = crew
        self._beside, self._before = range(1, model.mesh.size), range(model.mesh.size, len(crew.places))[::-1]

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self._crew.order(Compile(True))
        with super().compiling():
            yield
            self._crew.order(Compile(False))

    def begin(self, step: Step, *, eager: bool = False) -> Begun:
        if self._before:
            slots, widths = [row.slot for row in step.rows], [row.width for row in step.rows]
            self._crew.order(Pass(slots, widths, step.new_pages, step.shared, eager), self._before)
        if self._beside:
            self._crew.order(Begin.of(step, eager), self._beside)
        return super().begin(step, eager=eager)

    def forward(self, begun: Begun) -> Forward:
        self._crew.order(RunForward(), self._beside)
        return super().forward(begun)

    def sample(self, forward: Forward, masks: Masks | None = None) -> Launched:
        if self._beside:
            self._crew.order(Sample(masks.rows, masks.bits.tobytes()) if masks else Sample([], b""), self._beside)
        return super().sample(forward, masks)

    def catch_up(self) -> None:
        self._crew.order(CatchUp(), self._beside)
        super().catch_up()
