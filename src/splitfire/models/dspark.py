"""A draft head made of a DeepSeek model's own DSpark layers. It has the methods of `MtpHead`, and `first_states`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from splitfire.checkpoint.files import weight_files
from splitfire.kernels.batch import Batch, BatchShape, LayerCache
from splitfire.layers.block_mla import BlockMla
from splitfire.layers.builder import Builder
from splitfire.layers.dspark import BlockAttention, DsparkLayers
from splitfire.layers.embedding import VocabParallelEmbedding
from splitfire.layers.experts import Experts
from splitfire.weights.loader import load_weights


class DsparkHead:
    """One pass over the newest token and some noise tokens gives a hidden state for each draft of a block.

    A row's state is those hidden states, side by side. Each draft then takes the first, and rotates the others forward.
    """

    name = "mtp"  # as the checkpoint calls these layers
    target_ids: Tensor | None = None  # the vocabulary is the model's

    def __init__(
        self,
        build: Builder,
        layers: DsparkLayers,
        hidden_size: int,
        embedding: VocabParallelEmbedding,
        output: VocabParallelEmbedding,
    ) -> None:
        """`build` has declared the layers' weights, and no others."""
        mixers = [block.mixer for block in layers.blocks]
        self._attentions = [mixer for mixer in mixers if isinstance(mixer, BlockAttention | BlockMla)]
        attention = self._attentions[0]
        mlps = [mlp for block in layers.blocks for mlp in block.mlps]
        count = len(layers.blocks)
        self._kernels = build.kernels
        self._layers = layers
        self._embedding = embedding
        self._hidden_size = hidden_size
        self.output = output
        self.block_size = layers.block_size
        self.width = self.block_size * self._hidden_size  # of its states
        self.weights = build.weights
        unread = sum(mlp.unread_bytes(self.block_size) for mlp in mlps if isinstance(mlp, Experts))
        self.pass_bytes = int(sum(weight.nbytes for weight in [output.matrix, *build.weights]) - unread)
        self.mesh = build.mesh
        self.attention_spec = attention.spec
        self.kv_part = replace(attention.kv_part, kind="draft", window=0, layers=count, local_layers=range(count))
        # This is for each token of `extend_kv`, and for each token of a block.
        states = max(2 * len(layers.target_layers), layers.streams.count(0)) + 3
        widest = max(attention.peak_activations + attention.kv_part.head_size, mlps[0].peak_activations)
        self.peak_activations = states * self._hidden_size + widest

    def load(self, model_folder: Path, *, quiet: bool) -> None:
        load_weights(self.weights, weight_files(model_folder), self._kernels.streams, quiet=quiet)

    def extend_kv(self, batch: Batch, *model_states: Tensor, caches: Sequence[LayerCache]) -> None:
        """Write the KV of tokens that the target has seen."""
        states = self._layers.state_norm(self._layers.projection.multiply(self._kernels.join(model_states)))
        for attention, cache in zip(self._attentions, caches, strict=True):
            attention.write_kv(states, batch, cache)

    def first_states(self, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """Run the layers over each row's block. A row has the last position that has KV, and the token after it."""
        blocks = self._kernels.prepare(self._in_blocks(batch), [self.attention_spec])
        stream = self._layers.streams.start(self._embedding.look_up(blocks.ids))
        for block, cache in zip(self._layers.blocks, caches, strict=True):
            block(stream, blocks, cache)
        return stream.normed(self._layers.norm).view(-1, self.width)

    def forward(self, batch: Batch, states: Tensor, *, cache: LayerCache) -> list[Tensor]:
        """Return the next states, and this rank's logits for the token after `batch.ids`."""
        layers = self._layers
        logits = self.output.local_logits(states[:, : self._hidden_size].contiguous())
        markov = layers.markov_output.local_logits(layers.markov_embedding.look_up(batch.ids))
        return [states.roll(-self._hidden_size, dims=1), self._kernels.add(logits, markov)]

    def _block_ids(self, batch: Batch) -> Tensor:
        ids = batch.ids.new_full((len(batch.ids), self.block_size), self._layers.noise_id)
        ids[:, 0] = batch.ids
        return ids.flatten()

    def _in_blocks(self, batch: Batch) -> Batch:
        """Return the batch with a block in place of each row's one token."""
        size = self.block_size
        return replace(
            batch,
            shape=BatchShape(size * batch.shape.tokens, batch.shape.rows, size),
            ids=self._block_ids(batch),
            slots=torch.stack([batch.slots] * size, dim=1).flatten(),
            positions=torch.stack([batch.positions] * size, dim=1).flatten(),
            row_starts=size * batch.row_starts,
            widths=None if batch.widths is None else size * batch.widths,
            replica_tokens=None if batch.replica_tokens is None else size * batch.replica_tokens,
            replica_sizes=tuple(size * tokens for tokens in batch.replica_sizes),
        )
