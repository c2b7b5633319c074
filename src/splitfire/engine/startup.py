"""A worker's way from the operator's options to a warm engine."""

import gc
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from splitfire.engine.blueprint import Blueprint
from splitfire.engine.build import (
    build_engine,
    default_tuning,
    engine_around,
    load_model,
    reserve_step,
    warm_up,
    within_memory,
)
from splitfire.engine.host import machine_id, settle
from splitfire.engine.identify import Digests
from splitfire.engine.lead import LeadRunner
from splitfire.engine.loop import Engine
from splitfire.engine.memory import plan_memory
from splitfire.engine.orders import Build, Settle
from splitfire.engine.placing import place_worker
from splitfire.errors import SplitfireError
from splitfire.kv.pages import WorkerPages
from splitfire.models.decoder import Decoder
from splitfire.parallel.crew import Crew
from splitfire.parallel.groups import connect, prepare_nccl
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Identity, Ready, Start
from splitfire.protocol.ranks import Built, Placed
from splitfire.scheduler.scheduler import Capacity

log = logging.getLogger(__name__)


def start_engine(start: Start, digests: Digests, lost: Callable[[str], None]) -> tuple[Engine, Ready, Crew | None]:
    """`lost` is told, from any thread and at any time, that another rank has gone."""
    options, seat, (layout, launcher) = start.options, start.seat, place_worker(start)
    crew = Crew(launcher, lost, digests.of_weights) if layout.ranks > 1 else None
    if crew:
        order_to_settle(crew, start)
    kernels, own = settle(start, launcher.places[0])
    blueprint = Blueprint.read(start, kernels)
    stages, tuning = blueprint.stages(layout), default_tuning(blueprint.whole, options)
    ranks = [own, *(crew.replies(Placed) if crew else ())]
    plan = plan_memory(stages, tuning, options, _least_free(ranks, layout))
    capacity = plan.capacity
    if capacity.context < (options.context or blueprint.config.max_context):
        log.warning("KV memory limits the context to %s tokens: raise --kv-memory for more", f"{capacity.context:,}")
    with within_memory():
        if crew:
            engine = lead_engine(crew, layout, blueprint, stages, start, capacity, tuning.depth)
        else:
            engine = build_engine(blueprint.whole, start, capacity, tuning.depth)
        reserve_step(kernels, plan.stages[-1].step)
        warm_up(engine.runner, capacity, stages[-1].tile_tokens[1])
    # Until the digests are known, pages get keys that mean nothing outside this machine's workers.
    dtype = str(kernels.weight_dtype).removeprefix("torch.")
    identity = Identity(seat.stand_in or "", "", "", dtype, stages[-1].kv_spec.layout, False)
    identity = digests.complete(identity, wait=seat.stand_in is None)
    engine.scheduler.space = identity.space
    gc.freeze()  # a full collection would walk all that torch imported, in the middle of someone's stream
    ready = Ready(
        id=seat.id,
        role=seat.role,
        pid=os.getpid(),
        identity=identity,
        context=capacity.context,
        pages=capacity.pages,
        page_size=capacity.page_size,
        step_tokens=capacity.step_tokens,
        device=" ".join(dict.fromkeys(rank.device for rank in ranks)),
        kernels=kernels.name,
        layout=layout,
        other_pids=crew.pids if crew else [],
    )
    return engine, ready, crew


def order_to_settle(crew: Crew, start: Start) -> None:
    prepare_nccl(crew.host, 0, crew.places[0].crowded)
    for rank in range(1, len(crew.places)):
        crew.order(Settle(start, crew.places[rank], machine_id()), [rank])


def lead_engine(
    crew: Crew,
    layout: Layout,
    blueprint: Blueprint,
    stages: list[Decoder],
    start: Start,
    capacity: Capacity,
    depth: int,
) -> Engine:
    """Every rank loads its own part, at the same time."""
    kernels, name, last = blueprint.kernels, secrets.token_hex(4), stages[-1].layers
    cuts = [*(stage.layers.start for stage in stages), last.stop]
    crew.order(Build(name, layout, cuts, capacity, kernels.graph_sizes))
    mesh, ring = connect(crew.board.store, name, layout, 0, kernels.device, crew.host)
    model = blueprint.build(mesh, last)
    load_model(model, Path(start.folder), quiet=start.seat.share[0] > 0)
    runner = LeadRunner(model, capacity, start.vocab_size, ring, crew)
    crew.replies(Built)
    return engine_around(runner, WorkerPages(runner.memory, machine_id(), crew.callers), start, capacity, depth)


def _least_free(ranks: list[Placed], layout: Layout) -> list[int]:
    """In each stage. Its ranks work out routes and tokens each for itself, so they have to round alike."""
    for rank, placed in enumerate(ranks):
        if (kernels := placed.kernels.split(",")[0]) != (own := ranks[0].kernels.split(",")[0]):
            raise SplitfireError(f"rank {rank} has other kernels ({kernels}) than rank 0 ({own}): use like machines")
    return [min(one.free for n, one in enumerate(ranks) if layout.stage_of(n) == stage) for stage in range(layout.pp)]
