"""The sizes that the GPU kernels choose. A memory plan needs them, so this file needs neither a GPU nor Triton."""

from dataclasses import dataclass

import torch

from splitfire.kernels.backend import Backend, Precision
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import DECODE_WIDTH, BatchShape, Ints
from splitfire.kernels.gpu import mla_tiles, tiles
from splitfire.kernels.gpu.tiles import Card
from splitfire.kernels.reference.attention import Mla, PagedAttention
from splitfire.kernels.reference.compressed import CompressedAttention
from splitfire.kernels.reference.delta import DeltaRule
from splitfire.kernels.reference.sparse import SparseMla
from splitfire.kernels.specs import AttentionSpec, CompressedSpec, DeltaSpec, IndexerSpec, MlaSpec, SparseMlaSpec

# How much of a lossless matrix is decoded at a time: little enough to be still in the L2 cache when cuBLAS reads it.
SCRATCH_BYTES = 32 << 20


class AttentionWorkspace(PagedAttention):
    def __init__(self, precision: Precision, card: Card) -> None:
        super().__init__(precision)
        self.card = card

    def workspace_bytes(self, spec: AttentionSpec, shape: BatchShape) -> int:
        dtype = self.precision.activation
        rows = sum(cut.part_rows for cut in tiles.attention_cuts(self.card, spec, dtype, shape) if cut)
        shared = tiles.shared_cut(self.card, spec, dtype, shape)
        if shared:
            rows += tiles.shared_items(shared) * shared.item_rows
        return _part_bytes(rows, spec.head_size)


class MlaWorkspace(Mla):
    def __init__(self, precision: Precision, card: Card) -> None:
        super().__init__(precision)
        self.card = card

    def workspace_bytes(self, spec: MlaSpec, shape: BatchShape) -> int:
        dtype = self.precision.activation
        rows = sum(cut.part_rows for cut in mla_tiles.absorbed_cuts(self.card, spec, dtype, shape) if cut)
        shared = mla_tiles.shared_cut(self.card, spec, dtype, shape)
        if shared:
            rows += tiles.shared_items(shared) * shared.item_rows
        return _part_bytes(rows, spec.latent) + self._expansion_bytes(spec, shape)

    def _expansion_bytes(self, spec: MlaSpec, shape: BatchShape) -> int:
        """Return what expanded keys take beyond the absorbed queries and their results, which are freed before them."""
        dtype = self.precision.activation
        if shape.max_width < mla_tiles.expanded_width(self.card, spec, dtype):
            return 0
        keys = mla_tiles.expanded_pages(spec, dtype, GpuShapes.page_size) * GpuShapes.page_size
        pairs = shape.tokens * spec.heads
        expanded = keys * mla_tiles.expanded_key_bytes(spec, dtype) + pairs * (spec.value + 1) * 4
        return max(0, expanded - pairs * 2 * spec.latent * dtype.itemsize)


class SelectionWorkspace(Backend):
    """The workspace of attention in which each token has its own keys.

    It does not depend on the context, because an indexer scores fewer tokens at a time when that is longer.
    """

    score_bytes = 128 << 20
    max_splits = 16

    def __init__(self, precision: Precision, card: Card) -> None:
        super().__init__(precision)
        self.card = card

    def splits(self, programs: int) -> int:
        """Return into how many parts each of that many programs is split, so that together they fill the GPU."""
        return max(1, min(self.max_splits, self.card.processors // programs))

    def _bytes(self, indexer: IndexerSpec | None, heads: int, size: int, tokens: int) -> int:
        tile = mla_tiles.sparse_tile(self.card, heads, self.precision.activation)
        attending = _part_bytes(self.card.processors * tile.rows, size)
        if not indexer:
            return attending
        selecting = self.score_bytes + 8 * self.card.processors * max(indexer.top_k, indexer.candidate_blocks)
        if indexer.candidate_blocks:  # each block has a score, and each token a few counts
            selecting += self.score_bytes // indexer.block_size + 32 * tokens
        return 4 * tokens * (indexer.top_k + indexer.candidate_blocks) + max(selecting, attending)


class SparseMlaWorkspace(SelectionWorkspace, SparseMla):
    def workspace_bytes(self, spec: MlaSpec, shape: BatchShape) -> int:
        assert isinstance(spec, SparseMlaSpec)
        return self._bytes(spec.indexer, spec.heads, spec.latent, shape.tokens)


class CompressedWorkspace(SelectionWorkspace, CompressedAttention):
    def workspace_bytes(self, spec: CompressedSpec, shape: BatchShape) -> int:
        return self._bytes(spec.indexer, spec.heads, spec.size, shape.tokens)


@dataclass(frozen=True)
class DeltaCut:
    """How the delta rule's launches cut the rows of certain widths into chunks, which end at page boundaries."""

    widths: range
    chunk_tokens: int  # the most tokens in a chunk
    max_rows: int
    max_chunks: int


class DeltaWorkspace(DeltaRule):
    def workspace_bytes(self, spec: DeltaSpec, shape: BatchShape) -> int:
        return sum(size * dtype.itemsize for size, dtype in self.scratch_sizes(spec, shape))

    def scratch_sizes(self, spec: DeltaSpec, shape: BatchShape) -> list[tuple[int, torch.dtype]]:
        """Return the size and dtype of the convolution's results, the solvers and scores, and the decays' sums.

        With a decay for each channel, a token's solver and scores are followed by what is left of its key.
        """
        chunk_tokens = DECODE_WIDTH if shape.max_width <= DECODE_WIDTH else GpuShapes.page_size
        mixer_size = 2 * chunk_tokens + (spec.key_size if spec.channel_decays else 0)
        return [
            (shape.tokens * spec.key_heads * spec.channels, self.precision.activation),
            (shape.tokens * spec.value_heads * mixer_size, self.precision.activation),
            (shape.tokens * spec.value_heads * spec.decay_size, torch.float32),
        ]


class GpuShapes(Kernels):
    page_size = 64  # one page is one block of keys in the attention kernel
    free_rows = 128
    min_shared_pages = 16
    scratch_bytes = SCRATCH_BYTES
    # Padding rows attend to nothing and use no expert, and below `free_rows` they add little to a matmul's time.
    graph_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    # A larger step takes the device longer than the host takes to launch it.
    mixed_sizes = (64, 128, 192, 256, 320, 384, 448, 512)

    def __init__(self, device: torch.device, dtype: torch.dtype, *, fp8_kv: bool = False) -> None:
        super().__init__(device, dtype, fp8_kv=fp8_kv)
        self.card = Card()
        self.attention = AttentionWorkspace(self.precision, self.card)
        self.mla = MlaWorkspace(self.precision, self.card)
        self.sparse_mla = SparseMlaWorkspace(self.precision, self.card)
        self.compressed_attention = CompressedWorkspace(self.precision, self.card)
        self.delta_rule = DeltaWorkspace(self.precision)

    def _working_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return self.weight_dtype, self.weight_dtype


def delta_cuts(shape: BatchShape, widths: Ints | None) -> list[DeltaCut]:
    """Return the cuts for a batch's decoding rows and for its prompts, leaving out a kind that it cannot have."""
    page = GpuShapes.page_size
    cuts = []
    for least, most, chunk_tokens in ((1, DECODE_WIDTH, DECODE_WIDTH), (DECODE_WIDTH + 1, 1 << 30, page)):
        if widths is None:
            rows = min(shape.rows, shape.tokens // least) if shape.max_width >= least else 0
            tokens = min(shape.tokens, rows * min(shape.max_width, most))
        else:
            chosen = widths[(widths >= least) & (widths <= most)]
            rows, tokens = len(chosen), int(chosen.sum())
        if rows:
            # A row's first token starts a chunk. So may its second, and then one more in every page of a prompt.
            later = max(0, tokens - 2 * rows) // page if most > page else 0
            chunks = min(tokens, 2 * rows + later)
            cuts.append(DeltaCut(range(least, most + 1), chunk_tokens, rows, chunks))
    return cuts


def _part_bytes(rows: int, size: int) -> int:
    """Return the size of partial results. A row has float32 values, and the logarithm of its softmax's denominator."""
    return rows * (tiles.padded_width(size) + 1) * 4
