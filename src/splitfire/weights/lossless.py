"""BF16 weights in 12 bits each, and exactly the same numbers. The kernels decode them as they multiply."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from splitfire.kernels.batch import Routes, Squeezed
from splitfire.kernels.reference import Kernels
from splitfire.weights.formats import Dense
from splitfire.weights.pieces import Piece, Read, by_expert, joined_shape

_BLOCK_WEIGHTS = 1 << 22  # that are coded at a time
_RARE_BYTES = 6
_PLANNED_RARE = 1 / 2000  # several times what real models have


class Lossless:
    """`nbytes` is an estimate until it is loaded. A matrix that would not shrink, such as a pruned one, stays dense."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self._joined, self._kernels = pieces, kernels
        *experts, self._outputs, self._inputs = joined_shape(pieces)
        self._bands = math.prod(experts) * -(-self._outputs // kernels.band)
        self._fixed_bytes = 4 + self._bands * (4 * kernels.squeezed_words(self._inputs) + 2 * kernels.band + 4)
        self._dense: Dense | None = None
        self.dense_bytes = Dense(pieces, kernels).nbytes
        self.nbytes = self._fixed_bytes + _RARE_BYTES * int(_PLANNED_RARE * math.prod(joined_shape(pieces)) + 1)

    @property
    def pieces(self) -> list[Piece]:
        return by_expert(self._joined)

    def load(self, read: Read) -> None:
        if squeezed := self._squeeze(read, (self.dense_bytes - self._fixed_bytes) // _RARE_BYTES):
            self._squeezed, self.nbytes = squeezed, self._fixed_bytes + _RARE_BYTES * len(squeezed.places)
            self._kernels.prime(squeezed)
        else:
            self._dense, self.nbytes = Dense(self._joined, self._kernels), self.dense_bytes
            self._dense.load(read)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._dense:
            return self._dense.multiply(x, bias)
        return self._kernels.squeezed_linear(x, self._squeezed, bias=bias)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        if self._dense:
            return self._dense.multiply_routed(x, routes)
        return self._kernels.squeezed_linear(x, self._squeezed, routes)

    def look_up(self, ids: Tensor, own: range | None = None) -> Tensor:
        return self._dense.look_up(ids, own) if self._dense else self._kernels.embed(ids, self._squeezed, own)

    def _squeeze(self, read: Read, most_rare: int) -> Squeezed | None:
        kernels, rare, count, first = self._kernels, [], 0, 0
        words = kernels.allocate((self._bands, kernels.squeezed_words(self._inputs)), torch.int32)
        bases = torch.empty((self._bands, kernels.band), dtype=torch.int16, device=kernels.device)
        rows = max(1, _BLOCK_WEIGHTS // self._inputs // kernels.band) * kernels.band
        for block in _blocks(map(read, self.pieces), self._outputs, rows):
            own, listed = slice(first, first := first - -len(block) // kernels.band), None
            # Weights that are not BF16 would be rounded, which is right only where dense ones are too.
            if torch.bfloat16 in (block.dtype, kernels.weight_dtype):
                listed = kernels.squeeze(block.to(kernels.device, torch.bfloat16).contiguous(), words[own], bases[own])
            if not listed or (count := count + len(listed[1])) >= most_rare:
                kernels.give_back(words)
                return None
            rare.append(listed)
        counts, places, values = zip(*rare, strict=True)
        starts = torch.cat([counts[0].new_zeros(1), *counts]).cumsum(0).int()
        places, values = ((*parts, parts[0].new_zeros(1)) for parts in (places, values))  # or they may have no address
        return Squeezed(words, bases, starts, torch.cat(places), torch.cat(values), self._outputs, self._inputs)


def _blocks(parts: Iterable[Tensor], outputs: int, rows: int) -> Iterator[Tensor]:
    """Runs of outputs, regrouped into blocks of that many. Each expert's begin a new one."""
    held: list[Tensor] = []
    place = 0
    for part in parts:
        rest = part.flatten(0, -2)
        while len(rest):
            count = min(len(rest), rows - place % rows, outputs - place)
            held, rest, place = [*held, rest[:count]], rest[count:], (place + count) % outputs
            if not place % rows:
                yield torch.cat(held) if len(held) > 1 else held[0]
                held = []
