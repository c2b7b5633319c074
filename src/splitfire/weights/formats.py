"""Defines the interface of a weight format, and the formats that hold plain numbers.

A format knows how to slice, load and multiply its weights. A layer only says which tensors it needs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routes
from splitfire.kernels.reference.matmul import Matmul
from splitfire.kernels.specs import MatmulSpec
from splitfire.weights.pieces import Piece, Read, by_expert, joined_shape

_DECODED_ROWS = 4096  # how many outputs of a quantized table are decoded at a time


class Weight(Protocol):
    """A parameter of a model. Its size is known before it is loaded, so memory can be planned first."""

    @property
    def nbytes(self) -> int: ...

    @property
    def pieces(self) -> list[Piece]:
        """The pieces that `load` reads, in the order in which it reads them."""

    def load(self, read: Read) -> None: ...


class Matrix(Weight, Protocol):
    """A weight made of pieces that are joined along their outputs: [outputs, inputs] or [experts, outputs, inputs]."""

    specs: list[MatmulSpec]  # every kind of matmul that this matrix may need once it is loaded

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        """Multiply each choice's input by its expert. `bias` has a row for each expert."""


class CheckpointFormat(Matrix, Protocol):
    """A matrix in a format that checkpoints are published in: dense or quantized."""

    def values(self) -> Tensor:
        """Return the weights as plain numbers. This works only if the reference kernels loaded them."""


WeightFormat = Callable[[list[Piece], Kernels], CheckpointFormat]
Convert = Callable[[Tensor], Tensor]


class Dense:
    """A matrix that holds the checkpoint's values, in whichever layout the kernels read fastest."""

    def __init__(self, pieces: list[Piece], kernels: Kernels) -> None:
        self._joined = pieces
        self._kernels = kernels
        self._shape = joined_shape(pieces)
        *experts, outputs, inputs = self._shape
        self.specs = [MatmulSpec("experts" if experts else "dense", outputs, inputs, experts=sum(experts))]

    @property
    def nbytes(self) -> int:
        return self._backend.packed_bytes(self._shape, self._kernels.weight_dtype)

    @property
    def pieces(self) -> list[Piece]:
        return by_expert(self._joined)

    def load(self, read: Read) -> None:
        self.tensor = self._backend.pack(self._shape, self._kernels.weight_dtype, map(read, self.pieces))

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernels.dense.linear(x, self.tensor, self._shape[-2], bias)

    def multiply_exactly(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply without rounding the sums to half precision."""
        return self._kernels.dense.exact_linear(x, self.tensor, self._shape[-2], bias)

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return self._kernels.experts.linear(x, self.tensor, self._shape[-2], routes, bias)

    def look_up(self, ids: Tensor, local_ids: range | None = None) -> Tensor:
        """Return each token's row. With `local_ids`, the matrix has only those tokens, and all others get zeros."""
        return self._kernels.dense.embed(ids, self.tensor, local_ids)

    def values(self) -> Tensor:
        return self.tensor

    @property
    def _backend(self) -> Matmul:
        return self._kernels.experts if len(self._shape) == 3 else self._kernels.dense


class DecodedDense(Dense):
    """A router or a table that the checkpoint has quantized. It is decoded as it loads, a run of outputs at a time."""

    def __init__(self, piece: Piece, weight_format: WeightFormat, kernels: Kernels) -> None:
        super().__init__([piece], kernels)
        outputs, inputs = piece.ranges
        runs = [outputs[start : start + _DECODED_ROWS] for start in range(0, len(outputs), _DECODED_ROWS)]
        self._runs = [DecodedMatrix(replace(piece, part=(run, inputs)), weight_format, kernels) for run in runs]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for run in self._runs for piece in run.pieces]

    def load(self, read: Read) -> None:
        self.tensor = self._backend.pack(
            self._shape, self._kernels.weight_dtype, (run.decode(read) for run in self._runs)
        )


class SideBySide:
    """Matrices in different formats that have the same inputs, and whose outputs follow one another."""

    def __init__(self, parts: list[Matrix], kernels: Kernels) -> None:
        self._parts = parts
        self._kernels = kernels
        self.specs = [spec for part in parts for spec in part.specs]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for part in self._parts for piece in part.pieces]

    def load(self, read: Read) -> None:
        for part in self._parts:
            part.load(read)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        widths = [part.specs[0].outputs for part in self._parts]
        biases = [None] * len(widths) if bias is None else bias.split(widths)
        return self._kernels.join([part.multiply(x, share) for part, share in zip(self._parts, biases, strict=True)])

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        assert bias is None, "experts with biases are stored in one tensor"
        return self._kernels.join([part.multiply_routed(x, routes) for part in self._parts])


class Vector:
    """A norm's weights or a bias, which is too small to gain from any format.

    The values are rounded like other weights and then held in the activations' dtype. With `exact`, they are not
    rounded. `convert` is applied to the joined pieces, and keeps their number of values.
    """

    def __init__(
        self, pieces: list[Piece], kernels: Kernels, exact: bool = False, convert: Convert | None = None
    ) -> None:
        self.pieces = pieces
        self._convert = convert
        self._device = kernels.device
        self._rounding_dtype = kernels.exact_dtype if exact else kernels.weight_dtype
        self._dtype = kernels.exact_dtype if exact else kernels.activation_dtype
        self.nbytes = sum(math.prod(piece.local_shape) for piece in pieces) * self._dtype.itemsize

    def load(self, read: Read) -> None:
        values = torch.cat([read(piece).to(self._device) for piece in self.pieces])
        self.tensor = values.to(self._rounding_dtype).to(self._device, self._dtype)
        if self._convert:
            self.tensor = self._convert(self.tensor)


class ExpertTable:
    """The numbers of the experts that each token id uses, for hash routing."""

    def __init__(self, name: str, shape: tuple[int, int], experts: int, kernels: Kernels) -> None:
        self.pieces = [Piece(name, shape, dtype=torch.int64)]
        self.nbytes = math.prod(shape) * torch.int32.itemsize
        self._experts = experts
        self._device = kernels.device

    def load(self, read: Read) -> None:
        piece = self.pieces[0]
        stored = read(piece)
        if not stored.is_meta and (stored.min() < 0 or stored.max() >= self._experts):
            raise SplitfireError(f"the weight {piece.name} names an expert beyond the {self._experts} in config.json")
        self.tensor = stored.to(self._device, torch.int32, copy=True).contiguous()


class Scalar:
    """One number of the checkpoint, which the host passes to kernels."""

    nbytes = 0

    def __init__(self, name: str) -> None:
        self.pieces = [Piece(name, (1,))]
        self.value = 1.0

    def load(self, read: Read) -> None:
        stored = read(self.pieces[0])
        if not stored.is_meta:
            self.value = float(stored)


class Ones:
    """A vector of ones, for a norm that has no weights in the checkpoint."""

    def __init__(self, size: int, kernels: Kernels) -> None:
        self.pieces: list[Piece] = []
        self.nbytes = size * kernels.activation_dtype.itemsize
        self._size = size
        self._kernels = kernels

    def load(self, read: Read) -> None:
        self.tensor = torch.ones(self._size, dtype=self._kernels.activation_dtype, device=self._kernels.device)


class DecodedMatrix:
    """A matrix of any format that is decoded to plain numbers, for a layer that multiplies by parts of it."""

    def __init__(self, piece: Piece, weight_format: WeightFormat, kernels: Kernels) -> None:
        reference_kernels = Kernels(kernels.device, kernels.weight_dtype)
        self._make_source = partial(weight_format, [piece], reference_kernels)
        self._dtype = kernels.activation_dtype
        self.pieces = self._make_source().pieces
        self.nbytes = piece.local_shape[0] * piece.local_shape[1] * self._dtype.itemsize

    def load(self, read: Read) -> None:
        self.tensor = self.decode(read).to(self._dtype)

    def decode(self, read: Read) -> Tensor:
        source = self._make_source()
        source.load(read)
        return source.values()
