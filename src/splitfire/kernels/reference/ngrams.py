"""N-gram memory: the hashes of the last few tokens pick rows of a huge table, and a gate adds what they hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference.matmul import from_e8m0
from splitfire.kernels.specs import NgramSpec

SCALE_GROUP = 32  # how many of a row's codes share a scale
LEAST_MATCH = 1e-6  # a gate's square root is taken of no less than this


class NgramHash(NamedTuple):
    """A head's row is its first row plus, modulo its rows, the XOR of `multiplier * compressed id` over its n-gram."""

    compressed_ids: Tensor  # [vocabulary] int32
    multipliers: Tensor  # [longest] int64: for the token itself, and then for each earlier one
    heads: Tensor  # [heads, 3] int64: the length of the head's n-grams, its number of rows, and its first row
    pad_id: int  # the token that stands in for those before the start


class NgramRows(NamedTuple):
    """A table's rows, as bytes. They are in host memory whatever the device, which a GPU reads over its bus."""

    codes: Tensor  # [rows, head_size]: E4M3
    scales: Tensor  # [rows, head_size / SCALE_GROUP]: E8M0


class Ngrams(Backend):
    def look_up(self, spec: NgramSpec, batch: Batch, hashing: NgramHash, table: NgramRows) -> Tensor:
        """Return [tokens, heads * head_size]: each head's row for the n-gram that ends at each token."""
        assert batch.earlier_ids is not None
        ids = torch.cat([batch.ids[:, None], batch.earlier_ids], dim=1)
        distances = torch.arange(spec.longest, device=ids.device)
        ids = ids.masked_fill(distances > batch.positions[:, None], hashing.pad_id)
        hashes = hashing.compressed_ids[ids] * hashing.multipliers
        for distance in range(1, spec.longest):
            hashes[:, distance] ^= hashes[:, distance - 1]
        lengths, row_counts, first_rows = hashing.heads.unbind(1)
        rows = (first_rows + hashes[:, lengths - 1] % row_counts).to(table.codes.device)
        codes = table.codes[rows].view(torch.float8_e4m3fn).float().unflatten(2, (-1, SCALE_GROUP))
        values: Tensor = codes * from_e8m0(table.scales[rows])[..., None]
        return values.flatten(1).to(ids.device, self.precision.activation)

    def add_gated(self, stream: Tensor, key: Tensor, value: Tensor, weights: Tensor, eps: float) -> None:
        """Add the value to a residual stream in place, as far as the stream matches the key.

        All three are [tokens, hidden], and their rows need not be adjacent. `weights` is [hidden], in the exact dtype.
        """
        exact = self.precision.exact
        match = (_normalised(stream.to(exact), eps) * _normalised(key.to(exact), eps)) @ weights
        match = match * stream.shape[1] ** -0.5
        root = match.abs().clamp(min=LEAST_MATCH).sqrt()
        gate = torch.where(match < 0, -root, root).sigmoid()
        stream.copy_(stream + gate[:, None] * value)


def _normalised(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + eps).rsqrt()
