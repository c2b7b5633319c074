"""The transformer inside every vision tower. Each patch attends to all patches of its tile."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitfire.towers.base import Work
from splitfire.towers.parts import Linear

# How many patches go through a layer at once. That bounds both the activations and the time of one portion of work.
_CPU_PATCHES = 256
_GPU_PATCHES = 4096
# cuDNN's attention is left out, because it compiles a kernel for each new size.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Applies rope to the [patches, heads, head_size] queries or keys of those patches.
Rotate = Callable[[Tensor, slice], Tensor]


class Sublayer(Protocol):
    size: int  # the multiply-adds for each row of its result

    def __call__(self, x: Tensor, /) -> Tensor: ...


@dataclass
class EncoderLayer:
    """Computes `x += out(attention(norm(x)))`, and then `x += mlp(norm(x))`."""

    heads: int
    attention_norm: Callable[[Tensor], Tensor]
    projections: list[Linear]  # of the queries, the keys and the values; or a single one that makes all three
    out: Sublayer
    mlp_norm: Callable[[Tensor], Tensor]
    mlp: Sublayer
    scale: float | None = None  # of the scores, if that is not 1 / sqrt(head_size)

    def project(self, x: Tensor) -> Tensor:
        """Return the patches' queries, keys and values, as [3, patches, heads, head_size]."""
        normed = self.attention_norm(x)
        joined = torch.cat([projection(normed) for projection in self.projections], dim=1)
        return joined.view(len(x), 3, self.heads, -1).transpose(0, 1)

    def finish(self, x: Tensor, mixed: Tensor) -> None:
        """Add the results of attention and of the MLP to `x`."""
        x += self.out(mixed)
        x += self.mlp(self.mlp_norm(x))


def run_layers(layers: Sequence[EncoderLayer], x: Tensor, rotate: Rotate | None = None) -> Work:
    """Run the layers over [patches, size] values, in place."""
    portions = _portions(x)
    qkv = None
    for layer in layers:
        for portion in portions:
            projected = layer.project(x[portion])
            if qkv is None:
                qkv = projected.new_empty((3, len(x), *projected.shape[2:]))
            qkv[:, portion] = projected
            if rotate:
                for heads in qkv[:2, portion]:
                    heads.copy_(rotate(heads, portion))
            yield projected.shape[1] * sum(projection.size for projection in layer.projections)
        assert qkv is not None
        q, k, v = qkv.transpose(1, 2)[:, None]
        for portion in portions:
            with sdpa_kernel(_ATTENTION):
                mixed = functional.scaled_dot_product_attention(q[:, :, portion], k, v, scale=layer.scale)
            layer.finish(x[portion], mixed[0].transpose(0, 1).flatten(1))
            yield mixed.shape[2] * (2 * k.numel() + layer.out.size + layer.mlp.size)
    return x


def in_portions(sublayer: Sublayer, x: Tensor) -> Work:
    """Apply a sublayer to [patches, size] values, or to [squares, patches of a square, size] values."""
    results = []
    for portion in _portions(x):
        results.append(sublayer(x[portion]))
        yield len(results[-1]) * sublayer.size
    return torch.cat(results)


def _portions(x: Tensor) -> list[slice]:
    patches = _CPU_PATCHES if x.device.type == "cpu" else _GPU_PATCHES
    count = max(1, patches // math.prod(x.shape[1:-1]))
    return [slice(start, min(start + count, len(x))) for start in range(0, len(x), count)]


def tile_activations(patches: int, side: int, size: int, inner: int) -> int:
    """Return `Tower.peak_activations` for a tower with rope, whose patches have `side` pixels a side."""
    pixels = 3 * patches * side**2
    angles = patches * size // 4  # with their cosines and sines, all in float32, for twelve heads or more
    # At first, the pixels are also held in float32.
    return pixels + max(2 * pixels, encoder_activations(patches, size, inner) + angles)


def encoder_activations(patches: int, size: int, inner: int) -> int:
    """Return the most values that `run_layers` holds at once, for layers of that size whose MLPs have `inner` units."""
    return 4 * patches * size + min(patches, _GPU_PATCHES) * max(10 * size, 4 * size + 3 * inner)
