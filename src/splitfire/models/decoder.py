"""The decoder stack that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.draft import DraftConfig
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kv.spec import KvSpec
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.experts import Experts
from splitfire.layers.latent import LatentAttention
from splitfire.layers.mlp import GatedMlp
from splitfire.layers.norm import RmsNorm
from splitfire.models.eagle import EagleHead
from splitfire.weights.pieces import Piece

Family = Callable[[Builder, str, ModelConfig, int], tuple[Attention | LatentAttention, GatedMlp | Experts]]


@dataclass(frozen=True)
class _Block:
    attention_norm: RmsNorm
    mlp_norm: RmsNorm
    attention: Attention | LatentAttention
    mlp: GatedMlp | Experts


class Decoder:
    def __init__(self, build: Builder, config: ModelConfig, family: Family) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(build, name, config.hidden_size, config.rms_norm_eps)

        table, prefix = (config.vocab_size, config.hidden_size), config.tensor_prefix
        self.embedding = build.table(Piece(f"{prefix}model.embed_tokens.weight", table))
        self._blocks = []
        for index in range(config.num_hidden_layers):
            name = f"{prefix}model.layers.{index}"
            norms = norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")
            self._blocks.append(_Block(*norms, *family(build, name, config, index)))
        self.norm = norm(f"{prefix}model.norm")
        self.output = (
            self.embedding if config.tie_word_embeddings else build.table(Piece(f"{prefix}lm_head.weight", table))
        )

        attention = self._blocks[0].attention
        self.config = config
        self.kernels = build.kernels
        self.weights = build.weights
        self.head: EagleHead | None = None
        self.taps: tuple[int, ...] = ()
        self._mesh = build.mesh
        self.tile_tokens = attention.tile_tokens  # in a short tile and in a long one
        self.widest = 3 * config.hidden_size + max(max(b.attention.widest, b.mlp.widest) for b in self._blocks)
        part = replace(attention.kv_part, layers=config.num_hidden_layers)
        self.kv_spec = KvSpec((part,), self.kernels.page_size, self.kernels.kv_dtype, self.kernels.transposes_keys)

    def add_head(self, folder: Path, config: DraftConfig) -> None:
        """Its KV becomes the last layer of every page."""
        self.head = EagleHead(
            Builder(self.kernels, self._mesh, config.layer.quantization), folder, config, self.embedding, self.output
        )
        self.taps = config.taps
        self.kv_spec = replace(self.kv_spec, parts=(*self.kv_spec.parts, self.head.kv_part))
        self.widest = max(self.widest + len(self.taps) * self.config.hidden_size, self.head.widest)

    def forward(self, batch: Batch, caches: list[LayerCache], cos_sin: Tensor) -> list[Tensor]:
        """The final hidden state of each of the batch's tokens, then the residual stream entering each of `taps`."""
        residual, scale = self.embedding.look_up(batch.ids), self.config.embedding_multiplier - 1
        update = residual if scale else None  # the first norm multiplies the embedding, by adding it to itself
        tapped = {}
        for index, (block, cache) in enumerate(zip(self._blocks, caches, strict=False)):
            update = block.attention(block.attention_norm(residual, update, scale), batch, cache, cos_sin)
            if index in self.taps:
                tapped[index] = self.kernels.join([residual])
            scale = self.config.residual_multiplier
            update = block.mlp(block.mlp_norm(residual, update, scale))
        return [self.norm(residual, update, scale), *(tapped.get(index, residual) for index in self.taps)]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.output.multiply(hidden).to(self.kernels.exact_dtype)
        return logits if self.config.logits_scaling == 1 else logits.div_(self.config.logits_scaling)
