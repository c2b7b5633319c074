"""The Triton router. One launch chooses each token's experts, and a second groups the choices by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import FixedExperts, Routes, Routing
from splitfire.kernels.gpu.launch import launch, only_compiling
from splitfire.kernels.gpu.routes import PlacedRoutes
from splitfire.kernels.gpu.tiles import next_power_of_2
from splitfire.kernels.reference.routing import Router
from splitfire.sizes import cdiv

_SCORES = 512  # how many scores one warp ranks, unless a single token has more
_MOST_TOKENS = 32  # of that warp
_GROUPED_CHOICES = 4096  # how many choices a program looks through at a time
_COMBINED_COLUMNS = 1024


@triton.jit
def _in_best_groups(merits: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Rank the groups of [tokens, groups, size] merits by their two best, and tell which are among the top ones."""
    best, best_member = tl.max(merits, axis=2, return_indices=True)
    members = tl.arange(0, merits.shape[2])[None, None, :]
    totals = best + tl.max(tl.where(members == best_member[:, :, None], -float("inf"), merits), axis=2)
    groups = tl.arange(0, merits.shape[1])
    is_earlier = groups[None, None, :] < groups[None, :, None]
    is_better = (totals[:, None, :] > totals[:, :, None]) | (totals[:, None, :] == totals[:, :, None]) & is_earlier
    return (tl.sum(is_better.to(tl.int32), axis=2) < TOP_GROUPS)[:, :, None]


@triton.jit
def _top_k(merits: tl.tensor, exists: tl.tensor, TOP_K: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Return the distinct columns of each row's largest merits, best first. Of equal merits, the first wins."""
    TAKEN: tl.constexpr = -(2**31)  # less than any merit's key, even that of minus infinity
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(exists, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), TAKEN)
    columns = tl.arange(0, merits.shape[1])[None, :]
    ranks = tl.arange(0, RANKS)[None, :]
    chosen = tl.zeros([merits.shape[0], RANKS], tl.int32)
    for rank in range(TOP_K):
        is_best = keys == tl.max(keys, axis=1, keep_dims=True)
        best = tl.min(tl.where(is_best, columns, merits.shape[1]), axis=1, keep_dims=True)
        chosen = tl.where(ranks == rank, best, chosen)
        keys = tl.where(columns == best, TAKEN, keys)
    return chosen


@triton.jit
def _own_scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Return the scores, for a kind of scoring in which each depends only on its own logit."""
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        # In float32, 1 + small loses the digits that the square root brings out, so a series stands in for log1p.
        series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
        scores = tl.sqrt(tl.where(logits < 0, 0.0, logits) + tl.where(small < 0.05, series, tl.log(1 + small)))
    return scores


@triton.jit(do_not_specialize=["tokens", "segment"], do_not_specialize_on_alignment=["real_tokens", "ids"])
def _choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    scales: tl.tensor,  # or None
    table: tl.tensor,  # this and the next are a `FixedExperts`, or None
    ids: tl.tensor,
    real_tokens: tl.tensor,
    experts: tl.tensor,  # [tokens, top_k]: the result, in which padding has the number after the last expert's
    weights: tl.tensor,
    logits_stride: int,
    tokens: int,
    segment: int,  # how many tokens each of `real_tokens` is for, or 0 if all tokens are real
    scale: float,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,  # of a group
    TOKENS: tl.constexpr,
) -> None:
    RANKS: tl.constexpr = triton.next_power_of_2(TOP_K)
    PADDED_GROUPS: tl.constexpr = triton.next_power_of_2(GROUPS)
    PADDED_SIZE: tl.constexpr = triton.next_power_of_2(SIZE)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows = logits + tl.minimum(token, tokens - 1).to(tl.int64) * logits_stride
    columns = tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    exists = (columns // PADDED_SIZE < GROUPS) & (columns % PADDED_SIZE < SIZE)
    expert = columns // PADDED_SIZE * SIZE + columns % PADDED_SIZE
    merits = tl.load(rows + expert, exists, -float("inf")).to(tl.float32)
    if SCORING == "softmax":
        largest = tl.max(merits, axis=1, keep_dims=True)
        total = tl.sum(tl.exp(merits - largest), axis=1, keep_dims=True)
    if bias is not None:
        merits = tl.exp(merits - largest) / total if SCORING == "softmax" else _own_scores(merits, SCORING)
        merits += tl.load(bias + expert, exists, 0.0)
    merits = tl.where(exists & (merits == merits), merits, -float("inf"))
    if TOP_GROUPS < GROUPS:
        grouped = tl.reshape(merits, [TOKENS, PADDED_GROUPS, PADDED_SIZE])
        merits = tl.reshape(tl.where(_in_best_groups(grouped, TOP_GROUPS), grouped, -float("inf")), merits.shape)
    ranks = tl.arange(0, RANKS)[None, :]
    if table is not None:
        chosen = tl.load(table + tl.load(ids + token, token < tokens, 0) * TOP_K + ranks, ranks < TOP_K, 0)
    else:
        chosen = _top_k(merits, exists, TOP_K, RANKS)
        chosen = chosen // PADDED_SIZE * SIZE + chosen % PADDED_SIZE

    picked = tl.load(rows + chosen, ranks < TOP_K, -float("inf")).to(tl.float32)
    weight = tl.exp(picked - largest) / total if SCORING == "softmax" else _own_scores(picked, SCORING)
    if NORMALISE:
        weight /= tl.sum(weight, axis=1, keep_dims=True) + 1e-20
    if scales is not None:
        weight *= tl.load(scales + chosen)
    length = tl.maximum(segment, 1)
    is_real = token % length < tl.load(real_tokens + token // length, (segment > 0) & (token < tokens), 1)
    stored = (token < tokens) & (ranks < TOP_K)
    tl.store(experts + token * TOP_K + ranks, tl.where(is_real, chosen, GROUPS * SIZE), stored)
    tl.store(weights + token * TOP_K + ranks, tl.where(is_real, weight * scale, 0.0), stored)


@triton.jit(do_not_specialize=["tokens"])
def _group_choices(
    experts: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    REPEATS: tl.constexpr,  # whether a token may choose an expert twice
) -> None:
    """Each program lists one expert's choices in the order of their tokens. The last program lists padding's."""
    expert = tl.program_id(0)
    is_padding = expert == tl.num_programs(0) - 1
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    before = tl.zeros([TOKENS], tl.int32)
    for first in range(0, tokens, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        chosen = tl.load(experts + token * TOP_K + ranks, (token < tokens) & (ranks < TOP_K), 2**15 - 1)
        before += tl.sum((chosen < expert).to(tl.int32), axis=1)
    start = tl.sum(before)
    tl.store(starts + expert, start)
    for first in range(0, tokens, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        choices = token * TOP_K + ranks
        matches = tl.load(experts + choices, (token < tokens) & (ranks < TOP_K), -1) == expert
        counts = tl.sum(matches.to(tl.int32), axis=1)
        found = tl.sum(counts)
        if found > 0:
            # Without repeats, only a padding token has several choices that match, and then all of them do.
            within = tl.cumsum(matches.to(tl.int32), axis=1) - 1 if REPEATS else tl.where(is_padding, ranks, 0)
            place = start + (tl.cumsum(counts, axis=0) - counts)[:, None] + within
            tl.store(order + place, choices, matches)
            tl.store(places + choices, place, matches)
        start += found


@triton.jit(do_not_specialize=["experts"], do_not_specialize_on_alignment=["starts"])
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,  # or None, if every choice has a result
    starts: tl.tensor,
    out: tl.tensor,
    results_stride: int,
    size: int,
    experts: int,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        wanted = columns < size
        if places is not None:
            place = tl.load(places + choice)
            wanted &= (tl.load(starts) <= place) & (place < tl.load(starts + experts))
        result = tl.load(results + choice * results_stride + columns, wanted, 0.0)
        sums += tl.load(weights + choice).to(tl.float32) * result.to(tl.float32)
    tl.store(out + token * size + columns, sums.to(out.dtype.element_ty), columns < size)


class TritonRouter(Router):
    name = "triton"

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        real_tokens: Tensor | None = None,
        scales: Tensor | None = None,
        fixed: FixedExperts | None = None,
    ) -> Routes:
        tokens, expert_count = logits.shape
        top_k = routing.top_k
        groups = routing.groups if routing.top_groups < routing.groups else 1
        size = expert_count // groups
        experts = logits.new_empty((tokens, top_k), dtype=torch.int16)
        weights = logits.new_empty((tokens, top_k), dtype=self.precision.activation)
        order = logits.new_empty(tokens * top_k, dtype=torch.int32)
        places = torch.empty_like(order)
        starts = order.new_empty(expert_count + 1)
        if only_compiling.get():  # no kernel will write these, but torch may use them as indices
            order.zero_()
            starts.zero_()
        together = max(1, min(_MOST_TOKENS, _SCORES // (next_power_of_2(groups) * next_power_of_2(size))))
        launch(_choose_experts, cdiv(tokens, together))(
            logits=logits,
            bias=bias,
            scales=scales,
            table=fixed.table if fixed else None,
            ids=fixed.ids if fixed else None,
            real_tokens=starts if real_tokens is None else real_tokens,  # so that both cases share a compiled kernel
            experts=experts,
            weights=weights,
            logits_stride=logits.stride(0),
            tokens=tokens,
            segment=0 if real_tokens is None else tokens // len(real_tokens),
            scale=float(routing.scale),
            TOP_K=top_k,
            SCORING=routing.scoring,
            NORMALISE=routing.normalise,
            GROUPS=groups,
            TOP_GROUPS=routing.top_groups,
            SIZE=size,
            TOKENS=together,
            num_warps=1,
        )
        at_a_time = _GROUPED_CHOICES // max(8, next_power_of_2(top_k))
        launch(_group_choices, expert_count + 1)(experts, order, places, starts, tokens, top_k, at_a_time, bool(fixed))
        partial = real_tokens is not None
        return PlacedRoutes(weights, order, starts, partial, places=places, all_experts=expert_count)

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        tokens, top_k = routes.weights.shape
        size = results.shape[1]
        out = results.new_empty((tokens, size))
        launch(_combine, tokens, cdiv(size, _COMBINED_COLUMNS))(
            results=results,
            weights=routes.weights,
            places=routes.places if isinstance(routes, PlacedRoutes) else None,
            starts=routes.starts,
            out=out,
            results_stride=results.stride(0),
            size=size,
            experts=len(routes.starts) - 1,
            TOP_K=top_k,
            COLUMNS=_COMBINED_COLUMNS,
        )
        return out
