"""Several residual streams, which each sublayer reads and writes through a hyper-connection."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference.hyper import GateWeights
from splitfire.kernels.specs import HyperSpec
from splitfire.layers.block import Cache, Mixer
from splitfire.layers.builder import Builder
from splitfire.layers.experts import Experts
from splitfire.layers.mlp import GatedMlp
from splitfire.layers.norm import RmsNorm
from splitfire.weights.formats import Matrix
from splitfire.weights.pieces import Piece


class HyperConnection:
    """The weights of one connection, whose names are `name` followed by fn, base and scale.

    The one after the last block only reads the streams.
    """

    def __init__(self, build: Builder, name: str, spec: HyperSpec, *, only_reads: bool = False) -> None:
        gates = spec.streams if only_reads else spec.streams * (spec.streams + 2)
        shapes = {"fn": (gates, spec.streams * spec.size), "base": (gates,), "scale": (1 if only_reads else 3,)}
        self._weights = [build.vector(Piece(name + suffix, shape), exact=True) for suffix, shape in shapes.items()]
        self._kernels = build.kernels
        self._spec = build.needs(spec)

    def gates(self, streams: Tensor) -> Tensor:
        return self._kernels.hyper.gates(self._spec, streams, GateWeights(*(weight.tensor for weight in self._weights)))


class HyperResidual:
    """The streams of a pass. `ending` is the connection that joins them at the end, or None for their mean."""

    def __init__(self, kernels: Kernels, spec: HyperSpec, streams: Tensor, ending: HyperConnection | None) -> None:
        self.copies: list[Tensor] = []
        self.streams = streams  # [tokens, streams, size]
        self._backend = kernels.hyper
        self._spec = spec
        self._ending = ending

    def read(self, connection: HyperConnection, norm: RmsNorm) -> Tensor:
        """Return a sublayer's input. `add` then takes its result through the same connection."""
        self._gates = connection.gates(self.streams)
        return norm(self._backend.read(self._spec, self.streams, self._gates))

    def add(self, update: Tensor) -> None:
        self._backend.write(self._spec, self.streams, self._gates, update)

    def normed(self, norm: RmsNorm) -> Tensor:
        return self.read(self._ending, norm) if self._ending else norm(self.settled())

    def keep_copy(self) -> None:
        self.copies.append(self.settled())

    def settled(self) -> Tensor:
        return self.streams.mean(dim=1)

    def carried(self) -> list[Tensor]:
        return list(self.streams.unbind(1))


@dataclass(frozen=True)
class HyperStreams:
    """A `StreamKind`. Each stream begins as a copy of the embedding."""

    kernels: Kernels
    spec: HyperSpec
    ending: HyperConnection | None  # None in a stage before the last, or if the model takes the streams' mean

    def count(self, layer: int) -> int:
        return self.spec.streams

    def start(self, embedded: Tensor) -> HyperResidual:
        return self.resume([embedded] * self.spec.streams)

    def resume(self, carried: Sequence[Tensor]) -> HyperResidual:
        return HyperResidual(self.kernels, self.spec, torch.stack(list(carried), dim=1), self.ending)


class HyperBlock:
    """A mixer and an MLP, each behind a connection and a norm. Each pair has the mixer's first."""

    def __init__(
        self,
        connections: tuple[HyperConnection, HyperConnection],
        norms: tuple[RmsNorm, RmsNorm],
        mixer: Mixer,
        mlp: GatedMlp | Experts,
    ) -> None:
        self.mixer = mixer
        self.mlps = [mlp]
        self._connections = connections
        self._norms = norms

    def __call__(self, stream: HyperResidual, batch: Batch, cache: Cache) -> None:
        stream.add(self.mixer(self.mixer_inputs(stream), batch, cache))
        stream.add(self.mlps[0](stream.read(self._connections[1], self._norms[1]), batch))

    def mixer_inputs(self, stream: HyperResidual) -> Tensor:
        return stream.read(self._connections[0], self._norms[0])


@dataclass(frozen=True)
class HyperMtpLayer:
    """An MTP layer whose state is all of the model's streams, side by side. It has the methods of `MtpLayer`.

    Each stream enters its block as `state_projection(state_norm(stream)) + token_projection(token_norm(embedding))`.
    """

    token_norm: RmsNorm
    state_norm: RmsNorm
    token_projection: Matrix
    state_projection: Matrix
    block: HyperBlock
    streams: HyperStreams
    norm: RmsNorm

    @property
    def state_count(self) -> int:
        return self.streams.spec.streams

    def start(self, kernels: Kernels, embedded: Tensor, states: Tensor) -> HyperResidual:
        token = self.token_projection.multiply(self.token_norm(embedded))
        projected = self.state_projection.multiply(self.state_norm(states.reshape(-1, embedded.shape[1])))
        streams = projected.unflatten(0, (len(token), -1)) + token[:, None]
        return HyperResidual(kernels, self.streams.spec, streams, self.streams.ending)

    def finish(self, stream: HyperResidual) -> tuple[Tensor, Tensor]:
        return stream.streams.flatten(1), stream.normed(self.norm)
