"""Latent attention in Triton: writing a token's latent, and attending with all of a tile's heads at once."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.shapes import GpuShapes, MlaWorkspace
from splitfire.kernels.gpu.tiles import mla_cuts, padded_width
from splitfire.kernels.gpu.work import Work, join_parts, load_item, plan_work
from splitfire.kernels.specs import MlaSpec


@triton.jit
def _turn(at: tl.tensor, to: tl.tensor, present: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> None:
    """Rotate the adjacent pairs at `at` and store them at `to`. Both point to the first element of each pair."""
    first = tl.load(at, present, 0.0).to(tl.float32)
    second = tl.load(at + 1, present, 0.0).to(tl.float32)
    tl.store(to, (first * cos - second * sin).to(to.dtype.element_ty), present)
    tl.store(to + 1, (second * cos + first * sin).to(to.dtype.element_ty), present)


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_cache_latents(
    queries: tl.tensor,
    latents: tl.tensor,
    pages: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    token_stride: int,
    head_stride: int,
    latent_stride: int,
    page_stride: int,
    table_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    HALF: tl.constexpr,  # half of the rope part's width
    HEADS_UP: tl.constexpr,  # each `_UP` size is rounded up to a power of two
    LATENT_UP: tl.constexpr,
    HALF_UP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_UP)[:, None]
    dims = tl.arange(0, LATENT_UP)
    pairs = tl.arange(0, HALF_UP)[None, :]
    position = tl.load(positions + token)
    angles = cos_sin + position * (2 * HALF) + pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    sin = tl.load(angles + HALF, pairs < HALF, 0.0)
    at = queries + token * token_stride + heads * head_stride + 2 * pairs
    _turn(at, at, (heads < HEADS) & (pairs < HALF), cos, sin)

    page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
    source = latents + token * latent_stride
    place = pages + page * page_stride + position % PAGE * (LATENT + 2 * HALF)
    latent = tl.load(source + dims, dims < LATENT, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 0) / LATENT + eps) * tl.load(weight + dims, dims < LATENT, 0.0)
    tl.store(place + dims, latent.to(pages.dtype.element_ty), dims < LATENT)
    _turn(source + LATENT + 2 * pairs, place + LATENT + 2 * pairs, pairs < HALF, cos, sin)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_latents(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,  # this and the next two come from a `Work`
    parts: tl.tensor,
    part_logs: tl.tensor,
    page_table: tl.tensor,
    token_stride: int,  # of `rotated`
    head_stride: int,
    page_stride: int,
    table_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    LATENT_UP: tl.constexpr,
    ROPE_UP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,  # how many keys are read at a time, which divides PAGE
    ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Attend for one block of a tile's (token, head) pairs. A tile's blocks are neighbours, so keys stay in cache."""
    block = tl.program_id(0)
    first, count, slot, start, split, splits, first_part, _ = load_item(items, tl.program_id(1))
    if block * ROWS >= count * HEADS:
        return
    table = page_table + slot * table_stride
    rows = block * ROWS + tl.arange(0, ROWS)
    places = tl.arange(0, KEYS)
    dims = tl.arange(0, LATENT_UP)[None, :]
    turned = tl.arange(0, ROPE_UP)[None, :]
    real = (rows < count * HEADS)[:, None]
    offsets = (first.to(tl.int64) * HEADS + rows)[:, None] * LATENT + dims
    q = tl.load(absorbed + offsets, real & (dims < LATENT), 0.0)
    at = (first + rows // HEADS).to(tl.int64) * token_stride + rows % HEADS * head_stride
    q_rope = tl.load(rotated + at[:, None] + turned, real & (turned < ROPE), 0.0)

    steps = tl.cdiv(start + count, KEYS)
    top = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which sees nothing makes no NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, LATENT_UP], tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        page = tl.load(table + step * KEYS // PAGE).to(tl.int64)
        keys = pages + page * page_stride + (step * KEYS % PAGE + places)[:, None] * (LATENT + ROPE)
        written = (step * KEYS + places < start + count)[:, None]
        latent = tl.load(keys + dims, written & (dims < LATENT), 0.0)
        rope = tl.load(keys + LATENT + turned, written & (turned < ROPE), 0.0)
        scores = tl.dot(q, tl.trans(latent), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(rope), scores, input_precision="ieee")
        visible = (step * KEYS + places)[None, :] <= (start + rows // HEADS)[:, None]
        scores = tl.where(visible, scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(latent.dtype), latent, mixed * shrink[:, None], input_precision="ieee")
        top = new_top
        total = total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits > 1:
        part_rows = (first_part + split) * TILE_ROWS + rows
        tl.store(parts + part_rows[:, None] * LATENT_UP + dims, mixed, real)
        tl.store(part_logs + part_rows, top + tl.log2(total))
    else:
        tl.store(out + offsets, mixed.to(out.dtype.element_ty), real & (dims < LATENT))


@dataclass(frozen=True)
class MlaPlan:
    works: list[Work]
    out: Tensor | None  # in a padded batch every layer writes here, so that the padding's zeros are written once


class TritonMla(MlaWorkspace):
    name = "triton"
    reads_on_host = False

    def rope_and_cache(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
    ) -> None:
        sizes = q.shape[1], len(weight), q.shape[2] // 2
        launch(_rope_and_cache_latents, len(q))(
            q, latents, cache.values, cos_sin, weight, batch.slots, batch.positions, batch.page_table,
            *q.stride()[:2], latents.stride(0), cache.values.stride(0), batch.page_table.stride(0), eps,
            *sizes, *map(triton.next_power_of_2, sizes), cache.values.shape[2],
            num_warps=1,  # one warp, so that no thread reads a query that another has rotated
        )  # fmt: skip

    def prepare(self, spec: MlaSpec, batch: Batch) -> MlaPlan:
        dtype = self.precision.activation
        cuts = mla_cuts(self.card, spec, dtype, batch.shape, batch.widths)
        out_shape = batch.shape.tokens, spec.heads, spec.latent
        return MlaPlan(
            works=[plan_work(cut, batch, GpuShapes.page_size, padded_width(spec.latent)) for cut in cuts],
            out=torch.zeros(out_shape, dtype=dtype, device=batch.slots.device) if batch.is_padded else None,
        )

    def __call__(
        self, spec: MlaSpec, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: LayerCache, scale: float
    ) -> Tensor:
        plan: MlaPlan = batch.plans[spec]
        out = torch.empty_like(absorbed) if plan.out is None else plan.out
        keys = 16 if absorbed.itemsize > 2 else 32  # a block of keys has to fit shared memory beside the queries
        for work in plan.works:
            cut = work.cut
            tile_rows = cut.programs * cut.tile.rows
            launch(_attend_latents, cut.programs, cut.max_items)(
                absorbed, rotated, cache.values, out, work.items, work.parts, work.part_logs, batch.page_table,
                *rotated.stride()[:2], cache.values.stride(0), batch.page_table.stride(0), scale * math.log2(math.e),
                spec.heads, spec.latent, spec.rope, padded_width(spec.latent), padded_width(spec.rope),
                cache.values.shape[2], keys, cut.tile.rows, tile_rows,
                num_warps=cut.tile.warps, num_stages=cut.tile.stages,
            )  # fmt: skip
            join_parts(out, work, 1, spec.heads, spec.latent, tile_rows)
        return out
