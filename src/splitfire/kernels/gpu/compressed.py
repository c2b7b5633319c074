"""Attention over a window and over compressed entries, in Triton. A tile's rows are the heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu import compressor, indexer, mla_tiles
from splitfire.kernels.gpu.fp8_kv import query_dtype, row_scales, widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.mla import turn_pairs
from splitfire.kernels.gpu.shapes import CompressedWorkspace, GpuShapes
from splitfire.kernels.gpu.softmax import LOG2_E, empty_softmax, fold_scores
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.gpu.token_splits import join_splits, new_parts, store_result
from splitfire.kernels.gpu.top_k import key_places, visible_lengths
from splitfire.kernels.reference.compressed import window_table
from splitfire.kernels.reference.indexer import Selection
from splitfire.kernels.specs import CompressedSpec
from splitfire.sizes import cdiv


@triton.jit
def _fold_keys(
    q: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    finder: tl.tensor,  # the token's chosen places if IS_LISTED, and otherwise its row of a page table
    first: tl.tensor,  # this and the next are the keys that the token sees
    end: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    IS_LISTED: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in this program's share of the keys. Successive blocks go to successive programs of the second axis."""
    PAGE_ROWS: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    dims = tl.arange(0, SIZE_UP)[None, :]
    for start in range(first + tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        at = start + tl.arange(0, KEYS)
        read = tl.where(at < end, at, first)  # past the end, read the first key, which is sure to have been written
        places = tl.load(finder + read) if IS_LISTED else key_places(finder, read, read >= 0, RATIO, PAGE)
        page = pages + (places // PAGE_ROWS).to(tl.int64) * page_stride
        stored = tl.load((page + places % PAGE_ROWS * SIZE)[:, None] + dims, dims < SIZE, 0.0)
        keys = widen(stored, q.dtype)
        scales = None
        key_scale = scale
        if stored.dtype == tl.uint8:
            scales = tl.load(row_scales(page, PAGE_ROWS * SIZE) + places % PAGE_ROWS)
            key_scale = scale * scales[None, :]
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * key_scale
        if start + KEYS > end:  # the branch has the same purpose as in `mla_absorbed.py`
            scores = tl.where(at[None, :] < end, scores, -float("inf"))
        top, total, mixed = fold_scores(scores, 1.0, keys, scales, top, total, mixed)
    return top, total, mixed


@triton.jit(do_not_specialize=["rows", "window", "top_k", "window_table_stride", "table_stride"])
def _attend_compressed(
    queries: tl.tensor,
    sinks: tl.tensor,
    window_pages: tl.tensor,
    window_table: tl.tensor,
    entry_pages: tl.tensor,
    page_table: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    rows: int,
    window: int,
    top_k: int,
    query_stride: int,
    window_page_stride: int,
    window_table_stride: int,
    entry_page_stride: int,
    table_stride: int,
    scale: float,
    RATIO: tl.constexpr,
    IS_INDEXED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    PROGRAMS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    heads = tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, SIZE_UP)[None, :]
    q = tl.load(
        queries + token * query_stride + heads[:, None] * SIZE + dims, (heads < HEADS)[:, None] & (dims < SIZE), 0.0
    )
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    slot = tl.load(slots + token)
    top, total, mixed = empty_softmax(ROWS, SIZE_UP)
    if tl.program_id(1) == 0:
        top = tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E
        total += 1.0
    top, total, mixed = _fold_keys(
        q, window_pages, window_page_stride, window_table + slot * window_table_stride, tl.maximum(length - window, 0),
        length, scale, top, total, mixed, False, 1, SIZE, SIZE_UP, PAGE, KEYS,
    )  # fmt: skip
    if RATIO > 0:
        finder = page_table + slot * table_stride
        count = length // RATIO
        if IS_INDEXED:
            finder = places + token * top_k
            count = tl.minimum(count, top_k)
        top, total, mixed = _fold_keys(
            q, entry_pages, entry_page_stride, finder, 0, count, scale, top, total, mixed,
            IS_INDEXED, RATIO, SIZE, SIZE_UP, PAGE, KEYS,
        )  # fmt: skip
    store_result(out, parts, part_logs, token * HEADS + heads, heads < HEADS, top, total, mixed, SIZE, SIZE_UP)


@triton.jit
def _rotate_back(
    out: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_UP: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,  # half of the elements that rope rotates
    HALF_UP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_UP)[:, None]
    pairs = tl.arange(0, HALF_UP)[None, :]
    angles = cos_sin + tl.load(positions + token) * (2 * HALF) + pairs
    at = out + (token * HEADS + heads + 1) * SIZE - 2 * HALF + 2 * pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    turn_pairs(at, at, (heads < HEADS) & (pairs < HALF), cos, -tl.load(angles + HALF, pairs < HALF, 0.0))


class TritonCompressedAttention(CompressedWorkspace):
    name = "triton"
    reads_on_host = False
    rope_and_cache = staticmethod(compressor.rope_and_cache)
    cache_inputs = staticmethod(compressor.cache_inputs)
    compress = staticmethod(compressor.compress)
    cache_entries = staticmethod(compressor.cache_entries)

    def prepare(self, spec: CompressedSpec, batch: Batch) -> Selection:
        return Selection()

    def pool(self, spec: CompressedSpec, batch: Batch, inputs: LayerCache) -> Tensor:
        out = inputs.keys.new_empty((batch.shape.tokens, spec.size), dtype=self.precision.activation)
        compressor.pool(spec, batch, inputs, out)
        return out

    def select(
        self,
        spec: CompressedSpec,
        q: Tensor,
        weights: Tensor,
        batch: Batch,
        window: LayerCache,
        entries: LayerCache,
        cos_sin: Tensor,
    ) -> None:
        assert spec.indexer
        indexer.select_keys(self, spec.indexer, batch.plans[spec], q, weights, batch, entries, cos_sin)

    def __call__(
        self,
        spec: CompressedSpec,
        q: Tensor,
        sinks: Tensor,
        batch: Batch,
        window: LayerCache,
        entries: LayerCache | None,
        cos_sin: Tensor,
        rope_positions: Tensor | None = None,
    ) -> Tensor:
        # Where the kernel does not read an argument, any tensor of its dtype will do.
        places = batch.plans[spec].places if spec.indexer else batch.page_table
        entry_pages = (entries or window).keys
        table = window_table(batch, window)
        tile = mla_tiles.sparse_tile(self.card, spec.heads, q.dtype)
        programs = len(q) * cdiv(spec.heads, tile.rows)
        splits = self.splits(programs)
        out = q.new_empty(q.shape)
        parts, part_logs = new_parts(out, splits)
        q = q.to(query_dtype(q, window))
        launch(_attend_compressed, programs, splits)(
            q, sinks, window.keys, table, entry_pages, batch.page_table, places, batch.slots, batch.positions,
            batch.row_starts, out, parts, part_logs, batch.shape.rows, spec.window, places.shape[1], q.stride(0),
            window.keys.stride(0), table.stride(0), entry_pages.stride(0), batch.page_table.stride(0),
            spec.size**-0.5 * LOG2_E.value, spec.ratio, bool(spec.indexer), spec.heads, spec.size,
            padded_width(spec.size), GpuShapes.page_size, tile.keys, tile.rows,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        join_splits(out, parts, part_logs, splits)
        half = spec.rope // 2
        positions = batch.positions if rope_positions is None else rope_positions
        launch(_rotate_back, len(q))(
            out, cos_sin, positions, spec.heads, triton.next_power_of_2(spec.heads), spec.size,
            half, triton.next_power_of_2(half), num_warps=1,  # one warp, so that no thread reads what is rotated
        )  # fmt: skip
        return out
