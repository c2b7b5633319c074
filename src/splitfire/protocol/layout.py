"""Describes how a worker's ranks divide a model."""

from msgspec import Struct

from splitfire.errors import SplitfireError

MAX_RANKS = 256


class Layout(Struct, frozen=True):
    """The sizes of tensor, pipeline, expert and data parallelism.

    There are `pp` stages. A stage has `dp` replicas, each of `width` ranks that slice every layer of the stage. Only
    the experts are not replicated: they are divided among all of the stage's ranks.

    Rank 0 is the leader, and is the first rank of the last stage. Higher ranks belong to later replicas, and then to
    earlier stages.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1

    @property
    def stage_ranks(self) -> int:
        return max(self.dp * self.tp, self.ep)

    @property
    def width(self) -> int:
        """The number of ranks that each replica has in each stage."""
        return self.stage_ranks // self.dp

    @property
    def expert_groups(self) -> int:
        """The number of groups that a stage's ranks form, each with its own experts."""
        return self.ep if self.ep > 1 else self.dp

    @property
    def ranks(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def leaders(self) -> range:
        """The first rank of each replica."""
        return range(0, self.stage_ranks, self.width)

    def stage_of(self, rank: int) -> int:
        return self.pp - 1 - rank // self.stage_ranks

    def replica_of(self, rank: int) -> int:
        return rank % self.stage_ranks // self.width

    def ranks_of(self, replica: int) -> list[int]:
        """Return a replica's ranks. The first one leads the replica."""
        return [rank for rank in range(self.ranks) if self.replica_of(rank) == replica]

    def check(self) -> None:
        if self.stage_ranks % min(self.dp * self.tp, self.ep):
            attention = f"--tp {self.tp}" if self.dp == 1 else f"--dp {self.dp} times --tp {self.tp}"
            raise SplitfireError(f"{attention} and --ep {self.ep} share their ranks, so one must divide the other")
        if self.ranks > MAX_RANKS:
            raise SplitfireError(f"{self} makes {self.ranks} ranks, and a worker may have {MAX_RANKS}")

    def __str__(self) -> str:
        sizes = {"dp": self.dp, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        return " ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1) or "--tp 1"
