"""A multi-token prediction (MTP) layer, which some checkpoints have beside their model, for drafting."""

from dataclasses import dataclass

from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.layers.block import PreNormBlock, Residual
from splitfire.layers.norm import RmsNorm
from splitfire.weights.formats import Matrix


@dataclass(frozen=True)
class MtpLayer:
    """Turns the model's final state at one position, and the next token, into a final state for the next position.

    It computes `norm(block(projection([token_norm(embedding), state_norm(state)])))`.
    """

    token_norm: RmsNorm
    state_norm: RmsNorm
    projection: Matrix
    block: PreNormBlock
    norm: RmsNorm
    state_count = 0  # how many of the model's streams it reads; with 0 it reads the final state

    def start(self, kernels: Kernels, embedded: Tensor, states: Tensor) -> Residual:
        """Return the stream that enters the block."""
        pair = [self.token_norm(embedded), self.state_norm(states)]
        return Residual(kernels, self.projection.multiply(kernels.join(pair)))

    def finish(self, stream: Residual) -> tuple[Tensor, Tensor]:
        """Return the states for the next draft, and those that the logits come from."""
        states = stream.normed(self.norm)
        return states, states
