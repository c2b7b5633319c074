"""Every operation in plain torch. This defines what the fast paths compute, and stands in where there is none."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, Codes, HeadNorm, LayerCache, Routes, Routing, Squeezed, Unrotated
from splitfire.kernels.squeeze import squeeze, unsqueeze

T = TypeVar("T")

_WIDEN_ELEMENTS = 1 << 19  # weights converted at a time: few enough to still be in cache for the matmul


class Kernels:
    name = "torch"
    page_size = 32
    transposes_keys = False  # whether a head's keys lie in a page as [head_size, page_size]
    latent_tile_tokens = (16, 16)  # in a short tile and in a long one, for latent attention
    scales_each_output = False  # whether quantized weights need a scale for each output, not for a band of them
    free_rows = 8  # that a matmul multiplies in the time that it takes to read its weights
    least_shared = 0  # pages of a common prefix from which attention gains by reading it once; 0 if it never does
    band = 1  # outputs whose squeezed weights lie together
    scratch_bytes = 0  # that a step may decode them into
    graph_sizes: tuple[int, ...] = ()  # token counts worth capturing; a step is padded up to the next one
    mixed_sizes: tuple[int, ...] = ()  # the same for steps that have long tiles, or more tokens than any of those
    compiles = False  # whether a kernel's first use compiles it

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = dtype
        # A CPU multiplies fastest in float32. Half-size KV halves attention's reads, and float16 rounds it eight
        # times more finely than BF16 would.
        widen = device.type == "cpu" and dtype.itemsize == 2
        self.activation_dtype = torch.float32 if widen else dtype
        self.kv_dtype = torch.float16 if widen else dtype
        self.exact_dtype = torch.promote_types(dtype, torch.float32)  # for sums, rope and logits

    def tile_rows(self, head_size: int, group: int) -> tuple[int, int]:
        """(token, head) pairs in a short tile and in a long one. `group` is a rank's query heads for each KV head."""
        return 16, 256

    def allocate_pages(self, pages: int, elements: int) -> Tensor:
        """Pages start with arbitrary bits, so no kernel may let an unwritten position reach its result."""
        return torch.empty((pages, elements), dtype=self.kv_dtype, device=self.device)

    def layer_cache(self, columns: Tensor, head_size: int) -> LayerCache:
        """A view of the columns that one layer has in every page: its keys, then its values, each head by head."""
        keys, values = columns.unflatten(1, (2, -1, self.page_size, head_size)).unbind(1)
        if self.transposes_keys:
            keys = keys.flatten(2).unflatten(2, (head_size, self.page_size)).transpose(2, 3)
        return LayerCache(keys, values)

    def latent_cache(self, columns: Tensor, width: int, latent: int) -> LayerCache:
        """The same for latent attention, where a token has one key, and its value is the start of that."""
        keys = columns.unflatten(1, (1, self.page_size, width))
        return LayerCache(keys, keys[..., :latent])

    def packed_bytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return math.prod(shape) * dtype.itemsize

    def pack(self, shape: tuple[int, ...], dtype: torch.dtype, parts: Iterable[Tensor]) -> Tensor:
        """[outputs, inputs] or [experts, outputs, inputs] in our own layout, from runs of outputs in their order."""
        packed, first = self.allocate(shape, dtype), 0
        for part in (one.flatten(0, -2) for one in parts):
            packed.flatten(0, -2)[first : first + len(part)] = part.to(self.device)  # which is quicker to transpose on
            first += len(part)
        return packed

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For weights."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def give_back(self, tensor: Tensor) -> None:
        """The last that was allocated will not be used after all."""

    def squeezed_words(self, inputs: int) -> int:
        """In a band."""
        return 3 * -(-inputs // 8)

    def squeeze(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Code a run of outputs into their bands. Returns how many rare weights each has, their places and values.

        None if these kernels would not multiply by them as accurately as by plain ones.
        """
        return squeeze(weights, words, bases)

    def prime(self, matrix: Squeezed) -> None:
        """Compile whatever any number of rows would need to be multiplied by it."""

    def embed(self, ids: Tensor, packed: Tensor | Squeezed, own: range | None = None) -> Tensor:
        """With `own`, the table has only those tokens' rows, and all others are zero."""
        if own is None:
            found = self._unsqueeze(packed, ids) if isinstance(packed, Squeezed) else functional.embedding(ids, packed)
            return found.to(self.activation_dtype)
        rows = ids.clamp(own.start, own.stop - 1)
        return self.embed(rows - own.start, packed).masked_fill_((rows != ids)[:, None], 0)

    def linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        if x.dtype == packed.dtype:
            return functional.linear(x, packed, bias)
        blocks = packed.split(max(64, _WIDEN_ELEMENTS // x.shape[1]))
        out = torch.cat([functional.linear(x, block.to(x.dtype)) for block in blocks], dim=1)
        return out if bias is None else out + bias

    def exact_linear(self, x: Tensor, packed: Tensor, outputs: int) -> Tensor:
        """In `exact_dtype`."""
        return self.linear(x.to(self.exact_dtype), packed, outputs)

    def coded_linear(self, x: Tensor, codes: Codes, routes: Routes | None = None, bias: Tensor | None = None) -> Tensor:
        """`linear` or, with routes, `routed_linear`, by quantized weights."""
        if not routes:
            return functional.linear(x, decode(codes, x.dtype), bias)
        each = (
            replace(codes, words=words, scales=scales) for words, scales in zip(codes.words, codes.scales, strict=True)
        )
        return _by_expert(x, each, codes.outputs, routes, self.coded_linear)

    def squeezed_linear(
        self, x: Tensor, matrix: Squeezed, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """The same by squeezed weights."""

        def multiply(rows: Tensor, outputs: Tensor) -> Tensor:
            blocks = outputs.split(max(64, _WIDEN_ELEMENTS // matrix.inputs))
            return torch.cat([functional.linear(rows, unsqueeze(matrix, one).to(x.dtype)) for one in blocks], dim=1)

        experts = torch.arange(len(matrix.words), device=x.device).view(-1, matrix.outputs)
        out = _by_expert(x, experts, matrix.outputs, routes, multiply) if routes else multiply(x, experts[0])
        return out if bias is None else out + bias

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> Routes:
        """Give each token its experts. `bias` is added to the scores to choose by them, but not to weigh."""
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
        merits = logits if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            grouped = merits.unflatten(1, (routing.groups, -1))
            ranked = grouped.topk(2, dim=2).values.sum(dim=2).topk(routing.groups - routing.top_groups, largest=False)
            worst = ranked.indices[..., None].expand(-1, -1, grouped.shape[2])
            merits = grouped.scatter(1, worst, -math.inf).flatten(1)
        chosen = merits.topk(routing.top_k, dim=1).indices
        weights = scores.gather(1, chosen)
        if routing.normalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, torch.arange(logits.shape[1] + 1, device=logits.device), out_int32=True)
        return Routes((weights * routing.scale).to(self.activation_dtype), order.int(), starts)

    def routed_linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes) -> Tensor:
        """[choices, outputs]: each choice's input times its expert. `x` has a row for each token, or each choice."""
        return _by_expert(x, packed, outputs, routes, lambda rows, weights: self.linear(rows, weights, outputs))

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        """Each token's weighted sum of its choices' results."""
        return torch.bmm(routes.weights[:, None], results.unflatten(0, routes.weights.shape))[:, 0]

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        """Add `scale` times `update` to `residual` in place, and return the sum normalised."""
        if update is not None:
            residual.add_(update, alpha=scale)
        return _normalise(residual.to(self.exact_dtype), weight, eps).to(residual.dtype)

    def add(self, x: Tensor, more: Tensor) -> Tensor:
        """`x` may be overwritten."""
        return x.add_(more)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """A new tensor with their columns side by side."""
        return torch.cat(list(parts), dim=1)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.to(self.exact_dtype).chunk(2, dim=1)
        return (functional.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor | Unrotated, norm: HeadNorm | None
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their pages, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_size], and may be overwritten. `cos_sin` is
        [positions, head_size]: cosines, then sines.
        """
        _, kv_heads, _, head_size = cache.keys.shape
        heads = qkv.to(self.exact_dtype).unflatten(1, (-1, head_size))
        q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
        if norm:
            q, k = _normalise(q, norm.query, norm.eps), _normalise(k, norm.key, norm.eps)
        if isinstance(cos_sin, Unrotated):
            periods = ((batch.positions + 1) // cos_sin.period).to(q.dtype)
            q = q * (1 + cos_sin.growth * periods.log1p())[:, None, None]
        else:
            cos, sin = cos_sin[batch.positions, None].chunk(2, dim=2)
            q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        _write(cache.keys, k, batch)
        _write(cache.values, v, batch)
        return torch.flatten(q, 1).to(qkv.dtype)

    def rope_and_cache_latents(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
    ) -> None:
        """Rotate [tokens, heads, rope] queries in place. Write each latent, normalised, with its rope part rotated.

        Here rope turns adjacent pairs.
        """
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=2)

        def rotate(x: Tensor) -> Tensor:
            halves = torch.cat([x[..., ::2], x[..., 1::2]], dim=2).to(self.exact_dtype)
            return torch.stack(_rotate(halves, cos, sin).chunk(2, dim=2), dim=3).flatten(2)

        q.copy_(rotate(q))
        latent, rope = latents[:, None].to(self.exact_dtype).split([len(weight), q.shape[2]], dim=2)
        _write(cache.keys, torch.cat([_normalise(latent, weight, eps), rotate(rope)], dim=2), batch)

    def per_head(self, x: Tensor, weights: Tensor) -> Tensor:
        """[tokens, heads, inputs] times [heads, inputs, outputs]."""
        out = x.new_empty((*x.shape[:2], weights.shape[2]))
        torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
        return out

    def latent_attention(
        self, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: LayerCache, scale: float
    ) -> Tensor:
        """The queries come as [tokens, heads, latent] and [tokens, heads, rope]. The result is like the first."""
        q, out = torch.cat([absorbed, rotated], dim=2).to(self.exact_dtype) * scale, torch.empty_like(absorbed)
        for own, pages, visible in _tiles(batch, cache):
            keys = cache.keys[pages].flatten(0, 2)[: visible.shape[1]].to(q.dtype)
            scores = (q[own] @ keys.T).masked_fill_(~visible[:, None], -math.inf)
            out[own] = scores.softmax(dim=2) @ keys[:, : out.shape[2]]
        return out

    def attention(self, q: Tensor, batch: Batch, cache: LayerCache, scale: float, chunk: int = 0) -> Tensor:
        """Causal attention of [tokens, heads * head_size] queries over their requests' pages.

        With a `chunk`, positions see each other only within the same run of that many.
        """
        out = q.new_empty(q.shape)
        for own, pages, visible in _tiles(batch, cache, chunk):
            k, v = (
                part[pages].transpose(0, 1).flatten(1, 2)[:, : visible.shape[1]] for part in (cache.keys, cache.values)
            )
            queries = q[own].unflatten(1, (-1, cache.keys.shape[3])).transpose(0, 1)
            exact = (part[None].to(self.exact_dtype) for part in (queries, k, v))
            mixed = functional.scaled_dot_product_attention(
                next(exact), next(exact), next(exact), visible, scale=scale, enable_gqa=True
            )
            out[own] = mixed[0].transpose(0, 1).flatten(1)
        return out

    def sample(self, logits: Tensor, controls: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """One int32 token for each row, or -1 where the logits have no finite maximum.

        `controls` is [rows, 3] float32: temperature (0 is greedy), top_p and min_p. `seeds` is [rows, 2] int32. The
        token is the kept one with the highest scaled logit plus Gumbel noise. That is an exact draw, depends only
        on seed and position, and seldom changes when the logits are rounded differently.
        """
        temperature, top_p, min_p = controls.to(logits.dtype)[:, :, None].unbind(1)
        top = logits.amax(dim=1, keepdim=True)
        scaled = (logits - top) / torch.where(temperature > 0, temperature, 1)
        kept = scaled >= min_p.log()
        if bool((top_p < 1).any()):
            ordered = scaled.sort(dim=1, descending=True).values
            mass = ordered.softmax(dim=1)
            last = ((mass.cumsum(dim=1) - mass < top_p).sum(dim=1, keepdim=True) - 1).clamp(min=0)
            kept &= (scaled >= ordered.gather(1, last)) | (top_p >= 1)
        if bool((temperature > 0).any()):
            scaled = scaled + gumbel_noise(seeds, positions, logits.shape[1]) * (temperature > 0)
        tokens = scaled.masked_fill(~kept, -math.inf).argmax(dim=1)
        return torch.where(top[:, 0].isfinite(), tokens, -1).int()

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        """Change `x` in place, in a way that is not one of these kernels."""
        change(x)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Within it, kernels that `compiles` speaks of are compiled side by side instead of run."""
        return contextlib.nullcontext()

    def rehearse(self, forward: Callable[[], list[Tensor]]) -> None:
        """Run `forward`, if that is needed before it can be captured."""

    def capture(self, forward: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        """Return a cheaper way to call `forward` again on the same input tensors.

        Nothing runs yet. `forward` must do all its work through these kernels. Its result is good until the next
        captured function runs.
        """
        return forward

    def _unsqueeze(self, matrix: Squeezed, ids: Tensor) -> Tensor:
        return unsqueeze(matrix, ids)


def decode(codes: Codes, dtype: torch.dtype) -> Tensor:
    """One matrix in the reference's layout, as plain weights."""
    if codes.bits == 4:
        values = (codes.words[..., None] >> torch.arange(0, 32, 4, device=codes.words.device) & 15).flatten(1) - 8
    else:
        values = codes.words.view(torch.float8_e4m3fn)
    scales = codes.scales.repeat_interleave(codes.block[0], 0).repeat_interleave(codes.block[1], 1)
    return values.to(dtype) * scales[: len(values), : values.shape[1]].to(dtype)


def _by_expert(
    x: Tensor, experts: Iterable[T], outputs: int, routes: Routes, multiply: Callable[[Tensor, T], Tensor]
) -> Tensor:
    out = x.new_zeros((len(routes.order), outputs))
    for weights, (first, last) in zip(experts, itertools.pairwise(routes.starts.tolist()), strict=True):
        if len(choices := routes.order[first:last]):
            out[choices] = multiply(x[choices // (len(out) // len(x))], weights)
    return out


def _tiles(batch: Batch, cache: LayerCache, chunk: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's tokens, their request's pages, and which of its positions each of them sees."""
    for first, count in torch.cat([batch.short_tiles, batch.long_tiles]).tolist():
        if count:
            own = batch.positions[first : first + count, None]
            earlier = torch.arange(int(own[-1]) + 1, device=own.device)
            pages = batch.page_table[batch.slots[first], : -(-len(earlier) // cache.keys.shape[2])]
            yield (
                slice(first, first + count),
                pages,
                (earlier <= own) & (earlier >= (own - own % chunk if chunk else 0)),
            )


def _write(pages: Tensor, heads: Tensor, batch: Batch) -> None:
    size, largest = pages.shape[2], torch.finfo(pages.dtype).max
    own = batch.page_table[batch.slots, batch.positions // size]
    pages[own, :, batch.positions % size] = heads.clamp(-largest, largest).to(pages.dtype)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size] float64, from a counter-based hash that the fast paths repeat bit for bit."""
    low, high = seeds.long()[:, :, None].unbind(1)
    position, tokens = positions.long()[:, None], torch.arange(vocab_size, device=seeds.device)
    bits = _mix(_mix(tokens + _mix(low ^ position)) ^ _mix(high + position))
    return -(-torch.log1p(-(bits.double() + 0.5) / 2**32)).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low half of each int64."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
