"""The leader's runner, which has its replica's other ranks do their part of each call."""

from splitfire.engine.ranks.commands import BeginStep, CatchUp, RunForward, RunSampling
from splitfire.engine.runner.runner import ForwardedStep, LaunchedStep, PreparedStep, Runner
from splitfire.engine.runner.sampler import Masks
from splitfire.engine.runner.stage_step import StageStep
from splitfire.models.decoder import Decoder
from splitfire.parallel.followers import Followers, send_to_all
from splitfire.parallel.groups import PipelineLinks
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import Step


class LeaderRunner(Runner):
    """A replica's leader is its first rank in the last stage. Its other ranks there repeat each of the calls."""

    def __init__(
        self, model: Decoder, capacity: Capacity, vocab_size: int, pipeline: PipelineLinks | None, followers: Followers
    ) -> None:
        super().__init__(model, capacity, vocab_size, pipeline)
        self.followers = followers
        self._same_stage = followers.channels[: model.mesh.size - 1]
        self._earlier_stages = followers.channels[model.mesh.size - 1 :][::-1]

    def begin(self, step: Step, *, eager: bool = False) -> PreparedStep:
        if self._earlier_stages:
            send_to_all(StageStep.of(step, eager), self._earlier_stages)
        if self._same_stage:
            send_to_all(BeginStep.of(step, eager), self._same_stage)
        return super().begin(step, eager=eager)

    def forward(self, prepared: PreparedStep) -> ForwardedStep:
        send_to_all(RunForward(), self._same_stage)
        return super().forward(prepared)

    def sample(self, forward: ForwardedStep, masks: Masks | None = None) -> LaunchedStep:
        send_to_all(RunSampling(), self._same_stage)
        return super().sample(forward, masks)

    def catch_up(self) -> None:
        send_to_all(CatchUp(), self._same_stage)
        super().catch_up()
