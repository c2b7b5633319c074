"""How a worker's ranks divide a model."""

from msgspec import Struct

from splitfire.errors import SplitfireError

MOST_RANKS = 256


class Layout(Struct, frozen=True):
    """`pp` stages of `width` ranks, which slice every layer. With `ep`, they form that many groups of experts.

    Rank 0 leads, and is the first of the last stage: the ranks count back from there, a stage at a time.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def width(self) -> int:
        return max(self.tp, self.ep)

    @property
    def ranks(self) -> int:
        return self.pp * self.width

    def stage_of(self, rank: int) -> int:
        return self.pp - 1 - rank // self.width

    def check(self) -> None:
        if self.width % min(self.tp, self.ep):
            raise SplitfireError(f"--tp {self.tp} and --ep {self.ep} share their ranks, so one must divide the other")
        if self.ranks > MOST_RANKS:
            raise SplitfireError(f"{self} makes {self.ranks} ranks, and a worker may have {MOST_RANKS}")

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "ep": self.ep}
        return " ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1) or "--tp 1"
