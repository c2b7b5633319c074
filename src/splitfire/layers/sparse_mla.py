"""Latent attention over only the positions that an indexer chooses, as in DeepSeek-V3.2 and GLM-5."""

from dataclasses import asdict, replace

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.specs import IndexerSpec, MlaSpec, SparseMlaSpec
from splitfire.layers.builder import Builder
from splitfire.layers.mla import MlaAttention
from splitfire.weights.pieces import Piece


class SparseMlaAttention(MlaAttention):
    """A layer without an indexer attends to what the last indexer before it chose, and caches no key for one.

    Every rank runs the whole indexer, because each needs the choice.
    """

    def __init__(self, build: Builder, name: str, config: ModelConfig, indexer: IndexerSpec, has_indexer: bool) -> None:
        self._indexer = indexer
        super().__init__(build, name, config)
        self.has_indexer = has_indexer
        if not has_indexer:
            return
        heads = indexer.heads
        size = indexer.size
        self._index_queries = build.matrix(Piece(f"{name}.indexer.wq_b.weight", (heads * size, config.q_lora_rank)))
        self._index_key = build.matrix(Piece(f"{name}.indexer.wk.weight", (size, config.hidden_size)))
        self._key_norm = [build.vector(Piece(f"{name}.indexer.k_norm.{part}", (size,))) for part in ("weight", "bias")]
        self._head_weights = build.router(Piece(f"{name}.indexer.weights_proj.weight", (heads, config.hidden_size)))
        self.kv_part = replace(self.kv_part, index_size=size)
        indexer_activations = 2 * config.q_lora_rank + self._kv_width + heads * (size + 2)
        self.peak_activations = max(self.peak_activations, indexer_activations)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._attend(self._write_and_select(x, batch, cache), batch, cache)

    def write_kv(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        if self.has_indexer:
            self._write_index_keys(x, batch, cache)
        return super().write_kv(x, batch, cache)

    def _spec_for(self, dense: MlaSpec) -> MlaSpec:
        return SparseMlaSpec(**asdict(dense), indexer=self._indexer)

    def _write_and_select(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        query_inputs, latents = self._project_down(x)
        if self.has_indexer:
            self._write_index_keys(x, batch, cache)
            self._select(x, query_inputs, batch, cache)
        return self._write_latents(query_inputs, latents, batch, cache)

    def _write_index_keys(self, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        weight, bias = (vector.tensor for vector in self._key_norm)
        keys = self._index_key.multiply(x)
        backend = self._kernels.backend(self.spec.operation)
        backend.cache_index_keys(self.spec, keys, batch, cache, self._rope.table, weight, bias)

    def _select(self, x: Tensor, query_inputs: Tensor, batch: Batch, cache: LayerCache) -> None:
        q = self._index_queries.multiply(query_inputs).unflatten(1, (self._indexer.heads, -1))
        backend = self._kernels.backend(self.spec.operation)
        backend.select(self.spec, q, self._head_weights.multiply_exactly(x), batch, cache, self._rope.table)
