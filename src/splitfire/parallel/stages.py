"""Cuts a model's layers into pipeline stages."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from splitfire.errors import SplitfireError


def cut_stages(costs: Sequence[float], count: int, possible_starts: Sequence[int] = ()) -> list[range]:
    """Split the layers, whose costs are given, into `count` ranges. By default a range may start at any layer.

    The split minimizes the cost of the most expensive stage, then that of the second most expensive, and so on.
    """
    edges = [*(possible_starts or range(len(costs))), len(costs)]
    if count >= len(edges):
        raise SplitfireError(f"the model's {len(costs)} layers cannot make {count} stages: lower --pp")
    before_layer = [0, *accumulate(costs)]
    totals = [before_layer[edge] for edge in edges]

    @cache
    def best(end: int, stages: int) -> tuple[list[float], tuple[int, ...]]:
        """Split the layers before edge `end`. Return the stages' costs, highest first, and each one's first edge."""
        if stages == 1:
            return [totals[end]], (0,)
        candidates = []
        for last_start in range(stages - 1, end):
            earlier_costs, earlier_starts = best(last_start, stages - 1)
            last_cost = totals[end] - totals[last_start]
            stage_costs = sorted([*earlier_costs, last_cost], reverse=True)
            candidates.append((stage_costs, (*earlier_starts, last_start)))
        return min(candidates)

    _, starts = best(len(edges) - 1, count)
    return [range(edges[start], edges[end]) for start, end in pairwise([*starts, -1])]
