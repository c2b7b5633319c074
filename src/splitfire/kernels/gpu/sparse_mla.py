"""Sparse latent attention in Triton. Each token has its own positions, so a tile's rows are one token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu import indexer, mla_tiles
from splitfire.kernels.gpu.fp8_kv import query_dtype, scales_after, widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.mla import rope_and_cache_latents
from splitfire.kernels.gpu.pooled_keys import pool_index_keys
from splitfire.kernels.gpu.shapes import GpuShapes, SparseMlaWorkspace
from splitfire.kernels.gpu.softmax import LOG2_E, empty_softmax, fold_scores
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.gpu.token_splits import join_splits, new_parts, store_result
from splitfire.kernels.gpu.top_k import key_places, visible_lengths
from splitfire.kernels.reference.attention import per_head
from splitfire.kernels.reference.indexer import Selection
from splitfire.kernels.specs import MlaSpec, SparseMlaSpec
from splitfire.sizes import cdiv

_PAGE = GpuShapes.page_size


@triton.jit(do_not_specialize=["rows", "top_k", "table_stride"])
def _attend_selected(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    rows: int,
    top_k: int,
    table_stride: int,
    token_stride: int,  # this and the next are those of `rotated`
    head_stride: int,
    latent_page_stride: int,
    rope_page_stride: int,
    scale: float,
    LATENT_STRIDE: tl.constexpr,  # this and the next are the distances between the tokens of a page
    ROPE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,  # each `_UP` size is rounded up to a power of two
    ROPE_UP: tl.constexpr,
    RATIO: tl.constexpr,  # the tokens in each of the pools that `places` lists
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    PROGRAMS: tl.constexpr = (HEADS + ROWS - 1) // ROWS  # a token's are neighbours, and so share latents in the cache
    token = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    heads = tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    real = (heads < HEADS)[:, None]
    dims = tl.arange(0, LATENT_UP)[None, :]
    turned = tl.arange(0, ROPE_UP)[None, :]
    pairs = token * HEADS + heads
    q = tl.load(absorbed + pairs[:, None] * LATENT + dims, real & (dims < LATENT), 0.0)
    if ROPE > 0:
        rotated += token * token_stride + heads[:, None] * head_stride
        q_rope = tl.load(rotated + turned, real & (turned < ROPE), 0.0)
    length = visible_lengths(token, token + 1, positions, row_starts, rows)
    pools = tl.minimum(top_k, length // RATIO)
    count = pools * RATIO + length % RATIO
    if RATIO > 1:
        table = page_table + tl.load(slots + token).to(tl.int64) * table_stride
        unfinished_pool = key_places(table, length // RATIO, length % RATIO > 0, RATIO, PAGE)
    blocks = tl.cdiv(count, KEYS)
    top, total, mixed = empty_softmax(ROWS, LATENT_UP)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        at = block * KEYS + tl.arange(0, KEYS)
        # Entries past the end read the token's first place, which is sure to hold KV.
        entries = tl.where(at < count, at, 0)
        if RATIO > 1:
            listed = tl.load(places + token * top_k + entries // RATIO, entries < pools * RATIO, 0)
            chosen = tl.where(entries < pools * RATIO, listed, unfinished_pool) * RATIO + entries % RATIO
        else:
            chosen = tl.load(places + token * top_k + entries)
        pages = (chosen // PAGE).to(tl.int64)
        page_latents = latents + pages * latent_page_stride
        stored = tl.load((page_latents + chosen % PAGE * LATENT_STRIDE)[:, None] + dims, dims < LATENT, 0.0)
        if ROPE > 0:
            rope_at = rope_keys + pages * rope_page_stride + chosen % PAGE * ROPE_STRIDE
            rope = tl.load(rope_at[:, None] + turned, turned < ROPE, 0.0)
        latent = widen(stored, q.dtype)
        scales = None
        latent_scale = scale
        if stored.dtype == tl.uint8:
            scales = tl.load(scales_after(page_latents, PAGE * LATENT) + chosen % PAGE)
            latent_scale = scale * scales[None, :]
        # The separate sums and the branch have the same purpose as in `mla_absorbed.py`.
        scores = tl.dot(q, tl.trans(latent), input_precision="ieee") * latent_scale
        if ROPE > 0:
            scores += tl.dot(q_rope, tl.trans(rope), input_precision="ieee") * scale
        if (block + 1) * KEYS > count:
            scores = tl.where(at[None, :] < count, scores, -float("inf"))
        top, total, mixed = fold_scores(scores, 1.0, latent, scales, top, total, mixed)
    store_result(out, parts, part_logs, pairs, heads < HEADS, top, total, mixed, LATENT, LATENT_UP)


class TritonSparseMla(SparseMlaWorkspace):
    name = "triton"
    reads_on_host = False
    rope_and_cache = staticmethod(rope_and_cache_latents)
    cache_index_keys = staticmethod(indexer.cache_index_keys)
    pool_index_keys = staticmethod(pool_index_keys)

    def prepare(self, spec: MlaSpec, batch: Batch) -> Selection:
        return Selection()

    def select(
        self, spec: SparseMlaSpec, q: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor
    ) -> None:
        indexer.select_keys(self, spec.indexer, batch.plans[spec], q, weights, batch, cache, cos_sin)

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        assert isinstance(spec, SparseMlaSpec)
        places = batch.plans[spec].places
        tile = mla_tiles.sparse_tile(self.card, spec.heads, q.dtype)
        programs = len(q) * cdiv(spec.heads, tile.rows)
        splits = self.splits(programs)
        absorbed = per_head(q[..., : spec.nope], up[:, : spec.nope]).to(query_dtype(q, cache))
        rotated = q[..., spec.nope :]
        mixed = q.new_empty(absorbed.shape)
        parts, part_logs = new_parts(mixed, splits)
        padded = padded_width(spec.latent)
        launch(_attend_selected, programs, splits)(
            absorbed, rotated, cache.values, cache.keys, places, batch.slots, batch.page_table, batch.positions,
            batch.row_starts, mixed, parts, part_logs, batch.shape.rows, places.shape[1], batch.page_table.stride(0),
            *rotated.stride()[:2], cache.values.stride(0), cache.keys.stride(0), scale * LOG2_E.value,
            cache.values.stride(2), cache.keys.stride(2), spec.heads, spec.latent, spec.rope, padded,
            padded_width(spec.rope), spec.indexer.ratio, _PAGE, tile.keys, tile.rows,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        join_splits(mixed, parts, part_logs, splits)
        return per_head(mixed, up[:, spec.nope :].mT)
