"""Describes the parts of a checkpoint's tensors that a layer needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# The dtypes that can be loaded, by their names in safetensors.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class Piece:
    """The part of a checkpoint's tensor that this rank holds."""

    name: str  # with `{}` in place of the expert's number, if each expert has a separate tensor
    shape: tuple[int, ...]  # the shape of the whole tensor
    part: tuple[range, ...] = ()  # this rank's ranges of the leading dimensions; the other dimensions are whole
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round
    # If set, the outputs come in runs of this many, within which adjacent outputs form pairs: those that RoPE rotates
    # together in a head, or an expert's gate and up. Each run is reordered as it is read, so that the pairs' first
    # members form its first half.
    paired: int = 0
    dtype: torch.dtype | None = None  # None accepts any floating-point dtype that is not quantized

    @property
    def ranges(self) -> tuple[range, ...]:
        """This rank's range of every dimension."""
        if len(self.part) == len(self.shape):
            return self.part
        whole_dimensions = self.shape[len(self.part) :]
        return (*self.part, *map(range, whole_dimensions))

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's part."""
        return tuple(map(len, self.ranges))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The whole tensor's shape, with its dimensions in the checkpoint's order."""
        if not self.transposed:
            return self.shape
        return (*self.shape[:-2], *reversed(self.shape[-2:]))

    @property
    def stored_ranges(self) -> tuple[range, ...]:
        """This rank's ranges, with the dimensions in the checkpoint's order."""
        ranges = self.ranges
        if not self.transposed:
            return ranges
        return (*ranges[:-2], *reversed(ranges[-2:]))

    def matrices(self) -> list["Piece"]:
        """Split into a piece for each expert, so that loading never has more than one expert in memory twice."""
        if len(self.shape) < 3:
            return [self]
        experts, *matrix_ranges = self.ranges
        if "{}" in self.name:
            return [
                replace(self, name=self.name.format(expert), shape=self.shape[1:], part=tuple(matrix_ranges))
                for expert in experts
            ]
        return [replace(self, part=(range(expert, expert + 1), *matrix_ranges)) for expert in experts]

    def cut_from(self, stored: Tensor) -> Tensor:
        """Return this piece's values. `stored` is the whole tensor, or any object that reads it on being sliced."""
        return self.arrange(stored[tuple(slice(span.start, span.stop) for span in self.stored_ranges)])

    def arrange(self, values: Tensor) -> Tensor:
        """Transpose and reorder this rank's part of the tensor, which `values` has as the checkpoint stores it."""
        if self.transposed:
            values = values.transpose(-1, -2)
        if self.paired:
            outputs_dimension = 1 if len(self.shape) > 2 else 0  # any experts come first
            values = unpaired(values, outputs_dimension, self.paired)
        return values


Read = Callable[[Piece], Tensor]


def unpaired(values: Tensor, dimension: int, run: int) -> Tensor:
    """Reorder each `run` elements along a dimension, so that those at even places come before those at odd places."""
    pairs: Tensor = values.unflatten(dimension, (-1, run // 2, 2))
    return pairs.transpose(dimension + 1, dimension + 2).flatten(dimension, dimension + 2)


def by_expert(pieces: list[Piece]) -> list[Piece]:
    """Split the pieces by expert, and list the first expert's share of every piece, then the second's, and so on."""
    experts = zip(*(piece.matrices() for piece in pieces), strict=True)
    return [matrix for expert_matrices in experts for matrix in expert_matrices]


def joined_shape(pieces: list[Piece]) -> tuple[int, ...]:
    """Return the shape that the pieces have on this rank once they are joined along their outputs."""
    *experts, _, inputs = pieces[0].local_shape
    outputs = sum(piece.local_shape[-2] for piece in pieces)
    return (*experts, outputs, inputs)
