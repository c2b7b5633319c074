"""Runs every path that a request can take at start-up, so that no request waits for a kernel or a graph.

Each rank does this by itself, with its own part of the model. The steps are made up, and use only the spare page.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from splitfire.engine.runner.runner import Runner
from splitfire.engine.runner.sampler import BLOCK_ROWS, Masks
from splitfire.engine.runner.stage import StageRunner
from splitfire.models.decoder import Decoder
from splitfire.protocol.request import Request, Sampling
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import DEVICE_DRAFT, Admission, Row, Step
from splitfire.sizes import cdiv

Rank = Runner | StageRunner

_PLAIN = Request("warm-up", [0], 1)
_EVERY_OPTION = Request(
    "warm-up",
    [0],
    1,
    Sampling(top_p=0.9, top_k=40, min_p=0.01, presence_penalty=0.5, repetition_penalty=1.1, logit_bias=((0, 1.0),)),
    logprobs=20,
)
_MATMUL_STRIDE = 120  # rows; not a power of two, so that both round and odd counts come up


def warm_up(rank: Rank, capacity: Capacity, model: Decoder) -> None:
    """For a rank that already has its KV memory. Nothing is compiled or captured after this."""
    run_every_path(rank, capacity, model)
    capture_graphs(rank, model)


def run_every_path(rank: Rank, capacity: Capacity, model: Decoder) -> None:
    if not model.kernels.warms_up:  # a full step would take a CPU seconds, and gain nothing
        rank.warm_up_step(_prompts(capacity, min(2, capacity.step_tokens)), None)
    else:
        for mode in (model.kernels.compiling, contextlib.nullcontext):
            with torch.inference_mode(), mode():
                for step, masks in _steps(capacity, model):
                    rank.warm_up_step(step, masks)
                for graphs in rank.graphs:
                    graphs.warm_up()
        _load_matmuls(capacity, model)
        _load_tower(model)
    rank.forward_pass.eager_steps.clear()


@torch.inference_mode()
def capture_graphs(rank: Rank, model: Decoder) -> None:
    if model.kernels.warms_up:
        for graphs in rank.graphs:
            graphs.capture_all()


def _steps(capacity: Capacity, model: Decoder) -> Iterator[tuple[Step, Masks | None]]:
    """The largest step of each kind shows how much memory steps take. torch has other kernels for a single row."""
    yield _prompts(capacity, capacity.step_tokens), None
    rows = min(capacity.slots, capacity.step_tokens)
    for count in (1, rows):
        step = _decoding(capacity, count, _EVERY_OPTION, DEVICE_DRAFT if model.head else 0)
        draws = sum(row.width for row in step.rows)
        yield step, Masks(list(range(draws)), np.full((draws, cdiv(model.config.vocab_size, 32)), -1, np.int32))
    yield _decoding(capacity, rows, _PLAIN, None), None  # which also leaves every slot with the default settings


def _prompts(capacity: Capacity, tokens: int) -> Step:
    step = Step()
    for slot in range(capacity.slots):
        count = min(tokens, capacity.context - 1)
        if count > 0:
            scores = range(min(count - 1, BLOCK_ROWS) if slot == 0 else 0)
            step.admissions.append(Admission(slot, _PLAIN, [0] * count, 0))
            step.rows.append(Row(_PLAIN, slot, 0, count, True, scores))
            tokens -= count
    return step


def _decoding(capacity: Capacity, rows: int, request: Request, draft: int | None) -> Step:
    """Return a step of that many rows with as many drafts as a step may have, unless `draft` is None."""
    step = Step()
    drafts_left = 0 if draft is None else min(capacity.step_drafts, capacity.step_tokens - rows)
    for slot in range(rows):
        # Few for each row, because a draft head makes one pass for each position.
        count = max(0, min(cdiv(drafts_left, rows - slot), capacity.drafts if rows > 1 else 2, capacity.context - 3))
        drafts_left -= count
        start = capacity.context - count - 1  # an upper bound, which makes penalties look at the longest history
        step.admissions.append(Admission(slot, request, [0, 0], 1))
        step.rows.append(Row(request, slot, start, 1, True, range(0), [draft or 0] * count))
    return step


@torch.inference_mode()
def _load_matmuls(capacity: Capacity, model: Decoder) -> None:
    """cuBLAS picks a kernel by the number of rows, and loads each at its first use. One layer's shapes reach them."""
    kernels = model.kernels
    for spec, matrix in model.matrices.items():
        if not spec.experts:
            x = torch.zeros((capacity.step_tokens, spec.inputs), dtype=kernels.activation_dtype, device=kernels.device)
            for rows in range(capacity.step_tokens, max(kernels.graph_sizes, default=0), -_MATMUL_STRIDE):
                matrix.multiply(x[:rows])


@torch.inference_mode()
def _load_tower(model: Decoder) -> None:
    if model.tower:
        side = model.tower.smallest_tile
        for _ in model.tower.encode([np.zeros((side, side, 3), np.uint8)]):
            pass
