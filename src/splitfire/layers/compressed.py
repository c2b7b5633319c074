"""DeepSeek V4's attention, which sees a short window of tokens and compressed entries for everything before it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig, RopeConfig
from splitfire.kernels.batch import Batch, Compressor, LayerCache
from splitfire.kernels.reference.attention import per_head
from splitfire.kernels.specs import CompressedSpec
from splitfire.kv.spec import KvPart
from splitfire.layers.builder import Builder
from splitfire.layers.linear import ColumnParallelLinear, RowParallelLinear
from splitfire.layers.norm import RmsNorm
from splitfire.weights.pieces import Piece


class CompressedAttention:
    """Each rank computes a share of the groups of heads. It caches the one KV head whole, and runs the whole indexer.

    A layer that compresses has three caches: its window, its compressors' recent inputs, and their entries.
    """

    can_begin_stage = True  # a layer cannot begin a pipeline stage if it needs what an earlier layer has made

    def __init__(
        self,
        build: Builder,
        name: str,
        config: ModelConfig,
        spec: CompressedSpec,  # with all of the layer's heads
        rope: RopeConfig,
        output_shape: tuple[int, int],  # the groups of heads, and the width to which each group's results are projected
    ) -> None:
        all_groups, group_outputs = output_shape
        groups = build.mesh.share(all_groups, "groups of attention heads")
        group_heads = spec.heads // all_groups
        group_inputs = group_heads * spec.size
        rank = config.q_lora_rank

        def by_group(size: int) -> tuple[int, range]:
            """Return the width of all groups of that size, and this rank's part of that width."""
            return all_groups * size, range(groups.start * size, groups.stop * size)

        down_projections = {f"{name}.wq_a": (rank, range(rank)), f"{name}.wkv": (spec.size, range(spec.size))}
        self._down = ColumnParallelLinear(build, down_projections, config.hidden_size, bias=False)
        self._query_norm = RmsNorm(build, f"{name}.q_norm", rank, config.rms_norm_eps)
        self._query_up = ColumnParallelLinear(build, {f"{name}.wq_b": by_group(group_inputs)}, rank, bias=False)
        key_norm = "norm" if build.is_stored(f"{name}.norm.weight") else "kv_norm"  # transformers saves it as the first
        self._key_norm = build.vector(Piece(f"{name}.{key_norm}.weight", (spec.size,)))
        self._sinks = build.vector(Piece(f"{name}.attn_sink", (spec.heads,), (by_group(group_heads)[1],)), exact=True)
        all_outputs, local_outputs = by_group(group_outputs)
        self._group_out = build.plain(Piece(f"{name}.wo_a.weight", (all_outputs, group_inputs), (local_outputs,)))
        self._out = RowParallelLinear(build, f"{name}.wo_b", config.hidden_size, all_outputs, local_outputs, bias=False)
        self._kernels = build.kernels
        self._rope = build.rope(rope, spec.rope)
        self._eps = config.rms_norm_eps
        self._groups = len(groups)
        self.spec = build.needs(replace(spec, heads=len(groups) * group_heads))
        self.kv_part = KvPart("mla", 1, 1, spec.size, range(1), window=spec.window, ratio=1)
        self._compressors = (
            _Compressors(build, name, config, self.spec) if spec.ratio and not spec.shares_entries else None
        )
        self.more_kv_parts: Sequence[KvPart] = self._compressors.kv_parts if self._compressors else ()
        # The queries and the results are alive at once, and with FP8 KV so is a copy of the queries.
        self.peak_activations = (2 + build.kernels.fp8_kv) * self.spec.heads * spec.size + 2 * rank + spec.size
        if self._compressors:
            self.peak_activations += self._compressors.peak_activations

    def __call__(self, x: Tensor, batch: Batch, caches: LayerCache | Sequence[LayerCache]) -> Tensor:
        mixed = self._attend(x, batch, *([caches] if isinstance(caches, LayerCache) else caches))
        weights = self._group_out.tensor.unflatten(0, (self._groups, -1))
        return self._out(per_head(mixed.view(len(x), self._groups, -1), weights.mT).flatten(1))

    def write_kv(
        self, x: Tensor, batch: Batch, window: LayerCache, cos_sin: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Write the tokens' keys to the window. Return what their queries are made from, and the queries."""
        cos_sin = self._rope.table if cos_sin is None else cos_sin
        query_inputs, kv = self._down(x).tensor_split([-self.spec.size], dim=1)
        query_inputs = self._query_norm(query_inputs)
        q = self._query_up(query_inputs).unflatten(1, (self.spec.heads, -1))
        backend = self._kernels.compressed_attention
        backend.rope_and_cache(self.spec, q, kv, batch, window, cos_sin, self._key_norm.tensor, self._eps)
        return query_inputs, q

    def _attend(self, x: Tensor, batch: Batch, window: LayerCache, *others: LayerCache) -> Tensor:
        cos_sin = self._rope.table
        query_inputs, q = self.write_kv(x, batch, window)
        entries = None
        if self._compressors:
            inputs, entries = others
            self._compressors.write_entries(x, batch, inputs, entries, cos_sin)
            if self._compressors.indexer:
                self._compressors.indexer.select(x, query_inputs, batch, window, entries, cos_sin)
        return self._kernels.compressed_attention(self.spec, q, self._sinks.tensor, batch, window, entries, cos_sin)


class _Compressors:
    """A layer's compressor and, if it has one, its indexer, whose keys come from a second compressor."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, spec: CompressedSpec) -> None:
        hidden = config.hidden_size
        runs = 1 + spec.overlaps
        indexer = spec.indexer
        sizes = {f"{name}.compressor": spec.size}
        if indexer:
            sizes[f"{name}.indexer.compressor"] = indexer.size
        self.indexer = IndexQueries(build, name, config, spec) if indexer else None
        pieces = []
        self._weights = []  # for each compressor: its first input, its bias and its norm's weights
        columns = 0
        for compressor, size in sizes.items():
            pieces += [Piece(f"{compressor}.{which}.weight", (runs * size, hidden)) for which in ("wkv", "wgate")]
            bias = build.vector(Piece(f"{compressor}.ape", (spec.ratio, runs * size)), exact=True)
            self._weights.append((columns, bias, build.vector(Piece(f"{compressor}.norm.weight", (size,)))))
            columns += 2 * runs * size
        self._inputs = build.matrix(*pieces)
        self._kernels = build.kernels
        self._spec = spec
        self._eps = config.rms_norm_eps
        self.kv_parts = (
            KvPart("mla", 1, 1, columns, range(1), window=runs * spec.ratio, ratio=1, is_exact=True),
            KvPart("mla", 1, 1, spec.size, range(1), index_size=indexer.size if indexer else 0, ratio=spec.ratio),
        )
        self.peak_activations = max(columns, self.indexer.peak_activations if self.indexer else 0)

    def write_entries(self, x: Tensor, batch: Batch, inputs: LayerCache, entries: LayerCache, cos_sin: Tensor) -> None:
        backend = self._kernels.compressed_attention
        backend.cache_inputs(self._inputs.multiply(x), batch, inputs)
        planes = (entries.keys, entries.key_scales), (entries.index_keys, entries.index_scales)
        for (first_input, bias, norm), (pages, scales) in zip(self._weights, planes, strict=False):
            assert pages is not None
            compressor = Compressor(first_input, bias.tensor, norm.tensor, self._eps)
            backend.compress(self._spec, compressor, batch, inputs, pages, scales, cos_sin)


class IndexQueries:
    """The part of an indexer that makes each token's queries, and chooses entries with them."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, spec: CompressedSpec) -> None:
        assert spec.indexer
        self._heads = spec.indexer.heads
        width = self._heads * spec.indexer.size
        self._queries = build.matrix(Piece(f"{name}.indexer.wq_b.weight", (width, config.q_lora_rank)))
        self._weights = build.router(Piece(f"{name}.indexer.weights_proj.weight", (self._heads, config.hidden_size)))
        self._kernels = build.kernels
        self._spec = spec
        self.peak_activations = width + 2 * self._heads

    def select(
        self, x: Tensor, query_inputs: Tensor, batch: Batch, window: LayerCache, entries: LayerCache, cos_sin: Tensor
    ) -> None:
        q = self._queries.multiply(query_inputs).unflatten(1, (self._heads, -1))
        weights = self._weights.multiply_exactly(x)
        self._kernels.compressed_attention.select(self._spec, q, weights, batch, window, entries, cos_sin)
