"""Fused Triton kernels that treat each token on its own: add and norm, rope and cache write, gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import SILU, Activation, Batch, HeadNorm, LayerCache, NopeScaling
from splitfire.kernels.gpu.fp8_kv import encode, scale_for, scales_after
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.reference.rowwise import AddRmsNorm, RopeAndCache, SiluMul

_ROPE_PAIRS = 1024  # the most pairs of elements that one warp holds without running out of registers


@triton.jit
def _rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: int,
    eps: float,
    scale: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    token = tl.program_id(0).to(tl.int64)
    present = columns < SIZE
    at = token * SIZE + columns
    residual_row = residual + token * stride + columns
    x = tl.load(residual_row, present, 0.0)
    if ADD:
        x = (x.to(tl.float32) + scale * tl.load(update + at, present, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual_row, x, present)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + eps)
    tl.store(out + at, (wide * tl.load(weight + columns, present, 0.0).to(tl.float32)).to(x.dtype), present)


class TritonRmsNorm(AddRmsNorm):
    name = "triton"

    def __call__(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        tokens, size = residual.shape
        out = residual.new_empty((tokens, size))
        width = triton.next_power_of_2(size)
        warps = min(16, max(1, width // 512))
        added = residual if update is None else update
        launch(_rms_norm, tokens)(
            residual, added, weight, out, residual.stride(0), eps, float(scale), size, width, update is not None,
            num_warps=warps,
        )  # fmt: skip
        return out


@triton.jit
def _silu_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,  # this and the next two come from an `Activation`
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = columns < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + columns, present, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + columns, present, 0.0).to(tl.float32)
    if KIND == "clamped" or KIND == "limited":
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `tl.minimum`, this keeps a NaN
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if KIND == "clamped":
        result = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    elif KIND == "situ":
        result = _soft_cap(gate, LIMIT) * tl.sigmoid(gate) * _soft_cap(up, ALPHA)
    elif KIND == "gelu":  # its (1 + tanh(u)) / 2 is sigmoid(2u), and 1.596 is 2 * sqrt(2 / pi)
        result = gate * tl.sigmoid(1.59576912 * gate * (1 + 0.044715 * gate * gate)) * up
    else:
        result = gate * tl.sigmoid(gate) * up
    tl.store(out + token * SIZE + columns, result.to(out.dtype.element_ty), present)


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Return `CAP * tanh(x / CAP)`."""
    return 2 * CAP * tl.sigmoid(2 / CAP * x) - CAP


class TritonSiluMul(SiluMul):
    name = "triton"

    def __call__(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        tokens = len(gate_up)
        size = gate_up.shape[1] // 2
        block = 1024
        out = torch.empty((tokens, size), dtype=gate_up.dtype, device=gate_up.device)
        settings = activation.kind, float(activation.limit), float(activation.alpha)
        launch(_silu_mul, tokens, triton.cdiv(size, block))(gate_up, out, size, block, *settings)
        return out


@triton.jit(do_not_specialize=["table_stride"])
def _rope_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rope_offsets: tl.tensor | None,
    page_table: tl.tensor,
    page_stride: int,
    head_stride: int,
    table_stride: int,
    eps: float,
    growth: float,
    PERIOD: tl.constexpr,  # 0 for rope; otherwise `growth` and this are a `NopeScaling`
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,  # half of a head's size
    PAIRS: tl.constexpr,  # this and the next are as in `RopeSpec`, but neither is left at 0
    GAP: tl.constexpr,
    STRIDE: tl.constexpr,  # between the rows of `qkv`
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    NORM: tl.constexpr,
    NORM_VALUES: tl.constexpr,
) -> None:
    """Each program handles one token and one KV head, or a share of that head's rows.

    The rows are the query heads, then the key, then the value. Each is held as two halves whose columns are pairs.
    """
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    rows = tl.arange(0, ROWS)[:, None]
    if ROWS < GROUP + 2:
        rows += tl.program_id(2) * ROWS
    columns = tl.arange(0, WIDTH)[None, :]
    dims, gap = _pair_up(columns, HALF, GAP)
    is_query = rows < GROUP
    is_key = rows == GROUP
    is_value = rows == GROUP + 1
    heads = tl.where(is_query, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    at = qkv + token.to(tl.int64) * STRIDE + heads * (2 * HALF) + dims
    present = (rows < GROUP + 2) & (columns < HALF)
    value_first = tl.load(at, present, 0.0).to(tl.float32)
    value_second = tl.load(at + gap, present, 0.0).to(tl.float32)
    first = value_first
    second = value_second
    if NORM:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        if NORM_VALUES:
            value_first = first * scale
            value_second = second * scale
        first *= scale * _norm_weights(query_norm, key_norm, is_query, dims, columns < HALF)
        second *= scale * _norm_weights(query_norm, key_norm, is_query, dims + gap, columns < HALF)
    position = tl.load(positions + token)
    if PERIOD:
        # Without rope, the rotation below only scales the queries.
        cos = tl.where(is_query, 1 + growth * tl.log((1 + (position + 1) // PERIOD).to(tl.float32)), 1.0)
        sin = 0.0
    else:
        angles = cos_sin + position * (2 * PAIRS) + columns
        if rope_offsets is not None:
            angles += tl.load(rope_offsets + token) * (2 * PAIRS)
        cos = tl.load(angles, columns < PAIRS, 1.0)  # the other columns turn by an angle of zero
        sin = tl.load(angles + PAIRS, columns < PAIRS, 0.0)
    new_first = tl.where(is_value, value_first, first * cos - second * sin)
    new_second = tl.where(is_value, value_second, second * cos + first * sin)
    tl.store(at, new_first, present & is_query)
    tl.store(at + gap, new_second, present & is_query)

    page = tl.load(page_table + tl.load(slots + token) * table_stride + position // PAGE).to(tl.int64)
    head_start = page * page_stride + kv_head * head_stride
    _cache_row(keys + head_start, position % PAGE, new_first, new_second, is_key, columns, HALF, GAP, PAGE)
    _cache_row(values + head_start, position % PAGE, new_first, new_second, is_value, columns, HALF, GAP, PAGE)


@triton.jit
def _cache_row(
    head: tl.tensor,  # points to a head's keys, or its values, in a page
    place: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    chosen: tl.tensor,  # [rows, 1]: which row of the two halves to store, if any
    columns: tl.tensor,
    HALF: tl.constexpr,
    GAP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    places = tl.where(chosen, place, 0)
    if head.dtype.element_ty == tl.uint8:
        scales = scale_for(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1))[:, None]
        tl.store(scales_after(head, PAGE * 2 * HALF) + places, scales, chosen)
        first = encode(first / scales)
        second = encode(second / scales)
    dims, gap = _pair_up(columns, HALF, GAP)
    at = head + places * (2 * HALF) + dims
    tl.store(at, first, chosen & (columns < HALF))
    tl.store(at + gap, second, chosen & (columns < HALF))


@triton.jit
def _pair_up(columns: tl.tensor, HALF: tl.constexpr, GAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each pair's first element, and how far the second lies after it. Together, the pairs cover a head.

    The first GAP pairs are GAP apart, as rope needs. The two halves of the rest of the head make up the other pairs.
    """
    if GAP == HALF:
        dims = columns
        gap = HALF
    else:
        dims = columns + tl.where(columns < GAP, 0, GAP)
        gap = tl.where(columns < GAP, GAP, HALF - GAP)
    return dims, gap


@triton.jit
def _norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, present: tl.tensor
) -> tl.tensor:
    query = tl.load(query_norm + dims, present, 0.0)
    key = tl.load(key_norm + dims, present, 0.0)
    return tl.where(is_query, query.to(tl.float32), key.to(tl.float32))


class TritonRopeAndCache(RopeAndCache):
    name = "triton"

    def __call__(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        cos_sin: Tensor | NopeScaling,
        norm: HeadNorm | None,
        pair_gap: int = 0,
    ) -> Tensor:
        _, kv_heads, page_size, head_size = cache.keys.shape
        group = qkv.shape[1] // head_size // kv_heads - 2
        half = head_size // 2
        # `qkv` takes the place of each tensor that the kernel does not read.
        query_norm, key_norm, eps = (norm.query, norm.key, norm.eps) if norm else (qkv, qkv, 0.0)
        if isinstance(cos_sin, NopeScaling):
            table = qkv
            growth = float(cos_sin.growth)
            period = cos_sin.period
            pairs = half
        else:
            table = cos_sin
            growth = 0.0
            period = 0
            pairs = cos_sin.shape[1] // 2
        gap = pair_gap or pairs
        if gap > half:
            raise ValueError(f"rope's pairs are {gap} apart, which is more than half of a head of {head_size}")
        width = triton.next_power_of_2(half)
        rows = triton.next_power_of_2(group + 2)
        if head_size > 128:
            rows = min(rows, _ROPE_PAIRS // width)
        launch(_rope_and_cache, len(qkv), kv_heads, triton.cdiv(group + 2, rows))(
            qkv, cache.keys, cache.values, table, query_norm, key_norm,
            batch.slots, batch.positions, batch.rope_offsets,
            batch.page_table, *cache.keys.stride()[:2], batch.page_table.stride(0),
            eps, growth, period, kv_heads, group, half, pairs, gap, qkv.stride(0), rows, width, page_size,
            norm is not None, norm is not None and norm.values,
            num_warps=1,  # one warp, so that no thread reads a query that another has rotated
        )  # fmt: skip
        return qkv[:, : kv_heads * group * head_size]
