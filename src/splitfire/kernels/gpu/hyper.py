"""Hyper-connections in Triton: two launches make the gates, one reads the streams, and one writes them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.backend import Precision
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.tiles import Card, padded_width
from splitfire.kernels.reference.hyper import GateWeights, HyperConnections
from splitfire.kernels.specs import HyperSpec
from splitfire.sizes import cdiv

_TOKENS = 32  # this and the next are the tile of the projection
_DEPTH = 64
_MAX_SPLITS = 32
_COLUMNS = 1024  # of the streams, that one program reads or writes


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    streams: tl.tensor,
    projection: tl.tensor,
    sums: tl.tensor,  # [tokens, splits, GATES_UP]; the column after the gates' is the sum of the inputs' squares
    tokens: int,
    INPUTS: tl.constexpr,
    GATES: tl.constexpr,
    GATES_UP: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    gates = tl.arange(0, GATES_UP)
    splits = tl.num_programs(1)
    logits = tl.zeros([TOKENS, GATES_UP], tl.float32)
    squares = tl.zeros([TOKENS, DEPTH], tl.float32)
    for first in range(tl.program_id(1) * DEPTH, INPUTS, splits * DEPTH):
        inputs = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(streams + rows * INPUTS + inputs, (rows < tokens) & (inputs < INPUTS), 0.0).to(tl.float32)
        weights = tl.load(
            projection + gates[:, None] * INPUTS + inputs, (gates < GATES)[:, None] & (inputs < INPUTS), 0.0
        )
        logits = tl.dot(x, tl.trans(weights), logits, input_precision="tf32x3")
        squares += x * x
    logits = tl.where(gates[None, :] == GATES, tl.sum(squares, 1)[:, None], logits)
    tl.store(sums + (rows * splits + tl.program_id(1)) * GATES_UP + gates[None, :], logits, rows < tokens)


@triton.jit
def _logits(
    sums: tl.tensor,  # [splits, 1]: the address of each of the token's parts
    exists: tl.tensor,  # [splits, 1]
    gates: tl.tensor,
    present: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    total = tl.sum(tl.load(sums + gates[None, :], exists & present[None, :], 0.0), 0)
    return total * scale + tl.load(bias + gates, present, 0.0)


@triton.jit(do_not_specialize=["splits"])
def _make_gates(
    sums: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    splits: int,
    norm_eps: float,
    eps: float,
    iterations: int,
    INPUTS: tl.constexpr,
    GATES: tl.constexpr,
    GATES_UP: tl.constexpr,
    COUNT: tl.constexpr,  # of streams
    COUNT_UP: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, MAX_SPLITS)[:, None]
    exists = parts < splits
    sums += (token * splits + parts) * GATES_UP
    out += token * GATES
    norm = tl.rsqrt(tl.sum(tl.load(sums + GATES, exists, 0.0)) / INPUTS + norm_eps)
    streams = tl.arange(0, COUNT_UP)
    real = streams < COUNT
    tl.store(out + streams, tl.sigmoid(_logits(sums, exists, streams, real, norm * tl.load(scales), bias)) + eps, real)
    if GATES > COUNT:
        writing = _logits(sums, exists, COUNT + streams, real, norm * tl.load(scales + 1), bias)
        tl.store(out + COUNT + streams, 2 * tl.sigmoid(writing), real)
        cells = 2 * COUNT + streams[:, None] * COUNT + streams[None, :]
        is_cell = real[:, None] & real[None, :]
        mixing = _logits(sums, exists, tl.ravel(cells), tl.ravel(is_cell), norm * tl.load(scales + 2), bias)
        mixing = tl.where(real[None, :], tl.reshape(mixing, [COUNT_UP, COUNT_UP]), -float("inf"))
        mixing = tl.exp(mixing - tl.max(mixing, 1)[:, None])
        mixing = tl.where(is_cell, mixing / tl.sum(mixing, 1)[:, None] + eps, 0.0)
        mixing /= tl.sum(mixing, 0)[None, :] + eps
        for _ in range(1, iterations):
            mixing /= tl.sum(mixing, 1)[:, None] + eps
            mixing /= tl.sum(mixing, 0)[None, :] + eps
        tl.store(out + cells, mixing, is_cell)


@triton.jit
def _read_streams(
    streams: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    GATES: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for stream in tl.static_range(COUNT):
        values = tl.load(streams + (token * COUNT + stream) * SIZE + columns, columns < SIZE)
        total += tl.load(gates + token * GATES + stream) * values
    tl.store(out + token * SIZE + columns, total, columns < SIZE)


@triton.jit
def _write_streams(
    streams: tl.tensor,
    gates: tl.tensor,
    update: tl.tensor,
    update_stride: int,
    COUNT: tl.constexpr,
    COUNT_UP: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets = tl.arange(0, COUNT_UP)[:, None]
    gates += token * (COUNT * (COUNT + 2)) + targets
    streams += token * (COUNT * SIZE) + columns
    total = tl.load(gates + COUNT, targets < COUNT) * tl.load(update + token * update_stride + columns, columns < SIZE)
    for source in tl.static_range(COUNT):
        total += tl.load(gates + (2 + source) * COUNT, targets < COUNT) * tl.load(
            streams + source * SIZE, columns < SIZE
        )
    tl.debug_barrier()  # every thread has to have read the old streams
    tl.store(streams + targets * SIZE, total, (targets < COUNT) & (columns < SIZE))


class TritonHyperConnections(HyperConnections):
    name = "triton"

    def __init__(self, precision: Precision, card: Card) -> None:
        super().__init__(precision)
        self._card = card

    def gates(self, spec: HyperSpec, streams: Tensor, weights: GateWeights) -> Tensor:
        gates, inputs = weights.projection.shape
        tiles = cdiv(len(streams), _TOKENS)
        splits = max(1, min(_MAX_SPLITS, cdiv(inputs, _DEPTH), 2 * self._card.processors // tiles))
        sizes = inputs, gates, padded_width(gates + 1)
        sums = streams.new_empty((len(streams), splits, sizes[2]), dtype=torch.float32)
        out = sums.new_empty((len(streams), gates))
        launch(_project_streams, tiles, splits)(
            streams, weights.projection, sums, len(streams), *sizes, _TOKENS, _DEPTH
        )
        launch(_make_gates, len(streams))(
            sums, weights.bias, weights.scales, out, splits, spec.norm_eps, spec.eps, spec.iterations,
            *sizes, spec.streams, triton.next_power_of_2(spec.streams), _MAX_SPLITS, num_warps=1,
        )  # fmt: skip
        return out

    def read(self, spec: HyperSpec, streams: Tensor, gates: Tensor) -> Tensor:
        out = streams.new_empty((len(streams), spec.size))
        launch(_read_streams, len(streams), cdiv(spec.size, _COLUMNS))(
            streams, gates, out, gates.shape[1], spec.streams, spec.size, _COLUMNS
        )
        return out

    def write(self, spec: HyperSpec, streams: Tensor, gates: Tensor, update: Tensor) -> None:
        launch(_write_streams, len(streams), cdiv(spec.size, _COLUMNS))(
            streams,
            gates,
            update,
            update.stride(0),
            spec.streams,
            triton.next_power_of_2(spec.streams),
            spec.size,
            _COLUMNS,
        )
