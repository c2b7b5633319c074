"""What the kernels are told about a recurrent layer: where its state lies in the pages, and when it moves forward.

A stored state is always that of a page boundary, its base, and so covers only committed tokens. What each later token
adds to the state is kept by position in "recent" blocks, as KV is. A step starts from the state and the recent tokens
before its own. A rejected draft therefore needs no undoing: the next step overwrites its position. Once a boundary is
certain, the scheduler has a step fold the tokens before it into the state.

A state, like the recent block of one page of tokens, takes several pages of the pool. It is named by its first page.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

NO_STATE = -1  # names the state at position 0, which is all zeros
UNIT_ALIGNMENT = 16  # bytes; every unit of a plane starts at a multiple of this


class Plane(NamedTuple):
    """One kind of value that a layer keeps: `units` matrices, each of which lies whole within one page."""

    units: int
    rows: int
    width: int
    dtype: torch.dtype

    @property
    def unit_bytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class PlaneView:
    """Where a plane lies. Unit `u` of block `b` is in the page `directory[b, places[u, 0]]`, from `places[u, 1]` on."""

    elements: Tensor  # [pages, elements in a page]: the whole pool, in the plane's dtype
    places: Tensor  # [units, 2] int32
    rows: int
    width: int


class StatePlanes(NamedTuple, Generic[T]):
    """The planes of a state of the gated delta rule. A key head's channels are its query, its key and its values."""

    matrix: T  # for each value head, [key_size, value_size]
    history: T  # for each key head, [conv_width - 1, channels]: the convolution's last inputs before the base


class RecentPlanes(NamedTuple, Generic[T]):
    """The planes of a recent block, with a row for each token. A token makes the state `state * exp(decay) + k'u`."""

    inputs: T  # for each key head, [page_size, channels]: the convolution's inputs
    keys: T  # for each key head, [page_size, key_size]: the normalised keys `k`
    updates: T  # for each value head, [page_size, value_size]: the corrected values `u`
    decays: T  # for each value head, [page_size, decay_size]: one for all of the state's rows, or one for each


@dataclass(frozen=True, slots=True)
class StateCache:
    """One recurrent layer's part of the pages. All such layers have the same two tables."""

    state: StatePlanes[PlaneView]
    recent: RecentPlanes[PlaneView]
    directory: Tensor  # [pages, most pages in a block] int32: the pages of the block that starts with each page
    recent_table: Tensor  # [slots, pages per request] int32: the recent block for each page of a request's tokens


@dataclass(frozen=True, slots=True)
class DeltaInputs:
    """A step's projections, each [tokens, key_heads, size]. They are views, and only the last dimension is dense.

    A key head's value heads lie side by side in the last dimension.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor  # of the output, with the shape of `values`
    rates: Tensor  # one for each value head; its sigmoid is how far the state moves toward the value
    steps: Tensor  # `decay_size` for each value head; a larger one makes the state decay more


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    """The small weights of a gated delta net, in the exact dtype."""

    convolution: Tensor  # [key_heads, conv_width, channels]; the last row multiplies the token's own input
    log_decays: Tensor  # [value_heads]
    step_biases: Tensor  # [value_heads * decay_size]
    norm: Tensor  # [value_size]
    eps: float
