"""Weight formats. A format knows how to slice, load and multiply; layers only say which tensors they mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from splitfire.kernels.batch import Routes
from splitfire.kernels.reference import Kernels


@dataclass(frozen=True)
class Piece:
    """The part of a checkpoint's tensor that this rank holds."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    part: tuple[range, ...] = ()  # along the leading dimensions; the others are whole

    @property
    def own_shape(self) -> tuple[int, ...]:
        return (*map(len, self.part), *self.shape[len(self.part) :])


Read = Callable[[Piece], Tensor]


class Weight(Protocol):
    """Pieces joined along their outputs. It knows its size before it holds any memory."""

    pieces: list[Piece]
    nbytes: int

    def load(self, read: Read) -> None: ...


class Matrix(Weight, Protocol):
    """[outputs, inputs], or one such for each expert."""

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor: ...

    def look_up(self, ids: Tensor) -> Tensor: ...


WeightFormat = Callable[[list[Piece], Kernels], Matrix]


class Dense:
    """The checkpoint's own values, in whichever layout the kernels read fastest."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self.pieces = pieces
        self._kernels = kernels
        *experts, _, inputs = pieces[0].own_shape
        self._outputs = sum(piece.own_shape[-2] for piece in pieces)
        self.nbytes = math.prod(experts) * kernels.packed_bytes(self._outputs, inputs)

    def load(self, read: Read) -> None:
        self.tensor = self._kernels.pack([read(piece) for piece in self.pieces])

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.tensor, self._outputs, bias)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        return self._kernels.routed_linear(x, self.tensor, self._outputs, routes)

    def look_up(self, ids: Tensor) -> Tensor:
        return self._kernels.embed(ids, self.tensor)


class Vector:
    """A norm's weights or a bias: too small for any format to be worth it."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self.pieces = pieces
        self._kernels = kernels
        self.nbytes = sum(piece.own_shape[0] for piece in pieces) * kernels.activation_dtype.itemsize

    def load(self, read: Read) -> None:
        kernels, values = self._kernels, torch.cat([read(piece) for piece in self.pieces])
        self.tensor = values.to(kernels.weight_dtype).to(kernels.device, kernels.activation_dtype)
