"""Exchanges tokens among data-parallel replicas. Each function is one of the collectives of `Replicas`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions, ReduceScatterOptions  # type: ignore[attr-defined]

from splitfire.parallel.waiting import finish


def nccl_all_gather(group: Any, sizes: Sequence[int], local: Tensor, gathered: Tensor) -> None:
    """Equal segments take one all-gather. For unequal ones, torch launches a group of broadcasts."""
    options: Any = AllgatherOptions()
    options.asyncOp = False  # on the caller's stream
    if len(set(sizes)) == 1:
        finish(lambda: [group._allgather_base(gathered, local.contiguous(), options)])
    else:
        finish(lambda: [group.allgather([list(gathered.split(list(sizes)))], [local.contiguous()], options)])


def nccl_reduce_scatter(group: Any, sizes: Sequence[int], partial_sums: Tensor) -> None:
    """Equal segments take one reduce-scatter. For unequal ones, torch launches a group of reductions."""
    options: Any = ReduceScatterOptions()
    options.asyncOp = False
    segments = list(partial_sums.split(list(sizes)))
    own = segments[group.rank()]
    if len(set(sizes)) == 1:
        finish(lambda: [group._reduce_scatter_base(own, partial_sums, options)])
    else:
        finish(lambda: [group.reduce_scatter([own], [segments], options)])


def gloo_all_gather(group: Any, sizes: Sequence[int], local: Tensor, gathered: Tensor) -> None:
    segments = gathered.split(list(sizes))
    own = segments[group.rank()].copy_(local)
    gloo_all_to_all(group, [own] * len(segments), segments)


def gloo_reduce_scatter(group: Any, sizes: Sequence[int], partial_sums: Tensor) -> None:
    segments = partial_sums.split(list(sizes))
    own = segments[group.rank()]
    received = own.new_empty((len(segments), *own.shape))
    received[group.rank()] = own
    gloo_all_to_all(group, [segment.contiguous() for segment in segments], received.unbind())
    own.copy_(torch.sum(received, dim=0))


def gloo_all_to_all(group: Any, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
    """Send each other rank its tensor of `outgoing`, and receive its tensor of `incoming`.

    This uses plain sends, which for a step's small tensors take a tenth of the time of gloo's own collectives.
    """
    others = [other for other in range(group.size()) if other != group.rank()]

    def exchange() -> list[Any]:
        receives = [group.recv([incoming[other]], other, 0) for other in others]
        sends = [group.send([outgoing[other]], other, 0) for other in others]
        return receives + sends

    finish(exchange)
