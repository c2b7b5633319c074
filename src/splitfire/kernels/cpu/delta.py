"""The CPU backend for the gated delta rule. Its arguments are the fields of the `Delta` struct in csrc/delta.h."""

from torch import Tensor

from splitfire.kernels.backend import UnavailableError
from splitfire.kernels.batch import Batch, BatchShape
from splitfire.kernels.cpu.backends import Native
from splitfire.kernels.cpu.library import Argument, Op
from splitfire.kernels.reference.delta import STRONGEST_DECAY, DeltaRule
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import DeltaInputs, DeltaWeights, StateCache

_MAX_STATE_FLOATS = 1 << 18  # of one key head's states, which a thread keeps on its stack


class NativeDeltaRule(Native, DeltaRule):
    def activate(self, specs: list[DeltaSpec]) -> None:
        if any(spec.group * spec.key_size * spec.value_size > _MAX_STATE_FLOATS for spec in specs):
            raise UnavailableError("the states of a key head are too large")

    def workspace_bytes(self, spec: DeltaSpec, shape: BatchShape) -> int:
        return 0

    def prepare(self, spec: DeltaSpec, batch: Batch) -> None:
        """Plan nothing, because the instruction reads the rows as it runs."""

    def __call__(
        self, spec: DeltaSpec, inputs: DeltaInputs, weights: DeltaWeights, batch: Batch, cache: StateCache
    ) -> Tensor:
        out = self._empty(len(inputs.values), spec.value_heads * spec.value_size)
        pool = cache.state.matrix.elements  # every plane is in float32
        fields: list[Argument] = [pool, pool.stride(0), cache.recent.keys.rows]
        for plane in (*cache.state, *cache.recent):
            fields += [plane.places, plane.width]
        fields += [cache.directory, cache.recent_table, cache.directory.stride(0), cache.recent_table.stride(0)]
        for part in (inputs.queries, inputs.keys, inputs.values, inputs.gates, inputs.rates, inputs.steps):
            fields += [part, part.stride(0), part.stride(1)]
        fields += [weights.convolution, weights.log_decays, weights.step_biases, weights.norm]
        fields += [batch.positions, batch.row_starts, batch.row_slots, batch.folds, out]
        sizes = spec.key_heads, spec.group, spec.key_size, spec.value_size, spec.conv_width
        variant = STRONGEST_DECAY, float(spec.decay_bound), int(spec.channel_decays), int(spec.sigmoid_gate)
        self._emit(Op.DELTA, *fields, batch.shape.rows, len(out), *sizes, float(weights.eps), *variant)
        return out
