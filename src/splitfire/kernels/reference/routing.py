"""Choosing each token's experts, and adding up their results."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import FixedExperts, Routes, Routing


class Router(Backend):
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        real_tokens: Tensor | None = None,
        scales: Tensor | None = None,
        fixed: FixedExperts | None = None,
    ) -> Routes:
        """Give each token its experts. `bias` is added to the scores for choosing experts, but not for weighing them.

        The tokens come in equal segments, one for each number in `real_tokens`. Only that many tokens at the start of
        the segment are real. The rest are padding, and go to no expert.
        `scales` has a factor for each expert's weights. With `fixed`, the scores only weigh the experts.
        """
        tokens, expert_count = logits.shape
        if routing.sqrt_softplus:
            scores = functional.softplus(logits).sqrt()
        else:
            scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
        merits = logits if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            grouped = merits.unflatten(1, (routing.groups, -1))
            group_merits = grouped.topk(2, dim=2).values.sum(dim=2)
            worst_groups = group_merits.topk(routing.groups - routing.top_groups, largest=False).indices
            worst = worst_groups[..., None].expand(-1, -1, grouped.shape[2])
            merits = grouped.scatter(1, worst, -math.inf).flatten(1)
        chosen = fixed.table[fixed.ids].long() if fixed else merits.topk(routing.top_k, dim=1).indices
        weights = scores.gather(1, chosen)
        if routing.normalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        if scales is not None:
            weights = weights * scales[chosen]
        if real_tokens is not None:
            is_padding = (
                torch.arange(tokens // len(real_tokens), device=logits.device) >= real_tokens[:, None]
            ).flatten()
            chosen.masked_fill_(is_padding[:, None], expert_count)
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, torch.arange(expert_count + 1, device=logits.device), out_int32=True)
        weights = (weights * routing.scale).to(self.precision.activation)
        return Routes(weights, order.int(), starts, partial=real_tokens is not None)

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        """Return each token's weighted sum of its choices' results."""
        return torch.bmm(routes.weights[:, None], results.unflatten(0, routes.weights.shape))[:, 0]
