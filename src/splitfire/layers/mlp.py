"""The gated feed-forward layer."""

from torch import Tensor

from splitfire.kernels.batch import SILU, Activation, Batch
from splitfire.kernels.specs import ActivationSpec
from splitfire.layers.builder import Builder
from splitfire.layers.linear import ColumnParallelLinear, RowParallelLinear

# The names of the gate, up and down projections.
USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = ("w1", "w3", "w2")


class GatedMlp:
    """Computes `down(silu(gate(x)) * up(x))`, or the like. Each rank holds a share of the inner units."""

    def __init__(
        self,
        build: Builder,
        name: str,
        hidden: int,
        inner: int,
        bias: bool = False,
        activation: Activation = SILU,
        *,
        numbered: bool = False,
    ) -> None:
        units = build.mesh.share(inner, "feed-forward units")
        self._kernels = build.kernels
        gate, up, down = (f"{name}.{which}" for which in (NUMBERED_NAMES if numbered else USUAL_NAMES))
        projections = {gate: (inner, units), up: (inner, units)}
        self._gate_up = ColumnParallelLinear(build, projections, hidden, bias)
        self._down = RowParallelLinear(build, down, hidden, inner, units, bias)
        build.needs(ActivationSpec(len(units), activation))
        self._activation = activation
        self.peak_activations = 3 * len(units)  # activations alive at once, per token

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._kernels.silu_mul(self._gate_up(x), self._activation))

    def partial_sum(self, x: Tensor) -> Tensor:
        """Return this rank's contribution to the result, for a caller that adds to it before the all-reduce."""
        return self._down.partial_sum(self._kernels.silu_mul(self._gate_up(x), self._activation))
