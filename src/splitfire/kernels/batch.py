"""What the kernels are told about a step: its tokens, laid end to end, and where their KV lives."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]

_MOST_SHARING_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Batch:
    """All int32, on the device. A tile is a run of one request's tokens that attend together."""

    ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    short_tiles: Tensor  # [tiles, 2]: first token and count, for requests with few tokens; a count of 0 is padding
    long_tiles: Tensor  # [tiles, 2]: the same, for prompt chunks
    page_table: Tensor  # [slots, pages per request]
    fits_graph: bool = False  # its tokens are padded to one of the kernels' graph sizes, and its tiles to round counts
    # If some short tiles have a prefix in common. Attention may ignore that, and its result is the same.
    shared_tiles: Tensor | None = None  # [tiles, tokens in a long one]: those that attend to it together, or -1
    shared_pages: Tensor | None = None  # [tokens]: its length, or 0


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's pages. The strides are the kernels' own business."""

    keys: Tensor  # [pages, kv_heads, page_size, head_size]
    values: Tensor  # the same; for latents, the start of each key


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """An RMS norm over each query head and each key head, applied before rope."""

    query: Tensor  # [head_size]
    key: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Unrotated:
    """Instead of rope, a query is multiplied by 1 + growth * ln(1 + (position + 1) // period)."""

    growth: float
    period: int


@dataclass(frozen=True, slots=True)
class Codes:
    """Quantized weights, in the kernels' own layout. A weight is its code's value times its block's scale."""

    words: Tensor  # [outputs, inputs * bits / 32] int32, or that for each expert; the first input has the lowest bits
    scales: Tensor  # [outputs / block[0], inputs / block[1]], rounded up
    bits: int  # 4 is an integer plus 8, and 8 is E4M3
    block: tuple[int, int]  # the second is a power of two
    outputs: int


@dataclass(frozen=True, slots=True)
class Squeezed:
    """BF16 weights in 12 bits, in the kernels' own layout. Outputs lie in bands, which count through all experts."""

    words: Tensor  # [bands, words] int32
    bases: Tensor  # [bands, outputs in one] int16: the bits of what each output's code 0 stands for
    starts: Tensor  # [bands + 1] int32: where each one's rare weights begin in the next two
    places: Tensor  # int32, within the band
    values: Tensor  # BF16
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Routing:
    """How experts are chosen. Groups are ranked by their two best, and only the `top_groups` are chosen from."""

    top_k: int
    sigmoid: bool = False  # scores are each logit's sigmoid, not a softmax over all
    normalise: bool = True  # the chosen ones' weights add up to `scale`
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, slots=True)
class Routes:
    """Which experts a step's tokens use. A choice is one token's use of one expert, numbered token * top_k + rank."""

    weights: Tensor  # [tokens, top_k]
    order: Tensor  # [choices] int32: the choices, sorted by expert
    starts: Tensor  # [experts + 1] int32: where each expert's begin in `order`
    partial: bool = False  # `starts` has only this rank's experts, and the results of other choices are zero


def sharing_tokens(short_tiles: int, tile_tokens: int) -> int:
    """Only so many of a batch's first tokens may share a prefix, which bounds the memory that it takes."""
    return min(short_tiles * tile_tokens, _MOST_SHARING_TOKENS)


def cut_tiles(widths: Ints, short: int, long: int) -> tuple[Ints, Ints]:
    """Cut each request's tokens into tiles of `short` tokens or, if it has more than `long`, of `long`."""
    starts = np.cumsum(widths, dtype=np.int32) - widths

    def cut(chosen: NDArray[np.bool_], size: int) -> Ints:
        pieces = -(-widths[chosen] // size)
        offsets = ramps(pieces) * size
        counts = np.minimum(np.repeat(widths[chosen], pieces) - offsets, size)
        return np.stack([np.repeat(starts[chosen], pieces) + offsets, counts], axis=1).astype(np.int32)

    if widths.max() <= short:
        return np.stack([starts, widths], axis=1), np.empty((0, 2), np.int32)
    # A prompt's last tiles see the most keys. Starting them first leaves small ones to even out the end.
    return cut(widths <= long, short), cut(widths > long, long)[::-1].copy()


def ramps(lengths: Ints) -> Ints:
    """0, 1, ... n-1 for each length n, end to end."""
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    return np.arange(lengths.sum(), dtype=np.int32) - np.repeat(starts, lengths)
