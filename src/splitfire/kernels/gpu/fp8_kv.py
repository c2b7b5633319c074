"""Writes and reads FP8 KV in Triton. `kernels/kv_format.py` describes the format.

Attention widens the codes to float16, even for a BF16 model, because Hopper does that in one instruction for two codes.
Their scales are applied to the scores and to the softmax's weights, which are far fewer than the codes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from splitfire.kernels import kv_format
from splitfire.kernels.batch import LayerCache

_MAX = tl.constexpr(kv_format.FP8_MAX)
_MIN_SCALE = tl.constexpr(kv_format.FP8_MIN_SCALE)
_WIDEN_FOUR = tl.constexpr("""{
    .reg .b16 low, high;
    mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 $0, low;
    cvt.rn.f16x2.e4m3x2 $1, high;
}""")


def query_dtype(q: Tensor, cache: LayerCache) -> torch.dtype:
    """Return the dtype in which the queries are multiplied by the cache's KV.

    They are converted before the launch. If a kernel converted them, Triton would keep them in its scarce registers.
    """
    return torch.float16 if cache.value_scales is not None and q.dtype == torch.bfloat16 else q.dtype


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest / _MAX, _MIN_SCALE)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """Round float32 values within E4M3's range to the nearest codes. Integer arithmetic does it alike on every GPU."""
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    # The last bit of a float32 near 2^14 is worth 2^-9, which is the step between subnormal codes.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the values of FP8 codes in that dtype, without their scales. Other KV is returned as it is."""
    if stored.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            # Triton would move its own conversion to just before a matmul, and then transpose the codes byte by byte.
            # It leaves code that is not marked as pure where it is.
            stored = tl.inline_asm_elementwise(_WIDEN_FOUR, "=r,=r,r", [stored], tl.float16, is_pure=False, pack=4)
        else:
            # Moving a code's fields into a float16 gives its value divided by 256, even for a subnormal. The code is
            # extended by its sign, which the shift leaves in place. The mask is 0xBF80.
            fields = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
            stored = fields.to(tl.float16, bitcast=True) * 256.0
        stored = stored.to(dtype)
    return stored


@triton.jit
def scales_after(codes: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return a pointer to the scales of a head's part of a page, which starts with COUNT codes."""
    return (codes + COUNT).to(tl.pointer_type(tl.float32))


@triton.jit
def row_scales(codes: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Like `scales_after`, for a plane whose end is aligned as `kv_format.plane_bytes` says."""
    return scales_after(codes, (COUNT + 15) // 16 * 16)


@triton.jit
def store_row(
    page: tl.tensor, row: tl.tensor, values: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, SIZE_UP: tl.constexpr
) -> None:
    """Write float32 values to a plane of a page, in FP8 if the plane holds codes. Values from SIZE on must be zeros."""
    dims = tl.arange(0, SIZE_UP)
    if page.dtype.element_ty == tl.uint8:
        scale = scale_for(tl.max(tl.abs(values), 0))
        tl.store(row_scales(page, ROWS * SIZE) + row, scale)
        values = encode(values / scale)
    tl.store(page + row * SIZE + dims, values, dims < SIZE)
