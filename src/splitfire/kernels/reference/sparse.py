"""Sparse latent attention, in which a token attends only to the positions that an indexer has chosen."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.reference.attention import Mla, per_head
from splitfire.kernels.reference.compressed import window_table, with_table
from splitfire.kernels.reference.indexer import Selection, index_rope, key_places, read_places, select_keys
from splitfire.kernels.reference.rowwise import write_pages, write_rows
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

    def pool_index_keys(
        self, spec: SparseMlaSpec, gates: Tensor, bias: Tensor, batch: Batch, inputs: LayerCache, cache: LayerCache
    ) -> None:
        """Write the tokens' gates to `inputs`, which has their keys already. Then make the key of each pool that ends.

        Each channel of a pool's key is a mean of its tokens' keys, weighted by the softmax of `gates + bias`. `bias` is
        [ratio, size]. The inputs are cached by position, so a rejected draft is simply overwritten.
        """
        assert inputs.index_keys is not None and cache.index_keys is not None
        exact = self.precision.exact
        ratio = spec.indexer.ratio
        page_size = inputs.keys.shape[2]
        write_pages(inputs.keys, None, gates[:, None], with_table(batch, inputs))
        real_positions = batch.positions[: int(batch.row_starts[-1])]
        (tokens,) = ((real_positions + 1) % ratio == 0).nonzero(as_tuple=True)
        pages = batch.slots[tokens], batch.positions[tokens] // page_size
        pools = batch.positions[tokens] % page_size // ratio
        keys, gates = (
            plane.unflatten(2, (-1, ratio))[window_table(batch, inputs)[pages], :, pools].to(exact)
            for plane in (inputs.index_keys, inputs.keys)
        )
        pooled = (keys * (gates + bias).softmax(dim=2)).sum(dim=2)
        write_rows(cache.index_keys, cache.index_scales, pooled, batch.page_table[pages], pools)

    def select(
        self, spec: SparseMlaSpec, q: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor
    ) -> None:
        """Choose each token's positions, as `select_keys` describes."""
        select_keys(spec.indexer, batch.plans[spec], q, weights, batch, cache, cos_sin, cache.keys.shape[2])

    def __call__(self, spec: MlaSpec, q: Tensor, up: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        """Attend as `Mla` does, but only to the positions that `select` last chose in this pass."""
        plan: Selection = batch.plans[spec]
        assert plan.places is not None and isinstance(spec, SparseMlaSpec)
        ratio = spec.indexer.ratio
        exact = self.precision.exact
        absorbed = per_head(q[..., : spec.nope], up[:, : spec.nope])
        queries = torch.cat([absorbed, q[..., spec.nope :]], dim=2).to(exact) * scale
        mixed = absorbed.zero_()
        for tile in plan.tiles:
            chosen = plan.places[tile.tokens, : tile.length // ratio]
            table = batch.page_table[tile.slot]
            places = _token_places(chosen, batch.positions[tile.tokens, None], table, ratio, cache.keys.shape[2])
            latents = read_places(cache.values, cache.value_scales, places, exact)
            keys = torch.cat([latents, read_places(cache.keys, None, places, exact)], dim=2)
            scores = (queries[tile.tokens] @ keys.mT).masked_fill_(places[:, None] < 0, -math.inf)
            mixed[tile.tokens] = scores.softmax(dim=2) @ latents
        return per_head(mixed, up[:, spec.nope :].mT)


def _token_places(chosen: Tensor, positions: Tensor, page_table: Tensor, ratio: int, page_size: int) -> Tensor:
    """Return the places of the tokens in the chosen pools, and then in each position's unfinished pool, or -1."""
    members = torch.arange(ratio, device=chosen.device)
    pooled = torch.where(chosen[..., None] < 0, -1, chosen[..., None] * ratio + members)
    latest = (positions + 1) // ratio * ratio + members[:-1]
    unfinished = key_places(page_table, latest.minimum(positions), 1, page_size).masked_fill_(latest > positions, -1)
    return torch.cat([pooled.flatten(1), unfinished], dim=1)
