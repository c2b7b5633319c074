"""Puts a worker's ranks together as one engine: plan, load the weights, warm up, and give the memory left to KV."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from splitfire.engine.build import engine_around
from splitfire.engine.loop import Engine
from splitfire.engine.ranks.commands import Allocate, InitDevice, LoadWeights, WarmUp
from splitfire.engine.ranks.leader import LeaderRunner
from splitfire.engine.ranks.loading import load_rank
from splitfire.engine.runner.runner import Runner
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.kv_sizing import allocate_and_capture, warm_up_and_measure
from splitfire.engine.setup.loading import load_model
from splitfire.engine.setup.machine import machine_id
from splitfire.engine.setup.memory_plan import plan_memory
from splitfire.engine.setup.tuning import Tuning
from splitfire.errors import SplitfireError
from splitfire.kv.pages import WorkerPages
from splitfire.models.decoder import Decoder
from splitfire.parallel.followers import Followers
from splitfire.parallel.groups import PipelineLinks, prepare_nccl
from splitfire.parallel.mesh import Mesh
from splitfire.parallel.rank_group import RankGroup
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start
from splitfire.protocol.ranks import Allocated, DeviceReady, Loaded, Warmed
from splitfire.worker.timings import StartupTimings


def init_devices(rank_group: RankGroup, start: Start) -> None:
    """Prepare NCCL on the leader, and tell each of the other ranks to initialize its device."""
    prepare_nccl(rank_group.host, 0, rank_group.places[0].crowded)
    for rank in range(1, len(rank_group.places)):
        rank_group.send(InitDevice(start, rank_group.places[rank], machine_id()), [rank])


def assemble(
    start: Start,
    blueprint: Blueprint,
    layout: Layout,
    tuning: Tuning,
    ranks: list[DeviceReady],
    rank_group: RankGroup | None,
    digests: Callable[[], tuple[str, str]],
    timings: StartupTimings,
) -> tuple[Engine, list[Loaded]]:
    """Return the first replica's warm engine, and each rank's report on its weights.

    `digests` waits for the leader's digests of the weights. Ranks on other machines must have the same digests.
    """
    stage_ranks = [
        [rank for rank in range(layout.ranks) if layout.stage_of(rank) == stage] for stage in range(layout.pp)
    ]
    # Each stage is planned for its rank with the least free memory.
    tightest = [min(members, key=lambda rank: ranks[rank].free) for members in stage_ranks]
    names = [f"rank {rank} on {ranks[rank].device}" for rank in tightest] if rank_group else ()
    free_before_loading = [ranks[rank].free for rank in tightest]
    blueprint, stages, _ = blueprint.fit(layout, tuning, start.options, free_before_loading, names)
    timings.end("planning")

    alone = all(rank.alone for rank in ranks)
    model, pipeline, loaded = _load_weights(start, blueprint, layout, stages, rank_group, alone=alone)
    for rank, report in enumerate(loaded):
        if report.digests and report.digests != digests():
            raise SplitfireError(f"the model's files on the machine of rank {rank} differ from those here")
    timings.end("weights")

    free = [min(ranks[rank].free - loaded[rank].unplanned for rank in members) for members in stage_ranks]
    planned = plan_memory(stages, tuning, start.options, free, names).capacity
    without_kv = replace(planned, pages=0)
    followers = rank_group.followers(layout.ranks_of(0)[1:]) if rank_group else Followers([], [])
    if rank_group:
        rank_group.send(WarmUp(without_kv, alone, rank_group.addresses))
        runner: Runner = LeaderRunner(model, without_kv, start.vocab_size, pipeline, followers)
    else:
        runner = Runner(model, without_kv, start.vocab_size)
    headroom = warm_up_and_measure(runner, without_kv, model, alone=alone)
    kv_rooms = [headroom.kv]
    if rank_group:
        kv_rooms += [warmed.kv_room for warmed in rank_group.replies(Warmed)]
    timings.end("warm-up")

    capacity = planned
    if None not in kv_rooms:  # only a rank that has a GPU to itself, and the GPU's kernels, can measure its memory
        measured = [min(kv_rooms[rank] or 0 for rank in members) for members in stage_ranks]
        capacity = plan_memory(stages, tuning, start.options, free, names, measured).capacity
        # The request slots were made for the planned context, so the context cannot grow.
        capacity = replace(capacity, context=min(capacity.context, planned.context))
    if rank_group:
        rank_group.send(Allocate(capacity.pages))
    allocate_and_capture(runner, capacity.pages, model, headroom)
    if rank_group:
        rank_group.replies(Allocated)
    timings.end("KV and graphs")
    pages = WorkerPages(runner.memory, machine_id(), followers.callers)
    return engine_around(runner, pages, start, capacity, tuning.depth), loaded


def _load_weights(
    start: Start,
    blueprint: Blueprint,
    layout: Layout,
    stages: list[Decoder],
    rank_group: RankGroup | None,
    *,
    alone: bool,
) -> tuple[Decoder, PipelineLinks | None, list[Loaded]]:
    """Load the weights on every rank. Return the leader's model and pipeline links, and each rank's report."""
    quiet = start.info.share[0] > 0  # only the first worker on a machine shows its progress
    if not rank_group:
        model = blueprint.build(Mesh())
        return model, None, [load_model(model, start, quiet=quiet)]
    cuts = [stage.layers.start for stage in stages]
    cuts.append(stages[-1].layers.stop)
    command = LoadWeights(
        name=secrets.token_hex(4),
        layout=layout,
        cuts=cuts,
        lossless=blueprint.lossless,
        mtp=blueprint.mtp,
        images=blueprint.images,
        graph_sizes=blueprint.kernels.graph_sizes,
        mixed_sizes=blueprint.kernels.mixed_sizes,
        alone=alone,
    )
    rank_group.send(command)
    model, pipeline, leader_report = load_rank(
        blueprint, command, 0, rank_group.store_server.store, rank_group.host, start, quiet=quiet
    )
    return model, pipeline, [leader_report, *rank_group.replies(Loaded)]
