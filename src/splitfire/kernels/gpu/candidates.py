"""The two levels of an indexer in Triton: choosing blocks of keys, and presenting them to later indexers.

Both reuse the kernels of a single level, by giving them a batch in which the positions and the page table are changed.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.top_k import list_best_places, visible_lengths
from splitfire.kernels.specs import IndexerSpec
from splitfire.sizes import cdiv

_BLOCKS = 256  # that one program scores


@triton.jit(do_not_specialize=["first", "rows", "kept", "score_stride", "block_stride"])
def _score_blocks(
    scores: tl.tensor,
    block_scores: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    first: int,
    rows: int,
    kept: int,
    score_stride: int,
    block_stride: int,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,  # of a block
    BLOCKS: tl.constexpr,
) -> None:
    """A block has the score of its best key. The newest block, which may not be full, beats all others."""
    index = tl.program_id(0)
    count = tl.cdiv(visible_lengths(first + index, first + index + 1, positions, row_starts, rows) // RATIO, SIZE)
    if (count <= kept) | (count <= tl.program_id(1) * BLOCKS):
        return
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    keys = blocks[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    best = tl.max(tl.load(scores + index * score_stride + keys, (blocks < count - 1)[:, None], float("inf")), 1)
    tl.store(block_scores + index * block_stride + blocks, best, blocks < count)


def list_best_blocks(
    spec: IndexerSpec, scores: Tensor, tokens: range, max_parts: int, batch: Batch, candidates: Tensor
) -> None:
    """Fill those tokens' rows of `candidates`. A block's place is that of its first key, divided by its size."""
    block_scores = scores.new_empty((len(tokens), cdiv(scores.shape[1], spec.block_size)))
    launch(_score_blocks, len(tokens), cdiv(block_scores.shape[1], _BLOCKS))(
        scores, block_scores, batch.positions, batch.row_starts, tokens.start, batch.shape.rows, spec.candidate_blocks,
        scores.stride(0), block_scores.stride(0), spec.ratio, spec.block_size, _BLOCKS,
    )  # fmt: skip
    block_tokens = spec.ratio * spec.block_size
    at_block_ends = replace(batch, positions=_count_keys(spec, batch)[1] * block_tokens - 1)
    list_best_places(block_scores, tokens, max_parts, at_block_ends, block_tokens, GpuShapes.page_size, candidates)


def among_candidates(spec: IndexerSpec, batch: Batch, candidates: Tensor) -> Batch:
    """Return a batch in which each token is a request of its own, whose pages are its candidate blocks.

    Each of its positions is one key. Only the last block can be partly filled, since the newest is always kept.
    """
    keys, blocks = _count_keys(spec, batch)
    left_out = (blocks - spec.candidate_blocks).clamp_(min=0) * spec.block_size
    slots = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    return replace(batch, slots=slots, positions=keys - left_out - 1, page_table=candidates)


def _count_keys(spec: IndexerSpec, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return how many keys each token sees, and in how many blocks they lie."""
    keys = (batch.positions + 1) // spec.ratio
    return keys, (keys + spec.block_size - 1) // spec.block_size
