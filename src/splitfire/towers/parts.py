"""The small layers that vision towers are made of."""

import math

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


class RmsNorm:
    def __init__(self, build: Builder, name: str, size: int, eps: float) -> None:
        self._weight = build.vector(Piece(f"{name}.weight", (size,)))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weight.tensor, self._eps)


class Mlp:
    """Two matrices with GELU between them. `approximate` is "tanh" or "none", as in torch."""

    def __init__(self, up: Linear, down: Linear, approximate: str) -> None:
        self.size = up.size + down.size
        self._up = up
        self._down = down
        self._approximate = approximate

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._up(x), approximate=self._approximate))


class Merger:
    """Normalises each patch, and makes one embedding of each square of patches."""

    def __init__(self, norms: list[LayerNorm], mlp: Mlp) -> None:
        self.size = mlp.size
        self._norms = norms
        self._mlp = mlp

    def __call__(self, squares: Tensor) -> Tensor:
        for norm in self._norms:
            squares = norm(squares)
        return self._mlp(squares.flatten(1))


class PatchFilters:
    """A convolution over whole patches. One that was made for video sees a still image in each of its frames."""

    def __init__(self, build: Builder, name: str, shape: tuple[int, ...]) -> None:
        """`shape` is [size, 3, side, side], or [size, 3, frames, side, side]."""
        self.size = math.prod(shape)
        self._frames = math.prod(shape[2:-2])
        self._filters = build.vector(Piece(f"{name}.weight", shape))
        self._bias = build.vector(Piece(f"{name}.bias", shape[:1]))

    def __call__(self, patches: Tensor) -> Tensor:
        frames = patches.unflatten(1, (3, 1, -1)).expand(-1, -1, self._frames, -1)
        return functional.linear(frames.flatten(1), self._filters.tensor.flatten(1), self._bias.tensor)


def patches_of(pixels: Tensor, side: int) -> Tensor:
    """Cut [height, width, 3] pixels into rows of [patches, 3 * side * side] patches, as a convolution reads them."""
    return pixels.unfold(0, side, side).unfold(1, side, side).reshape(-1, 3 * side * side)


def merge_squares(x: Tensor, rows: int, side: int) -> Tensor:
    """Group [patches, size] values, which form that many rows, into [squares, side * side, size]."""
    size = x.shape[1]
    return x.reshape(rows // side, side, -1, side, size).transpose(1, 2).reshape(-1, side * side, size)
