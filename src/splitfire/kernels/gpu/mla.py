"""Latent attention in Triton: writing a latent, and choosing for each row between absorbed and expanded keys."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.backend import Precision
from splitfire.kernels.batch import Batch, Ints, LayerCache
from splitfire.kernels.gpu import mla_tiles
from splitfire.kernels.gpu.fp8_kv import encode, query_dtype, scale_for, scales_after
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.mla_absorbed import AbsorbedLaunches
from splitfire.kernels.gpu.mla_expanded import ExpandedWork, attend_expanded, plan_expanded
from splitfire.kernels.gpu.prefixes import SharedWork, plan_shared
from splitfire.kernels.gpu.shapes import GpuShapes, MlaWorkspace
from splitfire.kernels.gpu.softmax import LOG2_E
from splitfire.kernels.gpu.tiles import Card, padded_width
from splitfire.kernels.gpu.work import Work, plan_work
from splitfire.kernels.reference.attention import SoftmaxPart, per_head
from splitfire.kernels.specs import MlaSpec
from splitfire.kernels.streams import Streams
from splitfire.sizes import cdiv

_PAGE = GpuShapes.page_size
_HEADS_AT_ONCE = tl.constexpr(64)  # the rope parts of more heads would not fit in one warp's registers


@triton.jit
def turn_pairs(at: tl.tensor, to: tl.tensor, present: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> None:
    """Rotate the adjacent pairs at `at` and store them at `to`. Both point to the first element of each pair."""
    first = tl.load(at, present, 0.0).to(tl.float32)
    second = tl.load(at + 1, present, 0.0).to(tl.float32)
    tl.store(to, (first * cos - second * sin).to(to.dtype.element_ty), present)
    tl.store(to + 1, (second * cos + first * sin).to(to.dtype.element_ty), present)


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_cache_latents(
    queries: tl.tensor,
    latents: tl.tensor,
    latent_pages: tl.tensor,
    rope_pages: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    token_stride: int,
    head_stride: int,
    latent_stride: int,
    latent_page_stride: int,
    rope_page_stride: int,
    table_stride: int,
    eps: float,
    LATENT_STRIDE: tl.constexpr,  # this and the next are the distances between the tokens of a page
    ROPE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    HALF: tl.constexpr,  # half of the rope part's width
    HEADS_UP: tl.constexpr,  # each `_UP` size is rounded up to a power of two
    LATENT_UP: tl.constexpr,
    HALF_UP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, LATENT_UP)
    pairs = tl.arange(0, HALF_UP)[None, :]
    position = tl.load(positions + token)
    angles = cos_sin + position * (2 * HALF) + pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    sin = tl.load(angles + HALF, pairs < HALF, 0.0)
    for first_head in tl.static_range(0, HEADS, _HEADS_AT_ONCE):
        heads = first_head + tl.arange(0, min(HEADS_UP, _HEADS_AT_ONCE))[:, None]
        at = queries + token * token_stride + heads * head_stride + 2 * pairs
        turn_pairs(at, at, (heads < HEADS) & (pairs < HALF), cos, sin)

    page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
    source = latents + token * latent_stride
    place = position % PAGE
    latent = tl.load(source + dims, dims < LATENT, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 0) / LATENT + eps) * tl.load(weight + dims, dims < LATENT, 0.0)
    latent_pages += page * latent_page_stride
    if latent_pages.dtype.element_ty == tl.uint8:
        scale = scale_for(tl.max(tl.abs(latent), 0))
        tl.store(scales_after(latent_pages, PAGE * LATENT) + place, scale)
        latent = encode(latent / scale)
    tl.store(latent_pages + place * LATENT_STRIDE + dims, latent, dims < LATENT)
    rope_key = rope_pages + page * rope_page_stride + place * ROPE_STRIDE
    turn_pairs(source + LATENT + 2 * pairs, rope_key + 2 * pairs, pairs < HALF, cos, sin)


def rope_and_cache_latents(
    q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
) -> None:
    sizes = q.shape[1], len(weight), q.shape[2] // 2
    launch(_rope_and_cache_latents, len(q))(
        q, latents, cache.values, cache.keys, cos_sin, weight, batch.slots, batch.positions, batch.page_table,
        *q.stride()[:2], latents.stride(0), cache.values.stride(0), cache.keys.stride(0),
        batch.page_table.stride(0), eps, cache.values.stride(2), cache.keys.stride(2),
        *sizes, *(triton.next_power_of_2(max(1, size)) for size in sizes), cache.keys.shape[2],
        num_warps=1,  # one warp, so that no thread reads a query that another has rotated
    )  # fmt: skip


@dataclass(frozen=True)
class MlaPlan:
    decode: Work | None
    prefill: Work | None  # for the prompts that are too short for `expanded`
    shared: SharedWork | None
    expanded: ExpandedWork | None
    absorbed_runs: list[slice]  # the tokens that are not in `expanded`
    mixed: Tensor | None  # in a padded batch every layer writes here, so that the padding's zeros are written once


class TritonMla(MlaWorkspace):
    name = "triton"
    reads_on_host = False
    rope_and_cache = staticmethod(rope_and_cache_latents)

    def __init__(self, precision: Precision, card: Card, streams: Streams) -> None:
        super().__init__(precision, card)
        self._streams = streams

    def prepare(self, spec: MlaSpec, batch: Batch) -> MlaPlan:
        dtype = self.precision.activation
        width = padded_width(spec.latent)
        limit = mla_tiles.NEVER
        expanded = None
        absorbed_runs = [slice(None)]
        # The number of launches depends on the rows' lengths, so a graph, which knows none, cannot expand keys.
        if batch.widths is not None and batch.pasts is not None:
            limit = mla_tiles.expanded_width(self.card, spec, dtype)
            expanded = self._plan_expanded(spec, batch.widths, batch.pasts, limit)
            absorbed_runs = _token_runs(batch.widths, batch.widths < limit)
        decode, prefill = mla_tiles.absorbed_cuts(self.card, spec, dtype, batch.shape, batch.widths, limit)
        shared = mla_tiles.shared_cut(self.card, spec, dtype, batch.shape) if decode else None
        mixed_shape = batch.shape.tokens, spec.heads, spec.latent
        return MlaPlan(
            decode=plan_work(decode, batch, _PAGE, width, skips_shared=shared is not None) if decode else None,
            prefill=plan_work(prefill, batch, _PAGE, width) if prefill else None,
            shared=plan_shared(shared, batch, width) if shared else None,
            expanded=expanded,
            absorbed_runs=absorbed_runs,
            mixed=torch.zeros(mixed_shape, dtype=dtype, device=batch.slots.device) if batch.is_padded else None,
        )

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        plan: MlaPlan = batch.plans[spec]
        out = q.new_empty((len(q), spec.heads, spec.value))
        if plan.absorbed_runs:
            self._attend_absorbed(spec, q, up, out, batch, cache, scale)
        if plan.expanded:
            attend_expanded(spec, plan.expanded, q, up, out, batch, cache, scale * LOG2_E.value)
        return out

    def mix(
        self,
        spec: MlaSpec,
        absorbed: Tensor,
        rotated: Tensor,
        batch: Batch,
        cache: LayerCache,
        scale: float,
        others: SoftmaxPart | None = None,
    ) -> Tensor:
        plan: MlaPlan = batch.plans[spec]
        mixed = rotated.new_empty(absorbed.shape) if plan.mixed is None else plan.mixed
        absorbed = absorbed.to(query_dtype(rotated, cache))
        launches = AbsorbedLaunches(spec, absorbed, rotated, batch, cache, scale * LOG2_E.value)
        shared_tile = mla_tiles.shared_tile(self.card, spec, rotated.dtype)
        if plan.prefill:
            launches.attend(plan.prefill, None, shared_tile, mixed, others)
        if plan.shared:
            launches.attend_shared(plan.shared)
        if plan.decode:
            launches.attend(plan.decode, plan.shared, shared_tile, mixed, others)
        return mixed

    def _plan_expanded(self, spec: MlaSpec, widths: Ints, pasts: Ints, least_width: int) -> ExpandedWork | None:
        dtype = self.precision.activation
        row_pages = {
            int(row): cdiv(int(pasts[row] + widths[row]), _PAGE) for row in np.flatnonzero(widths >= least_width)
        }
        if not row_pages:
            return None
        blocks = mla_tiles.pack_blocks(row_pages, mla_tiles.expanded_pages(spec, dtype, _PAGE))
        return plan_expanded(blocks, widths, mla_tiles.expanded_tile(self.card, dtype), _PAGE, self._streams)

    def _attend_absorbed(
        self, spec: MlaSpec, q: Tensor, up: Tensor, out: Tensor, batch: Batch, cache: LayerCache, scale: float
    ) -> None:
        plan: MlaPlan = batch.plans[spec]
        absorbed = q.new_empty((len(q), spec.heads, spec.latent), dtype=query_dtype(q, cache))
        for run in plan.absorbed_runs:
            if absorbed.dtype == q.dtype:
                per_head(q[run, :, : spec.nope], up[:, : spec.nope], absorbed[run])
            else:
                absorbed[run] = per_head(q[run, :, : spec.nope], up[:, : spec.nope])
        mixed = self.mix(spec, absorbed, q[..., spec.nope :], batch, cache, scale)
        for run in plan.absorbed_runs:
            per_head(mixed[run], up[:, spec.nope :].mT, out[run])


def _token_runs(widths: Ints, chosen: np.ndarray) -> list[slice]:
    """Return the tokens of the chosen rows, with those of neighbouring rows in one run."""
    row_starts = np.concatenate([[0], np.cumsum(widths)])
    edges = row_starts[np.flatnonzero(np.diff(chosen, prepend=False, append=False))]
    return [slice(start, end) for start, end in edges.reshape(-1, 2).tolist()]
