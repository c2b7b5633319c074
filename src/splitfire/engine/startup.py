"""A worker's way from the operator's options to a warm engine."""

import gc
import logging
import os
from concurrent.futures import Future
from pathlib import Path

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.engine.build import build_engine, default_tuning, warm_up
from splitfire.engine.host import free_bytes, usable_threads
from splitfire.engine.loop import Engine
from splitfire.engine.memory import plan_memory
from splitfire.errors import SplitfireError
from splitfire.kernels.choose import choose_device, choose_dtype, choose_kernels
from splitfire.kernels.cpu.kernels import CpuKernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.keys import namespace
from splitfire.protocol.messages import Ready, Start

log = logging.getLogger(__name__)


def start_engine(start: Start, digests: Future[tuple[str, str]]) -> tuple[Engine, Ready]:
    """`digests` are of the weights and of the draft head."""
    config, options = read_model_config(Path(start.folder)), start.options
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, config, device)
    kernels = choose_kernels(device, dtype, config, usable_threads())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type == "cuda" or isinstance(kernels, CpuKernels):
        torch.set_num_threads(1)  # torch's idle threads spin, on cores that the kernels and the gateway need
    model = build_model(Builder(kernels), config)
    if options.draft:
        model.add_head(Path(options.draft), read_draft_config(Path(options.draft), config))
    tuning = default_tuning(model, speculate=options.speculate)
    plan = plan_memory(model, tuning, options, free_bytes(device))
    capacity = plan.capacity
    if capacity.context < (options.context or config.max_context):
        log.warning("KV memory limits the context to %s tokens: raise --kv-memory for more", f"{capacity.context:,}")
    try:
        # Until the weights' digest is known, pages get keys that mean nothing outside this process.
        engine = build_engine(model, start, plan, tuning.depth, os.urandom(32))
        if device.type == "cuda":  # one segment for every step to cut up, or ever larger ones would pile up
            torch.empty(plan.step, dtype=torch.uint8, device=device)
        warm_up(engine.runner, capacity, kernels.tile_rows[1] // model.group)
    except torch.OutOfMemoryError:
        raise SplitfireError("the GPU ran out of memory while loading: lower --kv-memory") from None

    def adopt(_: object) -> None:
        weights, draft = digests.result()
        engine.scheduler.space = namespace(weights=f"{weights} {dtype}", draft=draft, kv_layout=model.kv_spec.layout)

    digests.add_done_callback(adopt)
    gc.freeze()  # a full collection would walk all that torch imported, in the middle of someone's stream
    dtype_name = str(dtype).removeprefix("torch.")
    return engine, Ready(capacity.context, capacity.pages, capacity.page_size, str(device), dtype_name, kernels.name)
