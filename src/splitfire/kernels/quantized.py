"""Describes quantized weights to the kernels. Every checkpoint format is brought into this one form as it loads."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Coding:
    """How a matrix's weights are coded. A weight is `(code's value - zero point) * scale * factor`.

    - "int4" and "int8" codes are unsigned. Without stored zero points, the zero point is 8 or 128.
    - "e2m1" codes are the 4-bit floats of MXFP4 and NVFP4, and "e4m3" codes are FP8.

    A scale is in the model's dtype ("model"), in float32, in E4M3, or is a byte that stands for 2 ** (byte - 127)
    ("e8m0"). The kernels read the E8M0 byte 0, whose power would be subnormal in float32, as a scale of zero.
    """

    codes: Literal["int4", "int8", "e2m1", "e4m3"]
    block: tuple[int, int]  # the outputs and inputs that share a scale; the inputs are a power of two up to 128
    scales: Literal["model", "float32", "e4m3", "e8m0"]
    has_zero_points: bool = False
    has_factors: bool = False
    # Whether the checkpoint was made for FP8 activations. Only then may a backend round its inputs to FP8.
    fp8_inputs: bool = False
    # Whether all of an output's scales are equal, as with a scale for each channel or for the whole tensor.
    constant_along_inputs: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """Quantized weights. A matrix of experts has one more leading dimension in each tensor."""

    coding: Coding
    outputs: int
    words: Tensor  # [outputs, inputs * bits / 32] int32; the first input has the lowest bits
    scales: Tensor  # [outputs / block[0], inputs / block[1]], rounded up
    zero_points: Tensor | None = None  # uint8, one for each scale
    factors: Tensor | None = None  # [outputs, 1] float32: NVFP4's second scale, which differs between joined tensors

    def expert(self, index: int) -> "QuantizedMatrix":
        """Return one expert's matrix. This works only in the reference's layout."""
        return replace(
            self,
            words=self.words[index],
            scales=self.scales[index],
            zero_points=None if self.zero_points is None else self.zero_points[index],
            factors=None if self.factors is None else self.factors[index],
        )


def as_dtype(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a matrix with the same bytes in each row, as elements of another dtype."""
    return rows.contiguous().view(-1).view(dtype).view(len(rows), -1)
