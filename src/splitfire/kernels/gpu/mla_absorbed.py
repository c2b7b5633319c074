"""Latent attention on the latents themselves, for queries that have absorbed the keys' projection.

All heads read the same latents, so a tile's rows are (token, head) pairs: those of a request and its drafts, of a short
prompt, or of requests that share a prefix. Pairs that need several programs get neighbouring ones, which run at the
same time, so that all but the first find the latents in the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu.fp8_kv import scales_after, widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.prefixes import SharedWork, shared_arguments
from splitfire.kernels.gpu.softmax import LOG2_E, empty_softmax, fold_part, fold_scores
from splitfire.kernels.gpu.tiles import Cut, padded_width, shared_items
from splitfire.kernels.gpu.work import Work, join_block, join_parts, join_rows, load_item
from splitfire.kernels.reference.attention import SoftmaxPart
from splitfire.kernels.specs import MlaSpec


@triton.jit
def _fold_latents(
    absorbed: tl.tensor,  # [rows, 1]: this and the next point to each row's query
    rotated: tl.tensor,
    real: tl.tensor,  # [rows, 1]
    latents: tl.tensor,
    rope_keys: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,  # this and the next count blocks of keys
    end: tl.tensor,
    positions: tl.tensor,  # [rows]: the last position that each row sees
    length: tl.tensor,  # how many positions hold KV
    latent_page_stride: tl.tensor,
    rope_page_stride: tl.tensor,
    scale: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,  # each `_UP` size is rounded up to a power of two
    ROPE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the rows' running softmax over those blocks."""
    IS_FP8: tl.constexpr = latents.dtype.element_ty == tl.uint8
    # In FP8, latents and rope keys are separate planes. Otherwise a token has one row with both.
    LATENT_STRIDE: tl.constexpr = LATENT if IS_FP8 else LATENT + ROPE
    ROPE_STRIDE: tl.constexpr = ROPE if IS_FP8 else LATENT + ROPE
    BLOCKS: tl.constexpr = PAGE // KEYS
    places = tl.arange(0, KEYS)
    dims = tl.arange(0, LATENT_UP)[None, :]
    turned = tl.arange(0, ROPE_UP)[None, :]
    q = tl.load(absorbed + dims, real & (dims < LATENT), 0.0)
    q_rope = tl.load(rotated + turned, real & (turned < ROPE), 0.0)
    start = tl.min(positions, 0)
    top, total, mixed = empty_softmax(ROWS, LATENT_UP)
    for block in range(begin, end):
        page = tl.load(table + block // BLOCKS).to(tl.int64)
        in_page = block % BLOCKS * KEYS + places
        written = block * KEYS + places < length
        page_latents = latents + page * latent_page_stride
        stored = tl.load(
            page_latents + in_page[:, None] * LATENT_STRIDE + dims, written[:, None] & (dims < LATENT), 0.0
        )
        rope_at = rope_keys + page * rope_page_stride + in_page[:, None] * ROPE_STRIDE + turned
        rope = tl.load(rope_at, written[:, None] & (turned < ROPE), 0.0)
        latent = widen(stored, q.dtype)
        scales = None
        latent_scale = scale
        if IS_FP8:
            scales = tl.load(scales_after(page_latents, PAGE * LATENT) + in_page, written, 1.0)
            latent_scale = scale * scales[None, :]
        # Where one matmul's result leads straight to another, Triton divides it among the warps by rows alone. With
        # 64 rows and 8 warps, that computes everything twice. The separate sums and the branch keep the three apart.
        scores = tl.dot(q, tl.trans(latent), input_precision="ieee") * latent_scale
        scores += tl.dot(q_rope, tl.trans(rope), input_precision="ieee") * scale
        if (block + 1) * KEYS > start:
            scores = tl.where((block * KEYS + places)[None, :] <= positions[:, None], scores, -float("inf"))
        top, total, mixed = fold_scores(scores, 1.0, latent, scales, top, total, mixed)
    return top, total, mixed


@triton.jit(do_not_specialize=["has_shared", "table_stride"])
def _attend_latents(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    page_table: tl.tensor,
    token_stride: int,  # this and the next are those of `rotated`
    head_stride: int,
    latent_page_stride: int,
    rope_page_stride: int,
    table_stride: int,
    scale: float,
    out: tl.tensor,
    items: tl.tensor,  # this and the next two come from a `Work`
    parts: tl.tensor,
    part_logs: tl.tensor,
    shared_pages: tl.tensor,
    shared_places: tl.tensor,  # this and the next three come from a `SharedWork`, and are read only if `has_shared`
    shared_splits: tl.tensor,
    shared_parts: tl.tensor,
    shared_logs: tl.tensor,
    has_shared: int,
    other_mixed: tl.tensor | None,  # this and the next are a `SoftmaxPart`
    other_logs: tl.tensor,
    SHARED_TOKENS: tl.constexpr,  # this and the next are the size of a tile of sharing tokens
    SHARED_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,
    ROPE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    PROGRAMS: tl.constexpr,  # for each work item
) -> None:
    first, count, slot, start, split, splits, first_part, row = load_item(items, tl.program_id(0) // PROGRAMS)
    if count == 0:
        return
    rows = tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    real = rows < count * HEADS
    tokens = first + rows // HEADS
    offsets = (first.to(tl.int64) * HEADS + rows)[:, None] * LATENT
    rope_offsets = (tokens.to(tl.int64) * token_stride + rows % HEADS * head_stride)[:, None]
    skipped = tl.load(shared_pages + row, has_shared > 0, 0) * (PAGE // KEYS)
    blocks = tl.cdiv(start + count, KEYS) - skipped
    top, total, mixed = _fold_latents(
        absorbed + offsets, rotated + rope_offsets, real[:, None], latents, rope_keys, page_table + slot * table_stride,
        skipped + blocks * split // splits, skipped + blocks * (split + 1) // splits, start + rows // HEADS,
        start + count, latent_page_stride, rope_page_stride, scale, LATENT, ROPE, LATENT_UP, ROPE_UP, PAGE, KEYS, ROWS,
    )  # fmt: skip

    dims = tl.arange(0, LATENT_UP)[None, :]
    if (skipped > 0) & (split == 0):  # `_join_shared` has left the prefix's result in each tile's first part
        places = tl.load(shared_places + row) + tokens
        first_rows = places // SHARED_TOKENS * tl.load(shared_splits) * SHARED_ROWS
        prefix_rows = first_rows + places % SHARED_TOKENS * HEADS + rows % HEADS
        part = tl.load(shared_parts + prefix_rows[:, None] * LATENT_UP + dims, real[:, None], 0.0)
        top, total, mixed = fold_part(part, tl.load(shared_logs + prefix_rows, real, -1e30), top, total, mixed)
    if other_mixed is not None and split == 0:
        other = tl.load(other_mixed + offsets + dims, real[:, None] & (dims < LATENT), 0.0)
        other_log = tl.load(other_logs + first * HEADS + rows, real, -1e30) * LOG2_E
        top, total, mixed = fold_part(other, other_log, top, total, mixed)
    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits > 1:
        part_rows = (first_part + split) * (PROGRAMS * ROWS) + rows
        tl.store(parts + part_rows[:, None] * LATENT_UP + dims, mixed, real[:, None])
        tl.store(part_logs + part_rows, top + tl.log2(total), real)
    else:
        tl.store(out + offsets + dims, mixed.to(out.dtype.element_ty), real[:, None] & (dims < LATENT))


@triton.jit(do_not_specialize=["table_stride"])
def _attend_shared_latents(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    page_table: tl.tensor,
    token_stride: int,
    head_stride: int,
    latent_page_stride: int,
    rope_page_stride: int,
    table_stride: int,
    scale: float,
    slots: tl.tensor,
    listed_tokens: tl.tensor,  # this and the next four come from a `SharedWork`
    listed_pages: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,
    ROPE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    item = tl.program_id(0) // PROGRAMS
    splits = tl.load(counts)
    tiles = tl.load(counts + 1)
    if item >= splits * tiles:
        return
    tile = item % tiles
    split = item // tiles
    listed = listed_tokens + tile * TILE_TOKENS
    rows = tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    tokens = tl.load(listed + rows // HEADS, rows < TILE_TOKENS * HEADS, 0).to(tl.int64) - 1
    real = tokens >= 0
    offsets = (tokens * HEADS + rows % HEADS)[:, None] * LATENT
    rope_offsets = (tokens * token_stride + rows % HEADS * head_stride)[:, None]
    table = page_table + tl.load(slots + tl.load(listed) - 1) * table_stride  # every member has the same KV there
    length = tl.load(listed_pages + tile * TILE_TOKENS) * PAGE
    blocks = length // KEYS
    top, total, mixed = _fold_latents(
        absorbed + offsets, rotated + rope_offsets, real[:, None], latents, rope_keys, table,
        blocks * split // splits, blocks * (split + 1) // splits, tl.full([ROWS], length, tl.int32),
        length, latent_page_stride, rope_page_stride, scale, LATENT, ROPE, LATENT_UP, ROPE_UP, PAGE, KEYS, ROWS,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)
    part_rows = (tile * splits + split) * (PROGRAMS * ROWS) + rows
    dims = tl.arange(0, LATENT_UP)[None, :]
    tl.store(parts + part_rows[:, None] * LATENT_UP + dims, mixed / total[:, None], real[:, None])
    tl.store(part_logs + part_rows, top + tl.log2(total), real)


@triton.jit
def _join_shared(
    listed_tokens: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    part_logs: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    TOKENS_UP: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
) -> None:
    """Join a few rows of a tile's parts into its first part. There may be too many for a row's own program to read."""
    tile = tl.program_id(1)
    splits = tl.load(counts)
    places = tl.arange(0, TOKENS_UP)
    is_listed = tl.load(listed_tokens + tile * TILE_TOKENS + places, places < TILE_TOKENS, 0) > 0
    real_rows = tl.sum(is_listed.to(tl.int32), 0) * HEADS
    first_row = tl.program_id(0) * JOIN_ROWS
    if (splits > 1) & (first_row < real_rows):
        parts += tile * splits * (TILE_ROWS * WIDTH)
        part_logs += tile * splits * TILE_ROWS
        logs = join_rows(
            parts, parts, part_logs, splits, 0, first_row, real_rows,
            1, HEADS, WIDTH, WIDTH, TILE_ROWS, JOIN_ROWS, JOIN_PARTS,
        )  # fmt: skip
        tl.debug_barrier()  # every thread has to have read the old logs
        rows = first_row + tl.arange(0, JOIN_ROWS)
        tl.store(part_logs + rows, logs, rows < real_rows)


class AbsorbedLaunches:
    """One layer's launches. `absorbed` is [tokens, heads, latent] and dense, and `scale` is for scores in base 2."""

    def __init__(
        self, spec: MlaSpec, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: LayerCache, scale: float
    ) -> None:
        self._spec = spec
        self._batch = batch
        self._page_size = cache.values.shape[2]
        strides = *rotated.stride()[:2], cache.values.stride(0), cache.keys.stride(0), batch.page_table.stride(0)
        self._inputs = absorbed, rotated, cache.values, cache.keys, batch.page_table, *strides, scale

    def attend_shared(self, work: SharedWork) -> None:
        """Attend to the shared prefixes, and leave the results in `work`."""
        cut = work.cut
        results = work.splits, work.parts, work.part_logs
        launch(_attend_shared_latents, cut.programs * shared_items(cut))(
            *self._inputs, self._batch.slots, work.tokens, work.pages, *results, cut.tile_tokens, *self._sizes(cut),
            num_warps=cut.tile.warps, num_stages=cut.tile.stages,
        )  # fmt: skip
        width = work.parts.shape[1]
        block_rows, block_parts = join_block(width)
        launch(_join_shared, triton.cdiv(cut.item_rows, block_rows), cut.max_tiles)(
            work.tokens, *results, cut.tile_tokens, triton.next_power_of_2(cut.tile_tokens), self._spec.heads,
            width, cut.item_rows, block_rows, block_parts,
        )  # fmt: skip

    def attend(
        self,
        work: Work,
        shared: SharedWork | None,
        shared_tile: tuple[int, int],
        out: Tensor,
        others: SoftmaxPart | None,
    ) -> None:
        """Write each head's weighted sum of latents. `shared_tile` is the tokens and rows in a tile of `shared`."""
        cut = work.cut
        launch(_attend_latents, cut.programs * cut.max_items)(
            *self._inputs, out, work.items, work.parts, work.part_logs, self._batch.shared_pages,
            *shared_arguments(shared, work), *(others or (None, None)), *shared_tile, *self._sizes(cut),
            num_warps=cut.tile.warps, num_stages=cut.tile.stages,
        )  # fmt: skip
        join_parts(out, work, 1, self._spec.heads, self._spec.latent, cut.item_rows)

    def _sizes(self, cut: Cut) -> tuple[int, ...]:
        """Return the kernels' arguments from HEADS on."""
        spec = self._spec
        padded = padded_width(spec.latent), padded_width(spec.rope)
        return spec.heads, spec.latent, spec.rope, *padded, self._page_size, cut.tile.keys, cut.tile.rows, cut.programs
