"""The operations that treat each token on its own: add and norm, gated activation, rope and cache write."""

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import SILU, Activation, Batch, HeadNorm, LayerCache, NopeScaling
from splitfire.kernels.kv_format import from_fp8, to_fp8


class AddRmsNorm(Backend):
    def __call__(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        """Add `scale` times `update` to `residual` in place, and return the sum normalised."""
        if update is not None:
            residual.add_(update, alpha=scale)
        return normalise(residual.to(self.precision.exact), weight, eps).to(residual.dtype)


class SiluMul(Backend):
    def __call__(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        gate, up = gate_up.to(self.precision.exact).chunk(2, dim=1)
        if activation.kind == "clamped":
            gate = gate.clamp(max=activation.limit)
            result = gate * (activation.alpha * gate).sigmoid() * (up.clamp(-activation.limit, activation.limit) + 1)
        elif activation.kind == "limited":
            result = functional.silu(gate.clamp(max=activation.limit)) * up.clamp(-activation.limit, activation.limit)
        elif activation.kind == "situ":
            result = _soft_cap(gate, activation.limit) * gate.sigmoid() * _soft_cap(up, activation.alpha)
        elif activation.kind == "gelu":
            result = functional.gelu(gate, approximate="tanh") * up
        else:
            result = functional.silu(gate) * up
        return result.to(gate_up.dtype)


class RopeAndCache(Backend):
    def __call__(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        cos_sin: Tensor | NopeScaling,
        norm: HeadNorm | None,
        pair_gap: int = 0,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to their pages, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_size], and may be overwritten. Its rows need not be adjacent.
        `cos_sin` is [positions, 2 * pairs]: cosines, then sines. `pairs` and `pair_gap` are as in `RopeSpec`.
        """
        _, kv_heads, _, head_size = cache.keys.shape
        heads = qkv.to(self.precision.exact).unflatten(1, (-1, head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norm:
            q = normalise(q, norm.query, norm.eps)
            k = normalise(k, norm.key, norm.eps)
            v = normalise(v, 1.0, norm.eps) if norm.values else v
        if isinstance(cos_sin, NopeScaling):
            periods = ((batch.positions + 1) // cos_sin.period).to(q.dtype)
            q = q * (1 + cos_sin.growth * periods.log1p())[:, None, None]
        else:
            positions = batch.positions if batch.rope_offsets is None else batch.positions + batch.rope_offsets
            cos, sin = cos_sin[positions, None].chunk(2, dim=2)
            q = rotate(q, cos, sin, pair_gap)
            k = rotate(k, cos, sin, pair_gap)
        write_pages(cache.keys, cache.key_scales, k, batch)
        write_pages(cache.values, cache.value_scales, v, batch)
        return torch.flatten(q, 1).to(qkv.dtype)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh()


def normalise(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor, pair_gap: int = 0) -> Tensor:
    """Apply rope to a head's first elements, one for each cosine, pairing each with the element `pair_gap` later."""
    pairs = cos.shape[-1]
    gap = pair_gap or pairs
    first, between, second, rest = x.tensor_split([pairs, gap, gap + pairs], dim=-1)
    return torch.cat([first * cos - second * sin, between, second * cos + first * sin, rest], dim=-1)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rope to a head's first elements, two for each cosine, pairing each even element with the next."""
    pairs, rest = x.tensor_split([2 * cos.shape[-1]], dim=-1)
    first, second = pairs.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return torch.cat([rotated.flatten(-2), rest], dim=-1)


def write_pages(pages: Tensor, scales: Tensor | None, heads: Tensor, batch: Batch) -> None:
    """Store each token's [kv_heads, size] values at its position, without rounding any to infinity."""
    page_size = pages.shape[2]
    token_pages = batch.page_table[batch.slots, batch.positions // page_size]
    write_rows(pages, scales, heads, token_pages, batch.positions % page_size)


def write_rows(pages: Tensor, scales: Tensor | None, heads: Tensor, page_numbers: Tensor, rows: Tensor) -> None:
    if scales is None:
        largest = torch.finfo(pages.dtype).max
        pages[page_numbers, :, rows] = heads.clamp(-largest, largest).to(pages.dtype)
    else:
        pages[page_numbers, :, rows], scales[page_numbers, :, rows] = to_fp8(heads)


def read_pages(pages: Tensor, scales: Tensor | None, chosen: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Return the first `length` positions of the chosen pages, as [kv_heads, length, size]."""

    def in_order(plane: Tensor) -> Tensor:
        return plane[chosen].transpose(0, 1).flatten(1, 2)[:, :length]

    return in_order(pages).to(dtype) if scales is None else from_fp8(in_order(pages), in_order(scales), dtype)
