"""Rounds activations to FP8, for the FP8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch
from splitfire.sizes import cdiv

# An E4M3 number errs by up to 2 ** -4. In a row whose results happen to be small, the worst of them errs by more.
ROUNDING = 2**-3
_BLOCK = 4096


@triton.jit(do_not_specialize=["copies", "row_stride", "copy_stride"])
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,  # [rows, copies]
    x_stride: int,
    inputs: int,
    copies: int,
    row_stride: int,
    copy_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full([BLOCK], 1e-20, tl.float32)
    for first in range(0, inputs, BLOCK):
        k = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + row * x_stride + k, k < inputs, 0.0).to(tl.float32)))
    scale = tl.max(largest) / 448.0
    for first in range(0, copies, 256):
        copy = first + tl.arange(0, 256)
        tl.store(scales + row * row_stride + copy * copy_stride, scale, copy < copies)
    for first in range(0, inputs, BLOCK):
        k = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_stride + k, k < inputs, 0.0).to(tl.float32)
        tl.store(codes + row * inputs + k, (values * (1 / scale)).to(tl.float8e4nv), k < inputs)


def round_to_fp8(x: Tensor, copies: int = 1, *, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """Return E4M3 codes, and a float32 scale for each row. No scale covers two rows, as padding may hold anything.

    The scales are [rows, copies], for libraries that want one for each group of inputs. With `transposed` they lie
    column by column, and both results have further rows, of any content, up to a multiple of four.
    """
    rows, inputs = x.shape
    padded = 4 * cdiv(rows, 4) if transposed else rows
    codes = x.new_empty((padded, inputs), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((copies, padded) if transposed else (padded, copies), dtype=torch.float32)
    if transposed:
        scales = scales.T
    launch(_round_to_fp8, rows)(x, codes, scales, x.stride(0), inputs, copies, *scales.stride(), _BLOCK, num_warps=8)
    return codes, scales


def has_fp8_cores(device: torch.device) -> bool:
    """Tell whether kernels are compiled for Ada or a later GPU."""
    return device.type != "cpu" and bool(triton.runtime.driver.active.get_current_target().arch >= 89)
