"""Attention residuals in Triton. One launch adds, mixes and normalises, and it reads each sum once."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.reference.residuals import MixSums, MixWeights


@triton.jit
def _score(values: tl.tensor, query: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    return tl.sum(values * query, 0) * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps)


@triton.jit(do_not_specialize=["last"])
def _mix_sums(
    sums: tl.tensor,
    update: tl.tensor,
    key_norm: tl.tensor,
    query: tl.tensor,
    out_norm: tl.tensor,
    out: tl.tensor,
    last: int,  # the index of the last sum
    sums_stride: int,
    update_stride: int,
    eps: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Each program has one token. It begins with the last sum, and takes in the others with a running softmax."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    present = columns < SIZE
    sums += token * sums_stride
    upcoming = tl.load(sums + columns, present & (last > 0), 0.0)
    newest = tl.load(sums + last * SIZE + columns, present, 0.0)
    if ADD:
        added = tl.load(update + token * update_stride + columns, present, 0.0)
        newest = (newest.to(tl.float32) + added.to(tl.float32)).to(newest.dtype)
        tl.debug_barrier()  # where threads share an element, all of them have to have read it
        tl.store(sums + last * SIZE + columns, newest, present)
    weighted_query = tl.load(query + columns, present, 0.0).to(tl.float32)
    weighted_query *= tl.load(key_norm + columns, present, 0.0).to(tl.float32)
    mixed = newest.to(tl.float32)
    highest = _score(mixed, weighted_query, eps, SIZE)
    total = tl.full([], 1.0, tl.float32)
    for following in range(1, last + 1):
        values = upcoming.to(tl.float32)
        # This load is under way while the warps reduce the sum before it.
        upcoming = tl.load(sums + following * SIZE + columns, present & (following < last), 0.0)
        score = _score(values, weighted_query, eps, SIZE)
        new_highest = tl.maximum(highest, score)
        kept = tl.exp(highest - new_highest)
        weight = tl.exp(score - new_highest)
        mixed = kept * mixed + weight * values
        total = kept * total + weight
        highest = new_highest
    mixed /= total
    mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / SIZE + eps)
    mixed *= tl.load(out_norm + columns, present, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, mixed.to(out.dtype.element_ty), present)


class TritonMixSums(MixSums):
    name = "triton"

    def __call__(self, sums: Tensor, update: Tensor | None, weights: MixWeights, eps: float) -> Tensor:
        tokens, count, size = sums.shape
        out = sums.new_empty((tokens, size))
        width = triton.next_power_of_2(size)
        added = out if update is None else update
        launch(_mix_sums, tokens)(
            sums, added, *weights, out, count - 1, sums.stride(0), added.stride(0), eps, size, width,
            update is not None, num_warps=min(16, max(1, width // 512)),
        )  # fmt: skip
        return out
