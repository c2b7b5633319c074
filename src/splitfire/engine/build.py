"""Puts an engine together: plan its memory, load its weights, and warm it up."""

from pathlib import Path

from splitfire.engine.grammar import Grammars
from splitfire.engine.loop import Engine
from splitfire.engine.memory import MemoryPlan, Tuning
from splitfire.engine.runner import Runner
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import Start
from splitfire.protocol.request import Request
from splitfire.scheduler.scheduler import Capacity, Drafter, Scheduler
from splitfire.weights.loader import load_weights

_CPU_STEP_WORK = 2e11  # weight bytes times tokens: a few seconds, however large the model


def default_tuning(model: Decoder) -> Tuning:
    if model.kernels.device.type == "cuda":
        return Tuning(slots=256, step_tokens=8192, depth=2)
    # The host's cores are the device, so there is nothing to overlap with.
    tokens = int(_CPU_STEP_WORK / sum(weight.nbytes for weight in model.weights))
    return Tuning(slots=64, step_tokens=min(max(tokens, 96), 576), depth=1)


def build_engine(
    model: Decoder, start: Start, plan: MemoryPlan, depth: int, space: bytes, drafter: Drafter | None = None
) -> Engine:
    folder = Path(start.folder)
    load_weights(model.weights, folder)
    runner = Runner(model, plan.capacity, start.vocab_size)
    grammars = Grammars(folder, start.eos_ids, start.vocab_size)
    return Engine(Scheduler(plan.capacity, space, drafter), runner, grammars, depth)


def warm_up(runner: Runner, capacity: Capacity, long_tile_tokens: int) -> None:
    """Run a long tile and a short one, which between them reach every kernel, so that none compiles later."""
    scheduler = Scheduler(capacity, b"")  # its own, so that nothing is cached or counted
    length = min(long_tile_tokens + 1, capacity.context - 2)
    scheduler.add(Request("warm-up", [0] * max(length, 1), 2 if length > 0 else 1))
    while step := scheduler.plan():
        scheduler.commit(step, runner.sample(runner.forward(step, eager=True)).outcomes())
