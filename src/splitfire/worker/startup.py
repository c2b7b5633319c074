"""Takes a worker from the operator's options to a warm engine."""

import logging
import os
from collections.abc import Callable

from splitfire.engine.loop import Engine
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.digests import Digests
from splitfire.engine.setup.loading import within_memory
from splitfire.engine.setup.machine import init_device
from splitfire.engine.setup.placing import place_worker
from splitfire.engine.setup.tuning import default_tuning
from splitfire.errors import SplitfireError
from splitfire.gc_freeze import freeze_gc
from splitfire.parallel.rank_group import RankGroup
from splitfire.protocol.messages import Identity, Ready, Start, WorkerOptions
from splitfire.protocol.ranks import DeviceReady, Loaded
from splitfire.sizes import format_size
from splitfire.worker.assemble import assemble, init_devices
from splitfire.worker.timings import StartupTimings

log = logging.getLogger(__name__)


@within_memory()
def start_engine(
    start: Start, digests: Digests, lost: Callable[[str], None], timings: StartupTimings
) -> tuple[Engine, Ready, RankGroup | None]:
    """Start all of the worker's ranks. Return the engine, the `Ready` message, and the group of other ranks, if any.

    `lost` may be called from any thread and at any time, with the cause, when another rank has gone.
    """
    timings.end("imports")
    options = start.options
    info = start.info
    layout, launcher = place_worker(start)
    rank_group = RankGroup(launcher, lost) if layout.ranks > 1 else None
    if rank_group:
        init_devices(rank_group, start)
    kernels, leader_device = init_device(start, launcher.places[0])
    blueprint = Blueprint.read(start, kernels)
    ranks = [leader_device]
    if rank_group:
        ranks += rank_group.replies(DeviceReady)
    _check_alike(ranks)
    timings.end("devices")
    engine, loaded = assemble(
        start=start,
        blueprint=blueprint,
        layout=layout,
        tuning=default_tuning(blueprint.whole, options, layout.dp),
        ranks=ranks,
        rank_group=rank_group,
        digests=digests.of_weights,
        timings=timings,
    )
    capacity = engine.scheduler.capacity
    vision = engine.runner.model.vision
    _warn_of_limits(engine, blueprint, options)
    if any(loaded[0].compressed) and not info.share[0]:
        log.warning(_describe_savings(loaded, asked=options.weights == "lossless"))
    timings.end("tokenizer")
    # Until the digests are known, pages get keys that mean nothing outside this machine's workers.
    dtype = str(kernels.weight_dtype).removeprefix("torch.")
    identity = Identity(
        weights=info.provisional_digest or "",
        tokenizer="",
        draft="",
        dtype=dtype,
        kv_layout=engine.runner.memory.spec.layout,
        known=False,
    )
    identity = digests.complete(identity, wait=info.provisional_digest is None)
    timings.end("hashing")
    engine.scheduler.namespace = identity.namespace
    freeze_gc()
    ready = Ready(
        id=info.id,
        role=info.role,
        auto_role=info.auto_role,
        gateways=1 + len(info.other_gateway_ports),
        pid=os.getpid(),
        identity=identity,
        context=capacity.context,
        pages=capacity.pages,
        page_size=capacity.page_size,
        step_tokens=capacity.budget_tokens,
        groups=capacity.groups,
        vision=vision.fingerprint if vision else "",
        device=" ".join(dict.fromkeys(rank.device for rank in ranks)),
        kernels=kernels.name,
        backends=loaded[0].backends,
        lossless=any(loaded[0].compressed),
        weight_bytes=sum(report.weights for report in loaded),
        started_s=timings.seconds,
        layout=layout,
        other_pids=rank_group.pids if rank_group else [],
    )
    return engine, ready, rank_group


def _warn_of_limits(engine: Engine, blueprint: Blueprint, options: WorkerOptions) -> None:
    """Log what the engine lacks of the model's context, its MTP layer and its vision tower."""
    capacity = engine.scheduler.capacity
    context = capacity.context
    wanted = options.context or blueprint.config.max_context
    if context < min(wanted, capacity.longest_request):
        log.warning("The context is %s tokens, since a longer one needs larger tables: raise --context", f"{context:,}")
    elif context < wanted:
        cure = "raise --kv-memory for more"
        if engine.images and not options.kv_bytes:
            cure += ", or leave the vision tower out with --language-model-only"
        log.warning("KV memory limits the context to %s tokens: %s", f"{context:,}", cure)
    if blueprint.mtp and blueprint.config.mtp_layers and not blueprint.whole.head:
        log.warning("The config declares an MTP layer, but it does not draft, because some of its tensors are missing")
    if blueprint.whole.head and not engine.runner.draft_runner:
        log.warning("The model's MTP layer does not draft, because it does not fit beside enough KV: use more memory")
    if blueprint.tower_problem:
        log.warning("The model reads no images, because its vision tower cannot be loaded: %s", blueprint.tower_problem)
    elif blueprint.vision and not engine.images:
        log.warning(
            "The model reads no images, because its vision tower leaves too little room for KV: "
            "use more memory, or ask for a shorter --context"
        )


def _describe_savings(loaded: list[Loaded], *, asked: bool) -> str:
    """Return the log line on what lossless compression saved. `asked` says that the operator chose compression."""
    compressed = sum(report.compressed[0] for report in loaded)
    dense = sum(report.compressed[1] for report in loaded)
    quantized = sum(report.quantized for report in loaded)
    total = sum(report.weights for report in loaded)
    saved = 1 - compressed / dense
    parts = [f"{format_size(dense)} of BF16 matrices take {format_size(compressed)} ({saved:.1%} saved)"]
    if quantized:
        parts.append(f"{format_size(quantized)} of quantized weights are unchanged")
    parts.append(f"{format_size(total - compressed - quantized)} of other weights are unchanged")
    reason = "" if asked else ", since dense ones do not fit"
    return f"Lossless weights{reason}: {'; '.join(parts)}"


def _check_alike(ranks: list[DeviceReady]) -> None:
    """Refuse ranks whose kernels differ from the leader's.

    Each rank of a stage routes tokens to experts for itself, so all ranks have to round alike.
    """
    leader_kernels = ranks[0].kernels.split(",")[0]
    for rank, device in enumerate(ranks):
        kernels = device.kernels.split(",")[0]
        if kernels != leader_kernels:
            raise SplitfireError(
                f"rank {rank} has other kernels ({kernels}) than rank 0 ({leader_kernels}): use like machines"
            )
