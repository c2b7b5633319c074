"""Every operation in plain torch. This defines what the fast paths compute, and stands in where there is none."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.batch import Batch, HeadNorm, LayerCache, Routes

_WIDEN_ELEMENTS = 1 << 19  # weights converted at a time: few enough to still be in cache for the matmul


class Kernels:
    name = "torch"
    page_size = 32
    transposes_keys = False  # whether a head's keys lie in a page as [head_size, page_size]
    tile_rows = (16, 256)  # (token, head) pairs in a short tile and in a long one
    graph_sizes: tuple[int, ...] = ()  # token counts worth capturing; a step is padded up to the next one

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = dtype
        # A CPU multiplies fastest in float32. Half-size KV halves attention's reads, and float16 rounds it eight
        # times more finely than BF16 would.
        widen = device.type == "cpu" and dtype.itemsize == 2
        self.activation_dtype = torch.float32 if widen else dtype
        self.kv_dtype = torch.float16 if widen else dtype
        self.exact_dtype = torch.promote_types(dtype, torch.float32)  # for sums, rope and logits

    def allocate_pages(self, pages: int, elements: int) -> Tensor:
        """Pages start with arbitrary bits, so no kernel may let an unwritten position reach its result."""
        return torch.empty((pages, elements), dtype=self.kv_dtype, device=self.device)

    def layer_cache(self, columns: Tensor, head_size: int) -> LayerCache:
        """A view of the columns that one layer has in every page: its keys, then its values, each head by head."""
        keys, values = columns.unflatten(1, (2, -1, self.page_size, head_size)).unbind(1)
        if self.transposes_keys:
            keys = keys.flatten(2).unflatten(2, (head_size, self.page_size)).transpose(2, 3)
        return LayerCache(keys, values)

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * self.weight_dtype.itemsize

    def pack(self, parts: list[Tensor]) -> Tensor:
        """Join [outputs, inputs] or [experts, outputs, inputs] weights along their outputs, in our own layout."""
        (*experts, _, inputs), heights = parts[0].shape, [part.shape[-2] for part in parts]
        packed = torch.empty((*experts, sum(heights), inputs), dtype=self.weight_dtype, device=self.device)
        for rows, part in zip(packed.split(heights, dim=-2), parts, strict=True):
            rows.copy_(part)
        return packed

    def embed(self, ids: Tensor, packed: Tensor) -> Tensor:
        return functional.embedding(ids, packed).to(self.activation_dtype)

    def linear(self, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None) -> Tensor:
        if x.dtype == packed.dtype:
            return functional.linear(x, packed, bias)
        blocks = packed.split(max(64, _WIDEN_ELEMENTS // x.shape[1]))
        out = torch.cat([functional.linear(x, block.to(x.dtype)) for block in blocks], dim=1)
        return out if bias is None else out + bias

    def route(self, logits: Tensor, top_k: int) -> Routes:
        """Give each token its `top_k` experts, weighted by a softmax over their logits."""
        best, chosen = logits.to(self.exact_dtype).topk(top_k, dim=1)
        experts, order = chosen.flatten().sort()
        starts = torch.searchsorted(experts, torch.arange(logits.shape[1] + 1, device=logits.device), out_int32=True)
        return Routes(best.softmax(dim=1).to(logits.dtype), order.int(), starts)

    def routed_linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes) -> Tensor:
        """[choices, outputs]: each choice's input times its expert. `x` has a row for each token, or each choice."""
        out = torch.empty((len(routes.order), outputs), dtype=x.dtype, device=x.device)
        for weights, (first, last) in zip(packed, itertools.pairwise(routes.starts.tolist()), strict=True):
            if len(choices := routes.order[first:last]):
                out[choices] = self.linear(x[choices // (len(out) // len(x))], weights, outputs)
        return out

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        """Each token's weighted sum of its choices' results."""
        return torch.bmm(routes.weights[:, None], results.unflatten(0, routes.weights.shape))[:, 0]

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        """Add `scale` times `update` to `residual` in place, and return the sum normalised."""
        if update is not None:
            residual.add_(update, alpha=scale)
        return _normalise(residual.to(self.exact_dtype), weight, eps).to(residual.dtype)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """A new tensor with their columns side by side."""
        return torch.cat(list(parts), dim=1)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.to(self.exact_dtype).chunk(2, dim=1)
        return (functional.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, norm: HeadNorm | None
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their pages, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_size], and may be overwritten. `cos_sin` is
        [positions, head_size]: cosines, then sines.
        """
        _, kv_heads, page_size, head_size = cache.keys.shape
        heads = qkv.to(self.exact_dtype).unflatten(1, (-1, head_size))
        q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
        if norm:
            q, k = _normalise(q, norm.query, norm.eps), _normalise(k, norm.key, norm.eps)
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=2)
        pages, places = batch.page_table[batch.slots, batch.positions // page_size], batch.positions % page_size
        largest = torch.finfo(self.kv_dtype).max
        cache.keys[pages, :, places] = _rotate(k, cos, sin).clamp(-largest, largest).to(self.kv_dtype)
        cache.values[pages, :, places] = v.clamp(-largest, largest).to(self.kv_dtype)
        return _rotate(q, cos, sin).flatten(1).to(qkv.dtype)

    def attention(self, q: Tensor, batch: Batch, cache: LayerCache, scale: float) -> Tensor:
        """Causal attention of [tokens, heads * head_size] queries over their requests' pages."""
        _, _, page_size, head_size = cache.keys.shape
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        for first, count in torch.cat([batch.short_tiles, batch.long_tiles]).tolist():
            if not count:
                continue
            positions = batch.positions[first : first + count]
            length = int(positions[-1]) + 1
            pages = batch.page_table[batch.slots[first], : -(-length // page_size)]
            k, v = (part[pages].transpose(0, 1).flatten(1, 2)[:, :length] for part in (cache.keys, cache.values))
            queries = q[first : first + count].unflatten(1, (-1, head_size)).transpose(0, 1)
            visible = torch.arange(length, device=q.device) <= positions[:, None]
            exact = (part[None].to(self.exact_dtype) for part in (queries, k, v))
            mixed = functional.scaled_dot_product_attention(
                next(exact), next(exact), next(exact), visible, scale=scale, enable_gqa=True
            )
            out[first : first + count] = mixed[0].transpose(0, 1).flatten(1)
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

    def capture(self, forward: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        """Return a cheaper way to call `forward` again on the same input tensors.

        `forward` may be run here, and must do all its work through these kernels. Its result is good until the next
        captured function runs.
        """
        return forward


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
