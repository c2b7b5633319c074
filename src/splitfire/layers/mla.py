"""Multi-head latent attention (MLA): a token caches one short vector, from which every head's key and value derive.

The keys and values are never stored. A backend either computes them for a long prompt, or attends to the latents.
"""

import math

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.specs import MlaSpec
from splitfire.kv.spec import KvPart
from splitfire.layers.builder import Builder
from splitfire.layers.linear import ColumnParallelLinear, RowParallelLinear
from splitfire.layers.norm import RmsNorm
from splitfire.weights.pieces import Piece

_EPS = 1e-6  # for the query norm and the latent norm, which DeepSeek-V3 and Kimi K2 use whatever their config says


class MlaAttention:
    """The projections, rope and attention of one MLA layer. Each rank computes a share of the heads.

    A query or key head has a "nope" part, which rope leaves alone, followed by a rope part.
    """

    def __init__(
        self,
        build: Builder,
        name: str,
        config: ModelConfig,
        *,
        inputs: int | None = None,
        gated: bool = False,  # whether the sigmoid of another projection multiplies the heads' results
        eps: float = _EPS,
    ) -> None:
        all_heads = config.num_attention_heads
        query_rank = config.q_lora_rank  # 0 if the queries are projected directly
        latent = config.kv_lora_rank
        nope = config.qk_nope_head_dim
        rope = config.qk_rope_head_dim
        value = config.v_head_dim
        heads = build.mesh.share(all_heads, "attention heads")

        def by_head(size: int) -> tuple[int, range]:
            """Return the width of all heads of that size, and this rank's part of that width."""
            return all_heads * size, range(heads.start * size, heads.stop * size)

        queries = by_head(nope + rope)
        if query_rank:
            down_projections = {f"{name}.q_a_proj": (query_rank, range(query_rank))}
        else:
            down_projections = {f"{name}.q_proj": queries}
        down_projections[f"{name}.kv_a_proj_with_mqa"] = latent + rope, range(latent + rope)
        self._down = ColumnParallelLinear(build, down_projections, inputs or config.hidden_size, bias=False)
        self._query_norm: RmsNorm | None = None
        self._query_up: ColumnParallelLinear | None = None
        if query_rank:
            self._query_norm = RmsNorm(build, f"{name}.q_a_layernorm", query_rank, eps)
            self._query_up = ColumnParallelLinear(build, {f"{name}.q_b_proj": queries}, query_rank, bias=False)
        self._norm = build.vector(Piece(f"{name}.kv_a_layernorm.weight", (latent,)))
        up_outputs, local_up_outputs = by_head(nope + value)
        self._up = build.plain(Piece(f"{name}.kv_b_proj.weight", (up_outputs, latent), (local_up_outputs,)))
        self._gates: ColumnParallelLinear | None = None
        if gated:
            gates = {f"{name}.g_proj": by_head(value)}
            self._gates = ColumnParallelLinear(build, gates, inputs or config.hidden_size, bias=False)
        self._out = RowParallelLinear(build, f"{name}.o_proj", config.hidden_size, *by_head(value), bias=False)
        self._kernels = build.kernels
        self._rope = build.rope(config.rope, rope)
        self._heads = len(heads)
        self._nope_size = nope
        self._eps = eps
        self._kv_width = latent + rope

        yarn_stretch = 0.0
        if config.rope.rope_type == "yarn":
            yarn_stretch = math.log(max(config.rope.factor, 1)) * config.rope.mscale_all_dim
        self._scale = (nope + rope) ** -0.5 * (1 + 0.1 * yarn_stretch) ** 2
        # The latent is not split by heads, so every rank caches all of it.
        self.kv_part = KvPart("mla", layers=1, heads=1, head_size=latent + rope, local_heads=range(1), latent=latent)
        self.spec = build.needs(self._spec_for(MlaSpec(len(heads), latent, rope, nope, value)))
        self.peak_activations = len(heads) * (nope + rope + 2 * latent + value)  # activations alive at once, per token

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._attend(self.write_kv(x, batch, cache), batch, cache, x)

    def write_kv(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Write the tokens' latents, and return their queries as [tokens, heads, size]."""
        return self._write_latents(*self._project_down(x), batch, cache)

    def _spec_for(self, dense: MlaSpec) -> MlaSpec:
        return dense

    def _project_down(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the queries are made from, and the latents with their rope keys."""
        down = self._down(x)
        q = down[:, : -self._kv_width]
        return self._query_norm(q, None) if self._query_norm else q, down[:, -self._kv_width :]

    def _attend(self, q: Tensor, batch: Batch, cache: LayerCache, gate_inputs: Tensor | None = None) -> Tensor:
        up = self._up.tensor.unflatten(0, (self._heads, -1))
        backend = self._kernels.backend(self.spec.operation)
        results = backend(self.spec, q, up, batch, cache, self._scale).flatten(1)
        if self._gates:
            assert gate_inputs is not None
            results = self._kernels.gate(results, self._gates(gate_inputs))
        return self._out(results)

    def _write_latents(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor | None = None
    ) -> Tensor:
        if self._query_up:
            q = self._query_up(q)
        q = q.view(len(q), self._heads, -1)
        q_rope = q[..., self._nope_size :]
        backend = self._kernels.backend(self.spec.operation)
        cos_sin = self._rope.table if cos_sin is None else cos_sin
        backend.rope_and_cache(q_rope, latents, batch, cache, cos_sin, self._norm.tensor, self._eps)
        return q
