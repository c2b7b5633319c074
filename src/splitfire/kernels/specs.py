"""The shapes at which a model uses each operation. Backends are chosen, checked and tuned for these."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from splitfire.kernels.backend import Precision
from splitfire.kernels.batch import SILU, Activation, NopeScaling, Routing
from splitfire.kernels.quantized import Coding
from splitfire.kernels.states import Plane, RecentPlanes, StatePlanes


@dataclass(frozen=True)
class MatmulSpec:
    operation: Literal["dense", "experts", "quantized", "lossless"]
    outputs: int
    inputs: int
    experts: int = 0  # 0 for a matrix that multiplies every token
    coding: Coding | None = None  # only for quantized weights
    biased: bool = False  # whether each expert adds a bias to its results


@dataclass(frozen=True)
class RoutingSpec:
    operation: ClassVar[str] = "routing"
    routing: Routing
    experts: int
    hidden_size: int
    biased: bool
    scaled: bool = False  # whether each expert has a factor for its result
    hashed: bool = False  # whether a table gives each token id its experts


@dataclass(frozen=True)
class NormSpec:
    operation: ClassVar[str] = "rms_norm"
    size: int


@dataclass(frozen=True)
class ActivationSpec:
    operation: ClassVar[str] = "silu_mul"
    size: int  # of the result
    activation: Activation = SILU


@dataclass(frozen=True)
class RopeSpec:
    operation: ClassVar[str] = "rope_and_cache"
    heads: int
    kv_heads: int
    head_size: int
    normed: bool = False
    nope_scaling: NopeScaling | None = None
    norms_values: bool = False  # as `HeadNorm.values`
    pairs: int = 0  # how many pairs of a head's elements rope rotates; 0 for all of them
    pair_gap: int = 0  # how far a pair's second element lies after its first; 0 for the number of pairs


@dataclass(frozen=True)
class AttentionSpec:
    operation: ClassVar[str] = "attention"
    heads: int
    kv_heads: int
    head_size: int
    chunk: int = 0  # if set, positions see each other only within the same run of this many
    window: int = 0  # if set, a token sees only this many positions, of which its own is the last
    sinks: bool = False  # whether each head has a score that joins the softmax, but has no value
    cap: float = 0.0  # if set, each scaled score becomes `cap * tanh(score / cap)`

    @property
    def is_local(self) -> bool:
        """Whether a token sees only recent positions. The pages before those may be gone, and must not be read."""
        return bool(self.chunk or self.window)

    def first_visible(self, position: int) -> int:
        """Return the first position that the token at this position sees."""
        if self.chunk:
            return position - position % self.chunk
        return max(0, position + 1 - self.window) if self.window else 0

    @property
    def group(self) -> int:
        """The number of query heads for each KV head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class MlaSpec:
    operation: ClassVar[str] = "mla"
    heads: int
    latent: int
    rope: int
    nope: int  # the size of the part of a query or a key that rope leaves alone
    value: int
    # A check sets these two, so that a small batch takes every path. With 0, a backend chooses for itself.
    expanded_width: int = 0  # the fewest tokens of a row that attends with expanded keys
    expanded_pages: int = 0  # the most pages whose keys are expanded at one time
    has_other_keys: bool = False  # whether the layer calls `Mla.mix`, with a result for keys that are not in the pages


@dataclass(frozen=True)
class IndexerSpec:
    """An indexer, which scores a layer's cached keys for each token, so that attention reads only the best ones."""

    top_k: int
    heads: int
    size: int  # of each head's query, and of the one key
    rope: int  # how many elements rope rotates
    adjacent_pairs: bool = True  # whether it rotates adjacent elements together, and not two halves
    rope_start: int = 0  # the first of those elements
    ratio: int = 1  # the tokens for which there is one key
    # With two levels, a pass's first indexer also chooses this many blocks of keys, and later ones score only those.
    candidate_blocks: int = 0
    block_size: int = 1


@dataclass(frozen=True, kw_only=True)
class SparseMlaSpec(MlaSpec):
    """Latent attention in which a token sees only the positions that an indexer has chosen.

    If the indexer has a `ratio`, it chooses whole pools of that many tokens. A token also sees its own unfinished pool.
    """

    operation: ClassVar[str] = "sparse_mla"
    indexer: IndexerSpec


@dataclass(frozen=True)
class CompressedSpec:
    """Attention over a window of tokens and over entries that each stand for `ratio` tokens.

    There is one KV head, and its keys are its values too. Rope rotates adjacent pairs at the end of a head.
    """

    operation: ClassVar[str] = "compressed_attention"
    heads: int
    size: int
    rope: int
    window: int
    ratio: int = 0  # 0 for a layer that has only the window
    overlaps: bool = False  # whether an entry is also made from the tokens of the entry before it
    indexer: IndexerSpec | None = None  # without one, a token sees every entry whose tokens have all come
    norms_queries: bool = True  # whether each head's query gets an RMS norm without weights
    shares_entries: bool = False  # whether `pool` and `cache_entries` make the entries, in only some of the layers


@dataclass(frozen=True)
class HyperSpec:
    """Hyper-connections: several residual streams, which each sublayer reads and writes through learnt gates."""

    operation: ClassVar[str] = "hyper"
    streams: int
    size: int
    norm_eps: float
    eps: float  # added to the gates, and to the sums that normalise the mixing matrix
    iterations: int  # of that normalisation


@dataclass(frozen=True)
class MixSumsSpec:
    """Attention residuals: a sublayer reads a mix of several sums of earlier results."""

    operation: ClassVar[str] = "mix_sums"
    sums: int  # at the model's end; earlier sublayers have fewer
    size: int


@dataclass(frozen=True)
class DeltaSpec:
    operation: ClassVar[str] = "delta_rule"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    # Kimi delta attention sets the next two, and has one value head for each key head.
    channel_decays: bool = False  # whether each of a key's channels has its own decay
    sigmoid_gate: bool = False  # whether the output is multiplied by its gate's sigmoid, and not by its SiLU
    decay_bound: float = 0.0  # if negative, a decay is this times a sigmoid, in place of a softplus without a bound

    def __post_init__(self) -> None:
        assert self.group == 1 or not self.channel_decays

    @property
    def decay_size(self) -> int:
        """The number of a token's decays for each value head."""
        return self.key_size if self.channel_decays else 1

    @property
    def group(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The number of the convolution's channels for each key head."""
        return 2 * self.key_size + self.group * self.value_size

    def state_planes(self, precision: Precision) -> StatePlanes[Plane]:
        return StatePlanes(
            matrix=Plane(self.value_heads, self.key_size, self.value_size, precision.exact),
            history=Plane(self.key_heads, self.conv_width - 1, self.channels, precision.activation),
        )

    def recent_planes(self, precision: Precision, page_size: int) -> RecentPlanes[Plane]:
        return RecentPlanes(
            inputs=Plane(self.key_heads, page_size, self.channels, precision.activation),
            keys=Plane(self.key_heads, page_size, self.key_size, precision.activation),
            updates=Plane(self.value_heads, page_size, self.value_size, precision.activation),
            decays=Plane(self.value_heads, page_size, self.decay_size, precision.exact),
        )


@dataclass(frozen=True)
class NgramSpec:
    operation: ClassVar[str] = "ngrams"
    longest: int  # the tokens in the longest n-gram
    heads: int
    head_size: int
    hidden_size: int


@dataclass(frozen=True)
class SampleSpec:
    operation: ClassVar[str] = "sample"
    vocab_size: int


@dataclass(frozen=True)
class MaskSpec:
    operation: ClassVar[str] = "mask"
    vocab_size: int


# The operations that mix tokens, and plan their work for each step.
MixerSpec = AttentionSpec | MlaSpec | CompressedSpec | DeltaSpec
Spec = (
    MatmulSpec
    | RoutingSpec
    | NormSpec
    | ActivationSpec
    | RopeSpec
    | HyperSpec
    | MixSumsSpec
    | NgramSpec
    | MixerSpec
    | SampleSpec
    | MaskSpec
)
