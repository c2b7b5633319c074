"""Attention over a window of recent tokens and over compressed entries, as in DeepSeek V4.

A compressor's inputs are cached by position, like a window's KV, and not as a running state. An entry is made whenever
its last token is computed. A rejected draft is therefore simply overwritten, and a cache hit gives the same entries.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, Compressor, LayerCache
from splitfire.kernels.reference.attention import PagedBackend
from splitfire.kernels.reference.indexer import Selection, key_places, read_places, select_keys
from splitfire.kernels.reference.rowwise import normalise, rotate_pairs, write_pages, write_rows
from splitfire.kernels.specs import CompressedSpec


class CompressedAttention(PagedBackend[CompressedSpec]):
    """`window` and `inputs` are caches with a row for each recent token, and `entries` has one for each entry."""

    def prepare(self, spec: CompressedSpec, batch: Batch) -> Selection:
        return Selection(tiles=super().prepare(spec, batch))

    def rope_and_cache(
        self,
        spec: CompressedSpec,
        q: Tensor,
        kv: Tensor,
        batch: Batch,
        window: LayerCache,
        cos_sin: Tensor,
        weight: Tensor,
        eps: float,
    ) -> None:
        """Normalise and rotate [tokens, heads, size] queries in place. Do the same to the keys, and write them."""
        exact = self.precision.exact
        angles = cos_sin[batch.positions]
        q.copy_(_rotate_end(normalise(q.to(exact), 1.0, eps) if spec.norms_queries else q.to(exact), angles))
        keys = _rotate_end(normalise(kv[:, None].to(exact), weight, eps), angles)
        write_pages(window.keys, window.key_scales, keys, with_table(batch, window))

    def cache_inputs(self, values: Tensor, batch: Batch, inputs: LayerCache) -> None:
        write_pages(inputs.keys, None, values[:, None], with_table(batch, inputs))

    def compress(
        self,
        spec: CompressedSpec,
        compressor: Compressor,
        batch: Batch,
        inputs: LayerCache,
        pages: Tensor,
        scales: Tensor | None,
        cos_sin: Tensor,
    ) -> None:
        """Make the entry that ends at each token, if one does, and write it to `pages`."""
        page_size = inputs.keys.shape[2]
        size = len(compressor.norm_weight)
        width = compressor.bias.shape[1]
        tokens = _ending_tokens(spec, batch)
        slots = batch.slots[tokens]
        ends = batch.positions[tokens]
        positions = ends[:, None] + torch.arange(1 - width // size * spec.ratio, 1, device=ends.device)
        places = _recent_places(window_table(batch, inputs)[slots], positions, page_size)
        own_columns = inputs.keys.narrow(3, compressor.first_input, 2 * width)
        values, gates = read_places(own_columns, None, places, self.precision.exact).chunk(2, dim=2)
        gates = (gates + compressor.bias[positions % spec.ratio]).masked_fill_(places[..., None] < 0, -math.inf)
        if spec.overlaps:
            values, gates = (
                torch.cat([both[:, : spec.ratio, :size], both[:, spec.ratio :, size:]], 1) for both in (values, gates)
            )
        entries = normalise((values * gates.softmax(1)).sum(1, keepdim=True), compressor.norm_weight, compressor.eps)
        entries = _rotate_end(entries, cos_sin[ends + 1 - spec.ratio])
        write_rows(pages, scales, entries, batch.page_table[slots, ends // page_size], ends % page_size // spec.ratio)

    def pool(self, spec: CompressedSpec, batch: Batch, inputs: LayerCache) -> Tensor:
        """Return the mean of the values of the `ratio` tokens up to each token, weighted by a softmax of their gates.

        Unlike `compress`, this leaves the entry to the layer. The result is zero where no entry ends.
        """
        tokens = _ending_tokens(spec, batch)
        positions = batch.positions[tokens, None] + torch.arange(1 - spec.ratio, 1, device=tokens.device)
        places = _recent_places(window_table(batch, inputs)[batch.slots[tokens]], positions, inputs.keys.shape[2])
        values, gates = read_places(inputs.keys, None, places, self.precision.exact).chunk(2, dim=2)
        out = values.new_zeros((batch.shape.tokens, spec.size))
        out[tokens] = (values * gates.softmax(dim=1)).sum(dim=1)
        return out.to(self.precision.activation)

    def cache_entries(
        self, spec: CompressedSpec, rows: Tensor, batch: Batch, pages: Tensor, scales: Tensor | None, cos_sin: Tensor
    ) -> None:
        """Rotate the row of each token at which an entry ends, and write it to `pages`. The ratio divides a page."""
        tokens = _ending_tokens(spec, batch)
        starts = batch.positions[tokens] + 1 - spec.ratio
        entries = _rotate_end(rows[tokens, None].to(self.precision.exact), cos_sin[starts])
        numbers = starts // spec.ratio
        page_rows = pages.shape[2]
        write_rows(
            pages, scales, entries, batch.page_table[batch.slots[tokens], numbers // page_rows], numbers % page_rows
        )

    def select(
        self,
        spec: CompressedSpec,
        q: Tensor,
        weights: Tensor,
        batch: Batch,
        window: LayerCache,
        entries: LayerCache,
        cos_sin: Tensor,
    ) -> None:
        """Choose each token's entries, as `select_keys` describes."""
        assert spec.indexer
        select_keys(spec.indexer, batch.plans[spec], q, weights, batch, entries, cos_sin, window.keys.shape[2])

    def __call__(
        self,
        spec: CompressedSpec,
        q: Tensor,
        sinks: Tensor,
        batch: Batch,
        window: LayerCache,
        entries: LayerCache | None,
        cos_sin: Tensor,
        rope_positions: Tensor | None = None,
    ) -> Tensor:
        """Attend, and return [tokens, heads, size]. Padding gets zeros.

        The values have been rotated as keys, so each result is rotated back by its own token's angles. Those are
        at `rope_positions` if the batch's positions say only what each token sees.
        """
        plan: Selection = batch.plans[spec]
        exact = self.precision.exact
        page_size = window.keys.shape[2]
        out = torch.zeros_like(q)
        for tile in plan.tiles:
            positions = batch.positions[tile.tokens]
            recent = positions[:, None] + torch.arange(1 - spec.window, 1, device=q.device)
            table = window_table(batch, window)[tile.slot]
            places = _recent_places(table.expand(len(recent), -1), recent, page_size)
            keys = read_places(window.keys, window.key_scales, places, exact)
            if entries:
                if plan.places is None:
                    numbers = torch.arange(tile.length // spec.ratio, device=q.device)
                    chosen = key_places(batch.page_table[tile.slot], numbers, spec.ratio, page_size)
                    chosen = torch.where(numbers < (positions[:, None] + 1) // spec.ratio, chosen, -1)
                else:
                    chosen = plan.places[tile.tokens, : tile.length // spec.ratio]
                keys = torch.cat([keys, read_places(entries.keys, entries.key_scales, chosen, exact)], dim=1)
                places = torch.cat([places, chosen], dim=1)
            scores = (q[tile.tokens].to(exact) @ keys.mT * spec.size**-0.5).masked_fill_(places[:, None] < 0, -math.inf)
            weights = torch.cat([scores, sinks.expand(len(scores), -1)[..., None]], dim=2).softmax(dim=2)
            angles = cos_sin[positions if rope_positions is None else rope_positions[tile.tokens]]
            out[tile.tokens] = _rotate_end(weights[..., :-1] @ keys, angles, backward=True)
        return out


def window_table(batch: Batch, cache: LayerCache) -> Tensor:
    """Return the page table of a cache of recent tokens. Where no window is freed, that is the batch's."""
    return batch.page_table if cache.page_table is None else cache.page_table


def _ending_tokens(spec: CompressedSpec, batch: Batch) -> Tensor:
    """Return the tokens at which an entry ends."""
    real_positions = batch.positions[: int(batch.row_starts[-1])]
    return ((real_positions + 1) % spec.ratio == 0).nonzero()[:, 0]


def with_table(batch: Batch, cache: LayerCache) -> Batch:
    return replace(batch, page_table=window_table(batch, cache))


def _recent_places(page_tables: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Return the places of each row of positions, from that row's page table. A negative position gives -1."""
    pages = page_tables.gather(1, positions.clamp(min=0).long() // page_size)
    return torch.where(positions < 0, -1, pages * page_size + positions % page_size)


def _rotate_end(heads: Tensor, angles: Tensor, *, backward: bool = False) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=2)
    before, end = heads.tensor_split([heads.shape[2] - angles.shape[1]], dim=2)
    return torch.cat([before, rotate_pairs(end, cos, -sin if backward else sin)], dim=2)
