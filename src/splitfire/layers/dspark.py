"""DSpark's draft layers, which guess a whole block of tokens in one pass, and their attention in DeepSeek's models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.layers.block import Block, StreamKind
from splitfire.layers.compressed import CompressedAttention
from splitfire.layers.embedding import VocabParallelEmbedding
from splitfire.layers.norm import RmsNorm
from splitfire.sizes import cdiv
from splitfire.weights.formats import Matrix


class BlockAttention(CompressedAttention):
    """Every token of a block sees the window before the block, and all of the block, later tokens too.

    The block's keys never enter the pages. The kernels take them as entries that an indexer has chosen, so the spec
    has a ratio of 1 and the block's size as its `top_k`. A context shorter than a block sees only that many of them.
    """

    def _attend(self, x: Tensor, batch: Batch, window: LayerCache, *others: LayerCache) -> Tensor:
        """All tokens of a block have the position of the last token before it."""
        assert self.spec.indexer
        kernels = self._kernels
        size = self.spec.indexer.top_k
        numbers = torch.arange(len(x), dtype=torch.int32, device=x.device)
        offsets = numbers % size
        cos_sin = self._rope.table
        positions = (batch.positions + 1 + offsets).clamp_(max=len(cos_sin) - 1)

        # The keys are written as those of one request whose pages are in order, with each token's own angles.
        pages = cdiv(len(x), kernels.page_size)
        keys = kernels.new_row_cache(pages, self.spec.size)
        in_order = replace(batch, slots=torch.zeros_like(numbers), positions=numbers, page_table=numbers[None, :pages])
        _, q = self.write_kv(x, in_order, keys, cos_sin[positions])
        batch.plans[self.spec].places = (numbers - offsets)[:, None] + numbers[:size]
        sinks = self._sinks.tensor
        return kernels.compressed_attention(self.spec, q, sinks, batch, window, keys, cos_sin, positions)


@dataclass(frozen=True)
class DsparkLayers:
    """The weights. The blocks' KV is made from the model's states, and not from the blocks' own inputs."""

    target_layers: tuple[int, ...]  # the layers of the model whose inputs are those states
    block_size: int
    noise_id: int  # the token that stands in for each one that is yet to be guessed
    projection: Matrix  # from the states, side by side
    state_norm: RmsNorm
    blocks: Sequence[Block]
    streams: StreamKind
    norm: RmsNorm
    # These two add to a guess's logits a term that depends only on the token before it.
    markov_embedding: VocabParallelEmbedding
    markov_output: VocabParallelEmbedding
