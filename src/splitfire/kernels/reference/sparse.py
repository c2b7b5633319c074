"""Sparse latent attention, in which a token attends only to the positions that an indexer has chosen."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.reference.attention import Mla, per_head
from splitfire.kernels.reference.indexer import Selection, index_rope, read_places, select_keys
from splitfire.kernels.reference.rowwise import write_pages
from splitfire.kernels.specs import MlaSpec, SparseMlaSpec

INDEX_NORM_EPS = 1e-6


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
        """Give the indexer's [tokens, size] keys a layer norm and rope, and write them to their pages."""
        assert cache.index_keys is not None
        exact = self.precision.exact
        normed = functional.layer_norm(keys.to(exact), weight.shape, weight.to(exact), bias.to(exact), INDEX_NORM_EPS)
        rotated = index_rope(spec.indexer, normed[:, None], cos_sin[batch.positions])
        write_pages(cache.index_keys, cache.index_scales, rotated, batch)

    def select(
        self, spec: SparseMlaSpec, q: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor
    ) -> None:
        """Choose each token's positions, as `select_keys` describes."""
        select_keys(spec.indexer, batch.plans[spec], q, weights, batch, cache, cos_sin, cache.keys.shape[2])

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        """Attend as `Mla` does, but only to the positions that `select` last chose in this pass."""
        plan: Selection = batch.plans[spec]
        assert plan.places is not None
        exact = self.precision.exact
        absorbed = per_head(q[..., : spec.nope], up[:, : spec.nope])
        queries = torch.cat([absorbed, q[..., spec.nope :]], dim=2).to(exact) * scale
        mixed = absorbed.zero_()
        for tile in plan.tiles:
            places = plan.places[tile.tokens, : tile.length]
            latents = read_places(cache.values, cache.value_scales, places, exact)
            keys = torch.cat([latents, read_places(cache.keys, None, places, exact)], dim=2)
            scores = (queries[tile.tokens] @ keys.mT).masked_fill_(places[:, None] < 0, -math.inf)
            mixed[tile.tokens] = scores.softmax(dim=2) @ latents
        return per_head(mixed, up[:, spec.nope :].mT)
