"""A rank's place among those that hold one model together."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from splitfire.errors import SplitfireError


@dataclass(frozen=True)
class Mesh:
    """The default is a single rank that holds everything."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda partial_sum: partial_sum

    def share(self, count: int, what: str, *, may_repeat: bool = False) -> range:
        """This rank's part of `count` things. With `may_repeat`, several ranks hold the same one if there are few."""
        if count % self.size and not (may_repeat and self.size % count == 0):
            raise SplitfireError(f"the model's {count} {what} cannot be divided among {self.size} ranks")
        first = count * self.rank // self.size
        return range(first, first + max(1, count // self.size))
