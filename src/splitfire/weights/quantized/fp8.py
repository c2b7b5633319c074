"""FP8 weights, with a scale for each block, for each output or for the whole matrix."""

import torch
from torch import Tensor

from splitfire.checkpoint.files import TensorTypes
from splitfire.errors import SplitfireError
from splitfire.kernels.quantized import Coding
from splitfire.kernels.reference.matmul import from_e8m0
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.base import EXPONENT_DTYPES, Quantized, beside, scale_beside, stored_dtype
from splitfire.weights.quantized.slices import for_each_output, for_whole_matrix, in_blocks


class Fp8(Quantized):
    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(weight, stored) == "F8_E4M3"

    @staticmethod
    def scale_name(weight: str, stored: TensorTypes) -> str:
        """Return the name of a weight's scales. Despite one of their spellings, they multiply the codes."""
        usual = beside(weight, stored, "_scale_inv", "_scale")
        return scale_beside(weight) if usual not in stored and scale_beside(weight) in stored else usual

    def _coding(self, block: tuple[int, int]) -> Coding:
        weight = self._joined[0].name.format(0)
        if beside(weight, self._stored, "_scale_2") in self._stored:
            raise SplitfireError(f"the weight {weight} has a second scale, as in NVFP4, but config.json implies FP8")
        return Coding("e4m3", block, "float32", fp8_inputs=not self._quantization.weights_only)

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, piece.name, (1, 1), torch.float8_e4m3fn)


class Fp8Block(Fp8):
    """FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

    def _scales_of(self, piece: Piece) -> Piece:
        name = self.scale_name(piece.name, self._stored)
        return self._for_each_block(piece, name, EXPONENT_DTYPES.get(stored_dtype(name, self._stored) or ""))

    def _scales(self, piece: Piece, scales: Tensor) -> Tensor:
        if scales.dtype in EXPONENT_DTYPES.values():
            scales = from_e8m0(scales.view(torch.uint8))
        return super()._scales(piece, scales)


class Fp8Channel(Fp8):
    """FP8 with a scale for each output, as Meta and Red Hat publish it."""

    def _scales_of(self, piece: Piece) -> Piece:
        name = self.scale_name(piece.name, self._stored)
        return for_each_output(piece, name, self._stored_shape(name))

    def _scales(self, piece: Piece, scales: Tensor) -> Tensor:
        return super()._scales(piece, scales.reshape(-1, 1))


class Fp8Tensor(Fp8Channel):
    """FP8 with one scale for the whole matrix, as NVIDIA and Mistral publish it."""

    def _scales_of(self, piece: Piece) -> Piece:
        name = self.scale_name(piece.name, self._stored)
        return for_whole_matrix(piece, name, self._stored_shape(name))
