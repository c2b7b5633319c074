"""The matmuls that cuBLAS cannot do: by each token's own experts, by quantized weights, or both.

Each program finds its expert's tokens on the device, so a CUDA graph can capture the launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.matmul import ExpertMatmul, QuantizedMatmul
from splitfire.sizes import cdiv

# A program multiplies this many rows by this many outputs, and this many inputs at a time.
_ROWS = 32
_COLUMNS = 64
_DEPTH = 64


@triton.jit
def _decode(
    words: tl.tensor,  # [columns, 1]: the address of each output's first word
    scales: tl.tensor,  # [columns, 1]: the address of each output's first scale
    real: tl.tensor,  # [columns, 1]: whether the output exists
    k: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    MICROSCALED: tl.constexpr,
    GROUP: tl.constexpr,  # how many inputs share a scale
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return [columns, depth] weights in float32, from input `k` on."""
    EACH: tl.constexpr = 32 // BITS  # weights in a word
    RUN: tl.constexpr = min(GROUP, DEPTH)  # inputs of this block that share a scale
    places = k // EACH + tl.arange(0, DEPTH // EACH)[None, :]
    runs = k + RUN * tl.arange(0, DEPTH // RUN)[None, :]
    packed = tl.load(words + places, real & (places < INPUTS // EACH), 0)
    codes = (packed[:, :, None] >> (BITS * tl.arange(0, EACH))[None, None, :]) & (2**BITS - 1)
    if MICROSCALED:
        # Moving E2M1's fields into a float16 gives the value divided by 16384, even for the subnormal 0.5.
        values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0
    elif BITS == 4:
        values = (codes - 8).to(tl.float32)
    else:
        # Ampere has no FP8 type. Moving E4M3's fields into a float16 gives the value divided by 256, even for
        # subnormals.
        values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    if MICROSCALED:  # a scale's byte is a float32's exponent
        exponent = tl.load(scales + runs // GROUP, real & (runs < INPUTS), 0).to(tl.uint32)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + runs // GROUP, real & (runs < INPUTS), 0.0).to(tl.float32)
    return tl.reshape(tl.reshape(values, [COLUMNS, DEPTH // RUN, RUN]) * scale[:, :, None], [COLUMNS, DEPTH])


@triton.jit(do_not_specialize=["choices_per_row", "rows"], do_not_specialize_on_alignment=["starts"])
def _routed_linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    bias: tl.tensor,  # [experts, outputs]
    out: tl.tensor,
    x_stride: int,
    choices_per_row: int,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROUTED: tl.constexpr,  # otherwise the second axis of programs is over blocks of rows, not experts
    BIASED: tl.constexpr,
    BITS: tl.constexpr,  # 0 for plain weights
    MICROSCALED: tl.constexpr,
    BAND: tl.constexpr,  # how many outputs share a scale
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program computes one block of outputs, for one expert's choices or for one block of rows."""
    which = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if ROUTED:
        expert = which.to(tl.int64)
        begin = tl.load(starts + which)
        end = tl.load(starts + which + 1)
    else:
        expert = which.to(tl.int64) * 0
        begin = which * ROWS
        end = tl.minimum(rows, which * ROWS + ROWS)
    weights_at = weights + (expert * OUTPUTS + columns) * (INPUTS * BITS // 32 if BITS else INPUTS)
    scales_at = scales + (expert * ((OUTPUTS + BAND - 1) // BAND) + columns // BAND) * ((INPUTS + GROUP - 1) // GROUP)
    for first in range(begin, end, ROWS):
        places = first + tl.arange(0, ROWS)[:, None]
        choices = (tl.load(order + places, places < end, 0) if ROUTED else places).to(tl.int64)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for k in range(0, INPUTS, DEPTH):
            inputs = k + tl.arange(0, DEPTH)[None, :]
            tile = tl.load(x + choices // choices_per_row * x_stride + inputs, (places < end) & (inputs < INPUTS), 0.0)
            if BITS:
                real = columns < OUTPUTS
                decoded = _decode(weights_at, scales_at, real, k, INPUTS, BITS, MICROSCALED, GROUP, COLUMNS, DEPTH)
                block = decoded.to(tile.dtype)
            else:
                block = tl.load(weights_at + inputs, (inputs < INPUTS) & (columns < OUTPUTS), 0.0)
            sums = tl.dot(tile, tl.trans(block), sums, input_precision="ieee")
        across = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        if BIASED:
            sums += tl.load(bias + expert * OUTPUTS + across, across < OUTPUTS, 0.0).to(tl.float32)
        tl.store(out + choices * OUTPUTS + across, sums.to(out.dtype.element_ty), (places < end) & (across < OUTPUTS))


class TritonExperts(ExpertMatmul):
    name = "triton"
    reads_on_host = False

    def linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return _multiply(x, packed, routes, bias)


class TritonQuantized(QuantizedMatmul):
    name = "triton"
    reads_on_host = False

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if routes:
            return _multiply(x, codes, routes, bias)
        out = _multiply(x, codes, None, None)
        return out if bias is None else out.add_(bias)


def _multiply(x: Tensor, weights: Tensor | QuantizedMatrix, routes: Routes | None, bias: Tensor | None) -> Tensor:
    # Where the kernel does not read an argument, any tensor will do for it.
    if isinstance(weights, QuantizedMatrix):
        matrix = weights.words
        scales = weights.scales
        coding = weights.coding.bits, weights.coding.codes == "e2m1", *weights.coding.block
    else:
        matrix = weights
        scales = weights
        coding = 0, False, 1, 1
    outputs = matrix.shape[-2]
    if routes:
        rows = len(routes.order)
        row_blocks = len(matrix)  # one for each expert
        routing = routes.order, routes.starts
    else:
        rows = len(x)
        row_blocks = cdiv(rows, _ROWS)
        routing = matrix, scales
    allocate = x.new_zeros if routes and routes.partial else x.new_empty
    out = allocate((rows, outputs))
    launch(_routed_linear, cdiv(outputs, _COLUMNS), row_blocks)(
        x, matrix, scales, *routing, x if bias is None else bias, out, x.stride(0), rows // len(x), rows,
        outputs, x.shape[1], routes is not None, bias is not None, *coding, _ROWS, _COLUMNS, _DEPTH,
    )  # fmt: skip
    return out
