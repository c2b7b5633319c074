"""Writes what compressed attention caches, in Triton: a window's keys, a compressor's inputs, and its entries."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, Compressor, LayerCache
from splitfire.kernels.gpu.fp8_kv import store_row
from splitfire.kernels.gpu.indexer import rope_terms
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.gpu.top_k import visible_lengths
from splitfire.kernels.reference.compressed import window_table
from splitfire.kernels.specs import CompressedSpec

_POOLED_TOKENS = 8  # that are read at a time


@triton.jit
def _normed_and_rotated(
    values: tl.tensor,  # [SIZE_UP] float32, with zeros from SIZE on
    weight: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    ROPE: tl.constexpr,
) -> tl.tensor:
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * weight
    return _rotated(values, angles, SIZE, SIZE_UP, ROPE)


@triton.jit
def _rotated(
    values: tl.tensor, angles: tl.tensor, SIZE: tl.constexpr, SIZE_UP: tl.constexpr, ROPE: tl.constexpr
) -> tl.tensor:
    _, cos, sin = rope_terms(tl.arange(0, SIZE_UP), angles, SIZE - ROPE, ROPE, True)
    first, second = tl.split(tl.reshape(values, [SIZE_UP // 2, 2]))
    return values * cos + tl.reshape(tl.join(second, first), [SIZE_UP]) * sin


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_cache_window(
    q: tl.tensor,
    kv: tl.tensor,
    pages: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    query_stride: int,
    kv_stride: int,
    page_stride: int,
    table_stride: int,
    eps: float,
    NORMS_QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Each program takes one head of a token's queries or, after the last head, the token's key."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, SIZE_UP)
    position = tl.load(positions + token)
    angles = cos_sin + position * ROPE
    if head < HEADS:
        at = q + token * query_stride + head * SIZE + dims
        query = tl.load(at, dims < SIZE, 0.0).to(tl.float32)
        if NORMS_QUERIES:
            query = _normed_and_rotated(query, 1.0, angles, eps, SIZE, SIZE_UP, ROPE)
        else:
            query = _rotated(query, angles, SIZE, SIZE_UP, ROPE)
        tl.store(at, query, dims < SIZE)
    else:
        key = tl.load(kv + token * kv_stride + dims, dims < SIZE, 0.0).to(tl.float32)
        key = _normed_and_rotated(key, tl.load(weight + dims, dims < SIZE, 0.0), angles, eps, SIZE, SIZE_UP, ROPE)
        page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
        store_row(pages + page * page_stride, position % PAGE, key, PAGE, SIZE, SIZE_UP)


@triton.jit(do_not_specialize=["table_stride"])
def _cache_inputs(
    values: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    value_stride: int,
    page_stride: int,
    table_stride: int,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, SIZE_UP)
    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
    row = tl.load(values + token * value_stride + dims, dims < SIZE, 0.0)
    store_row(pages + page * page_stride, position % PAGE, row, PAGE, SIZE, SIZE_UP)


@triton.jit(do_not_specialize=["rows", "input_table_stride", "table_stride"])
def _compress(
    inputs: tl.tensor,
    input_table: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    rows: int,
    input_page_stride: int,
    input_table_stride: int,
    page_stride: int,
    table_stride: int,
    eps: float,
    FIRST_INPUT: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,  # the distance between the tokens of a page of inputs
    RATIO: tl.constexpr,
    RUNS: tl.constexpr,  # of RATIO tokens that make an entry: 2 if it overlaps the one before
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    if (length == 0) | (length % RATIO != 0):
        return
    slot = tl.load(slots + token)
    dims = tl.arange(0, SIZE_UP)
    top = tl.full([SIZE_UP], -1e30, tl.float32)
    total = tl.zeros([SIZE_UP], tl.float32)
    mixed = tl.zeros([SIZE_UP], tl.float32)
    for first in range(0, RUNS * RATIO, TOKENS):
        offsets = first + tl.arange(0, TOKENS)
        pooled = length - RUNS * RATIO + offsets
        exists = (pooled >= 0) & (pooled < length)
        present = exists[:, None] & (dims < SIZE)[None, :]
        columns = (offsets // RATIO * SIZE)[:, None] + dims[None, :]
        page = tl.load(input_table + slot * input_table_stride + pooled // PAGE, exists, 0).to(tl.int64)
        at = (inputs + page * input_page_stride + pooled % PAGE * INPUT_STRIDE + FIRST_INPUT)[:, None] + columns
        gates = tl.load(at + RUNS * SIZE, present, -float("inf")).to(tl.float32)
        gates += tl.load(bias + (offsets % RATIO)[:, None] * (RUNS * SIZE) + columns, present, 0.0)
        new_top = tl.maximum(top, tl.max(gates, 0))
        weights = tl.exp(gates - new_top[None, :])
        shrink = tl.exp(top - new_top)
        mixed = mixed * shrink + tl.sum(weights * tl.load(at, present, 0.0), 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    entry = _normed_and_rotated(
        mixed / tl.maximum(total, 1e-30), tl.load(weight + dims, dims < SIZE, 0.0), cos_sin + (length - RATIO) * ROPE,
        eps, SIZE, SIZE_UP, ROPE,
    )  # fmt: skip
    entry_page = tl.load(page_table + slot * table_stride + (length - 1) // PAGE).to(tl.int64)
    ROWS: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    store_row(pages + entry_page * page_stride, (length - 1) % PAGE // RATIO, entry, ROWS, SIZE, SIZE_UP)


@triton.jit(do_not_specialize=["rows", "table_stride"])
def _pool(
    inputs: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    rows: int,
    page_stride: int,
    table_stride: int,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    ends_entry = (length > 0) & (length % RATIO == 0)
    first = length - RATIO  # an entry's tokens are in one page
    page = tl.load(page_table + tl.load(slots + token) * table_stride + first // PAGE, ends_entry, 0).to(tl.int64)
    dims = tl.arange(0, SIZE_UP)
    at = inputs + page * page_stride + (first % PAGE + tl.arange(0, RATIO))[:, None] * (2 * SIZE) + dims[None, :]
    present = ends_entry & (dims < SIZE)[None, :]
    gates = tl.load(at + SIZE, present, 0.0).to(tl.float32)
    weights = tl.exp(gates - tl.max(gates, 0)[None, :])
    mean = tl.sum(weights * tl.load(at, present, 0.0), 0) / tl.sum(weights, 0)
    tl.store(out + token * SIZE + dims, mean, dims < SIZE)


@triton.jit(do_not_specialize=["rows", "table_stride"])
def _cache_entries(
    entries: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    rows: int,
    entry_stride: int,
    page_stride: int,
    table_stride: int,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    ROPE: tl.constexpr,
    ROWS: tl.constexpr,  # of a page
) -> None:
    token = tl.program_id(0).to(tl.int64)
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    if (length == 0) | (length % RATIO != 0):
        return
    dims = tl.arange(0, SIZE_UP)
    entry = tl.load(entries + token * entry_stride + dims, dims < SIZE, 0.0).to(tl.float32)
    entry = _rotated(entry, cos_sin + (length - RATIO) * ROPE, SIZE, SIZE_UP, ROPE)
    number = length // RATIO - 1
    page = tl.load(page_table + tl.load(slots + token) * table_stride + number // ROWS).to(tl.int64)
    store_row(pages + page * page_stride, number % ROWS, entry, ROWS, SIZE, SIZE_UP)


def pool(spec: CompressedSpec, batch: Batch, inputs: LayerCache, out: Tensor) -> None:
    table = window_table(batch, inputs)
    launch(_pool, len(out))(
        inputs.keys, table, out, batch.slots, batch.positions, batch.row_starts, batch.shape.rows,
        inputs.keys.stride(0), table.stride(0), spec.ratio, spec.size, padded_width(spec.size), inputs.keys.shape[2],
    )  # fmt: skip


def cache_entries(
    spec: CompressedSpec, rows: Tensor, batch: Batch, pages: Tensor, scales: Tensor | None, cos_sin: Tensor
) -> None:
    tokens, size = rows.shape
    launch(_cache_entries, tokens)(
        rows, pages, batch.page_table, cos_sin, batch.slots, batch.positions, batch.row_starts, batch.shape.rows,
        rows.stride(0), pages.stride(0), batch.page_table.stride(0),
        spec.ratio, size, padded_width(size), spec.rope, pages.shape[2], num_warps=1,
    )  # fmt: skip


def rope_and_cache(
    spec: CompressedSpec,
    q: Tensor,
    kv: Tensor,
    batch: Batch,
    window: LayerCache,
    cos_sin: Tensor,
    weight: Tensor,
    eps: float,
) -> None:
    tokens, heads, size = q.shape
    table = window_table(batch, window)
    launch(_rope_and_cache_window, tokens, heads + 1)(
        q, kv, window.keys, cos_sin, weight, batch.slots, batch.positions, table,
        q.stride(0), kv.stride(0), window.keys.stride(0), table.stride(0), eps, spec.norms_queries,
        heads, size, padded_width(size), cos_sin.shape[1], window.keys.shape[2], num_warps=1,
    )  # fmt: skip


def cache_inputs(values: Tensor, batch: Batch, inputs: LayerCache) -> None:
    tokens, size = values.shape
    table = window_table(batch, inputs)
    launch(_cache_inputs, tokens)(
        values, inputs.keys, batch.slots, batch.positions, table,
        values.stride(0), inputs.keys.stride(0), table.stride(0), size, padded_width(size), inputs.keys.shape[2],
    )  # fmt: skip


def compress(
    spec: CompressedSpec,
    compressor: Compressor,
    batch: Batch,
    inputs: LayerCache,
    pages: Tensor,
    scales: Tensor | None,
    cos_sin: Tensor,
) -> None:
    """The kernel finds `scales` by itself, after the codes."""
    size = len(compressor.norm_weight)
    table = window_table(batch, inputs)
    launch(_compress, batch.shape.tokens)(
        inputs.keys, table, pages, batch.page_table, compressor.bias, compressor.norm_weight, cos_sin,
        batch.slots, batch.positions, batch.row_starts, batch.shape.rows,
        inputs.keys.stride(0), table.stride(0), pages.stride(0), batch.page_table.stride(0), compressor.eps,
        compressor.first_input, inputs.keys.stride(2), spec.ratio, 1 + spec.overlaps,
        size, padded_width(size), spec.rope, inputs.keys.shape[2], _POOLED_TOKENS,
    )  # fmt: skip
