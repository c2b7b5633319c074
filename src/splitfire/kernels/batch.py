"""What the kernels are told about a step: its tokens, laid end to end, and where their KV lives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]

# A row of up to this many tokens is a decoding row: a token and its drafts. A wider row is a chunk of a prompt.
DECODE_WIDTH = 16
MAX_SHARED_GROUPS = 4
MAX_SHARED_TOKENS = 512  # only rows among a batch's first tokens share a prefix, which bounds attention's workspace


class BatchShape(NamedTuple):
    """What the host knows of a batch. Batches of one shape launch the same kernels, so one graph can run them all."""

    tokens: int
    rows: int
    max_width: int  # no row has more tokens than this
    shared: bool = False  # whether some decoding rows may have a prefix in common


class ImageBlock(NamedTuple):
    """Consecutive tokens of a batch that belong to one image."""

    tokens: slice
    slot: int
    position: int  # of the first


@dataclass(frozen=True, slots=True)
class BatchImages:
    """What a batch needs beside its ids if some of its tokens are images'. Such a batch is never padded."""

    tokens: Tensor  # [image tokens]: their places in the batch
    rope_offsets: Tensor | None  # [tokens, frequencies]; these take the place of `Batch.rope_offsets`
    blocks: list[
        ImageBlock
    ]  # those whose tokens see each other both ways in a window layer; each runs to its image's end
    embeddings: Tensor | None = None  # [image tokens, hidden], in the first pipeline stage


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's tokens, laid end to end. A row is one request's run of them. The tensors are int32, on the device.

    A batch that is padded to a graph's shape ends in rows that have no tokens and in tokens that belong to no row.
    """

    shape: BatchShape
    ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens], exact; the host has only upper bounds while drafts are being checked
    row_starts: Tensor  # [rows + 1]: each row's first token, then the number of tokens that are not padding
    row_slots: Tensor  # [rows]
    # Rows of one group have the same KV in their first pages. A backend may ignore that, and its result is the same.
    shared_groups: Tensor  # [rows]: the row's group, or -1
    shared_pages: Tensor  # [rows]: how many pages its group has in common, or 0
    page_table: Tensor  # [slots, pages per request]
    widths: Ints | None = None  # each row's tokens, on the host; None in a padded batch, which a graph may replay
    pasts: Ints | None = None  # an upper bound on each row's first position, if the host knows one
    plans: Mapping[object, Any] = field(default_factory=dict)  # what `prepare` returned for each attention spec
    # Only for a model with recurrent layers, [rows, 4]: the position of the row's state (its base), the position to
    # move the state to (its target), the state to read, and the state to write if the target is past the base. Both
    # positions are page boundaries, and the two states may be the same.
    folds: Tensor | None = None
    # Under data parallelism, either all replicas are padded to `shape` or each has its own number of tokens.
    replica_tokens: Tensor | None = None  # in the first case, [replicas]: each one's tokens that are not padding
    replica_sizes: tuple[int, ...] = ()  # in the second case, each replica's `shape.tokens`
    # Only for a model with n-gram memory, [tokens, n]: the ids before each token, nearest first. Any id stands in for
    # those before position 0.
    earlier_ids: Tensor | None = None
    # Only for a model whose images take fewer rope positions than tokens, [tokens]: added to the positions for rope.
    rope_offsets: Tensor | None = None
    images: BatchImages | None = None

    @property
    def all_ids(self) -> list[Tensor]:
        return [self.ids] if self.earlier_ids is None else [self.ids, self.earlier_ids]

    @property
    def is_padded(self) -> bool:
        return self.widths is None


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's pages. The device's kernels choose the strides.

    With latent attention there is one head. `keys` are then only the rope keys, and `values` are the latents.
    """

    keys: Tensor  # [pages, kv_heads, page_size, head_size]
    values: Tensor
    page_table: Tensor | None = None  # for a window layer, which takes the place of `Batch.page_table`
    key_scales: Tensor | None = None  # [pages, kv_heads, page_size, 1] float32, if `keys` are FP8 codes
    value_scales: Tensor | None = None
    index_keys: Tensor | None = None  # [pages, 1, page_size, index_size], in a layer that has an indexer
    index_scales: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Compressor:
    """Makes one entry from a run of tokens. Each channel is a mean of the tokens' values, weighted by a softmax.

    Each token has cached inputs for it: values, and then as many gates. An entry that overlaps the one before has twice
    its own size of each. It takes the first half from the earlier entry's tokens, and the second half from its own.
    """

    first_input: int  # where its inputs begin in a token's row, which may hold another compressor's too
    bias: Tensor  # [ratio, values]: added to the gates, by a token's place in its entry
    norm_weight: Tensor  # [entry size]
    eps: float


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """An RMS norm over each query head and each key head, applied before rope."""

    query: Tensor  # [head_size]
    key: Tensor
    eps: float
    values: bool = False  # whether each value head is normalised too, without weights


@dataclass(frozen=True, slots=True)
class Activation:
    """How a gated MLP joins its two halves.

    - "silu" gives `silu(gate) * up`.
    - "gelu" gives `gelu(gate) * up`, with the tanh form of GELU.
    - "clamped" first caps `gate` at `limit`, and `up` at plus or minus that. It then gives
      `gate * sigmoid(alpha * gate) * (up + 1)`.
    - "limited" has the same caps, and then gives `silu(gate) * up`.
    - "situ" has soft caps. It gives `limit * tanh(gate / limit) * sigmoid(gate) * alpha * tanh(up / alpha)`.
    """

    kind: Literal["silu", "gelu", "clamped", "limited", "situ"] = "silu"
    limit: float = 0.0
    alpha: float = 1.0


SILU = Activation()


@dataclass(frozen=True, slots=True)
class NopeScaling:
    """Instead of rope, a query is multiplied by 1 + growth * ln(1 + (position + 1) // period)."""

    growth: float
    period: int


@dataclass(frozen=True, slots=True)
class LosslessMatrix:
    """BF16 weights in 12 bits, in the kernels' own layout. `reference/lossless.py` describes the code.

    A band is a run of outputs that are stored together. The bands are numbered through all experts.
    """

    words: Tensor  # [bands, words] int32
    bases: Tensor  # [bands, outputs in a band] int16: the bits of what each output's code 0 stands for
    starts: Tensor  # [bands + 1] int32: where each band's outliers begin in `places` and `values`
    places: Tensor  # int32: each outlier's index within its band
    values: Tensor  # BF16: each outlier's value
    outputs: int
    inputs: int

    @classmethod
    def of_blocks(
        cls, words: Tensor, bases: Tensor, outliers: list[tuple[Tensor, Tensor, Tensor]], outputs: int, inputs: int
    ) -> Self:
        """Assemble a matrix that was compressed in blocks of outputs. `outliers` has each block's `compress` result."""
        counts, places, values = zip(*outliers, strict=True)
        starts = torch.cat([counts[0].new_zeros(1), *counts]).cumsum(0).int()
        # One more element gives even an empty list an address.
        all_places = torch.cat([*places, places[0].new_zeros(1)])
        all_values = torch.cat([*values, values[0].new_zeros(1)])
        return cls(words, bases, starts, all_places, all_values, outputs, inputs)


@dataclass(frozen=True, slots=True)
class Routing:
    """How experts are chosen. Groups are ranked by their two best scores, and only the `top_groups` compete."""

    top_k: int
    sigmoid: bool = False  # scores are each logit's sigmoid, not a softmax over all
    normalise: bool = True  # the chosen experts' weights add up to `scale`
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    sqrt_softplus: bool = False  # scores are the square root of each logit's softplus

    @property
    def scoring(self) -> Literal["softmax", "sigmoid", "sqrt_softplus"]:
        if self.sqrt_softplus:
            return "sqrt_softplus"
        return "sigmoid" if self.sigmoid else "softmax"


class FixedExperts(NamedTuple):
    """Hash routing, in which a token's id alone says which experts it uses. A row may name an expert twice."""

    table: Tensor  # [vocabulary, top_k] int32
    ids: Tensor  # [tokens] int32


@dataclass(frozen=True, slots=True)
class Routes:
    """Which experts a step's tokens use. A choice is one token's use of one expert, numbered token * top_k + rank."""

    weights: Tensor  # [tokens, top_k]
    order: Tensor  # [choices] int32: the choices, sorted by expert
    starts: Tensor  # [experts + 1] int32: where each expert's choices begin in `order`
    partial: bool = False  # some choices are of padding, or of another rank's experts, and their results are zero


def ramps(lengths: Ints) -> Ints:
    """Return 0, 1, ... n-1 for each length n, end to end."""
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    return np.arange(lengths.sum(), dtype=np.int32) - np.repeat(starts, lengths)
