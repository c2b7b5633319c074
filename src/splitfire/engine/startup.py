"""A worker's way from the operator's options to a warm engine."""

import gc
import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.engine.build import build_engine, default_tuning, warm_up
from splitfire.engine.host import free_bytes, take_cores, take_device
from splitfire.engine.identify import Digests
from splitfire.engine.loop import Engine
from splitfire.engine.memory import plan_memory
from splitfire.errors import SplitfireError
from splitfire.kernels.choose import choose_device, choose_dtype, choose_kernels
from splitfire.kernels.cpu.kernels import CpuKernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import Identity, Ready, Start

log = logging.getLogger(__name__)


def start_engine(start: Start, digests: Digests) -> tuple[Engine, Ready]:
    config, options, seat = read_model_config(Path(start.folder)), start.options, start.seat
    device_name, sharers = take_device(options.device, *seat.share)
    device = choose_device(device_name)
    dtype = choose_dtype(options.dtype, config, device)
    threads = take_cores(*seat.share) if device.type == "cpu" else 1
    kernels = choose_kernels(device, dtype, config, threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # torch's idle threads spin, on cores that the kernels and the gateway need.
    torch.set_num_threads(1 if isinstance(kernels, CpuKernels) else threads)
    model = build_model(Builder(kernels), config)
    if options.draft:
        model.add_head(Path(options.draft), read_draft_config(Path(options.draft), config))
    tuning = default_tuning(model, speculate=options.speculate)
    tuning = replace(tuning, step_tokens=options.step_tokens or tuning.step_tokens)
    plan = plan_memory(model, tuning, options, free_bytes(device, sharers))
    capacity = plan.capacity
    if capacity.context < (options.context or config.max_context):
        log.warning("KV memory limits the context to %s tokens: raise --kv-memory for more", f"{capacity.context:,}")
    try:
        engine = build_engine(model, start, plan, tuning.depth, b"")
        if device.type == "cuda":  # one segment for every step to cut up, or ever larger ones would pile up
            torch.empty(plan.step, dtype=torch.uint8, device=device)
        warm_up(engine.runner, capacity, model.tile_tokens[1])
    except torch.OutOfMemoryError:
        raise SplitfireError("the GPU ran out of memory while loading: lower --kv-memory") from None
    # Until the digests are known, pages get keys that mean nothing outside this machine's workers.
    identity = Identity(seat.stand_in or "", "", "", str(dtype).removeprefix("torch."), model.kv_spec.layout, False)
    identity = digests.complete(identity, wait=seat.stand_in is None)
    engine.scheduler.space = identity.space
    gc.freeze()  # a full collection would walk all that torch imported, in the middle of someone's stream
    return engine, Ready(
        id=seat.id,
        role=seat.role,
        pid=os.getpid(),
        identity=identity,
        context=capacity.context,
        pages=capacity.pages,
        page_size=capacity.page_size,
        step_tokens=capacity.step_tokens,
        device=str(device),
        kernels=kernels.name,
    )
