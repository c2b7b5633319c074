"""Attention residuals. Each run of layers adds its results to a sum of its own, and a sublayer reads a mix of the sums.

The first sum is the embedding. Only the last one is still being added to.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference.residuals import MixWeights
from splitfire.kernels.specs import MixSumsSpec
from splitfire.layers.block import Cache, Mixer
from splitfire.layers.builder import Builder
from splitfire.layers.experts import Experts
from splitfire.layers.mlp import GatedMlp
from splitfire.layers.norm import RmsNorm
from splitfire.sizes import cdiv
from splitfire.weights.pieces import Piece


class SumScorer:
    """The weights with which one sublayer scores the sums. Their modules are `name` followed by _norm and _proj."""

    def __init__(self, build: Builder, name: str, size: int) -> None:
        self.key_norm = build.vector(Piece(f"{name}_norm.weight", (size,)))
        self.query = build.vector(Piece(f"{name}_proj.weight", (1, size)), convert=Tensor.flatten)


@dataclass(frozen=True)
class SumStreams:
    """A `StreamKind`."""

    kernels: Kernels
    spec: MixSumsSpec
    run_length: int  # how many layers add to one sum
    ending: SumScorer | None  # for the final norm; None in a stage before the last

    @staticmethod
    def count_at(layer: int, run_length: int) -> int:
        return 1 + cdiv(layer, run_length)

    def count(self, layer: int) -> int:
        return self.count_at(layer, self.run_length)

    def start(self, embedded: Tensor) -> "SumResidual":
        return self.resume([embedded])

    def resume(self, carried: Sequence[Tensor]) -> "SumResidual":
        return SumResidual(self, carried)


class SumResidual:
    """The sums of a pass. As in `Residual`, each addition is put off so that the next kernel can make it."""

    def __init__(self, kind: SumStreams, carried: Sequence[Tensor]) -> None:
        self.copies: list[Tensor] = []
        self._kind = kind
        self._sums = carried[0].new_zeros((len(carried[0]), kind.spec.sums, kind.spec.size))
        for index, values in enumerate(carried):
            self._sums[:, index] = values
        self._count = len(carried)
        self._update: Tensor | None = None
        self._keeps_copy = False

    def read(self, scorer: SumScorer, norm: RmsNorm) -> Tensor:
        """Return a sublayer's input."""
        weights = MixWeights(scorer.key_norm.tensor, scorer.query.tensor, norm.weight.tensor)
        mixed = self._kind.kernels.mix_sums(self._sums[:, : self._count], self._update, weights, norm.eps)
        self._update = None
        if self._keeps_copy:
            self._keeps_copy = False
            self.copies.append(self._kind.kernels.join([self.settled()]))
        return mixed

    def begin_sum(self) -> None:
        """Leave the last sum as it is, and add later results to a new one."""
        self.settled()
        self._count += 1

    def add(self, update: Tensor) -> None:
        self.settled()
        self._update = update

    def normed(self, norm: RmsNorm) -> Tensor:
        assert self._kind.ending
        return self.read(self._kind.ending, norm)

    def keep_copy(self) -> None:
        """Copy the last sum as the next sublayer sees it. It is also what vLLM gives to a draft head."""
        self._keeps_copy = True

    def settled(self) -> Tensor:
        last = self._sums[:, self._count - 1]
        if self._update is not None:
            last += self._update
            self._update = None
        return last

    def carried(self) -> list[Tensor]:
        self.settled()
        return list(self._sums[:, : self._count].unbind(1))


class SumBlock:
    """A mixer and an MLP, each of which reads its own mix of the sums."""

    def __init__(
        self, build: Builder, name: str, config: ModelConfig, mixer: Mixer, mlp: GatedMlp | Experts, *, begins_sum: bool
    ) -> None:
        self.mixer = mixer
        self.mlps = [mlp]
        self._mixer_scorer = SumScorer(build, f"{name}.self_attention_res", config.hidden_size)
        self._mixer_norm = RmsNorm.of(build, f"{name}.input_layernorm", config)
        self._mlp_scorer = SumScorer(build, f"{name}.mlp_res", config.hidden_size)
        self._mlp_norm = RmsNorm.of(build, f"{name}.post_attention_layernorm", config)
        self._begins_sum = begins_sum

    def __call__(self, stream: SumResidual, batch: Batch, cache: Cache) -> None:
        result = self.mixer(stream.read(self._mixer_scorer, self._mixer_norm), batch, cache)
        if self._begins_sum:
            stream.begin_sum()
        stream.add(result)
        del result  # so that it is freed as soon as it has been added
        stream.add(self.mlps[0](stream.read(self._mlp_scorer, self._mlp_norm), batch))
