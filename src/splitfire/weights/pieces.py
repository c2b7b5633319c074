"""How a layer names the parts of a checkpoint that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# By their names in safetensors.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class Piece:
    """The part of a checkpoint's tensor that this rank holds. With `{}` in its name, each expert has its own tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    part: tuple[range, ...] = ()  # along the leading dimensions; the others are whole
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round
    paired: int = 0  # a head's size, if rope turns its adjacent outputs together: they are read as two halves instead
    dtype: torch.dtype | None = None  # if it is not just any floating-point one

    @property
    def ranges(self) -> tuple[range, ...]:
        return (*self.part, *map(range, self.shape[len(self.part) :]))

    @property
    def own_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    @property
    def stored_ranges(self) -> tuple[range, ...]:
        return (*self.ranges[:-2], *self.ranges[:-3:-1]) if self.transposed else self.ranges

    def matrices(self) -> list["Piece"]:
        """One for each expert, so that no more than one's weights are ever in memory twice."""
        if len(self.shape) < 3:
            return [self]
        experts, *rest = self.ranges
        if "{}" in self.name:
            return [replace(self, name=self.name.format(n), shape=self.shape[1:], part=tuple(rest)) for n in experts]
        return [replace(self, part=(range(n, n + 1), *rest)) for n in experts]

    def cut_from(self, stored: Tensor) -> Tensor:
        """`stored` may be anything that reads on being sliced."""
        values = stored[tuple(slice(one.start, one.stop) for one in self.stored_ranges)]
        if self.transposed:
            return values.transpose(-1, -2)
        return values.unflatten(0, (-1, self.paired // 2, 2)).transpose(1, 2).flatten(0, 2) if self.paired else values


Read = Callable[[Piece], Tensor]


def by_expert(pieces: list[Piece]) -> list[Piece]:
    """The first expert's share of each piece, then the second's."""
    return [one for own in zip(*(piece.matrices() for piece in pieces), strict=True) for one in own]


def joined_shape(pieces: list[Piece]) -> tuple[int, ...]:
    *experts, _, inputs = pieces[0].own_shape
    return (*experts, sum(piece.own_shape[-2] for piece in pieces), inputs)
