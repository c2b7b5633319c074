"""A rank's place among those that hold the same layers together."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.errors import SplitfireError


@dataclass(frozen=True)
class Mesh:
    """The default is a single rank that holds everything. Without its collectives, a mesh is good only for shapes."""

    rank: int = 0
    size: int = 1
    expert_groups: int = 1  # each has its own experts, and its ranks slice those
    all_reduce: Callable[[Tensor], None] = lambda partial_sum: None  # in place
    all_gather: Callable[[Tensor], Tensor] = lambda own: own[None]  # every rank's, stacked

    def share(self, count: int, what: str, *, may_repeat: bool = False) -> range:
        """This rank's part of `count` things. With `may_repeat`, several ranks hold the same one if there are few."""
        if count % self.size and not (may_repeat and self.size % count == 0):
            raise SplitfireError(f"the model's {count} {what} cannot be divided among {self.size} ranks")
        first = count * self.rank // self.size
        return range(first, first + max(1, count // self.size))

    def share_experts(self, count: int, inner: int) -> tuple[range, range]:
        """This rank's experts, and its part of each one's units. The first groups have any that are left over."""
        if count < self.expert_groups:
            raise SplitfireError(f"the model's {count} experts cannot be divided among {self.expert_groups} ranks")
        group, place = divmod(self.rank, slices := self.size // self.expert_groups)
        each, left = divmod(count, self.expert_groups)
        first, end = (n * each + min(n, left) for n in (group, group + 1))
        return range(first, end), Mesh(place, slices).share(inner, "expert units")

    def all_agree(self, own: bool, device: torch.device) -> bool:
        """Whether it is true on every rank. The host waits for the device."""
        if self.size == 1:
            return own
        self.all_reduce(objections := torch.full((1,), float(not own), device=device))
        return not objections.item()

    def wait_for_all(self, device: torch.device) -> None:
        """What the device does next follows all that the other ranks' were asked to do before this call."""
        if self.size > 1:
            self.all_reduce(torch.zeros(1, device=device))
