"""Latent attention over only the positions that an indexer chooses, as in DeepSeek-V3.2 and GLM-5."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.reference.compressed import with_table
from splitfire.kernels.specs import IndexerSpec, MlaSpec, SparseMlaSpec
from splitfire.kv.spec import KvPart
from splitfire.layers.builder import Builder
from splitfire.layers.mla import MlaAttention
from splitfire.weights.pieces import Piece

Caches = LayerCache | Sequence[LayerCache]


class SparseMlaAttention(MlaAttention):
    """A layer without an indexer attends to what the last indexer before it chose, and caches no key for one.

    Every rank runs the whole indexer, because each needs the choice. If it has one key for each pool of tokens, the
    layer has two more caches: the pools' keys, and the recent tokens' gates and keys from which those are made.
    """

    def __init__(self, build: Builder, name: str, config: ModelConfig, indexer: IndexerSpec, has_indexer: bool) -> None:
        self._indexer = indexer
        super().__init__(build, name, config, eps=config.rms_norm_eps)
        self.has_indexer = has_indexer
        self.more_kv_parts: tuple[KvPart, ...] = ()
        if not has_indexer:
            return
        heads = indexer.heads
        size = indexer.size
        hidden = config.hidden_size
        self._index_queries = build.matrix(Piece(f"{name}.indexer.wq_b.weight", (heads * size, config.q_lora_rank)))
        self._index_key = build.matrix(Piece(f"{name}.indexer.wk.weight", (size, hidden)))
        self._key_norm = [build.vector(Piece(f"{name}.indexer.k_norm.{part}", (size,))) for part in ("weight", "bias")]
        self._head_weights = build.router(Piece(f"{name}.indexer.weights_proj.weight", (heads, hidden)))
        if indexer.ratio == 1:
            self.kv_part = replace(self.kv_part, index_size=size)
        else:
            pooling = f"{name}.indexer.index_kpool_compress"
            self._pool_gates = build.router(Piece(f"{pooling}_gate", (size, hidden)))
            self._pool_bias = build.vector(Piece(f"{pooling}_ape", (indexer.ratio, size)), exact=True)
            self.more_kv_parts = (
                KvPart("mla", 1, 1, size, range(1), ratio=indexer.ratio),
                KvPart("mla", 1, 1, size, range(1), window=indexer.ratio, index_size=size, ratio=1, is_exact=True),
            )
        indexer_activations = 2 * config.q_lora_rank + self._kv_width + heads * (size + 2)
        self.peak_activations = max(self.peak_activations, indexer_activations)

    def __call__(self, x: Tensor, batch: Batch, caches: Caches) -> Tensor:
        cache, pool_inputs = _unpack(caches)
        return self._attend(self._write_and_select(x, batch, cache, pool_inputs), batch, cache)

    def write_kv(self, x: Tensor, batch: Batch, caches: Caches) -> Tensor:
        cache, pool_inputs = _unpack(caches)
        if self.has_indexer:
            self._write_index_keys(x, batch, cache, pool_inputs)
        return super().write_kv(x, batch, cache)

    def _spec_for(self, dense: MlaSpec) -> MlaSpec:
        return SparseMlaSpec(**asdict(dense), indexer=self._indexer)

    def _write_and_select(self, x: Tensor, batch: Batch, cache: LayerCache, pool_inputs: LayerCache | None) -> Tensor:
        query_inputs, latents = self._project_down(x)
        if self.has_indexer:
            self._write_index_keys(x, batch, cache, pool_inputs)
            self._select(x, query_inputs, batch, cache)
        return self._write_latents(query_inputs, latents, batch, cache)

    def _write_index_keys(self, x: Tensor, batch: Batch, cache: LayerCache, pool_inputs: LayerCache | None) -> None:
        weight, bias = (vector.tensor for vector in self._key_norm)
        keys = self._index_key.multiply(x)
        backend = self._kernels.backend(self.spec.operation)
        target = pool_inputs or cache
        backend.cache_index_keys(self.spec, keys, with_table(batch, target), target, self._rope.table, weight, bias)
        if pool_inputs:
            gates = self._pool_gates.multiply(x)
            backend.pool_index_keys(self.spec, gates, self._pool_bias.tensor, batch, pool_inputs, cache)

    def _select(self, x: Tensor, query_inputs: Tensor, batch: Batch, cache: LayerCache) -> None:
        q = self._index_queries.multiply(query_inputs).unflatten(1, (self._indexer.heads, -1))
        backend = self._kernels.backend(self.spec.operation)
        backend.select(self.spec, q, self._head_weights.multiply_exactly(x), batch, cache, self._rope.table)


def _unpack(caches: Caches) -> tuple[LayerCache, LayerCache | None]:
    """Return the latents together with the keys that the indexer scores, and any inputs of its pools."""
    if isinstance(caches, LayerCache):
        return caches, None
    latents, pools, pool_inputs = caches
    return replace(latents, index_keys=pools.keys, index_scales=pools.key_scales), pool_inputs
