"""Copies pages, or parts of them, between tensors that have a page in each row, with few calls of torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splitfire.kv.spans import ByteRun, append_or_merge, group_runs

_GATHER_BYTES = 16 << 20  # the limit on the temporary tensor of one gather
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # by size


def copy_rows(
    source: Tensor, origins: Sequence[int], target: Tensor, places: Sequence[int], slab_rows: int = 0
) -> None:
    """Start to copy rows `origins` of `source` to rows `places` of `target`. Adjacent rows share one copy.

    If one of the tensors was pinned `slab_rows` at a time, no copy spans two slabs, because CUDA would refuse that.
    """
    # Between the host and a GPU, torch would pass rows that have gaps between them through a temporary tensor.
    may_merge = source.is_contiguous() and target.is_contiguous()
    runs: list[ByteRun] = []  # these count rows
    for origin, place in sorted(zip(origins, places, strict=True)):
        starts_slab = slab_rows and 0 in (origin % slab_rows, place % slab_rows)
        add = append_or_merge if may_merge and not starts_slab else list.append
        add(runs, ByteRun(origin, place, 1))
    for origin, place, count in runs:
        target.narrow(0, place, count).copy_(source.narrow(0, origin, count), non_blocking=True)


def gather_runs(
    source: Tensor, origins: Sequence[int], target: Tensor, places: Sequence[int], runs: Sequence[ByteRun]
) -> None:
    """Start to copy the same `runs` of bytes out of each of those rows. The target's device must be able to read both.

    Each launch covers many pages and many runs, and moves the widest words that fit them.
    """
    if not all(0 <= origin < len(source) for origin in origins):  # on a GPU, this mistake would end the process
        raise IndexError("a page is outside the pool")
    indices = torch.tensor([origins, places], device=target.device)
    for group in group_runs(runs):
        offsets = group.source, group.target, group.size, group.source_step, group.target_step
        rows = source.stride(0), target.stride(0), source.storage_offset(), target.storage_offset()
        word = _WORDS[math.gcd(max(_WORDS), *offsets, *rows)]
        source_runs = _runs_in_rows(source, group.source, group.size, group.number, group.source_step).view(word)
        target_runs = _runs_in_rows(target, group.target, group.size, group.number, group.target_step).view(word)
        pages_per_gather = max(1, _GATHER_BYTES // (group.number * group.size))
        for source_rows, target_rows in indices.split(pages_per_gather, dim=1):
            target_runs[target_rows] = source_runs[source_rows]


def _runs_in_rows(rows: Tensor, start: int, size: int, number: int, step: int) -> Tensor:
    """Return a view of [rows, number, size] bytes."""
    return rows.narrow(1, start, (number - 1) * step + size).unfold(1, size, step)
