"""Weights that are 4-bit floats: MXFP4 and NVFP4. Every tool puts two codes in a byte, the first in its low half."""

from dataclasses import replace

import torch
from torch import Tensor

from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.quantization import MXFP4_GROUP
from splitfire.errors import SplitfireError
from splitfire.kernels.quantized import Coding
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.base import EXPONENT_DTYPES, Plane, Quantized, beside, scale_beside, stored_dtype
from splitfire.weights.quantized.slices import for_whole_matrix, in_blocks

_CODES_IN_A_BYTE = (1, 2)


class Mxfp4(Quantized):
    """MXFP4, which has a power of two for each 32 inputs, as compressed-tensors stores it."""

    input_granule = MXFP4_GROUP  # smaller blocks would need several times as many scales

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        has_bytes = stored_dtype(f"{weight}_packed", stored) == "U8"
        return has_bytes and stored_dtype(f"{weight}_scale", stored) != "F8_E4M3"

    def _coding(self, block: tuple[int, int]) -> Coding:
        return Coding("e2m1", block, "e8m0")

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, f"{piece.name}_packed", _CODES_IN_A_BYTE, torch.uint8)

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_block(piece, f"{piece.name}_scale", torch.uint8)


class Mxfp4Blocks(Mxfp4):
    """MXFP4 as gpt-oss stores its experts.

    The codes are bytes of shape [experts, outputs, groups, 16], even where the plain weights would be transposed.
    """

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return f"{weight}_blocks" in stored

    def _coding(self, block: tuple[int, int]) -> Coding:
        piece = self._joined[0]
        if block[1] != MXFP4_GROUP or piece.shape[-1] % MXFP4_GROUP:
            raise SplitfireError(f"{piece.name} is in MXFP4, so its inputs must come in groups of {MXFP4_GROUP}")
        return super()._coding(block)

    def _codes_of(self, piece: Piece) -> Piece:
        groups = self._scales_of(piece)
        return replace(groups, name=f"{piece.name}_blocks", shape=(*groups.shape, MXFP4_GROUP // 2))

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_block(piece, f"{piece.name}_scales", torch.uint8, transposed=False)


class Mxfp4Beside(Mxfp4):
    """MXFP4 as DeepSeek stores its experts: the weight itself is signed bytes, and its scales are beside it."""

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(weight, stored) in ("I8", "U8") and scale_beside(weight) in stored

    def _codes_of(self, piece: Piece) -> Piece:
        dtype = torch.uint8 if stored_dtype(piece.name, self._stored) == "U8" else torch.int8
        return in_blocks(piece, piece.name, _CODES_IN_A_BYTE, dtype)

    def _scales_of(self, piece: Piece) -> Piece:
        name = scale_beside(piece.name)
        return self._for_each_block(
            piece, name, EXPONENT_DTYPES.get(stored_dtype(name, self._stored) or "", torch.uint8)
        )

    def _scales(self, piece: Piece, scales: Tensor) -> Tensor:
        return super()._scales(piece, scales.view(torch.uint8))


class Nvfp4(Quantized):
    """NVFP4, which has an FP8 scale for each 16 inputs and a factor for the matrix, as NVIDIA's tool stores it."""

    _codes_suffix = ""
    _factor_suffix = "_scale_2"

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(weight, stored) == "U8"

    def _coding(self, block: tuple[int, int]) -> Coding:
        return Coding("e2m1", block, "e4m3", has_factors=True)

    def _planes(self) -> dict[str, Plane]:
        return super()._planes() | {"factors": Plane(self._factor_of, self._factors)}

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, piece.name + self._codes_suffix, _CODES_IN_A_BYTE, torch.uint8)

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_block(piece, beside(piece.name, self._stored, "_scale"), torch.float8_e4m3fn)

    def _factor_of(self, piece: Piece) -> Piece:
        name = beside(piece.name, self._stored, self._factor_suffix)
        return for_whole_matrix(piece, name, self._stored_shape(name))

    def _factors(self, piece: Piece, factor: Tensor) -> Tensor:
        return factor.reshape(1, 1).expand(piece.local_shape[-2], 1)


class Nvfp4Packed(Nvfp4):
    """NVFP4 as compressed-tensors stores it. Its number for the whole matrix is a divisor."""

    _codes_suffix = "_packed"
    _factor_suffix = "_global_scale"

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(f"{weight}_packed", stored) == "U8" and not Mxfp4.is_stored(weight, stored)

    def _factors(self, piece: Piece, factor: Tensor) -> Tensor:
        return super()._factors(piece, factor.float().reciprocal())
