"""What the GPU's router adds to its routes, and what a matmul can tell from routes without reading the device."""

import math
from dataclasses import dataclass

from torch import Tensor

from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.tiles import next_power_of_2

_LEAST_EXPERTS = 512  # matrices with up to this many experts share their compiled kernels


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacedRoutes(Routes):
    """Routes whose `combine` skips the choices that lie outside `starts`, so that their results may hold anything."""

    places: Tensor  # [choices] int32: where each choice is in `order`
    all_experts: int  # on all ranks together


def needs_zeros(routes: Routes | None) -> bool:
    """Tell whether a matmul has to give zeros to the choices of padding and of other ranks' experts."""
    if not routes or not routes.partial:
        return False
    # The results of a token's only choice may be used without being combined.
    return not isinstance(routes, PlacedRoutes) or routes.weights.shape[1] == 1


def rows_per_expert(routes: Routes) -> float:
    experts = routes.all_experts if isinstance(routes, PlacedRoutes) else len(routes.starts) - 1
    return len(routes.order) / experts


def likely_share(routes: Routes | None) -> float:
    """Return the share of the choices that this rank gets in a step where it is among the busier ones."""
    return min(1.0, 2 * (len(routes.starts) - 1) / routes.all_experts) if isinstance(routes, PlacedRoutes) else 1.0


def padded_experts(experts: int) -> int:
    """Return the size of the vector in which a kernel holds a number for each expert."""
    return max(_LEAST_EXPERTS, next_power_of_2(experts))


def most_blocks(routes: Routes, rows: int, share: float = 1.0) -> int:
    """Return the most blocks that a share of the choices can make, when each expert's are cut into runs of `rows`."""
    choices = math.ceil(share * len(routes.order))
    used_experts = min(choices, len(routes.starts) - 1)
    return used_experts + (choices - used_experts) // rows
