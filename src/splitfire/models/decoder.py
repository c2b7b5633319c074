"""The decoder stack that every model family shares. The forward pass of every model is `Decoder.forward`, here.

In outline:

    stream = embedding(ids)
    for block in blocks:
        block(stream)  # which adds its results to the stream
    hidden = norm(stream)
    logits = output(hidden)  # in `Decoder.logits`, only for the tokens that need them

This file owns the embedding, the final norm, the output head, and the split into pipeline stages. A file in
`splitfire.families` supplies the blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.draft import DraftConfig
from splitfire.checkpoint.dspark import DsparkConfig
from splitfire.checkpoint.families import Family
from splitfire.checkpoint.names import DecoderNames
from splitfire.kernels.batch import Batch
from splitfire.kernels.specs import AttentionSpec, MlaSpec
from splitfire.kv.spec import KvPart, StatePart
from splitfire.layers.block import Block, Cache, Mixer, OneStream, StreamKind
from splitfire.layers.builder import Builder
from splitfire.layers.compressed import CompressedAttention
from splitfire.layers.dspark import DsparkLayers
from splitfire.layers.embedding import VocabParallelEmbedding
from splitfire.layers.experts import Experts
from splitfire.layers.ngrams import NgramBlock
from splitfire.layers.norm import RmsNorm
from splitfire.layers.sparse_mla import SparseMlaAttention
from splitfire.models.caching import kv_spec_of, whole_parts
from splitfire.models.dspark import DsparkHead
from splitfire.models.eagle import EagleHead
from splitfire.models.mla_dspark import MlaDsparkHead
from splitfire.models.mtp import MtpHead
from splitfire.towers import build_tower
from splitfire.towers.base import Tower
from splitfire.vision.base import Vision
from splitfire.weights.formats import Weight
from splitfire.weights.ngrams import HostTable

# Pipeline stages are balanced for a typical step. It has `_TYPICAL_STREAMS` decoding streams, each with a context of
# `_TYPICAL_TOKENS`, and as many prompt tokens as there are streams.
_TYPICAL_STREAMS = 32
_TYPICAL_TOKENS = 512
_LOGIT_READS = 4  # how many times such a step is taken to pass over its logits


class Decoder:
    """A model, or the run of its layers that is one pipeline stage.

    Only the last stage has the final `norm`, the `output` table and a draft `head`.
    """

    def __init__(
        self,
        build: Builder,
        config: ModelConfig,
        names: DecoderNames,
        family: Family,
        layers: range | None = None,
        mixers: list[Mixer] | None = None,
    ) -> None:
        self.config = config
        self.kernels = build.kernels
        self.mesh = build.mesh
        self.lossless = build.lossless
        self.weights = build.weights
        # A draft head adds to the same `specs`, `matrices`, `collectives` and `ropes`.
        self.specs = build.specs
        self.matrices = build.matrices
        self.collectives = build.collectives
        self.ropes = build.ropes
        self.layers = layers or range(config.num_hidden_layers)
        self.is_first = self.layers.start == 0
        self.is_last = self.layers.stop == config.num_hidden_layers
        self.head: EagleHead | MtpHead | DsparkHead | None = None
        self.head_has_experts = False
        self.vision: Vision | None = None  # set on every rank if the model reads images
        self.tower: Tower | None = None  # only on the leader, which is the first rank of the last stage
        self.head_cache_count = 0  # how many of a page's last layers are the draft head's
        self._head_streams = 0  # how many of the final streams an MTP layer reads
        self.aux_layers: tuple[int, ...] = ()  # the layers whose inputs the draft head reads
        self._build = build
        self._names = names
        self._family = family
        self._tables: dict[str, VocabParallelEmbedding] = {}
        self._embedding = self.embedding() if self.is_first else None
        self._block_bytes: dict[int, int] = {}  # of each block's weights on this rank
        self._blocks = {index: self._block(index) for index in self.layers}
        self._streams: StreamKind = OneStream(self.kernels, config.embedding_multiplier)
        if family.streams:
            self._streams = family.streams(build, names, config, self.is_last)
        if self.is_last:
            self.norm = RmsNorm.of(build, names.norm, config)
            self.output = self._table(names.output)

        blocks = self._blocks.values()
        self.attention_specs = list(dict.fromkeys(block.mixer.spec for block in blocks))
        widest_sublayer = max(part.peak_activations for block in blocks for part in [block.mixer, *block.mlps])
        memories = [block.memory.peak_activations for block in blocks if isinstance(block, NgramBlock)]
        widest_sublayer = max([widest_sublayer, *memories])
        # The activations that are alive at once, per token. A block with two MLPs keeps the results of both.
        self.peak_activations = 3 * config.hidden_size * max(len(block.mlps) for block in blocks) + widest_sublayer
        streams = self._streams.count(config.num_hidden_layers)  # every stage has room for as many as the last
        if streams > 1:  # a later stage has them twice, as they arrive and as it works on them
            arriving = 0 if self.is_first else self._streams.count(self.layers.start)
            self.peak_activations += (streams + arriving) * config.hidden_size

        # Where a stage's bytes lie in a whole page depends on the other stages' layers too.
        self.mixers = mixers or [self._mixer(index) for index in range(config.num_hidden_layers)]
        can_share = any(type(mixer.spec) in (AttentionSpec, MlaSpec) for mixer in self.mixers)
        self.min_shared_pages = self.kernels.min_shared_pages if can_share else 0
        declared = [part for mixer in self.mixers for part in _kv_parts(mixer)]
        firsts = list(accumulate((len(_kv_parts(mixer)) for mixer in self.mixers), initial=0))
        caches = range(firsts[self.layers.start], firsts[self.layers.stop])
        # Where each block's caches lie among the stage's.
        self._cache_slices = [
            slice(firsts[index] - caches.start, firsts[index + 1] - caches.start) for index in self.layers
        ]
        self.kv_spec = kv_spec_of(declared, caches, self.kernels)
        if family.had_whole_pages and self.kv_spec.windows:
            self.kv_spec = replace(self.kv_spec, released=kv_spec_of(whole_parts(declared), caches, self.kernels))

    def embedding(self) -> VocabParallelEmbedding:
        """Return the embedding. A later stage holds one only if this is called before the weights are loaded."""
        return self._table(self._names.embedding)

    def add_head(self, folder: Path, config: DraftConfig | DsparkConfig) -> None:
        """Attach a draft head that has its own folder. The head's KV becomes the last part of every page."""
        self._keep_aux_states(config.aux_layers)
        if self.is_last:
            build = self._build.for_head(quantization=config.layer.quantization, dtypes=None)
            if isinstance(config, DsparkConfig):
                self.head = MlaDsparkHead(build, folder, config, self.embedding(), self.output)
            else:
                self.head = EagleHead(build, folder, config, self.embedding, self.output)
            self._add_head_kv(self.head)
            if released := self.kv_spec.released:
                released = replace(released, parts=(*released.parts, self.head.kv_part))
                self.kv_spec = replace(self.kv_spec, released=released)

    def add_mtp_head(self) -> None:
        """Attach the checkpoint's own MTP layer as the draft head, if it has one and this is the last stage."""
        build = self._build.for_head()
        outline = self._mtp_outline()
        if isinstance(outline, DsparkLayers):
            self._keep_aux_states(outline.target_layers)
        if not self.is_last or not outline:
            return
        layer = self._family.mtp(build, self._names.layers, self.config)
        if isinstance(layer, DsparkLayers):
            self.head = DsparkHead(build, layer, self.config.hidden_size, self.embedding(), self.output)
            self.head_has_experts = True
        else:
            self.head = MtpHead(build, layer, self.config.hidden_size, self.embedding(), self.output)
            self._head_streams = self.head.stream_count
            self.head_has_experts = any(isinstance(mlp, Experts) for mlp in layer.block.mlps)
        if self._family.had_whole_pages:
            self.kv_spec = replace(self.kv_spec, released=self.kv_spec.released or self.kv_spec)
        self._add_head_kv(self.head)

    def add_vision(self, vision: Vision) -> None:
        self.vision = vision
        if self.is_last and self.mesh.rank == 0:
            build = Builder(self.kernels, quantization=self._build.quantization, dtypes=self._build.dtypes)
            self.tower = build_tower(build, vision, self.config.hidden_size)

    @property
    def all_weights(self) -> list[Weight]:
        """The weights of this stage, followed by those of any draft head and vision tower."""
        return [weight for part in (self, self.head, self.tower) if part for weight in part.weights]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.all_weights)

    @property
    def host_bytes(self) -> int:
        """The bytes of the tables that a GPU reads from its host's memory. They are not among `weight_bytes`."""
        return sum(weight.host_bytes for weight in self.weights if isinstance(weight, HostTable))

    @property
    def bytes_read_for_one_token(self) -> float:
        """The bytes of the weights that a step of one token reads on this rank."""
        in_blocks = sum(self._bytes_read(index, tokens=1) for index in self._blocks)
        return in_blocks + (self.output.matrix.nbytes if self.is_last else 0)

    def inputs(self, tokens: int) -> tuple[tuple[int, ...], torch.dtype]:
        """Return the shape and dtype of the tensor that the previous stage sends to this stage."""
        return (self._passed_on(self.layers.start), tokens, self.config.hidden_size), self.kernels.activation_dtype

    def forward(self, batch: Batch, *inputs: Tensor, caches: Sequence[Cache]) -> list[Tensor]:
        """Run this stage's layers over the batch's tokens.

        The last stage returns each token's final hidden state, and then what a draft head reads: the residual stream as
        it entered each of `aux_layers`, or else the final streams. An earlier stage returns the next stage's `inputs`:
        the stream, and those of the copies that have been made so far. `inputs` are overwritten.
        """
        batch = self.kernels.prepare(batch, self.attention_specs)
        carried = self._streams.count(self.layers.start)
        if self._embedding:
            embedded = self._embedding.look_up(batch.ids)
            if batch.images:
                assert batch.images.embeddings is not None
                embedded[batch.images.tokens] = batch.images.embeddings
            stream = self._streams.start(embedded)
        else:
            stream = self._streams.resume(inputs[:carried])
        for (index, block), cache_slice in zip(self._blocks.items(), self._cache_slices, strict=True):
            if index in self.aux_layers:
                stream.keep_copy()
            own_caches = caches[cache_slice]
            block(stream, batch, own_caches if len(own_caches) > 1 else own_caches[0])
        aux_states = dict(zip(sorted(set(self.aux_layers)), [*inputs[carried:], *stream.copies], strict=False))
        if not self.is_last:
            return [*stream.carried(), *aux_states.values()]
        hidden = stream.normed(self.norm)
        if self._head_streams:
            return [hidden, *stream.carried()]
        return [hidden, *(aux_states[index] if index in aux_states else stream.settled() for index in self.aux_layers)]

    @property
    def output_count(self) -> int:
        """The number of tensors that `forward` returns."""
        if self.is_last:
            return 1 + len(self.aux_layers) + self._head_streams
        return self._passed_on(self.layers.stop)

    @property
    def draft_block_size(self) -> int:
        """How many tokens the draft head guesses for a row in one pass over its layers, or 0 if one at a time."""
        return self.head.block_size if isinstance(self.head, DsparkHead) else 0

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Write the logits of each final hidden state to `out`."""
        local_logits = self.output.local_logits(hidden)
        if self.mesh.size == 1 and self.config.logits_scaling == 1 and not self.config.logit_cap:
            self.kernels.copy(out, local_logits)
        else:
            self.kernels.apply(self._finish_logits, local_logits, out)

    @property
    def possible_stage_starts(self) -> list[int]:
        """The layers that can begin a pipeline stage. This needs a decoder that has all layers.

        A stage passes on the stream, but neither an indexer's choice nor the tokens' ids.
        """
        starts = []
        for index, block in self._blocks.items():
            if isinstance(block, NgramBlock) or any(isinstance(mlp, Experts) and mlp.reads_ids for mlp in block.mlps):
                starts = [0]
            elif isinstance(block.mixer, CompressedAttention) and not block.mixer.can_begin_stage:
                continue
            elif not isinstance(block.mixer, SparseMlaAttention) or block.mixer.has_indexer:
                starts.append(index)
        return starts

    def layer_costs(self) -> list[float]:
        """Estimate a typical step's time in each layer, as the bytes that it reads there.

        The last layer's cost includes the logits, sampling and a draft.
        """
        streams = _TYPICAL_STREAMS
        step_tokens = 2 * streams
        # A matmul of more than `free_rows` rows takes as long as several passes over its weights.
        passes = max(1, step_tokens / self.kernels.free_rows)
        output_passes = max(1, streams / self.kernels.free_rows)
        costs = []
        for index, block in self._blocks.items():
            weight_bytes = passes * self._bytes_read(index, step_tokens / passes)
            costs.append(streams * self._cache_bytes(block.mixer) + weight_bytes)
        if self.is_last:
            draft_bytes = self.head.pass_bytes if self.head else 0
            costs[-1] += output_passes * (self.output.matrix.nbytes + draft_bytes)
            costs[-1] += _LOGIT_READS * streams * self.config.vocab_size * self.kernels.exact_dtype.itemsize
        return costs

    def _passed_on(self, layer: int) -> int:
        """Return how many tensors a stage that begins at that layer receives."""
        return self._streams.count(layer) + sum(index < layer for index in set(self.aux_layers))

    def _bytes_read(self, index: int, tokens: float) -> float:
        """Return the bytes of a block's weights that one pass reads. Experts that no token picks are not read."""
        unread = sum(mlp.unread_bytes(tokens) for mlp in self._blocks[index].mlps if isinstance(mlp, Experts))
        return self._block_bytes[index] - unread

    def _finish_logits(self, local_logits: Tensor, out: Tensor) -> None:
        out.copy_(self.output.gather(local_logits))
        if self.config.logits_scaling != 1:
            out.div_(self.config.logits_scaling)
        if cap := self.config.logit_cap:
            out.div_(cap).tanh_().mul_(cap)

    def _cache_bytes(self, mixer: Mixer) -> int:
        """Return the bytes of its cache that a layer reads for one typical stream."""
        part = mixer.kv_part
        if isinstance(part, StatePart):
            return sum(plane.units * plane.unit_bytes for plane in part.state)
        tokens = min(_TYPICAL_TOKENS, part.window or _TYPICAL_TOKENS)
        return tokens * self.kv_spec.layer_bytes(part) // self.kv_spec.page_size

    def _keep_aux_states(self, layers: tuple[int, ...]) -> None:
        self.aux_layers = layers
        self.peak_activations += len(layers) * self.config.hidden_size

    def _mtp_outline(self) -> object:
        """Return an MTP layer that is good only for its shapes, or None if the checkpoint lacks any of its tensors."""
        scratch = self._build.scratch()
        layer = self._family.mtp(scratch, self._names.layers, self.config)
        pieces = (piece for weight in scratch.weights for piece in weight.pieces)
        return layer if scratch.dtypes is None or all(scratch.is_stored(piece.name) for piece in pieces) else None

    def _add_head_kv(self, head: EagleHead | MtpHead | DsparkHead) -> None:
        parts = [head.kv_part, *(head.more_kv_parts if isinstance(head, MtpHead) else ())]
        self.head_cache_count = sum(part.layers for part in parts)
        self.kv_spec = replace(self.kv_spec, parts=(*self.kv_spec.parts, *parts))
        self.peak_activations = max(self.peak_activations, head.peak_activations)

    def _block(self, index: int) -> Block:
        first_weight = len(self.weights)
        block: Block = self._family.block(self._build, f"{self._names.layers}.{index}", self.config, index)
        self._block_bytes[index] = sum(weight.nbytes for weight in self.weights[first_weight:])
        return block

    def _mixer(self, index: int) -> Mixer:
        """Return any layer's mixer. That of another stage's layer is good only for its shapes."""
        name = f"{self._names.layers}.{index}"
        return (self._blocks.get(index) or self._family.block(self._build.scratch(), name, self.config, index)).mixer

    def _table(self, name: str) -> VocabParallelEmbedding:
        """Return the embedding or output head of that name. It is built only once, so that tied uses share it."""
        if name not in self._tables:
            shape = self.config.vocab_size, self.config.hidden_size
            self._tables[name] = VocabParallelEmbedding(self._build, f"{name}.weight", *shape)
        return self._tables[name]


def _kv_parts(mixer: Mixer) -> list[KvPart | StatePart]:
    """Return what a layer caches, in the order in which it takes its caches."""
    return [
        mixer.kv_part,
        *(mixer.more_kv_parts if isinstance(mixer, CompressedAttention | SparseMlaAttention) else ()),
    ]
