"""Kimi K3's DSpark head, which has a folder of its own. Its layers are dense, and have latent attention."""

from dataclasses import replace
from pathlib import Path

from splitfire.checkpoint.draft import draft_files
from splitfire.checkpoint.dspark import DsparkConfig
from splitfire.kernels.batch import Batch
from splitfire.layers.block import OneStream, PreNormBlock
from splitfire.layers.block_mla import BlockMla
from splitfire.layers.builder import Builder
from splitfire.layers.dspark import DsparkLayers
from splitfire.layers.embedding import VocabParallelEmbedding
from splitfire.layers.mlp import GatedMlp
from splitfire.layers.norm import RmsNorm
from splitfire.models.dspark import DsparkHead
from splitfire.weights.inventory import dtypes_of
from splitfire.weights.loader import load_weights, open_tensors
from splitfire.weights.pieces import Piece


class MlaDsparkHead(DsparkHead):
    """It uses the target's embedding and output head, even if it stores copies. Its confidence head is not read."""

    name = "dspark"

    def __init__(
        self,
        build: Builder,
        folder: Path,
        config: DsparkConfig,
        embedding: VocabParallelEmbedding,
        output: VocabParallelEmbedding,
    ) -> None:
        self._files = draft_files(folder)
        if build.quantization:
            with open_tensors(self._files) as stored:
                build = build.for_head(dtypes=dtypes_of(stored))
        super().__init__(build, _layers(build, config), config.layer.hidden_size, embedding, output)

    def load(self, model_folder: Path, *, quiet: bool) -> None:
        load_weights(self.weights, self._files, self._kernels.streams, quiet=quiet)

    def _in_blocks(self, batch: Batch) -> Batch:
        """`BlockMla` takes the batch with one token for each block, so only the ids change."""
        return replace(batch, ids=self._block_ids(batch))


def _layers(build: Builder, config: DsparkConfig) -> DsparkLayers:
    layer = config.layer
    hidden = layer.hidden_size
    blocks = []
    for index in range(layer.num_hidden_layers):
        name = f"layers.{index}"
        attention = BlockMla(build, f"{name}.self_attn", layer, config.block_size)
        mlp = GatedMlp(build, f"{name}.mlp", hidden, layer.intermediate_size)
        blocks.append(PreNormBlock(build, name, layer, attention, mlp))
    markov_shape = layer.vocab_size, config.markov_rank
    return DsparkLayers(
        target_layers=config.aux_layers,
        block_size=config.block_size,
        noise_id=config.mask_token_id,
        projection=build.matrix(Piece("context_proj.weight", (hidden, len(config.aux_layers) * hidden))),
        state_norm=RmsNorm.of(build, "context_norm", layer),
        blocks=blocks,
        streams=OneStream(build.kernels, embedding_multiplier=1),
        norm=RmsNorm.of(build, "final_norm", layer),
        markov_embedding=VocabParallelEmbedding(build, "markov_head.markov_w1.weight", *markov_shape),
        markov_output=VocabParallelEmbedding(build, "markov_head.markov_w2.weight", *markov_shape),
    )
