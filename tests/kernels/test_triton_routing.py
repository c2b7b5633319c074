"""The Triton router against the float64 reference."""

import math

import pytest
import torch

from splitfire.kernels.batch import Routing

from support.engines import make_kernels
from support.kernel_cases import EXACT, assert_close, exact
from support.spread import exhaustive_only


def assert_same_routes(routes, expected, real):
    """The Triton router also lists each expert's choices in ascending order."""
    order, starts = routes.order.cpu(), routes.starts.cpu()
    assert torch.equal(starts, expected.starts)
    groups = expected.order.tensor_split(starts[1:].long())
    assert torch.equal(order, torch.cat([group.sort().values for group in groups]))
    assert torch.equal(routes.places.cpu()[order], torch.arange(len(order), dtype=torch.int32))
    assert_close(routes.weights.cpu()[real], expected.weights[real], torch.float32)


@pytest.mark.parametrize(
    ("routing", "experts", "tokens", "biased"),
    [
        (Routing(3, normalise=False), 12, 40, False),
        (Routing(1, sigmoid=True, normalise=False), 5, 600, False),  # more tokens than are grouped at a time
        (Routing(2), 7, 8, True),
        (Routing(6, sigmoid=True, scale=2.5, groups=3, top_groups=2), 15, 40, True),
        (Routing(4, groups=4, top_groups=2), 8, 8, False),  # every expert of the best groups
        exhaustive_only(Routing(8, sigmoid=True, scale=2.5, groups=8, top_groups=4), 256, 16, True),
        exhaustive_only(Routing(10), 1024, 4, False),
    ],
)
@pytest.mark.parametrize("is_padded", [False, True])
def test_each_way_of_routing(routing, experts, tokens, biased, is_padded):
    torch.manual_seed(0)
    kernels = make_kernels("triton", torch.float32)
    logits = 2 * torch.randn(tokens, experts + 1, device=kernels.device)[:, 1:]
    bias = torch.randn(experts, device=kernels.device) / 4 - 1 if biased else None
    scales = None if biased else torch.rand(experts, device=kernels.device)
    segment = tokens // 4
    counts = torch.tensor([segment, 0, 1, segment - 1] if is_padded else [segment] * 4, dtype=torch.int32)
    real = (torch.arange(segment) < counts[:, None]).flatten()
    expected = EXACT.routing.route(exact(logits), routing, exact(bias), counts, exact(scales))
    logits[~real] = math.nan
    routes = kernels.routing.route(logits, routing, bias, counts.to(kernels.device) if is_padded else None, scales)
    assert_same_routes(routes, expected, real)

    results = torch.randn(tokens * routing.top_k, 30, device=kernels.device)
    combined = EXACT.routing.combine(exact(results), expected) * real[:, None]
    results[~real.repeat_interleave(routing.top_k)] = math.nan
    assert_close(kernels.routing.combine(results, routes), combined, torch.float32)


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, sigmoid=True, groups=3, top_groups=1)])
def test_any_logits_choose_distinct_experts_that_exist(routing):
    torch.manual_seed(0)
    kernels = make_kernels("triton", torch.float32)
    odd = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0])
    logits = torch.cat([odd[:, None].expand(-1, 9), odd[torch.randint(6, (20, 9))]])
    routes = kernels.routing.route(logits.to(kernels.device), routing)
    assert sorted(routes.order.tolist()) == list(range(78)) and routes.starts[-1] == 78
    experts = torch.searchsorted(routes.starts, routes.places, right=True).view(-1, 3)
    assert all(len(set(row)) == 3 for row in experts.tolist())
