"""The indexer of sparse attention in Triton: writing its keys, scoring them, and choosing the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu.candidates import among_candidates, list_best_blocks
from splitfire.kernels.gpu.fp8_kv import row_scales, store_row, widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.shapes import GpuShapes, SelectionWorkspace
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.gpu.top_k import key_places, list_best_places, visible_lengths
from splitfire.kernels.reference.indexer import Selection
from splitfire.kernels.reference.sparse import INDEX_NORM_EPS
from splitfire.kernels.specs import IndexerSpec, SparseMlaSpec
from splitfire.sizes import cdiv

_TILE_QUERIES = 128  # (token, head) pairs that are scored against a block together, where rows have several tokens
_KEYS = 64  # in a block
_PROGRAM_BLOCKS = 64  # the most blocks that one program scores, so that a long row among short ones is shared out
_PROGRAMS_PER_PROCESSOR = 4


@triton.jit
def rope_terms(
    dims: tl.tensor, angles: tl.tensor, START: tl.constexpr, ROPE: tl.constexpr, ADJACENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each element's partner, and the factors that rope gives the element and its partner."""
    HALF: tl.constexpr = ROPE // 2
    is_rotated = (dims >= START) & (dims < START + ROPE)
    if ADJACENT:
        pairs = (dims - START) // 2
        is_first = (dims - START) % 2 == 0
    else:
        pairs = (dims - START) % HALF
        is_first = dims < START + HALF
    GAP: tl.constexpr = 1 if ADJACENT else HALF
    partners = tl.where(is_rotated, tl.where(is_first, dims + GAP, dims - GAP), dims)
    cos = tl.load(angles + pairs, is_rotated, 1.0)
    sin = tl.load(angles + HALF + pairs, is_rotated, 0.0)
    return partners, cos, tl.where(is_first, -sin, sin)


@triton.jit(do_not_specialize=["table_stride"])
def _cache_index_keys(
    keys: tl.tensor,
    pages: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    key_stride: int,
    page_stride: int,
    table_stride: int,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,  # rounded up to a power of two
    ROPE_START: tl.constexpr,
    ROPE: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    dims = tl.arange(0, SIZE_UP)
    present = dims < SIZE
    key = tl.load(keys + token * key_stride + dims, present, 0.0).to(tl.float32)
    centred = tl.where(present, key - tl.sum(key, 0) / SIZE, 0.0)
    key = centred * tl.rsqrt(tl.sum(centred * centred, 0) / SIZE + EPS)
    key = key * tl.load(weight + dims, present, 0.0) + tl.load(bias + dims, present, 0.0)
    partners, cos, sin = rope_terms(dims, cos_sin + position * ROPE, ROPE_START, ROPE, ADJACENT)
    key = key * cos + tl.gather(key, partners, 0) * sin

    pages += tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64) * page_stride
    store_row(pages, position % PAGE, key, PAGE, SIZE, SIZE_UP)


@triton.jit(do_not_specialize=["first", "end", "rows", "top_k", "score_stride", "table_stride"])
def _score_keys(
    q: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    cos_sin: tl.tensor,
    rope_positions: tl.tensor,  # the true ones, where `positions` count only candidates
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    page_table: tl.tensor,
    scores: tl.tensor,  # a row for each token from `first` to `end`
    first: int,
    end: int,
    rows: int,
    top_k: int,
    score_stride: int,
    table_stride: int,
    query_stride: int,
    weight_stride: int,
    page_stride: int,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_UP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
    ROPE_START: tl.constexpr,
    ROPE: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,  # the keys in a page of the cache
    KEYS: tl.constexpr,
) -> None:
    """Each program scores every so many blocks of keys for a tile of tokens, which may belong to several rows."""
    tile_start = first + tl.program_id(0) * TOKENS
    tokens = tile_start + tl.arange(0, TOKENS)
    lengths = visible_lengths(tokens, end, positions, row_starts, rows) // RATIO
    lengths = tl.where(lengths > top_k, lengths, 0)
    if tl.max(lengths, 0) <= tl.program_id(1) * KEYS:
        return
    token_slots = tl.load(slots + tokens, tokens < end, 0)

    query_tokens = (tile_start + tl.arange(0, TOKENS * HEADS_UP) // HEADS_UP).to(tl.int64)
    heads = tl.arange(0, TOKENS * HEADS_UP) % HEADS_UP
    is_real = (query_tokens < end) & (heads < HEADS)
    dims = tl.arange(0, SIZE_UP)[None, :]
    angles = cos_sin + tl.load(rope_positions + query_tokens, is_real, 0)[:, None] * ROPE
    partners, cos, sin = rope_terms(dims, angles, ROPE_START, ROPE, ADJACENT)
    q += (query_tokens * query_stride + heads * SIZE)[:, None]
    queries = tl.load(q + dims, is_real[:, None] & (dims < SIZE), 0.0) * cos
    queries += tl.load(q + partners, is_real[:, None] & (dims < SIZE), 0.0) * sin
    IS_FP8: tl.constexpr = pages.dtype.element_ty == tl.uint8
    queries = queries.to(tl.float16 if IS_FP8 and q.dtype.element_ty == tl.bfloat16 else q.dtype.element_ty)
    head_weights = tl.load(weights + query_tokens * weight_stride + heads, is_real, 0.0)

    while tl.max(lengths, 0) > 0:  # once for each row that the tile has tokens of
        slot = tl.max(tl.where(lengths > 0, token_slots, -1), 0)
        own_lengths = tl.where(token_slots == slot, lengths, 0)
        lengths -= own_lengths
        length = tl.max(own_lengths, 0)
        for block in range(tl.program_id(1), tl.cdiv(length, KEYS), tl.num_programs(1)):
            at = block * KEYS + tl.arange(0, KEYS)
            places = key_places(page_table + slot * table_stride, at, at < length, RATIO, PAGE)
            page = pages + (places // ROWS).to(tl.int64) * page_stride
            in_page = places % ROWS
            stored = tl.load((page + in_page * SIZE)[:, None] + dims, (at < length)[:, None] & (dims < SIZE), 0.0)
            # With the keys as rows, each thread sums most of a key's heads by itself.
            products = tl.dot(widen(stored, queries.dtype), tl.trans(queries), input_precision="ieee")
            weighted = tl.maximum(products, 0.0) * head_weights[None, :]
            sums = tl.sum(tl.reshape(weighted, [KEYS, TOKENS, HEADS_UP]), 2)
            if IS_FP8:
                sums *= tl.load(row_scales(page, ROWS * SIZE) + in_page, at < length, 1.0)[:, None]
            targets = scores + (tokens - first)[None, :] * score_stride + at[:, None]
            tl.store(targets, sums, at[:, None] < own_lengths[None, :])


def cache_index_keys(
    spec: SparseMlaSpec, keys: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, bias: Tensor
) -> None:
    pages = cache.index_keys
    assert pages is not None
    launch(_cache_index_keys, len(keys))(
        keys, pages, cos_sin, weight, bias, batch.slots, batch.positions, batch.page_table,
        keys.stride(0), pages.stride(0), batch.page_table.stride(0), INDEX_NORM_EPS, *_key_sizes(spec.indexer),
        num_warps=1,
    )  # fmt: skip


def select_keys(
    workspace: SelectionWorkspace,
    spec: IndexerSpec,
    plan: Selection,
    q: Tensor,
    weights: Tensor,
    batch: Batch,
    cache: LayerCache,
    cos_sin: Tensor,
) -> None:
    """Score as many tokens at a time as the workspace has room for, at the longest context that they may have."""
    pages = cache.index_keys
    assert pages is not None
    if plan.places is None:
        plan.places = torch.empty((len(q), spec.top_k), dtype=torch.int32, device=q.device)
    longest = batch.page_table.shape[1] * GpuShapes.page_size
    if batch.widths is not None and batch.pasts is not None:
        longest = int((batch.pasts + batch.widths).max())
    most_keys = cdiv(longest, spec.ratio)
    scored = batch  # this and the next two say where the keys are that each token scores
    ratio = spec.ratio
    page_size = GpuShapes.page_size
    new_candidates = None
    if plan.candidates is not None:
        scored = among_candidates(spec, batch, plan.candidates)
        ratio = 1
        page_size = spec.block_size
        most_keys = min(most_keys, spec.candidate_blocks * spec.block_size)
    elif spec.candidate_blocks:
        new_candidates = plan.places.new_empty((len(q), spec.candidate_blocks))
        plan.candidates = new_candidates
    blocks = cdiv(most_keys, _KEYS)
    run_tokens = min(len(q), max(1, workspace.score_bytes // (4 * blocks * _KEYS)))
    scores = torch.empty((run_tokens, blocks * _KEYS), dtype=torch.float32, device=q.device)
    padded_heads = padded_width(spec.heads)
    tile_tokens = 1 if batch.shape.max_width == 1 or scored is not batch else max(1, _TILE_QUERIES // padded_heads)
    for first in range(0, len(q), run_tokens):
        tokens = range(first, min(first + run_tokens, len(q)))
        tiles = cdiv(len(tokens), tile_tokens)
        splits = max(cdiv(blocks, _PROGRAM_BLOCKS), cdiv(_PROGRAMS_PER_PROCESSOR * workspace.card.processors, tiles))
        launch(_score_keys, tiles, min(splits, blocks))(
            q, weights, pages, cos_sin, batch.positions,
            scored.slots, scored.positions, batch.row_starts, scored.page_table, scores,
            tokens.start, tokens.stop, batch.shape.rows, spec.top_k, scores.stride(0), scored.page_table.stride(0),
            q.stride(0), weights.stride(0), pages.stride(0), tile_tokens, spec.heads, padded_heads,
            *_key_sizes(spec, page_size), ratio, pages.shape[2], _KEYS, num_stages=5,
        )  # fmt: skip
        max_parts = workspace.splits(len(tokens))
        list_best_places(scores, tokens, max_parts, scored, ratio, page_size, plan.places)
        if new_candidates is not None:
            list_best_blocks(spec, scores, tokens, max_parts, batch, new_candidates)


def _key_sizes(spec: IndexerSpec, page_size: int = GpuShapes.page_size) -> tuple[int, ...]:
    """Return the kernels' arguments from SIZE to PAGE."""
    return spec.size, padded_width(spec.size), spec.rope_start, spec.rope, spec.adjacent_pairs, page_size
