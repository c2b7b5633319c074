"""Holds quantized weights, with a class for each scheme. The codes stay packed, and are decoded inside the matmul."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from splitfire.checkpoint.quantization import MXFP4_GROUP, Quantization
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routes
from splitfire.kernels.quantized import Coding
from splitfire.kernels.reference.matmul import decode
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv
from splitfire.weights.pieces import Piece, Read, by_expert, joined_shape

_WIDEST_BLOCK = 128  # the most inputs that share a scale in the kernels
_WORD_BITS = 32  # codes are packed into int32 words
_INT4_PER_WORD = 8


class Quantized(ABC):
    """A matrix of codes, with a scale for each block of outputs and inputs. A subclass says how those are stored.

    A rank's slice need not begin or end on the checkpoint's blocks. The matrix then uses smaller blocks that do fit
    the slice, and repeats each stored scale over them.
    """

    codes: ClassVar[Any]  # this and the next are as in `Coding`
    scales: ClassVar[Any]
    input_granule: ClassVar[int] = 1  # ranks divide an expert's inputs in multiples of this many

    def __init__(self, pieces: list[Piece], kernels: Kernels, quantization: Quantization) -> None:
        self._kernels = kernels
        *experts, self._outputs, inputs = joined_shape(pieces)
        self._quantization = quantization
        self._stored_block = self._block_of(pieces[0])
        self._block = _fitting_block(pieces, self._stored_block, kernels.quantized.scales_each_output)
        block_inputs = self._block[1]
        per_word = _WORD_BITS // (8 if self.codes == "e4m3" else 4)
        if inputs % per_word or block_inputs % per_word:
            name = pieces[0].name.format(0)
            raise SplitfireError(f"{name} is quantized, so its inputs must come in groups of {per_word}: these do not")
        self._joined = pieces
        coding = Coding(self.codes, self._block, self.scales, fp8_inputs=self.codes == "e4m3")
        self.specs = [MatmulSpec("quantized", self._outputs, inputs, sum(experts), coding)]
        self.nbytes = kernels.quantized.matrix_bytes(self.specs[0])

    @staticmethod
    def can_hold(piece: Piece) -> bool:
        """Return whether the scheme has a layout for a piece like this. Most schemes store each expert separately."""
        return not (piece.paired or piece.transposed or _has_every_expert(piece))

    @property
    def pieces(self) -> list[Piece]:
        matrices = by_expert(self._joined)
        return [*map(self._codes_of, matrices), *map(self._scales_of, matrices)]

    def load(self, read: Read) -> None:
        matrices = by_expert(self._joined)
        words = (self._words(read(self._codes_of(piece))) for piece in matrices)
        scales = (self._repeat_scales(piece, read(self._scales_of(piece))) for piece in matrices)
        self._matrix = self._kernels.quantized.lay_out(self.specs[0], {"words": words, "scales": scales})

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernels.quantized.linear(x, self._matrix, bias=bias)

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return self._kernels.quantized.linear(x, self._matrix, routes, bias)

    def values(self) -> Tensor:
        return decode(self._matrix, self._kernels.exact_dtype)

    @abstractmethod
    def _codes_of(self, piece: Piece) -> Piece:
        """Return the part of the checkpoint that holds the codes of a piece's weights."""

    def _words(self, codes: Tensor) -> Tensor:
        """Turn the checkpoint's codes for a piece into rows of int32 words."""
        return codes.contiguous().view(torch.int32)

    def _block_of(self, piece: Piece) -> tuple[int, int]:
        """Return how many outputs and inputs share one of the checkpoint's scales."""
        outputs, inputs = self._quantization.block
        return outputs, inputs or piece.shape[-1]

    def _scales_of(self, piece: Piece) -> Piece:
        """Return the part of the checkpoint that holds the scales of a piece's weights."""
        return replace(_in_blocks(piece, self._stored_block), name=piece.name + self._quantization.scale_suffix)

    def _repeat_scales(self, piece: Piece, scales: Tensor) -> Tensor:
        """Turn the checkpoint's scales for a piece into a scale for each of this matrix's blocks."""
        dimensions = zip(piece.ranges[-2:], self._block, self._stored_block, strict=True)
        for dimension, (span, size, stored_size) in enumerate(dimensions, start=-2):
            if size != stored_size:
                block_starts = torch.arange(span.start, span.stop, size, device=scales.device)
                scales = scales.index_select(dimension, block_starts // stored_size - span.start // stored_size)
        return scales


class Int4Grouped(Quantized):
    """The packed INT4 of compressed-tensors, with a scale for each output's group of inputs."""

    codes = "int4"
    scales = "model"

    def _codes_of(self, piece: Piece) -> Piece:
        words = _in_blocks(piece, (1, _INT4_PER_WORD))
        return replace(words, name=f"{piece.name}_packed", dtype=torch.int32)


class _Fp8(Quantized):
    codes = "e4m3"
    scales = "float32"

    def _codes_of(self, piece: Piece) -> Piece:
        return replace(piece, dtype=torch.float8_e4m3fn)


class Fp8Block(_Fp8):
    """FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

    @staticmethod
    def can_hold(piece: Piece) -> bool:
        return not (piece.paired or piece.transposed)


class Fp8PerTensor(_Fp8):
    """NVIDIA's FP8, with one scale for the whole matrix."""

    def _block_of(self, piece: Piece) -> tuple[int, int]:
        return _WIDEST_BLOCK, _WIDEST_BLOCK  # any block will do, so use the one that FP8 checkpoints usually have

    def _scales_of(self, piece: Piece) -> Piece:
        return Piece(piece.name + self._quantization.scale_suffix, shape=())

    def _repeat_scales(self, piece: Piece, scales: Tensor) -> Tensor:
        return super()._repeat_scales(piece, scales.expand(_in_blocks(piece, self._stored_block).local_shape))


class Mxfp4(Quantized):
    """Experts in MXFP4, as gpt-oss publishes them: E2M1 codes, with a power of two for each 32 inputs.

    The codes are bytes of shape [experts, outputs, groups, 16], even where the plain weights would be transposed.
    """

    codes = "e2m1"
    scales = "e8m0"
    input_granule = MXFP4_GROUP  # smaller blocks would need several times as many scales

    @staticmethod
    def can_hold(piece: Piece) -> bool:
        return _has_every_expert(piece) and piece.shape[-1] % MXFP4_GROUP == 0

    def _codes_of(self, piece: Piece) -> Piece:
        groups = self._scales_of(piece)
        return replace(groups, name=f"{piece.name}_blocks", shape=(*groups.shape, MXFP4_GROUP // 2))

    def _words(self, codes: Tensor) -> Tensor:
        return super()._words(codes).flatten(-2)

    def _scales_of(self, piece: Piece) -> Piece:
        return replace(super()._scales_of(piece), paired=piece.paired, dtype=torch.uint8)


def scheme_of(quantization: Quantization) -> type[Quantized]:
    if quantization.kind == "mxfp4":
        return Mxfp4
    if quantization.kind == "int4":
        return Int4Grouped
    return Fp8PerTensor if quantization.is_per_tensor else Fp8Block


def _has_every_expert(piece: Piece) -> bool:
    """Return whether the piece is part of one tensor that holds all of the experts."""
    return len(piece.shape) == 3 and "{}" not in piece.name


def _fitting_block(pieces: list[Piece], stored_block: tuple[int, int], scales_each_output: bool) -> tuple[int, int]:
    """Return the outputs and inputs of a block that never straddles two pieces or two of the checkpoint's blocks."""
    stored_outputs, stored_inputs = stored_block
    # Only the last block in each dimension may be partial. So every piece must begin on a block's edge, and every
    # piece but the last must end on an edge.
    output_starts = [piece.ranges[-2].start for piece in pieces]
    output_counts = [piece.local_shape[-2] for piece in pieces[:-1]]
    outputs = 1 if scales_each_output else math.gcd(stored_outputs, *output_starts, *output_counts)
    inputs = math.gcd(stored_inputs, pieces[0].ranges[-1].start, _WIDEST_BLOCK)
    return outputs, inputs


def _in_blocks(piece: Piece, block: tuple[int, int]) -> Piece:
    """Return the matching part of a tensor that has one value for each block of the piece's tensor."""
    sizes = (1, *block) if len(piece.shape) == 3 else block  # no block spans two experts
    shape = tuple(cdiv(length, size) for length, size in zip(piece.shape, sizes, strict=True))
    part = tuple(
        range(span.start // size, cdiv(span.stop, size)) for span, size in zip(piece.ranges, sizes, strict=True)
    )
    return Piece(piece.name, shape, part)
