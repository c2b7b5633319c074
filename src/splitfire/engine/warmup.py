"""Runs a few steps at start-up, so that no request waits for a kernel."""

from dataclasses import replace

from splitfire.engine.runner import Runner
from splitfire.models.decoder import Decoder
from splitfire.protocol.request import Request
from splitfire.scheduler.drafter import Draft, Drafter
from splitfire.scheduler.scheduler import Capacity, Scheduler
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import UNGUESSED, Row, Shared
from splitfire.speculate.eagle import Eagle


def warm_up(runner: Runner, capacity: Capacity, model: Decoder) -> None:
    """No kernel compiles or loads after this."""
    if model.kernels.compiles:
        with runner.compiling():
            reach_every_kernel(runner, capacity, model.tile_tokens[1])
    reach_every_kernel(runner, capacity, model.tile_tokens[1])


def reach_every_kernel(runner: Runner, capacity: Capacity, long_tile_tokens: int) -> None:
    """With a long tile and a short one."""
    # Its own, so that nothing is cached or counted.
    scheduler = Scheduler(replace(capacity, stages=1), b"", _OneGuess() if runner.drafting else None)
    length = max(1, min(long_tile_tokens + 1, capacity.context - 3))
    scheduler.add(Request("warm-up", [0] * length, min(2 + bool(runner.drafting), capacity.context - length)))
    while step := scheduler.plan():
        step.shared = [Shared([0], 0)] if capacity.least_shared and step.rows[0].width <= long_tile_tokens else []
        scheduler.commit(step, runner.sample(runner.forward(runner.begin(step, eager=True))).outcomes())


class _OneGuess(Drafter):
    def propose(self, sequences: list[Sequence], rows: list[Row], limits: list[int], budget: int) -> list[Draft]:
        return [Draft([UNGUESSED][:limit], [Eagle.name][:limit]) for limit in limits]
