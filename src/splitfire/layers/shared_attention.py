"""DeepSeek-V4.1's attention. A few layers make entries or choose among them, and the layers after them share that."""

from collections.abc import Sequence

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig, RopeConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.reference.indexer import Selection
from splitfire.kernels.specs import CompressedSpec
from splitfire.kv.spec import KvPart
from splitfire.layers.builder import Builder
from splitfire.layers.compressed import CompressedAttention, IndexQueries
from splitfire.layers.norm import RmsNorm
from splitfire.weights.pieces import Piece


class SharedAttention(CompressedAttention):
    """Layers with equal specs have one plan in a pass, which holds the latest entries and the latest choice."""

    def __init__(
        self,
        build: Builder,
        name: str,
        config: ModelConfig,
        spec: CompressedSpec,
        rope: RopeConfig,
        output_shape: tuple[int, int],
        *,
        makes_entries: bool,
        has_indexer: bool,
    ) -> None:
        super().__init__(build, name, config, spec, rope, output_shape)
        self._maker = _EntryMaker(build, name, config, self.spec) if makes_entries else None
        self._indexer = IndexQueries(build, name, config, self.spec) if has_indexer else None
        self.more_kv_parts = self._maker.kv_parts if self._maker else ()
        self.peak_activations += max(
            (part.peak_activations for part in (self._maker, self._indexer) if part), default=0
        )

    def _attend(self, x: Tensor, batch: Batch, window: LayerCache, *others: LayerCache) -> Tensor:
        cos_sin = self._rope.table
        plan: Selection = batch.plans[self.spec]
        query_inputs, q = self.write_kv(x, batch, window)
        if self._maker:
            self._maker(x, batch, others, cos_sin)
            plan.entries = others[-1]
        if self._indexer:
            assert plan.entries
            self._indexer.select(x, query_inputs, batch, window, plan.entries, cos_sin)
        backend = self._kernels.compressed_attention
        return backend(self.spec, q, self._sinks.tensor, batch, window, plan.entries, cos_sin)


class _EntryMaker:
    """Makes entries, and from each one the indexer's key. An entry of a single token needs no gates and no inputs."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, spec: CompressedSpec) -> None:
        assert spec.indexer
        size = spec.size
        index_size = spec.indexer.size
        projections = ["wkv", "wgate"] if spec.ratio > 1 else ["wkv"]
        pieces = (Piece(f"{name}.compressor.{which}.weight", (size, config.hidden_size)) for which in projections)
        self._inputs = build.matrix(*pieces)
        self._norm = RmsNorm(build, f"{name}.compressor.norm", size, config.rms_norm_eps)
        self._index_keys = build.matrix(Piece(f"{name}.indexer.wk.weight", (index_size, size)))
        self._index_norm = RmsNorm(build, f"{name}.indexer.k_norm", index_size, config.rms_norm_eps)
        self._kernels = build.kernels
        self._spec = spec
        inputs = KvPart("mla", 1, 1, 2 * size, range(1), window=spec.ratio, ratio=1, is_exact=True)
        entries = KvPart("mla", 1, 1, size, range(1), index_size=index_size, ratio=spec.ratio)
        self.kv_parts = (inputs, entries) if spec.ratio > 1 else (entries,)
        self.peak_activations = 3 * size + 2 * index_size

    def __call__(self, x: Tensor, batch: Batch, caches: Sequence[LayerCache], cos_sin: Tensor) -> None:
        backend = self._kernels.compressed_attention
        entries = caches[-1]
        assert entries.index_keys is not None
        rows = self._inputs.multiply(x)
        if self._spec.ratio > 1:
            backend.cache_inputs(rows, batch, caches[0])
            rows = backend.pool(self._spec, batch, caches[0])
        rows = self._norm(rows)
        backend.cache_entries(self._spec, rows, batch, entries.keys, entries.key_scales, cos_sin)
        keys = self._index_norm(self._index_keys.multiply(rows))
        backend.cache_entries(self._spec, keys, batch, entries.index_keys, entries.index_scales, cos_sin)
