"""Causal attention over paged KV: grouped-query, and multi-head latent (MLA)."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import Batch, BatchShape, LayerCache
from splitfire.kernels.reference.rowwise import normalise, read_pages, rotate_pairs, write_pages
from splitfire.kernels.specs import AttentionSpec, CompressedSpec, MlaSpec
from splitfire.sizes import cdiv

S = TypeVar("S", AttentionSpec, MlaSpec, CompressedSpec)

_TILE_TOKENS = 64  # the most tokens whose scores are held in memory at once


class Tile(NamedTuple):
    """A run of one row's tokens that attend together."""

    tokens: slice
    slot: int
    length: int  # the number of positions that the tile's last token sees


class PagedBackend(Backend, Generic[S]):
    """An attention backend. It plans a step's work once, and every layer of that spec then runs the plan."""

    reads_on_host = True

    def workspace_bytes(self, spec: S, shape: BatchShape) -> int:
        """Return the most device memory that a plan takes for a batch of that shape."""
        return 0

    def prepare(self, spec: S, batch: Batch) -> Any:
        """Return the plan, which the backend finds again in `batch.plans[spec]`."""
        positions = batch.positions.tolist()
        rows = zip(itertools.pairwise(batch.row_starts.tolist()), batch.row_slots.tolist(), strict=True)
        tiles = []
        for (start, end), slot in rows:
            for first in range(start, end, _TILE_TOKENS):
                last = min(first + _TILE_TOKENS, end)
                tiles.append(Tile(slice(first, last), slot, positions[last - 1] + 1))
        return tiles


class PagedAttention(PagedBackend[AttentionSpec]):
    def __call__(
        self, spec: AttentionSpec, q: Tensor, batch: Batch, cache: LayerCache, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend with [tokens, heads * head_size] queries. The result is good until the next call.

        Padding tokens get zeros. If the spec has sinks, `sinks` is each head's score for its sink, in the exact dtype.
        """
        exact = self.precision.exact
        out = q.new_zeros(q.shape)
        for tokens, pages, visible in _each_tile(batch, batch.plans[spec], cache, spec):
            length = visible.shape[1]
            k = read_pages(cache.keys, cache.key_scales, pages, length, exact)[None]
            v = read_pages(cache.values, cache.value_scales, pages, length, exact)[None]
            queries = q[tokens].unflatten(1, (-1, spec.head_size)).transpose(0, 1).to(exact)
            # A KV head's query heads lie along the tokens, so that its keys need not be repeated for each head.
            grouped = queries.reshape(1, spec.kv_heads, -1, spec.head_size)
            visible = visible.repeat(spec.group, 1)
            if spec.cap or sinks is not None:
                mixed = _weigh(spec, grouped @ k.mT * scale, visible, sinks) @ v
            else:
                mixed = functional.scaled_dot_product_attention(grouped, k, v, visible, scale=scale)
            out[tokens] = mixed.reshape(queries.shape).transpose(0, 1).flatten(1)
        return out


class SoftmaxPart(NamedTuple):
    """Attention's result for some of the keys. Both tensors are dense, and in the exact dtype."""

    mixed: Tensor  # [tokens, heads, size]
    logs: Tensor  # [tokens, heads]: the logarithm of the softmax's denominator


class Mla(PagedBackend[MlaSpec]):
    def rope_and_cache(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
    ) -> None:
        """Rotate [tokens, heads, rope] queries in place. Write each latent, normalised, with its rope part rotated.

        In MLA, rope rotates adjacent pairs, not a head's two halves.
        """
        exact = self.precision.exact
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=2)

        q.copy_(rotate_pairs(q.to(exact), cos, sin))
        latent, rope = latents[:, None].to(exact).split([len(weight), q.shape[2]], dim=2)
        write_pages(cache.values, cache.value_scales, normalise(latent, weight, eps), batch)
        write_pages(cache.keys, cache.key_scales, rotate_pairs(rope, cos, sin), batch)

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        """Attend with [tokens, heads, nope + rope] queries, and return [tokens, heads, value]. Padding gets zeros.

        `up` is [heads, nope + value, latent], and makes each head's key and value from a latent. Here its keys' part is
        applied to the queries instead (they "absorb" it), and its values' part to the weighted sums of the latents.
        """
        absorbed = per_head(q[..., : spec.nope], up[:, : spec.nope])
        mixed = self.mix(spec, absorbed, q[..., spec.nope :], batch, cache, scale)
        return per_head(mixed, up[:, spec.nope :].mT)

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
        """Return each head's weighted sum of latents, with those of `others`. No row may have expanded keys.

        The queries' two parts are [tokens, heads, size]. `absorbed` is dense, and may be overwritten.
        """
        exact = self.precision.exact
        queries = torch.cat([absorbed, rotated], dim=2).to(exact) * scale
        mixed = absorbed.zero_()
        for tokens, pages, visible in _each_tile(batch, batch.plans[spec], cache):
            latents = read_pages(cache.values, cache.value_scales, pages, visible.shape[1], exact)[0]
            rope_keys = read_pages(cache.keys, cache.key_scales, pages, visible.shape[1], exact)[0]
            scores = queries[tokens] @ torch.cat([latents, rope_keys], dim=1).T
            result = scores.masked_fill_(~visible[:, None], -math.inf).softmax(dim=2) @ latents
            if others:
                share = (others.logs[tokens] - scores.logsumexp(dim=2)).sigmoid()
                result = result.lerp(others.mixed[tokens], share[..., None])
            mixed[tokens] = result
        return mixed


def attend_both_ways(
    spec: AttentionSpec, q: Tensor, out: Tensor, batch: Batch, cache: LayerCache, scale: float
) -> None:
    """Redo a window layer's attention for the batch's images, whose tokens also see their image's later tokens.

    This serves every backend, since it is a small part of a prompt's work.
    """
    assert batch.images and not spec.cap and not spec.sinks
    page_size = cache.keys.shape[2]
    for tokens, slot, position in batch.images.blocks:
        end = position + tokens.stop - tokens.start
        first_page = spec.first_visible(position) // page_size
        pages = batch.page_table[slot, first_page : cdiv(end, page_size)]
        seen = torch.arange(first_page * page_size, end, device=q.device)
        visible = seen > batch.positions[tokens, None] - spec.window
        k = read_pages(cache.keys, cache.key_scales, pages, len(seen), q.dtype)
        v = read_pages(cache.values, cache.value_scales, pages, len(seen), q.dtype)
        queries = q[tokens].unflatten(1, (spec.kv_heads, spec.group, -1)).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(
            queries.flatten(1, 2)[None], k[None], v[None], visible.repeat(spec.group, 1), scale=scale
        )
        out[tokens] = mixed.reshape(queries.shape).permute(2, 0, 1, 3).flatten(1)


def per_head(x: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply [tokens, heads, inputs] by [heads, inputs, outputs]."""
    if out is None:
        out = x.new_empty((*x.shape[:2], weights.shape[2]))
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out


def _weigh(spec: AttentionSpec, scores: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """Turn [1, kv_heads, group * tokens, keys] scores into weights, with any cap and sinks."""
    if spec.cap:
        scores = spec.cap * (scores / spec.cap).tanh()
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is None:
        return scores.softmax(dim=3)
    sink_scores = sinks.repeat_interleave(scores.shape[2] // spec.group).view(*scores.shape[:3], 1)
    return torch.cat([scores, sink_scores], dim=3).softmax(dim=3)[..., :-1]


def _each_tile(
    batch: Batch, tiles: list[Tile], cache: LayerCache, spec: AttentionSpec | None = None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each tile's tokens, the pages that they see, and a mask of the positions there that each one sees."""
    page_size = cache.keys.shape[2]
    for tile in tiles:
        positions = batch.positions[tile.tokens, None]
        first_position = tile.length - len(positions)
        first_page = spec.first_visible(first_position) // page_size if spec else 0
        earlier = torch.arange(first_page * page_size, tile.length, device=positions.device)
        visible = earlier <= positions
        if spec and spec.chunk:
            visible &= earlier >= positions - positions % spec.chunk
        elif spec and spec.window:
            visible &= earlier > positions - spec.window
        yield tile.tokens, batch.page_table[tile.slot, first_page : cdiv(tile.length, page_size)], visible
