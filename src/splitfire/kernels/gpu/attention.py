"""Paged attention in Triton. One kernel serves prompt chunks, decoding and draft checks; only its tile differs.

A tile's rows are (token, head) pairs that share a KV head, so each page is read once for the whole group.
"""

from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu.fp8_kv import query_dtype
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.prefixes import SharedWork, attend_shared, plan_shared, shared_arguments
from splitfire.kernels.gpu.shapes import AttentionWorkspace, GpuShapes
from splitfire.kernels.gpu.softmax import LOG2_E, empty_softmax, fold_block, fold_part
from splitfire.kernels.gpu.tiles import attention_cuts, padded_width, shared_cut
from splitfire.kernels.gpu.work import Work, join_block, join_parts, join_rows, load_item, plan_work
from splitfire.kernels.specs import AttentionSpec


@triton.jit
def _fold_shared(
    parts: tl.tensor,
    part_logs: tl.tensor,
    places: tl.tensor,  # [rows]: each row's token's place in the list of sharing tokens
    real: tl.tensor,  # [rows]
    kv_head: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SHARED_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Start a running softmax from the shared prefix's parts `first`, `first + stride` and so on, up to `end`."""
    TILE_TOKENS: tl.constexpr = SHARED_ROWS // GROUP
    dims = tl.arange(0, WIDTH)
    rows_there = places % TILE_TOKENS * GROUP + tl.arange(0, ROWS) % GROUP
    top, total, mixed = empty_softmax(ROWS, WIDTH)
    for split in tl.range(first, end, stride, num_stages=1):
        part_rows = ((places // TILE_TOKENS * splits + split) * KV_HEADS + kv_head) * SHARED_ROWS + rows_there
        log = tl.load(part_logs + part_rows, real, -1e30)
        part = tl.load(parts + part_rows[:, None] * WIDTH + dims[None, :], real[:, None] & (dims < HEAD)[None, :], 0.0)
        top, total, mixed = fold_part(part, log, top, total, mixed)
    return top, total, mixed


@triton.jit
def _fold_own_keys(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    start: tl.tensor,  # the position of the tile's first token
    count: tl.tensor,
    skipped: tl.tensor,  # how many blocks of keys lie in a shared prefix, or before all that the tile sees
    split: tl.tensor,
    splits: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor | None,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold this split's blocks of keys into a running softmax: first those that need no mask, and then the others."""
    rows = tl.arange(0, ROWS)
    blocks = tl.cdiv(start + count, KEYS) - skipped
    begin = skipped + blocks * split // splits
    end = skipped + blocks * (split + 1) // splits
    # Every row sees all of each block from `clear_begin` up to `clear_end`.
    clear_begin = begin
    if window is not None:
        clear_begin = tl.maximum(begin, tl.minimum(end, tl.cdiv(tl.maximum(start + count - window, 0), KEYS)))
    clear_end = tl.maximum(clear_begin, tl.minimum(end, (start + 1) // KEYS))
    if CHUNK:  # no block is clear if the tile's last chunk starts after the first block does, which is seldom
        clear_end = tl.where((start + count - 1) // CHUNK * CHUNK > skipped * KEYS, clear_begin, clear_end)
    for block in range(clear_begin, clear_end):
        top, total, mixed = fold_block(
            q, keys, values, table, block, page_stride, top, total, mixed, rows, rows, KEYS, scale,
            HEAD, WIDTH, PAGE, KEYS, False, False, CAP,
        )  # fmt: skip
    # One loop takes the blocks on both sides of the clear ones, because a second would make the kernel larger.
    for index in tl.range(clear_end - (clear_begin - begin), end, num_stages=1):
        block = index
        if window is not None:
            block = tl.where(index < clear_end, index - (clear_end - clear_begin), index)
        last_visible = start + rows // GROUP - block * KEYS
        first_visible = rows  # not used unless attention is local
        if CHUNK:
            first_visible = last_visible - (start + rows // GROUP) % CHUNK
        elif window is not None:
            first_visible = last_visible + 1 - window
        written = start + count - block * KEYS
        top, total, mixed = fold_block(
            q, keys, values, table, block, page_stride, top, total, mixed, first_visible, last_visible, written, scale,
            HEAD, WIDTH, PAGE, KEYS, True, CHUNK > 0 or window is not None, CAP,
        )  # fmt: skip
    return top, total, mixed


@triton.jit(do_not_specialize=["has_shared", "table_stride", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,  # this and the next three come from a `Work`
    arrivals: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    page_table: tl.tensor,
    shared_pages: tl.tensor,
    shared_places: tl.tensor,  # this and the next three come from a `SharedWork`, and are read only if `has_shared`
    shared_splits: tl.tensor,
    shared_parts: tl.tensor,
    shared_logs: tl.tensor,
    has_shared: int,
    query_stride: int,
    page_stride: int,
    head_stride: int,
    table_stride: int,
    scale: float,
    sinks: tl.tensor | None,  # Triton compiles a None in, so this and the next cost nothing when they are absent
    window: int | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,  # HEAD, rounded up to a power of two
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,  # this and the next are as in `AttentionSpec`
    CAP: tl.constexpr,
    SHARED_ROWS: tl.constexpr,  # the rows in a tile of sharing tokens, or 0 if these rows never share
    JOIN_ROWS: tl.constexpr,  # 0 if another launch joins the parts
    JOIN_PARTS: tl.constexpr,
) -> None:
    """Each program attends for one work item and one KV head."""
    kv_head = tl.program_id(0)
    first, count, slot, start, split, splits, first_part, row = load_item(items, tl.program_id(1))
    if count == 0:
        return
    table = page_table + slot * table_stride
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    tokens = (first + rows // GROUP).to(tl.int64)
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD + dims[None, :]
    real = (rows < count * GROUP)[:, None] & (dims < HEAD)[None, :]
    q = tl.load(queries + tokens[:, None] * query_stride + columns, real, 0.0)

    skipped = start // CHUNK * CHUNK // KEYS if CHUNK else 0
    if not CHUNK and window is not None:
        skipped = tl.maximum(start + 1 - window, 0) // KEYS
    top, total, mixed = empty_softmax(ROWS, WIDTH)
    if SHARED_ROWS:
        skipped = tl.load(shared_pages + row, has_shared > 0, 0) * (PAGE // KEYS)
        prefix_splits = tl.load(shared_splits, has_shared > 0, 0)
        places = tl.load(shared_places + row, has_shared > 0, 0) + first + rows // GROUP
        top, total, mixed = _fold_shared(
            shared_parts, shared_logs, places, rows < count * GROUP, kv_head,
            split, splits, prefix_splits, tl.where(skipped > 0, prefix_splits, 0),
            KV_HEADS, GROUP, HEAD, WIDTH, ROWS, SHARED_ROWS,
        )  # fmt: skip

    top, total, mixed = _fold_own_keys(
        q, keys + kv_head * head_stride, values + kv_head * head_stride, table, top, total, mixed, start, count,
        skipped, split, splits, page_stride, scale, window, GROUP, HEAD, WIDTH, PAGE, ROWS, KEYS, CHUNK, CAP,
    )  # fmt: skip
    if sinks is not None:  # a sink is a key that has no value, and only the first split counts it
        sink = tl.load(sinks + kv_head * GROUP + rows % GROUP, split == 0, -float("inf")) * LOG2_E
        new_top = tl.maximum(top, sink)
        shrink = tl.exp2(top - new_top)
        mixed *= shrink[:, None]
        total = total * shrink + tl.exp2(sink - new_top)
        top = new_top

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits == 1:
        tl.store(out + tokens[:, None] * (KV_HEADS * GROUP * HEAD) + columns, mixed.to(out.dtype.element_ty), real)
    else:
        part_rows = ((first_part + split) * KV_HEADS + kv_head) * ROWS + rows
        tl.store(parts + part_rows[:, None] * WIDTH + dims[None, :], mixed, real)
        tl.store(part_logs + part_rows, top + tl.log2(total))
        if JOIN_ROWS:
            # The barrier puts every thread's stores before the count, and the count's ordering publishes them.
            tl.debug_barrier()
            arrived = arrivals + first_part * KV_HEADS + kv_head
            if tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == splits - 1:
                tl.store(arrived, 0)  # for the next layer
                for first_row in range(0, count * GROUP, JOIN_ROWS):
                    join_rows(
                        out + first.to(tl.int64) * (KV_HEADS * GROUP * HEAD),
                        parts + first_part * (KV_HEADS * ROWS * WIDTH),
                        part_logs + first_part * (KV_HEADS * ROWS),
                        splits, kv_head, first_row, count * GROUP,
                        KV_HEADS, GROUP, HEAD, WIDTH, ROWS, JOIN_ROWS, JOIN_PARTS,
                    )  # fmt: skip


@dataclass(frozen=True)
class AttentionPlan:
    decode: Work | None
    prefill: Work | None
    shared: SharedWork | None
    out: Tensor | None  # in a padded batch every layer writes here, so that the padding's zeros are written once


class TritonAttention(AttentionWorkspace):
    name = "triton"
    reads_on_host = False

    def prepare(self, spec: AttentionSpec, batch: Batch) -> AttentionPlan:
        return self._plan(spec, batch, prompts=True)

    def __call__(
        self, spec: AttentionSpec, q: Tensor, batch: Batch, cache: LayerCache, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        plan: AttentionPlan = batch.plans[spec]
        out = q.new_empty(q.shape) if plan.out is None else plan.out
        q = q.to(query_dtype(q, cache))
        scale *= LOG2_E.value
        if plan.prefill:
            _launch(spec, plan.prefill, None, 0, q, out, batch, cache, scale, sinks)
        if plan.shared:
            attend_shared(spec, plan.shared, q, batch, cache, scale)
        if plan.decode:
            shared_rows = 0 if spec.is_local else self.card.tiles(spec, out.dtype).prefill.rows
            _launch(spec, plan.decode, plan.shared, shared_rows, q, out, batch, cache, scale, sinks)
        return out

    def _plan(self, spec: AttentionSpec, batch: Batch, *, prompts: bool) -> AttentionPlan:
        dtype = self.precision.activation
        width = padded_width(spec.head_size)
        plan = partial(
            plan_work, batch=batch, page_size=GpuShapes.page_size, width=width, chunk=spec.chunk, window=spec.window
        )
        decode, prefill = attention_cuts(self.card, spec, dtype, batch.shape, batch.widths)
        shared = shared_cut(self.card, spec, dtype, batch.shape) if decode else None
        out_shape = batch.shape.tokens, spec.heads * spec.head_size
        return AttentionPlan(
            decode=plan(decode, skips_shared=shared is not None) if decode else None,
            prefill=plan(prefill) if prefill and prompts else None,
            shared=plan_shared(shared, batch, width) if shared else None,
            out=torch.zeros(out_shape, dtype=dtype, device=batch.slots.device) if batch.is_padded else None,
        )


def _launch(
    spec: AttentionSpec,
    work: Work,
    shared: SharedWork | None,
    shared_rows: int,
    q: Tensor,
    out: Tensor,
    batch: Batch,
    cache: LayerCache,
    scale: float,
    sinks: Tensor | None,
) -> None:
    tile = work.cut.tile
    width = work.parts.shape[1]
    launch(_attend, spec.kv_heads, work.cut.max_items)(
        q, cache.keys, cache.values, out, work.items, work.arrivals, work.parts, work.part_logs,
        batch.page_table, batch.shared_pages, *shared_arguments(shared, work),
        q.stride(0), *cache.keys.stride()[:2], batch.page_table.stride(0), scale, sinks, spec.window or None,
        spec.kv_heads, spec.group, spec.head_size, width, cache.keys.shape[2], tile.rows, tile.keys,
        spec.chunk, spec.cap, shared_rows, *(join_block(width) if tile.fused_join else (0, 0)),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if not tile.fused_join:
        join_parts(out, work, spec.kv_heads, spec.group, spec.head_size, tile.rows)
