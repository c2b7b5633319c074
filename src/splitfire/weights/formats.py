"""Weight formats. A format knows how to slice, load and multiply; layers only say which tensors they mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from splitfire.kernels.reference import Kernels


@dataclass(frozen=True)
class Piece:
    """The part of a checkpoint's tensor that this rank holds."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    part: tuple[range, ...] = ()  # along the leading dimensions; the others are whole

    def size(self, dimension: int) -> int:
        return len(self.part[dimension]) if dimension < len(self.part) else self.shape[dimension]


Read = Callable[[Piece], Tensor]


class Weight(Protocol):
    """Pieces stacked along their first dimension. It knows its size before it holds any memory."""

    pieces: list[Piece]
    nbytes: int

    def load(self, read: Read) -> None: ...


class Matrix(Weight, Protocol):
    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def look_up(self, ids: Tensor) -> Tensor: ...


WeightFormat = Callable[[list[Piece], Kernels], Matrix]


class Dense:
    """The checkpoint's own values, in whichever layout the kernels read fastest."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self.pieces = pieces
        self._kernels = kernels
        self._outputs = sum(piece.size(0) for piece in pieces)
        self.nbytes = kernels.packed_bytes(self._outputs, pieces[0].size(1))

    def load(self, read: Read) -> None:
        self.tensor = self._kernels.pack([read(piece) for piece in self.pieces])

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.tensor, self._outputs, bias)

    def look_up(self, ids: Tensor) -> Tensor:
        return self._kernels.embed(ids, self.tensor)


class Vector:
    """A norm's weights or a bias: too small for any format to be worth it."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self.pieces = pieces
        self._kernels = kernels
        self.nbytes = sum(piece.size(0) for piece in pieces) * kernels.activation_dtype.itemsize

    def load(self, read: Read) -> None:
        kernels, values = self._kernels, torch.cat([read(piece) for piece in self.pieces])
        self.tensor = values.to(kernels.weight_dtype).to(kernels.device, kernels.activation_dtype)
