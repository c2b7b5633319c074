"""RMS norm, fused with the residual addition before it."""

from typing import Self

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.specs import NormSpec
from splitfire.layers.builder import Builder
from splitfire.weights.formats import Vector
from splitfire.weights.pieces import Piece


class RmsNorm:
    def __init__(self, build: Builder, weight: str | Vector, size: int, eps: float) -> None:
        """`weight` is the name of a norm in the checkpoint, or else a vector that has been declared."""
        self._kernels = build.kernels
        self.weight = norm_weight(build, weight, size) if isinstance(weight, str) else weight
        self.eps = eps
        build.needs(NormSpec(size))

    @classmethod
    def of(cls, build: Builder, name: str, config: ModelConfig) -> Self:
        """Return a norm of the model's hidden states."""
        size = config.hidden_size
        return cls(build, norm_weight(build, name, size, config.norm_offset), size, config.rms_norm_eps)

    def __call__(self, residual: Tensor, update: Tensor | None = None, scale: float = 1) -> Tensor:
        """Add `scale` times `update` to `residual` in place, and return the sum normalised."""
        return self._kernels.rms_norm(residual, update, self.weight.tensor, self.eps, scale)


def norm_weight(build: Builder, name: str, size: int, offset: int = 0) -> Vector:
    """Declare a norm's weights, which the checkpoint stores less `offset`. BF16 would lose much of such a sum."""
    piece = Piece(f"{name}.weight", (size,))
    return build.vector(piece, exact=True, convert=lambda stored: stored + offset) if offset else build.vector(piece)
