"""Hyper-connections, which give a model several residual streams.

Before each sublayer, a projection of all streams gives three sets of gates. The first weighs the streams into the
sublayer's input, the second spreads its result over the streams, and the third is a matrix that mixes the streams.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.kernels.backend import Backend
from splitfire.kernels.reference.rowwise import normalise
from splitfire.kernels.specs import HyperSpec


class GateWeights(NamedTuple):
    """What the gates are made from, in the exact dtype. The connection at a model's end has only the first set."""

    projection: Tensor  # [gates, streams * size]
    bias: Tensor  # [gates]
    scales: Tensor  # one for each set


class HyperConnections(Backend):
    """`streams` is [tokens, streams, size], and dense."""

    def gates(self, spec: HyperSpec, streams: Tensor, weights: GateWeights) -> Tensor:
        """Return each token's sets of gates, side by side and in the exact dtype. The matrix is [from, to]."""
        count = spec.streams
        logits = normalise(streams.flatten(1).to(self.precision.exact), 1.0, spec.norm_eps) @ weights.projection.T
        sets = [count, count, count * count][: len(weights.scales)]
        scaled = [part * scale for part, scale in zip(logits.split(sets, dim=1), weights.scales, strict=True)]
        first, *others = (torch.cat(scaled, dim=1) + weights.bias).split(sets, dim=1)
        reading = torch.sigmoid(first) + spec.eps
        if not others:
            return reading
        # Sinkhorn's iteration makes every row and every column of the matrix add up to about 1.
        mixing = others[1].unflatten(1, (count, count)).softmax(dim=2) + spec.eps
        mixing /= mixing.sum(dim=1, keepdim=True) + spec.eps
        for _ in range(spec.iterations - 1):
            mixing /= mixing.sum(dim=2, keepdim=True) + spec.eps
            mixing /= mixing.sum(dim=1, keepdim=True) + spec.eps
        return torch.cat([reading, 2 * others[0].sigmoid(), mixing.flatten(1)], dim=1)

    def read(self, spec: HyperSpec, streams: Tensor, gates: Tensor) -> Tensor:
        """Return the sum of the streams, weighted by the first set of gates."""
        return (gates[:, None, : spec.streams] @ streams.to(gates.dtype))[:, 0].to(streams.dtype)

    def write(self, spec: HyperSpec, streams: Tensor, gates: Tensor, update: Tensor) -> None:
        """Mix the streams in place, and add a sublayer's [tokens, size] result to them."""
        count = spec.streams
        mixed = gates[:, 2 * count :].unflatten(1, (count, count)).mT @ streams.to(gates.dtype)
        streams.copy_(mixed + gates[:, count : 2 * count, None] * update[:, None])
