"""Grouped-query attention over paged KV."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch, HeadNorm, LayerCache, NopeScaling
from splitfire.kernels.reference.attention import attend_both_ways
from splitfire.kernels.specs import AttentionSpec, RopeSpec
from splitfire.kv.spec import KvPart
from splitfire.layers.builder import Builder
from splitfire.layers.linear import RowParallelLinear
from splitfire.layers.norm import norm_weight
from splitfire.weights.formats import Ones, Vector
from splitfire.weights.pieces import Piece


class Attention:
    """The projections, rope and attention of one layer. Each rank computes a share of the heads."""

    def __init__(
        self,
        build: Builder,
        name: str,
        config: ModelConfig,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: Literal["learnt", "unweighted"] | None = None,
        norms_values: bool = False,  # whether value heads are normalised too, without weights
        values_from_keys: bool = False,  # whether the keys' projection also makes the values
        gated: bool = False,  # whether each query head comes with a gate, whose sigmoid multiplies the head's result
        pairs: bool = False,  # whether rope rotates adjacent outputs together, not a head's two halves
        nope_scaling: NopeScaling | None = None,
        chunk: int = 0,  # these four are as in `AttentionSpec`
        window: int = 0,
        sinks: bool = False,
        cap: float = 0.0,
        inputs: int | None = None,  # the width of the input, if that is not the hidden size
    ) -> None:
        size = config.head_size
        heads = build.mesh.share(config.num_attention_heads, "attention heads")
        kv_heads = build.mesh.share(config.kv_heads, "KV heads", may_repeat=True)

        # A projection is described by its name, its number of outputs and this rank's part of them.
        query_outputs = config.num_attention_heads * size, range(heads.start * size, heads.stop * size)
        key_outputs = config.kv_heads * size, range(kv_heads.start * size, kv_heads.stop * size)
        queries = [("q_proj", *query_outputs)]
        gates = []
        if gated:
            halves = [range(half * size, (half + 1) * size) for half in range(2 * heads.start, 2 * heads.stop)]
            queries = [("q_proj", 2 * query_outputs[0], half) for half in halves[::2]]
            gates = [("q_proj", 2 * query_outputs[0], half) for half in halves[1::2]]
        values = "k_proj" if values_from_keys else "v_proj"
        weights = []
        biases = []
        for projection, outputs, part in [*queries, ("k_proj", *key_outputs), (values, *key_outputs), *gates]:
            shape = outputs, inputs or config.hidden_size
            paired = size if pairs and projection != "v_proj" else 0
            weights.append(Piece(f"{name}.{projection}.weight", shape, (part,), paired=paired))
            biases.append(Piece(f"{name}.{projection}.bias", (outputs,), (part,)))
        self._qkv = build.matrix(*weights)
        self._bias = build.vector(*biases) if qkv_bias else None
        self._out = RowParallelLinear(build, f"{name}.o_proj", config.hidden_size, *query_outputs, bias=out_bias)

        self._norms: list[Vector | Ones] = []  # the weights for query heads, then for key heads
        if head_norm == "unweighted":
            self._norms = [build.ones(size)] * 2
        elif head_norm == "learnt":
            self._norms = [norm_weight(build, f"{name}.{which}_norm", size, config.norm_offset) for which in "qk"]
        self._sinks = None
        if sinks:
            self._sinks = build.vector(Piece(f"{name}.sinks", (config.num_attention_heads,), (heads,)), exact=True)
        self._rope = nope_scaling or build.rope(config.rope, size)
        self._kernels = build.kernels
        self._eps = config.rms_norm_eps
        self._scale = config.attention_multiplier or size**-0.5
        self._qkv_width = (len(heads) + 2 * len(kv_heads)) * size
        self._is_gated = gated
        self.kv_part = KvPart("gqa", 1, config.kv_heads, size, kv_heads, window=window or chunk, chunked=bool(chunk))
        self.spec = build.needs(AttentionSpec(len(heads), len(kv_heads), size, chunk, window, sinks, cap))
        rope_spec = RopeSpec(len(heads), len(kv_heads), size, head_norm is not None, nope_scaling, norms_values)
        if config.rope_size < size:
            pair_gap = size // 2 if config.rope.rope_type == "proportional" else 0
            rope_spec = replace(rope_spec, pairs=config.rope_size // 2, pair_gap=pair_gap)
        self._rope_spec = build.needs(rope_spec)
        # The activations that are alive at once, per token. With FP8 KV, a backend may convert the queries.
        self.peak_activations = ((2 + gated + build.kernels.fp8_kv) * len(heads) + 2 * len(kv_heads)) * size

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        if cache.page_table is not None:
            batch = replace(batch, page_table=cache.page_table)
        projected = self._project(x)
        q = self._rotate_and_cache(projected, batch, cache)
        sinks = self._sinks.tensor if self._sinks else None
        mixed = self._kernels.attention(self.spec, q, batch, cache, self._scale, sinks)
        if batch.images and self.spec.window:
            attend_both_ways(self.spec, q, mixed, batch, cache, self._scale)
        if self._is_gated:
            mixed = self._kernels.gate(mixed, projected[:, self._qkv_width :])
        return self._out(mixed)

    def write_kv(self, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Write the tokens' keys and values, without attending."""
        self._rotate_and_cache(self._project(x), batch, cache)

    def _project(self, x: Tensor) -> Tensor:
        """Return each token's queries, keys and values, and then any gates."""
        return self._qkv.multiply(x, self._bias.tensor if self._bias else None)

    def _rotate_and_cache(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        spec = self._rope_spec
        norm = (
            HeadNorm(self._norms[0].tensor, self._norms[1].tensor, self._eps, spec.norms_values)
            if self._norms
            else None
        )
        rotation, batch = (self._rope, batch) if isinstance(self._rope, NopeScaling) else self._rope.for_batch(batch)
        qkv = projected[:, : self._qkv_width] if self._is_gated else projected
        return self._kernels.rope_and_cache(qkv, batch, cache, rotation, norm, spec.pair_gap)
