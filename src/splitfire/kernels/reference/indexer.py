"""An indexer scores every cached key for each token, and chooses the best ones for attention to read.

It is a small attention without values. A key's score is the weighted sum, over the indexer's heads, of
`relu(query . key)`. Only the order of the scores matters, so the constant factors that models give them are left out.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.kv_format import from_fp8
from splitfire.kernels.reference.attention import Tile
from splitfire.kernels.reference.rowwise import rotate, rotate_pairs
from splitfire.kernels.specs import IndexerSpec
from splitfire.sizes import cdiv

_SCORED_KEYS = 4096  # the most keys for which every head's score is held in memory at once


@dataclass
class Selection:
    """The plan of one pass. It keeps the last indexer's choice, which layers without an indexer use again."""

    tiles: list[Tile] = field(default_factory=list)
    places: Tensor | None = None  # [tokens, top_k] int32: the places of the chosen keys, in their order, and then -1
    candidates: Tensor | None = None  # [tokens, candidate_blocks] int32: the blocks, in the backend's own terms
    entries: LayerCache | None = None  # those that a layer has made for the layers after it


def key_places(page_table: Tensor, keys: Tensor, ratio: int, page_size: int) -> Tensor:
    """Return where keys lie, as `page * rows in a page + row`. `page_table` is one request's.

    Key number n stands for `ratio` tokens from position `n * ratio` on, and lies in the page of the last of them.
    """
    rows = cdiv(page_size, ratio)
    return page_table[((keys + 1) * ratio - 1) // page_size] * rows + keys % rows


def read_places(pages: Tensor, scales: Tensor | None, places: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the rows at those places of a cache that has one head. A place of -1 gives zeros."""
    at = places // pages.shape[2], 0, places % pages.shape[2]
    rows = pages[at].to(dtype) if scales is None else from_fp8(pages[at], scales[at], dtype)
    return rows.masked_fill_(places[..., None] < 0, 0)


def index_rope(spec: IndexerSpec, heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, size] values. `cos_sin` has each token's angles."""
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    before, rest = heads.tensor_split([spec.rope_start], dim=2)
    return torch.cat([before, rotate_pairs(rest, cos, sin) if spec.adjacent_pairs else rotate(rest, cos, sin)], dim=2)


def select_keys(
    spec: IndexerSpec,
    plan: Selection,
    q: Tensor,
    weights: Tensor,
    batch: Batch,
    cache: LayerCache,
    cos_sin: Tensor,
    page_size: int,
) -> None:
    """Choose each token's keys, and keep them in the plan. Of equal scores, the earlier key wins.

    `q` is [tokens, heads, size], before rope. `weights` is [tokens, heads], in the exact dtype.
    """
    assert cache.index_keys is not None
    q = index_rope(spec, q.to(weights.dtype), cos_sin[batch.positions])
    plan.places = torch.full((len(q), spec.top_k), -1, dtype=torch.int32, device=q.device)
    has_candidates = plan.candidates is not None
    if spec.candidate_blocks and not has_candidates:
        plan.candidates = plan.places.new_zeros((len(q), spec.candidate_blocks))
    for tile in plan.tiles:
        numbers = torch.arange(tile.length // spec.ratio, device=q.device)
        if not len(numbers):
            continue
        places = key_places(batch.page_table[tile.slot], numbers, spec.ratio, page_size)
        blocks = []
        for block in places.split(_SCORED_KEYS):
            keys = read_places(cache.index_keys, cache.index_scales, block, q.dtype)
            blocks.append(weights[tile.tokens, None] @ (q[tile.tokens] @ keys.T).relu_())
        is_later = numbers >= (batch.positions[tile.tokens, None] + 1) // spec.ratio
        scores = torch.cat(blocks, dim=2)[:, 0].masked_fill_(is_later, -math.inf)
        if plan.candidates is not None and has_candidates:
            _keep_candidates(spec, scores, plan.candidates[tile.tokens])
        elif plan.candidates is not None:
            best_blocks = _best_blocks(spec, scores, (~is_later).sum(dim=1, keepdim=True))
            plan.candidates[tile.tokens, : best_blocks.shape[1]] = best_blocks.int()
        chosen = best_positions(scores, spec.top_k)
        plan.places[tile.tokens, : chosen.shape[1]] = places[chosen].masked_fill_(is_later.gather(1, chosen), -1).int()


def _best_blocks(spec: IndexerSpec, scores: Tensor, lengths: Tensor) -> Tensor:
    """Return the numbers of the blocks that have the best keys. A token's newest block is always among them."""
    padded = functional.pad(scores, (0, -scores.shape[1] % spec.block_size), value=-math.inf)
    block_scores = padded.unflatten(1, (-1, spec.block_size)).amax(dim=2)
    block_scores.scatter_(1, (lengths - 1).clamp(min=0) // spec.block_size, math.inf)
    return best_positions(block_scores, spec.candidate_blocks)


def _keep_candidates(spec: IndexerSpec, scores: Tensor, candidates: Tensor) -> None:
    """Rule out the keys in other blocks. A token that has too few blocks has all of them, and then repeats block 0."""
    is_other = scores.new_ones((len(scores), cdiv(scores.shape[1], spec.block_size)), dtype=torch.bool)
    is_other.scatter_(1, candidates.long(), False)
    scores.masked_fill_(is_other.repeat_interleave(spec.block_size, dim=1)[:, : scores.shape[1]], -math.inf)


def best_positions(scores: Tensor, count: int) -> Tensor:
    """Return the positions of each row's `count` highest scores, in order. `topk` alone breaks ties at will."""
    scores = scores.nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    count = min(count, scores.shape[1])
    least = scores.topk(count, sorted=False).values.amin(dim=1, keepdim=True)
    is_above = scores > least
    is_tied = scores == least
    is_kept = is_above | is_tied & (is_tied.cumsum(dim=1) <= count - is_above.sum(dim=1, keepdim=True))
    return is_kept.nonzero()[:, 1].view(len(scores), count)
