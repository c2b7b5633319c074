"""The residual stream, what the decoder needs of a block, and the block that most families use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Batch
from splitfire.layers.attention import Attention
from splitfire.layers.builder import Builder
from splitfire.layers.compressed import CompressedAttention
from splitfire.layers.delta_net import DeltaNet
from splitfire.layers.experts import Experts
from splitfire.layers.mla import MlaAttention
from splitfire.layers.mlp import GatedMlp
from splitfire.layers.norm import RmsNorm

Mixer = Attention | MlaAttention | CompressedAttention | DeltaNet  # the part of a block that lets tokens see others
Cache = Any  # the `LayerCache` or `StateCache` that the block's mixer has declared, or a list if it has several


class Stream(Protocol):
    """What the decoder needs of whatever passes from block to block. `Residual` describes the methods."""

    copies: list[Tensor]

    def normed(self, norm: RmsNorm) -> Tensor: ...

    def keep_copy(self) -> None: ...

    def settled(self) -> Tensor: ...

    def carried(self) -> list[Tensor]: ...


class StreamKind(Protocol):
    """Makes the stream of each pass. A family needs its own only if its blocks do not share one residual stream."""

    def count(self, layer: int) -> int:
        """Return how many [tokens, hidden] tensors the stream consists of as it enters that layer."""

    def start(self, embedded: Tensor) -> Stream: ...

    def resume(self, carried: Sequence[Tensor]) -> Stream:
        """Return the stream that the previous pipeline stage has passed on."""


class Residual:
    """The residual stream of a pass. Each addition is put off, so that the next norm's kernel can make it."""

    def __init__(self, kernels: Kernels, values: Tensor) -> None:
        self.copies: list[Tensor] = []  # those that `keep_copy` has asked for
        self._kernels = kernels
        self._values = values
        self._update: Tensor | None = None
        self._scale = 1.0
        self._keeps_copy = False

    def add(self, update: Tensor, scale: float = 1) -> None:
        self.settled()
        self._update = update
        self._scale = scale

    def multiply(self, factor: float) -> None:
        if factor != 1:
            self.add(self.settled(), factor - 1)

    def normed(self, norm: RmsNorm) -> Tensor:
        normed = norm(self._values, self._update, self._scale)
        self._update = None
        if self._keeps_copy:
            self._keeps_copy = False
            self.copies.append(self._kernels.join([self._values]))
        return normed

    def keep_copy(self) -> None:
        """Copy the stream as the next norm sees it."""
        self._keeps_copy = True

    def settled(self) -> Tensor:
        """Return the stream, with every addition made. Later additions change the result in place."""
        scale = self._scale
        if self._update is not None and scale == 1:
            self._values = self._kernels.add(self._values, self._update)
        elif self._update is not None:
            self._kernels.apply(lambda values, update: values.add_(update, alpha=scale), self._values, self._update)
        self._update = None
        return self._values

    def carried(self) -> list[Tensor]:
        """Return what the next pipeline stage needs of the stream."""
        return [self.settled()]


@dataclass(frozen=True)
class OneStream:
    """The `StreamKind` of most families."""

    kernels: Kernels
    embedding_multiplier: float

    def count(self, layer: int) -> int:
        return 1

    def start(self, embedded: Tensor) -> Residual:
        stream = Residual(self.kernels, embedded)
        stream.multiply(self.embedding_multiplier)
        return stream

    def resume(self, carried: Sequence[Tensor]) -> Residual:
        return Residual(self.kernels, carried[0])


class Block(Protocol):
    """One layer of a model. Its mixer declares what the layer caches."""

    @property
    def mixer(self) -> Mixer: ...

    @property
    def mlps(self) -> list[GatedMlp | Experts]: ...

    def __call__(self, stream: Any, batch: Batch, cache: Cache) -> None:
        """Add the layer's results to the family's `Stream`. With a `Residual`, it has to begin with `normed`."""


class PreNormBlock:
    """Computes `x += mixer(norm(x))`, and then `x += mlp(norm(x))`."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, mixer: Mixer, mlp: GatedMlp | Experts) -> None:
        self._mixer_norm = RmsNorm.of(build, f"{name}.input_layernorm", config)
        self.mixer = mixer
        self.mlps = [mlp]
        self._mlp_norm = RmsNorm.of(build, f"{name}.post_attention_layernorm", config)
        self._mlp = mlp
        self._scale = config.residual_multiplier

    def __call__(self, stream: Residual, batch: Batch, cache: Cache) -> None:
        stream.add(self.mixer(self.mixer_inputs(stream), batch, cache), self._scale)
        stream.add(self._mlp(stream.normed(self._mlp_norm), batch), self._scale)

    def mixer_inputs(self, stream: Residual) -> Tensor:
        return stream.normed(self._mixer_norm)
