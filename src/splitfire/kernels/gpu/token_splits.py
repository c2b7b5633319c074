"""Splits one token's attention among several programs, in steps that have too few tokens to fill the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.shapes import SelectionWorkspace
from splitfire.kernels.gpu.tiles import padded_width


@triton.jit
def store_result(
    out: tl.tensor,  # [tokens * heads, SIZE]
    parts: tl.tensor,  # this and the next come from `new_parts`
    part_logs: tl.tensor,
    pairs: tl.tensor,  # [rows]: each row's token times the number of heads, plus its head
    real: tl.tensor,  # [rows]
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
) -> None:
    """Store a running softmax as the result or, if the second axis has several programs, as this program's part."""
    splits = tl.num_programs(1)
    dims = tl.arange(0, SIZE_UP)[None, :]
    present = real[:, None] & (dims < SIZE)
    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits > 1:
        own = pairs * splits + tl.program_id(1)
        tl.store(parts + own[:, None] * SIZE + dims, mixed, present)
        tl.store(part_logs + own, top + tl.log2(total), real)
    else:
        tl.store(out + pairs[:, None] * SIZE + dims, mixed.to(out.dtype.element_ty), present)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    part_logs: tl.tensor,
    out: tl.tensor,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_UP: tl.constexpr,
) -> None:
    """Each program joins the parts of one head of one token."""
    pair = tl.program_id(0)
    own = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, SIZE_UP)
    logs = tl.load(part_logs + pair * splits + own, own < splits, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    at = parts + (pair * splits + own)[:, None] * SIZE + dims[None, :]
    values = tl.load(at, (own < splits)[:, None] & (dims < SIZE)[None, :], 0.0)
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + pair * SIZE + dims, joined.to(out.dtype.element_ty), dims < SIZE)


def new_parts(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Return room for the parts of [tokens, heads, size] results, and for log2 of each part's softmax denominator."""
    count = out.shape[0] * out.shape[1] * splits if splits > 1 else 1
    return out.new_empty((count, out.shape[2]), dtype=torch.float32), out.new_empty(count, dtype=torch.float32)


def join_splits(out: Tensor, parts: Tensor, part_logs: Tensor, splits: int) -> None:
    tokens, heads, size = out.shape
    if splits > 1:
        max_splits = SelectionWorkspace.max_splits
        launch(_join_splits, tokens * heads)(parts, part_logs, out, splits, max_splits, size, padded_width(size))
