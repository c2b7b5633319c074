"""Cuts a model's layers into pipeline stages."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from splitfire.errors import SplitfireError


def cut_stages(costs: Sequence[float], count: int) -> list[range]:
    """Runs of layers such that the dearest is as cheap as can be, and then the second dearest."""
    if count > len(costs):
        raise SplitfireError(f"the model's {len(costs)} layers cannot make {count} stages: lower --pp")
    totals = [0, *accumulate(costs)]

    @cache
    def best(end: int, stages: int) -> tuple[list[float], tuple[int, ...]]:
        """For the layers before `end`: the stages' costs, dearest first, and where each starts."""
        if stages == 1:
            return [totals[end]], (0,)
        options = ((first, *best(first, stages - 1)) for first in range(stages - 1, end))
        return min(
            (sorted([*dearest, totals[end] - totals[first]], reverse=True), (*starts, first))
            for first, dearest, starts in options
        )

    return [range(*ends) for ends in pairwise([*best(len(costs), count)[1], len(costs)])]
