"""Puts an engine together: plan its memory, load its weights, and warm it up."""

from pathlib import Path

import numpy as np

from splitfire.checkpoint.files import weight_files
from splitfire.engine.grammar import Grammars
from splitfire.engine.loop import Engine
from splitfire.engine.memory import MemoryPlan, Tuning
from splitfire.engine.runner import Runner
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import Start
from splitfire.protocol.request import Request
from splitfire.scheduler.scheduler import Capacity, Scheduler
from splitfire.speculate.cost import CPU_PRIOR, GPU_PRIOR, StepCost
from splitfire.speculate.eagle import Eagle
from splitfire.speculate.forced import Forced
from splitfire.speculate.speculator import Speculator
from splitfire.speculate.suffix import Suffix
from splitfire.weights.loader import load_weights

_MOST_DRAFTS = 15
_CPU_STEP_WORK = 2e11  # weight bytes times tokens: a few seconds, however large the model


def default_tuning(model: Decoder, *, speculate: bool) -> Tuning:
    # A longer row would be a long tile, which no graph holds.
    drafts = min(_MOST_DRAFTS, max(1, model.tile_tokens[1] - 1)) if speculate else 0
    if model.kernels.device.type == "cuda":
        return Tuning(slots=256, step_tokens=8192, depth=2, drafts=drafts)
    # The host's cores are the device, so there is nothing to overlap with.
    tokens = int(_CPU_STEP_WORK / sum(weight.nbytes for weight in model.weights))
    return Tuning(slots=64, step_tokens=min(max(tokens, 96), 576), depth=1, drafts=drafts)


def build_engine(model: Decoder, start: Start, plan: MemoryPlan, depth: int, space: bytes) -> Engine:
    folder = Path(start.folder)
    if model.head:  # first, since it is the quicker to show that it does not fit
        model.head.load()
    load_weights(model.weights, weight_files(folder), quiet=start.seat.share[0] > 0)  # one bar for a machine
    runner = Runner(model, plan.capacity, start.vocab_size)
    grammars = Grammars(folder, start.eos_ids, start.vocab_size)
    drafter = None
    if plan.capacity.drafts:
        cost = StepCost(GPU_PRIOR if model.kernels.device.type == "cuda" else CPU_PRIOR)
        head = Eagle() if model.head else None
        drafter = Speculator([Forced(grammars.matchers), Suffix()], head, grammars.matchers, cost)
    return Engine(Scheduler(plan.capacity, space, drafter), runner, grammars, depth)


def warm_up(runner: Runner, capacity: Capacity, long_tile_tokens: int) -> None:
    """Run a long tile and a short one, which between them reach every kernel, so that none compiles later."""
    scheduler = Scheduler(capacity, b"")  # its own, so that nothing is cached or counted
    length = max(1, min(long_tile_tokens + 1, capacity.context - 3))
    scheduler.add(Request("warm-up", [0] * length, min(2, capacity.context - length)))
    while step := scheduler.plan():
        forward = runner.forward(step, eager=True)
        scheduler.commit(step, runner.sample(forward).outcomes())
        if runner.drafting and step.admissions and length + 2 <= capacity.context:
            runner.drafting.guess(forward.slots, np.ones_like(forward.slots), eager=True)
