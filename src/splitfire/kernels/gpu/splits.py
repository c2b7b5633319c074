"""Adds up the results of a matmul whose inputs were split among programs. The order is fixed, unlike with atomics."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch
from splitfire.sizes import cdiv

_BLOCK = 512


@triton.jit(do_not_specialize=["splits", "size"])
def _add_splits(parts: tl.tensor, out: tl.tensor, splits: int, size: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += tl.load(parts + split * size + offsets, offsets < size, 0.0)
    tl.store(out + offsets, sums.to(out.dtype.element_ty), offsets < size)


def add_splits(parts: Tensor, out: Tensor) -> None:
    """Write the sum of the float32 [splits, rows, outputs] parts to `out`."""
    launch(_add_splits, cdiv(out.numel(), _BLOCK))(parts, out, len(parts), out.numel(), _BLOCK)
