"""Describes a rank's place among the ranks that share the same layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.errors import SplitfireError


@dataclass(frozen=True)
class Replicas:
    """The collectives between a rank and the ranks that have the same place in the other replicas.

    Two of them work on [tokens, hidden] values that are cut into a segment for each replica, of the given sizes.
    """

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], None] = lambda partial_sum: None  # sums over the replicas, in place
    # Takes this replica's tokens, and fills each segment of the second tensor with its replica's tokens.
    all_gather: Callable[[Sequence[int], Tensor, Tensor], None] = lambda sizes, local, gathered: None
    # Replaces this replica's segment with the sum of that segment on all replicas.
    reduce_scatter: Callable[[Sequence[int], Tensor], None] = lambda sizes, partial_sums: None


@dataclass(frozen=True)
class Mesh:
    """A rank's index among the ranks that slice its layers, and their collectives.

    Those ranks are a pipeline stage or, under data parallelism, one replica's part of a stage.

    The default is a single rank that holds everything. A mesh without its collectives is good only for shapes.
    """

    rank: int = 0
    size: int = 1
    expert_groups: int = 1  # each group has its own experts, and the group's ranks slice those experts
    all_reduce: Callable[[Tensor], None] = lambda partial_sum: None  # sums over the ranks, in place
    all_gather: Callable[[Tensor], Tensor] = lambda local: local[None]  # returns every rank's tensor, stacked
    # Takes a tensor in which each rank has filled its own row, and fills in the other rows. It allocates nothing.
    all_gather_rows: Callable[[Tensor], None] = lambda rows: None
    replicas: Replicas = Replicas()

    @property
    def stage_ranks(self) -> int:
        """The number of ranks that divide the experts among them."""
        return self.size * self.replicas.size

    def share(self, count: int, what: str, *, may_repeat: bool = False) -> range:
        """Return this rank's part of `count` items. An error calls the items `what`.

        With `may_repeat`, if there are fewer items than ranks, several ranks hold the same item.
        """
        if count % self.size and not (may_repeat and self.size % count == 0):
            raise SplitfireError(f"the model's {count} {what} cannot be divided among {self.size} ranks")
        first = count * self.rank // self.size
        return range(first, first + max(1, count // self.size))

    def share_unevenly(self, count: int, what: str) -> range:
        """Like `share`, but the first ranks may get one more item each."""
        if count < self.size:
            raise SplitfireError(f"the model's {count} {what} cannot be divided among {self.size} ranks")
        return _uneven_share(count, self.rank, self.size)

    def share_experts(self, count: int, inner: int, granule: int = 1) -> tuple[range, range]:
        """Return this rank's part of `count` experts, and its part of each expert's `inner` units.

        If the experts do not divide evenly, the first groups get one more expert each. If the units come in
        granules that must stay whole, a group's first ranks likewise get one more of those. So no rank holds more
        than rank 0, for which memory is planned.
        """
        if count < self.expert_groups:
            raise SplitfireError(f"the model's {count} experts cannot be divided among {self.expert_groups} ranks")
        group_size = self.stage_ranks // self.expert_groups
        group, rank_in_group = divmod(self.replicas.rank * self.size + self.rank, group_size)
        experts = _uneven_share(count, group, self.expert_groups)
        if granule == 1:
            return experts, Mesh(rank_in_group, group_size).share(inner, "expert units")
        if inner % granule or inner < granule * group_size:
            raise SplitfireError(
                f"the model's {inner} expert units cannot be divided among {group_size} ranks in groups of {granule}"
            )
        granules = _uneven_share(inner // granule, rank_in_group, group_size)
        return experts, range(granules.start * granule, granules.stop * granule)

    def sum_over_stage(self, partial_sum: Tensor) -> None:
        """Sum over the stage's ranks in every replica, in place."""
        self.all_reduce(partial_sum)
        self.replicas.all_reduce(partial_sum)

    def all_agree(self, condition: bool, device: torch.device) -> bool:
        """Return whether `condition` is true on every rank of the stage. The host waits for the device."""
        if self.stage_ranks == 1:
            return condition
        objections = torch.full((1,), float(not condition), device=device)
        self.sum_over_stage(objections)
        return not objections.item()

    def wait_for_all(self, device: torch.device) -> None:
        """Make this device's later work wait for all work that the other ranks' devices were given before this call."""
        if self.size > 1:
            self.all_reduce(torch.zeros(1, device=device))


def _uneven_share(count: int, index: int, holders: int) -> range:
    """Return one holder's part of `count` items. The first holders each take one of the items that are left over."""
    each, left_over = divmod(count, holders)
    return range(index * each + min(index, left_over), (index + 1) * each + min(index + 1, left_over))
