"""Makes an indexer's key for each pool of tokens, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu.compressor import cache_inputs
from splitfire.kernels.gpu.fp8_kv import store_row
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.gpu.top_k import visible_lengths
from splitfire.kernels.reference.compressed import window_table
from splitfire.kernels.specs import SparseMlaSpec


@triton.jit(do_not_specialize=["rows", "input_table_stride", "table_stride"])
def _pool_keys(
    token_keys: tl.tensor,
    token_gates: tl.tensor,
    input_table: tl.tensor,
    pages: tl.tensor,
    page_table: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    rows: int,
    input_page_stride: int,
    input_table_stride: int,
    page_stride: int,
    table_stride: int,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,  # rounded up to a power of two
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    if (length == 0) | (length % RATIO != 0):
        return
    first = length - RATIO  # a pool's tokens are in one page
    slot = tl.load(slots + token).to(tl.int64)
    members = tl.arange(0, RATIO)[:, None]
    dims = tl.arange(0, SIZE_UP)[None, :]
    input_page = tl.load(input_table + slot * input_table_stride + first // PAGE).to(tl.int64)
    at = input_page * input_page_stride + (first % PAGE + members) * SIZE + dims
    gates = tl.load(token_gates + at, dims < SIZE, 0.0).to(tl.float32)
    gates += tl.load(bias + members * SIZE + dims, dims < SIZE, 0.0)
    weights = tl.exp(gates - tl.max(gates, 0)[None, :])
    key = tl.sum(weights * tl.load(token_keys + at, dims < SIZE, 0.0), 0) / tl.sum(weights, 0)
    page = tl.load(page_table + slot * table_stride + first // PAGE).to(tl.int64)
    store_row(pages + page * page_stride, first % PAGE // RATIO, key, PAGE // RATIO, SIZE, SIZE_UP)


def pool_index_keys(
    spec: SparseMlaSpec, gates: Tensor, bias: Tensor, batch: Batch, inputs: LayerCache, cache: LayerCache
) -> None:
    pages = cache.index_keys
    assert pages is not None
    size = spec.indexer.size
    table = window_table(batch, inputs)
    cache_inputs(gates, batch, inputs)
    launch(_pool_keys, len(gates))(
        inputs.index_keys, inputs.keys, table, pages, batch.page_table, bias,
        batch.slots, batch.positions, batch.row_starts, batch.shape.rows,
        inputs.keys.stride(0), table.stride(0), pages.stride(0), batch.page_table.stride(0),
        spec.indexer.ratio, size, padded_width(size), inputs.keys.shape[2],
    )  # fmt: skip
