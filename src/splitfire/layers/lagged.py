"""DeepSeek-V4.1's hyper-connections, in which a sublayer reads the streams through the gates of the one before it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.specs import HyperSpec
from splitfire.layers.hyper import HyperConnection, HyperResidual
from splitfire.layers.norm import RmsNorm


class LaggedResidual(HyperResidual):
    """`first_input` is what the first sublayer reads, since the gates before it are not at hand."""

    def __init__(self, kernels: Kernels, spec: HyperSpec, streams: Tensor, first_input: Tensor | None) -> None:
        super().__init__(kernels, spec, streams, ending=None)
        self._first_input: Tensor | None = streams[:, 0] if first_input is None else first_input

    def read(self, connection: HyperConnection, norm: RmsNorm) -> Tensor:
        normed = self.normed(norm)
        self._first_input = None
        self._gates = connection.gates(self.streams)
        return normed

    def normed(self, norm: RmsNorm) -> Tensor:
        return norm(self._next_input())

    def carried(self) -> list[Tensor]:
        return [*super().carried(), self._next_input()]

    def _next_input(self) -> Tensor:
        if self._first_input is not None:
            return self._first_input
        return self._backend.read(self._spec, self.streams, self._gates)


@dataclass(frozen=True)
class LaggedStreams:
    """A `StreamKind`. A pipeline stage passes on the streams, and then the next sublayer's input."""

    kernels: Kernels
    spec: HyperSpec

    def count(self, layer: int) -> int:
        return self.spec.streams + 1

    def start(self, embedded: Tensor) -> LaggedResidual:
        return LaggedResidual(self.kernels, self.spec, torch.stack([embedded] * self.spec.streams, dim=1), None)

    def resume(self, carried: Sequence[Tensor]) -> LaggedResidual:
        return LaggedResidual(self.kernels, self.spec, torch.stack(list(carried[:-1]), dim=1), carried[-1])
