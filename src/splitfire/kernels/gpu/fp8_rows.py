"""Rounds activations to FP8, for the FP8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch

ROUNDING = 2**-4  # the largest relative error of an E4M3 number
_BLOCK = 4096


@triton.jit
def _round_to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, x_stride: int, inputs: int, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full([BLOCK], 1e-20, tl.float32)
    for first in range(0, inputs, BLOCK):
        k = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + row * x_stride + k, k < inputs, 0.0).to(tl.float32)))
    scale = tl.max(largest) / 448.0
    tl.store(scales + row, scale)
    for first in range(0, inputs, BLOCK):
        k = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_stride + k, k < inputs, 0.0).to(tl.float32)
        tl.store(codes + row * inputs + k, (values * (1 / scale)).to(tl.float8e4nv), k < inputs)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 codes, and a float32 scale for each row. No scale covers two rows, as padding may hold anything."""
    rows, inputs = x.shape
    codes = x.new_empty((rows, inputs), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    launch(_round_to_fp8, rows)(x, codes, scales, x.stride(0), inputs, _BLOCK, num_warps=8)
    return codes, scales


def has_fp8_cores(device: torch.device) -> bool:
    """Tell whether kernels are compiled for Ada or a later GPU."""
    return device.type != "cpu" and bool(triton.runtime.driver.active.get_current_target().arch >= 89)
