"""A draft head made of the checkpoint's own MTP layer. It has the same methods as `EagleHead`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from splitfire.checkpoint.files import weight_files
from splitfire.kernels.batch import Batch
from splitfire.layers.block import Cache
from splitfire.layers.builder import Builder
from splitfire.layers.delta_net import DeltaNet
from splitfire.layers.embedding import VocabParallelEmbedding
from splitfire.layers.experts import Experts
from splitfire.layers.hyper import HyperMtpLayer
from splitfire.layers.mtp import MtpLayer
from splitfire.layers.sparse_mla import SparseMlaAttention
from splitfire.weights.loader import load_weights


class MtpHead:
    """Its input at position t is the model's final state at t and token t + 1, and it predicts token t + 2.

    Deeper drafts run the same layer again, on its own result.
    """

    name = "mtp"
    target_ids: Tensor | None = None  # the vocabulary is the model's

    def __init__(
        self,
        build: Builder,
        layer: MtpLayer | HyperMtpLayer,
        hidden_size: int,
        embedding: VocabParallelEmbedding,
        output: VocabParallelEmbedding,
    ) -> None:
        """`build` has declared the layer's weights, and no others."""
        attention = layer.block.mixer
        assert not isinstance(attention, DeltaNet)
        (mlp,) = layer.block.mlps
        self._kernels = build.kernels
        self._layer: Any = layer  # its block takes the stream that it makes
        self._attention = attention
        self._embedding = embedding
        self.output = output
        self.stream_count = layer.state_count
        self.width = max(1, layer.state_count) * hidden_size  # of its states
        self.weights = build.weights
        unread = mlp.unread_bytes(1) if isinstance(mlp, Experts) else 0
        self.pass_bytes = int(sum(weight.nbytes for weight in [output.matrix, *build.weights]) - unread)
        self.mesh = build.mesh
        self.attention_spec = attention.spec
        self.kv_part = replace(attention.kv_part, kind="draft", window=0)
        more_parts = attention.more_kv_parts if isinstance(attention, SparseMlaAttention) else ()
        self.more_kv_parts = [replace(part, kind="draft", window=0) for part in more_parts]
        self.peak_activations = 6 * self.width + attention.peak_activations  # alive at once in `extend_kv`, per token

    def load(self, model_folder: Path, *, quiet: bool) -> None:
        load_weights(self.weights, weight_files(model_folder), self._kernels.streams, quiet=quiet)

    def extend_kv(self, batch: Batch, *model_states: Tensor, cache: Cache) -> list[Tensor]:
        """Write the KV of tokens that the target has seen, and return their states. `batch.ids` are the next tokens."""
        states = self._kernels.join(model_states) if len(model_states) > 1 else model_states[0]
        self._attention.write_kv(self._layer.block.mixer_inputs(self._start(batch, states)), batch, cache)
        return [states]

    def forward(self, batch: Batch, states: Tensor, *, cache: Cache) -> list[Tensor]:
        """Run one draft step, and return the next states and this rank's logits."""
        batch = self._kernels.prepare(batch, [self.attention_spec])
        stream = self._start(batch, states)
        self._layer.block(stream, batch, cache)
        next_states, hidden = self._layer.finish(stream)
        return [next_states, self.output.local_logits(hidden)]

    def _start(self, batch: Batch, states: Tensor) -> Any:
        return self._layer.start(self._kernels, self._embedding.look_up(batch.ids), states)
