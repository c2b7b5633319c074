"""Attention residuals: a sublayer's input is a mix of several sums of earlier results, and not their total."""

from typing import NamedTuple

from torch import Tensor

from splitfire.kernels.backend import Backend
from splitfire.kernels.reference.rowwise import normalise


class MixWeights(NamedTuple):
    """Each has one value for each element of a sum."""

    key_norm: Tensor  # a sum's score is its norm, with these weights, times the query
    query: Tensor
    out_norm: Tensor


class MixSums(Backend):
    def __call__(self, sums: Tensor, update: Tensor | None, weights: MixWeights, eps: float) -> Tensor:
        """Add `update` to the last sum in place. Then weigh the sums by the softmax of their scores, and normalise.

        `sums` is [tokens, count, size]. A token's sums are adjacent, but there may be a gap before the next token's.
        """
        if update is not None:
            sums[:, -1] += update
        wide = sums.to(self.precision.exact)
        scores = (normalise(wide, weights.key_norm, eps) * weights.query).sum(dim=2, keepdim=True)
        mixed = (scores.softmax(dim=1) * wide).sum(dim=1)
        return normalise(mixed, weights.out_norm, eps).to(sums.dtype)
