"""The small layers that vision towers are made of."""

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.layers.builder import Builder
from splitfire.weights.pieces import Piece


class Linear:
    def __init__(self, build: Builder, name: str, outputs: int, inputs: int, *, bias: bool = True) -> None:
        self.size = outputs * inputs
        self._matrix = build.dense(Piece(f"{name}.weight", (outputs, inputs)))
        self._bias = build.vector(Piece(f"{name}.bias", (outputs,))) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x.contiguous(), self._bias.tensor if self._bias else None)


class LayerNorm:
    def __init__(self, build: Builder, name: str, size: int, eps: float) -> None:
        self._weight = build.vector(Piece(f"{name}.weight", (size,)))
        self._bias = build.vector(Piece(f"{name}.bias", (size,)))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self._weight.tensor, self._bias.tensor, self._eps)


class Mlp:
    """Two matrices with GELU between them. `approximate` is "tanh" or "none", as in torch."""

    def __init__(self, up: Linear, down: Linear, approximate: str) -> None:
        self.size = up.size + down.size
        self._up = up
        self._down = down
        self._approximate = approximate

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._up(x), approximate=self._approximate))


def patches_of(pixels: Tensor, side: int) -> Tensor:
    """Cut [height, width, 3] pixels into [rows, columns, 3 * side * side] patches, as a convolution reads them."""
    return pixels.unfold(0, side, side).unfold(1, side, side).flatten(2)


def merge_squares(grid: Tensor, side: int) -> Tensor:
    """Join each square of patches of a [rows, columns, size] grid. The result is [squares, side * side, size]."""
    squares = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
    return torch.flatten(squares, 2, 3).flatten(0, 1)
