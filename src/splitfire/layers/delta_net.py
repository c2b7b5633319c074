"""The gated delta net: a recurrent layer that keeps a matrix for each head, in place of every token's KV."""

from torch import Tensor

from splitfire.kernels.batch import Batch
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import DeltaWeights, StateCache
from splitfire.kv.spec import StatePart
from splitfire.layers.builder import Builder
from splitfire.layers.delta_projections import KimiProjections, QwenProjections
from splitfire.layers.linear import RowParallelLinear
from splitfire.weights.pieces import Piece


class DeltaNet:
    """Each rank computes a share of the key heads, with the value heads that belong to them."""

    def __init__(
        self,
        build: Builder,
        name: str,
        hidden: int,
        *,
        heads: tuple[int, int],  # key heads and value heads
        sizes: tuple[int, int],  # of a key head and of a value head
        conv_width: int,
        eps: float,
        by_head: bool = False,  # whether the checkpoint joins its projections, and orders their outputs by key head
        kimi: bool = False,  # whether the layer is Kimi delta attention, which the next two are for
        decay_bound: float = 0.0,  # as in `DeltaSpec`
        full_rank_gate: bool = False,  # whether one matrix makes the output's gates, and not two narrow ones
    ) -> None:
        key_heads, value_heads = heads
        key_size, value_size = sizes
        group = value_heads // key_heads
        local = build.mesh.share(key_heads, "linear attention key heads")
        shape = len(local), len(local) * group, key_size, value_size, conv_width
        self.spec = build.needs(DeltaSpec(*shape, channel_decays=kimi, sigmoid_gate=kimi, decay_bound=decay_bound))
        projections: KimiProjections | QwenProjections
        if kimi:
            projections = KimiProjections(build, name, hidden, self.spec, key_heads, local, full_rank_gate)
        else:
            projections = QwenProjections(build, name, hidden, self.spec, key_heads, local, by_head)
        self._project = projections
        tensors = projections.tensors
        channel_sizes = [key_size, key_size, group * value_size]

        def by_key_head(weights: Tensor) -> Tensor:
            """Turn [channels, 1, conv_width] weights into [key_heads, conv_width, channels of a key head]."""
            parts = weights[:, 0].split([len(local) * size for size in channel_sizes])
            ordered = weights.new_empty((len(local), conv_width, sum(channel_sizes)))
            for part, columns in zip(parts, ordered.split(channel_sizes, dim=2), strict=True):
                columns.copy_(part.unflatten(0, (len(local), -1)).mT)
            return ordered

        self._convolution = build.vector(*tensors.convolution, exact=True, convert=by_key_head)
        self._log_decays = build.vector(tensors.log_decays, exact=True, convert=Tensor.flatten)
        self._step_biases = build.vector(tensors.step_biases, exact=True)
        self._norm = build.vector(Piece(f"{tensors.norm}.weight", (value_size,)), exact=True)
        local_values = range(local.start * group * value_size, local.stop * group * value_size)
        self._out = RowParallelLinear(build, tensors.out, hidden, value_heads * value_size, local_values, False)
        self._kernels = build.kernels
        self._eps = eps
        precision = build.kernels.precision
        self.kv_part = StatePart(
            layers=1,
            heads=key_heads,
            local_heads=local,
            state=self.spec.state_planes(precision),
            recent=self.spec.recent_planes(precision, build.kernels.page_size),
        )
        self.peak_activations = projections.outputs + len(local_values)  # activations alive at once, per token

    def __call__(self, x: Tensor, batch: Batch, cache: StateCache) -> Tensor:
        weights = DeltaWeights(
            self._convolution.tensor, self._log_decays.tensor, self._step_biases.tensor, self._norm.tensor, self._eps
        )
        return self._out(self._kernels.delta_rule(self.spec, self._project(x), weights, batch, cache))
