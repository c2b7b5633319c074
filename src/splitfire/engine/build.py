"""Puts an engine together: load its weights, give it a scheduler, and warm it up."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from splitfire.checkpoint.files import weight_files
from splitfire.engine.grammar import Grammars
from splitfire.engine.host import machine_id
from splitfire.engine.loop import Engine
from splitfire.engine.memory import Tuning
from splitfire.engine.runner import Runner
from splitfire.errors import SplitfireError
from splitfire.kernels.reference import Kernels
from splitfire.kv.pages import WorkerPages
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.protocol.request import Request
from splitfire.scheduler.drafter import Draft, Drafter
from splitfire.scheduler.scheduler import Capacity, Scheduler
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import UNGUESSED, Row
from splitfire.speculate.cost import CPU_PRIOR, GPU_PRIOR, StepCost
from splitfire.speculate.eagle import Eagle
from splitfire.speculate.forced import Forced
from splitfire.speculate.speculator import Speculator
from splitfire.speculate.suffix import Suffix
from splitfire.weights.loader import load_weights

_MOST_DRAFTS = 15
_CPU_STEP_WORK = 2e11  # weight bytes times tokens: a few seconds, however large the model


def default_tuning(whole: Decoder, options: WorkerOptions) -> Tuning:
    # A longer row would be a long tile, which no graph holds.
    drafts = min(_MOST_DRAFTS, max(1, whole.tile_tokens[1] - 1)) if options.speculate else 0
    if whole.kernels.device.type == "cuda":
        return Tuning(slots=256, step_tokens=options.step_tokens or 8192, depth=2, drafts=drafts)
    # The host's cores are the device, so there is nothing to overlap with.
    tokens = int(_CPU_STEP_WORK / sum(weight.nbytes for weight in whole.weights))
    return Tuning(slots=64, step_tokens=options.step_tokens or min(max(tokens, 96), 576), depth=1, drafts=drafts)


def load_model(model: Decoder, folder: Path, *, quiet: bool) -> None:
    if model.head:  # first, since it is the quicker to show that it does not fit
        model.head.load(quiet=quiet)
    load_weights(model.weights, weight_files(folder), quiet=quiet)


def build_engine(model: Decoder, start: Start, capacity: Capacity, depth: int) -> Engine:
    """On a single rank."""
    load_model(model, Path(start.folder), quiet=start.seat.share[0] > 0)  # one bar for a machine
    runner = Runner(model, capacity, start.vocab_size)
    return engine_around(runner, WorkerPages(runner.memory, machine_id()), start, capacity, depth)


def engine_around(runner: Runner, pages: WorkerPages, start: Start, capacity: Capacity, depth: int) -> Engine:
    grammars, drafter = Grammars(Path(start.folder), start.eos_ids, start.vocab_size), None
    if capacity.drafts:
        cost = StepCost(GPU_PRIOR if pages.on_gpu else CPU_PRIOR)
        head = Eagle() if runner.drafting else None
        drafter = Speculator([Forced(grammars.matchers), Suffix()], head, grammars.matchers, cost)
    return Engine(Scheduler(capacity, b"", drafter), runner, pages, grammars, depth)


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SplitfireError("the GPU ran out of memory while loading: lower --kv-memory") from None


def reserve_step(kernels: Kernels, size: int) -> None:
    """One segment for every step to cut up, or ever larger ones would pile up."""
    if kernels.device.type == "cuda":
        torch.empty(size, dtype=torch.uint8, device=kernels.device)


def warm_up(runner: Runner, capacity: Capacity, long_tile_tokens: int) -> None:
    """Run a long tile and a short one, which between them reach every kernel, so that none compiles later."""
    # Its own, so that nothing is cached or counted.
    scheduler = Scheduler(replace(capacity, stages=1), b"", _OneGuess() if runner.drafting else None)
    length = max(1, min(long_tile_tokens + 1, capacity.context - 3))
    scheduler.add(Request("warm-up", [0] * length, min(2 + bool(runner.drafting), capacity.context - length)))
    while step := scheduler.plan():
        scheduler.commit(step, runner.sample(runner.forward(runner.begin(step, eager=True))).outcomes())


class _OneGuess(Drafter):
    def propose(self, sequences: list[Sequence], rows: list[Row], limits: list[int], budget: int) -> list[Draft]:
        return [Draft([UNGUESSED][:limit], [Eagle.name][:limit]) for limit in limits]
