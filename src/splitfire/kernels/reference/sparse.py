"""Sparse latent attention: an indexer scores every earlier position, and a token attends only to the best ones.

The indexer is a small attention without values. A position's score is the weighted sum, over the indexer's heads, of
`relu(query . key)`. Only the order of the scores matters, so the constant factors that models give them are left out.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.kv_format import from_fp8
from splitfire.kernels.reference.attention import Mla, each_tile, per_head
from splitfire.kernels.reference.rowwise import read_pages, rotate, rotate_pairs, write_pages
from splitfire.kernels.specs import MlaSpec, SparseMlaSpec

INDEX_NORM_EPS = 1e-6

_SCORED_KEYS = 4096  # the most keys for which every head's score is held in memory at once


@dataclass
class Selection:
    """The plan of one pass. It keeps the last indexer's choice, which layers without an indexer use again."""

    tiles: Any = None
    # [tokens, top_k] int32: the chosen positions in their order, each as `page * page_size + place`, and then -1.
    places: Tensor | None = None


class SparseMla(Mla):
    def prepare(self, spec: MlaSpec, batch: Batch) -> Selection:
        return Selection(tiles=super().prepare(spec, batch))

    def cache_index_keys(
        self,
        spec: SparseMlaSpec,
        keys: Tensor,
        batch: Batch,
        cache: LayerCache,
        cos_sin: Tensor,
        weight: Tensor,
        bias: Tensor,
    ) -> None:
        """Give [tokens, index_size] keys a layer norm and rope, and write them to their pages."""
        assert cache.index_keys is not None
        exact = self.precision.exact
        normed = functional.layer_norm(keys.to(exact), weight.shape, weight.to(exact), bias.to(exact), INDEX_NORM_EPS)
        write_pages(cache.index_keys, cache.index_scales, _rotated(spec, normed[:, None], batch, cos_sin), batch)

    def select(
        self, spec: SparseMlaSpec, q: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor
    ) -> None:
        """Choose each token's positions, and keep them in the plan. Of equal scores, the earlier position wins.

        `q` is [tokens, index_heads, index_size], before rope. `weights` is [tokens, index_heads], in the exact dtype.
        """
        assert cache.index_keys is not None
        plan: Selection = batch.plans[spec]
        exact = self.precision.exact
        page_size = cache.index_keys.shape[2]
        q = _rotated(spec, q.to(exact), batch, cos_sin)
        plan.places = torch.full((len(q), spec.top_k), -1, dtype=torch.int32, device=q.device)
        for tokens, pages, visible in each_tile(batch, plan.tiles, cache):
            blocks = []
            for block_pages in pages.split(_SCORED_KEYS // page_size):
                keys = read_pages(cache.index_keys, cache.index_scales, block_pages, _SCORED_KEYS, exact)[0]
                blocks.append(weights[tokens, None] @ (q[tokens] @ keys.T).relu_())
            scores = torch.cat(blocks, dim=2)[:, 0, : visible.shape[1]].masked_fill(~visible, -math.inf)
            positions = _best_positions(scores, spec.top_k)
            places = pages[positions // page_size] * page_size + positions % page_size
            plan.places[tokens, : positions.shape[1]] = places.masked_fill_(~visible.gather(1, positions), -1).int()

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        """Attend as `Mla` does, but only to the positions that `select` last chose in this pass."""
        plan: Selection = batch.plans[spec]
        assert plan.places is not None
        exact = self.precision.exact
        page_size = cache.values.shape[2]
        absorbed = per_head(q[..., : spec.nope], up[:, : spec.nope])
        queries = torch.cat([absorbed, q[..., spec.nope :]], dim=2).to(exact) * scale
        mixed = absorbed.zero_()
        for tile in plan.tiles:
            places = plan.places[tile.tokens, : tile.length]
            is_unused = places < 0
            places = torch.where(is_unused, places[:, :1], places)  # any other place might hold NaN
            at = places // page_size, 0, places % page_size
            latents = cache.values[at].to(exact)
            if cache.value_scales is not None:
                latents = from_fp8(cache.values[at], cache.value_scales[at], exact)
            scores = queries[tile.tokens] @ torch.cat([latents, cache.keys[at].to(exact)], dim=2).mT
            mixed[tile.tokens] = scores.masked_fill_(is_unused[:, None], -math.inf).softmax(dim=2) @ latents
        return per_head(mixed, up[:, spec.nope :].mT)


def _rotated(spec: SparseMlaSpec, heads: Tensor, batch: Batch, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[batch.positions, None].chunk(2, dim=2)
    return rotate_pairs(heads, cos, sin) if spec.adjacent_pairs else rotate(heads, cos, sin)


def _best_positions(scores: Tensor, count: int) -> Tensor:
    """Return the positions of each row's `count` highest scores, in order. `topk` alone breaks ties at will."""
    scores = scores.nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    count = min(count, scores.shape[1])
    least = scores.topk(count, sorted=False).values.amin(dim=1, keepdim=True)
    is_above = scores > least
    is_tied = scores == least
    is_kept = is_above | is_tied & (is_tied.cumsum(dim=1) <= count - is_above.sum(dim=1, keepdim=True))
    return is_kept.nonzero()[:, 1].view(len(scores), count)
