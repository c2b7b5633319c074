"""Decides how many ranks a worker has, and where each of them runs."""

import logging
import re
from pathlib import Path

import torch

from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.layouts import compare_layouts, recommend
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.choose import choose_device
from splitfire.parallel.cluster import Cluster
from splitfire.parallel.local import LocalLauncher
from splitfire.parallel.rank_group import Launcher
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.protocol.ranks import RankPlacement
from splitfire.weights.inventory import Inventory

log = logging.getLogger(__name__)


def place_worker(start: Start) -> tuple[Layout, Launcher]:
    """Choose the worker's layout, and return it with a launcher for its ranks. No process is started yet."""
    folder = Path(start.folder)
    options = start.options
    index, workers = start.info.share
    device = choose_device(options.device)
    layout = options.layout
    problem = _problem_with_replicas(start)
    if layout and layout.dp > 1 and problem:
        raise SplitfireError(problem)
    if layout:  # building the stages raises an error for a layout that does not suit the model
        Blueprint(Inventory.read(folder), Kernels(torch.device("cpu"), torch.bfloat16), options.draft).stages(layout)
    cluster = None
    if options.ray:
        cluster = Cluster(options.ray, options.device, on_gpus=device.type == "cuda", workers=workers)
    if not layout and device.type == "cuda" and ":" not in options.device:
        local_gpus = torch.cuda.device_count()
        all_gpus = cluster.devices if cluster else local_gpus
        layout = _pick_layout(
            folder, options, all_gpus // workers, local_gpus, may_replicate=not problem, logs=index == 0
        )
    if cluster:
        if not layout or layout.ranks == 1:
            raise SplitfireError("--ray has no use for a worker of one rank: give --tp, --pp, --ep or --dp")
        return layout, cluster.reserve(layout)
    layout = layout or Layout()
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    places = local_places(options.device, gpus, index, workers, layout.ranks)
    if places[0].crowded:
        log.warning("%s has more ranks than there are GPUs, so they share: that is slow, and only for trials", layout)
    return layout, LocalLauncher(places)


def local_places(device: str, gpus: int, index: int, workers: int, ranks: int) -> list[RankPlacement]:
    """Place the ranks of worker `index`, which is one of that many `workers` on this machine.

    The workers' ranks take the GPUs in turn. If `device` names a GPU, each worker's ranks start at that one instead.
    """
    named_gpu = re.sub(r"\D", "", device)
    if named_gpu and ranks <= gpus < int(named_gpu) + ranks:
        raise SplitfireError(f"{ranks} ranks from --device {device} on need more GPUs: the last is cuda:{gpus - 1}")
    all_ranks = workers * ranks
    devices = []
    for rank in range(all_ranks):
        gpu = int(named_gpu) + rank % ranks if named_gpu else rank
        devices.append(f"cuda:{gpu % gpus}" if gpus else "cpu")
    return [
        RankPlacement(
            device=devices[rank],
            sharers=devices.count(devices[rank]),
            cores=(rank, all_ranks),
            crowded=0 < gpus < ranks,
        )
        for rank in range(index * ranks, (index + 1) * ranks)
    ]


def _problem_with_replicas(start: Start) -> str | None:
    """Return why this worker cannot have data-parallel replicas, or None if it can."""
    if start.info.auto_role:
        return "--role auto does not go with --dp, because replicas take every step together: give a fixed role"
    if start.options.ray and start.info.other_gateway_ports:
        return (
            "--gateway-processes does not go with --ray and --dp here: run `splitfire gateway` and `splitfire worker`"
        )
    return None


def _pick_layout(
    folder: Path, options: WorkerOptions, gpus: int, local_gpus: int, *, may_replicate: bool, logs: bool
) -> Layout | None:
    """Choose a layout on as many of the GPUs as the model can be divided among. Return None for a single GPU."""
    if gpus < 2:
        return None
    gpu_bytes = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(local_gpus))
    inventory = Inventory.read(folder)
    problems = []
    for count in range(gpus, 0, -1):
        compared = compare_layouts(inventory, options, count, gpu_bytes)
        compared = [option for option in compared if may_replicate or option.layout.dp == 1]
        if best := recommend(compared, local_gpus):
            if logs:
                log.warning("Using %s on %d of the GPUs; `splitfire plan` compares the layouts", best.layout, count)
            return best.layout
        problems.append(f"with {compared[0].layout}, {compared[0].problem}")
    raise SplitfireError(f"no layout fits {gpus} GPUs: {problems[0]}")
