"""The experts' matmul in Triton. Each program finds its expert's tokens on the device, so a graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Routes

_ROWS, _COLUMNS, _DEPTH = 32, 64, 64


@triton.jit(do_not_specialize=["choices_per_row"])
def _routed_linear(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    choices_per_row: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own = weights + (expert * OUTPUTS + columns[None, :]) * INPUTS
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, ROWS):
        places = first + tl.arange(0, ROWS)
        choices, real = tl.load(order + places, places < end, 0).to(tl.int64)[:, None], (places < end)[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(0, INPUTS, DEPTH):
            inputs = k + tl.arange(0, DEPTH)
            some = tl.load(x + choices // choices_per_row * INPUTS + inputs[None, :], real & (inputs < INPUTS), 0.0)
            block = tl.load(own + inputs[:, None], (inputs < INPUTS)[:, None] & (columns < OUTPUTS), 0.0)
            sums = tl.dot(some, block, sums, input_precision="ieee")
        tl.store(out + choices * OUTPUTS + columns[None, :], sums.to(out.dtype.element_ty), real & (columns < OUTPUTS))


def routed_linear(x: Tensor, weights: Tensor, routes: Routes) -> Tensor:
    (experts, outputs, inputs), choices = weights.shape, len(routes.order)
    out = torch.empty((choices, outputs), dtype=x.dtype, device=x.device)
    _routed_linear[-(-outputs // _COLUMNS), experts](
        x, weights, routes.order, routes.starts, out, choices // len(x), outputs, inputs, _ROWS, _COLUMNS, _DEPTH
    )
    return out
