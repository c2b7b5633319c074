"""What every quantized format shares: fitting its blocks to a rank's slice, and handing its tensors to the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.quantization import Quantization
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routes
from splitfire.kernels.quantized import Coding, as_dtype
from splitfire.kernels.reference.matmul import decode
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv
from splitfire.weights.pieces import Piece, Read, by_expert, joined_shape, unpaired
from splitfire.weights.quantized.packing import WORD_BITS, select
from splitfire.weights.quantized.slices import fitting_block, in_blocks

EXPONENT_DTYPES = {"F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8}  # scales that are powers of two may be bytes


class Plane(NamedTuple):
    """Says how one tensor of a `QuantizedMatrix` is made. Both functions take a piece of one matrix's plain weights."""

    locate: Callable[[Piece], Piece]  # returns the part of the checkpoint to read
    convert: Callable[[Piece, Tensor], Tensor]  # turns what was read into the tensor's rows for that piece


class Quantized(ABC):
    """A matrix of codes, with a scale for each block of outputs and inputs. A subclass says how those are stored.

    A rank's slice need not begin or end on the checkpoint's blocks. The matrix then uses smaller blocks that do fit
    the slice, and repeats each stored scale over them.
    """

    input_granule: ClassVar[int] = 1  # ranks divide an expert's inputs in multiples of this many

    def __init__(
        self, pieces: list[Piece], kernels: Kernels, quantization: Quantization, stored: TensorTypes | None = None
    ) -> None:
        """Declare the matrix. `stored` describes the checkpoint's tensors, unless there is only a config."""
        self._joined = pieces
        self._kernels = kernels
        self._quantization = quantization
        self._stored = stored or {}
        *experts, outputs, inputs = joined_shape(pieces)
        block_outputs, block_inputs = fitting_block(pieces, quantization.block)
        if kernels.quantized.scales_each_output or any(piece.paired for piece in pieces):
            block_outputs = 1
        coding = replace(self._coding((block_outputs, block_inputs)), constant_along_inputs=not quantization.block[1])
        per_word = WORD_BITS // coding.bits
        if inputs % per_word or pieces[0].ranges[-1].start % per_word or coding.block[1] % per_word:
            name = pieces[0].name.format(0)
            raise SplitfireError(f"{name} is quantized, so its inputs must come in groups of {per_word}: these do not")
        self._block = coding.block
        self.specs = [MatmulSpec("quantized", outputs, self._held_inputs(inputs), sum(experts), coding)]
        self.nbytes = kernels.quantized.matrix_bytes(self.specs[0])

    @staticmethod
    @abstractmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        """Return whether the checkpoint has the weight of this name in this format."""

    @property
    def pieces(self) -> list[Piece]:
        matrices = by_expert(self._joined)
        return [plane.locate(piece) for plane in self._planes().values() for piece in matrices]

    def load(self, read: Read) -> None:
        matrices = by_expert(self._joined)
        parts = {name: _runs(plane, matrices, read) for name, plane in self._planes().items()}
        self._matrix = self._kernels.quantized.lay_out(self.specs[0], parts)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernels.quantized.linear(x, self._matrix, bias=bias)

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return self._kernels.quantized.linear(x, self._matrix, routes, bias)

    def values(self) -> Tensor:
        return decode(self._matrix, self._kernels.exact_dtype)

    @abstractmethod
    def _coding(self, block: tuple[int, int]) -> Coding:
        """Describe the format to the kernels. `block` fits this rank's slice."""

    @abstractmethod
    def _codes_of(self, piece: Piece) -> Piece:
        """Return the part of the checkpoint that holds the codes of a piece's weights."""

    @abstractmethod
    def _scales_of(self, piece: Piece) -> Piece:
        """Return the part of the checkpoint that holds the scales of a piece's weights."""

    def _planes(self) -> dict[str, Plane]:
        """Return the matrix's planes, with the names and in the order that `planes_of` gives them."""
        return {"words": Plane(self._codes_of, self._words), "scales": Plane(self._scales_of, self._scales)}

    def _held_inputs(self, inputs: int) -> int:
        """Return the number of inputs that the kernels see."""
        return inputs

    def _words(self, piece: Piece, codes: Tensor) -> Tensor:
        """Turn the checkpoint's codes for a piece into rows of int32 words."""
        return as_dtype(codes, torch.int32)

    def _scales(self, piece: Piece, scales: Tensor) -> Tensor:
        """Turn the checkpoint's scales for a piece into a scale for each of this matrix's blocks."""
        return self._repeat(piece, self._repeat(piece, scales, -2), -1)

    def _repeat(self, piece: Piece, values: Tensor, dimension: int) -> Tensor:
        """Along one dimension, turn a value for each of the checkpoint's blocks into one for each of this matrix's."""
        size = self._block[dimension]
        stored_size = self._quantization.block[dimension]
        if size == stored_size:
            return values
        span = piece.ranges[dimension]
        if values.shape[dimension] == 1:
            shape = list(values.shape)
            shape[dimension] = cdiv(len(span), size)
            return values.expand(shape)
        block_starts = torch.arange(span.start, span.stop, size, device=values.device)
        return select(values, dimension, block_starts // stored_size - span.start // stored_size)

    def _for_each_block(
        self, piece: Piece, name: str, dtype: torch.dtype | None = None, *, transposed: bool | None = None
    ) -> Piece:
        """Return a piece's part of the tensor `name`, which has a value for each of the checkpoint's blocks."""
        outputs, inputs = self._quantization.block
        return in_blocks(piece, name, (outputs, inputs or piece.shape[-1]), dtype, transposed=transposed)

    def _stored_shape(self, name: str) -> tuple[int, ...] | None:
        found = self._stored.get(name)
        return found.shape if found else None


def stored_dtype(name: str, stored: TensorTypes) -> str | None:
    found = stored.get(name)
    return found.dtype if found else None


def beside(weight: str, stored: TensorTypes, *suffixes: str) -> str:
    """Return the name of a tensor that belongs to a weight: the first that is stored, or else the first.

    NVIDIA's tool puts "_weight" before the suffix if the weight's own name does not end in that word.
    """
    names = [weight + infix + suffix for suffix in suffixes for infix in ("", "_weight")]
    return next((name for name in names if name in stored), names[0])


def scale_beside(weight: str) -> str:
    """Return the name that DeepSeek gives the scales of a weight, from V4 on."""
    return f"{weight.removesuffix('.weight')}.scale"


def _runs(plane: Plane, matrices: list[Piece], read: Read) -> Iterator[Tensor]:
    """Read each matrix's rows of a plane, one matrix at a time."""
    for piece in matrices:
        values = read(plane.locate(piece))
        if len(piece.shape) == 3 and values.dim() > 2:
            values = values[0]  # the piece has one of the experts that a tensor holds
        rows = plane.convert(piece, values)
        yield unpaired(rows, 0, piece.paired) if piece.paired else rows
