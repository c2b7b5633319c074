"""Puts an engine together: load its weights, give it a scheduler, and warm it up."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch._C._distributed_c10d import Store

from splitfire.checkpoint.files import weight_files
from splitfire.engine.blueprint import Blueprint
from splitfire.engine.grammar import Grammars
from splitfire.engine.host import free_bytes, machine_id
from splitfire.engine.loop import Engine
from splitfire.engine.memory import NCCL_RESERVE, Tuning
from splitfire.engine.orders import Load
from splitfire.engine.runner import Runner
from splitfire.errors import SplitfireError, first_line
from splitfire.kernels.reference import Kernels
from splitfire.kv.pages import WorkerPages
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import Ring, connect, try_links
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.protocol.ranks import Loaded
from splitfire.protocol.request import Request
from splitfire.scheduler.drafter import Draft, Drafter
from splitfire.scheduler.scheduler import Capacity, Scheduler
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import UNGUESSED, Row, Shared
from splitfire.speculate.cost import CPU_PRIOR, GPU_PRIOR, StepCost
from splitfire.speculate.eagle import Eagle
from splitfire.speculate.forced import Forced
from splitfire.speculate.speculator import Speculator
from splitfire.speculate.suffix import Suffix
from splitfire.weights.loader import load_weights
from splitfire.weights.lossless import Lossless
from splitfire.weights.quantized import Quantized

_MOST_DRAFTS = 15
_CPU_STEP_WORK = 2e11  # weight bytes times tokens: a few seconds, however large the model


def default_tuning(whole: Decoder, options: WorkerOptions) -> Tuning:
    # A longer row would be a long tile, which few graphs hold.
    drafts = min(_MOST_DRAFTS, max(1, whole.tile_tokens[1] - 1)) if options.speculate else 0
    paced = not options.step_tokens  # an operator who names a size gets that
    if whole.kernels.device.type == "cuda":
        return Tuning(slots=256, step_tokens=options.step_tokens or 8192, depth=2, drafts=drafts, paced=paced)
    # The host's cores are the device, so there is nothing to overlap with.
    tokens = int(_CPU_STEP_WORK / sum(weight.nbytes for weight in whole.weights))
    return Tuning(
        slots=64, step_tokens=options.step_tokens or min(max(tokens, 96), 576), depth=1, drafts=drafts, paced=paced
    )


def load_model(model: Decoder, folder: Path, *, quiet: bool) -> Loaded:
    planned = model.weight_bytes
    if model.head:  # first, since it is the quicker to show that it does not fit
        model.head.load(quiet=quiet)
    load_weights(model.weights, weight_files(folder), model.kernels.device, quiet=quiet)
    holes = 0
    if model.kernels.device.type == "cuda":
        torch.cuda.empty_cache()  # what they passed through, except where weights have since been put into it
        holes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    lossless = [one for one in model.all_weights if isinstance(one, Lossless)]
    squeezed = sum(one.nbytes for one in lossless), sum(one.dense_bytes for one in lossless)
    quantized = sum(one.nbytes for one in model.all_weights if isinstance(one, Quantized))
    return Loaded(model.weight_bytes, squeezed, quantized, model.weight_bytes - planned + holes)


def load_rank(
    blueprint: Blueprint, order: Load, rank: int, store: Store, host: str, folder: Path, *, quiet: bool
) -> tuple[Decoder, Ring | None, Loaded]:
    """One of several. `host` is its address."""
    device, layout, stage = blueprint.kernels.device, order.layout, order.layout.stage_of(rank)
    before = free_bytes(device)
    try:
        mesh, ring = connect(store, order.name, layout, rank, device, host)
        try_links(mesh, ring, stage == layout.pp - 1, device)
    except RuntimeError as error:
        raise SplitfireError(f"the ranks cannot reach each other: {first_line(error)}") from None
    for_links = max(0, before - free_bytes(device) - NCCL_RESERVE) if order.alone else 0
    model = blueprint.build(mesh, range(*order.cuts[stage : stage + 2]))
    loaded = load_model(model, folder, quiet=quiet)
    loaded.unplanned += for_links
    return model, ring, loaded


def build_engine(model: Decoder, start: Start, capacity: Capacity, depth: int) -> Engine:
    """For a caller that has made a whole model, and planned its memory."""
    load_model(model, Path(start.folder), quiet=False)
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
