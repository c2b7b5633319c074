"""The gated delta rule in Triton: two launches for a step's decoding rows, and two for its prompts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.kernels.batch import DECODE_WIDTH, Batch
from splitfire.kernels.gpu.delta_chunks import solve_chunks
from splitfire.kernels.gpu.delta_scan import scan_states
from splitfire.kernels.gpu.delta_work import DeltaWork, plan_chunks
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.gpu.shapes import DeltaWorkspace, GpuShapes, delta_cuts
from splitfire.kernels.gpu.tiles import padded_width
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import DeltaInputs, DeltaWeights, StateCache


@dataclass(frozen=True)
class DeltaPlan:
    work: list[DeltaWork]
    out: Tensor | None  # in a padded batch every layer writes here, so that the padding's zeros are written once


class TritonDeltaRule(DeltaWorkspace):
    name = "triton"
    reads_on_host = False

    def prepare(self, spec: DeltaSpec, batch: Batch) -> DeltaPlan:
        work = [plan_chunks(cut, batch) for cut in delta_cuts(batch.shape, batch.widths)]
        out_shape = batch.shape.tokens, spec.value_heads * spec.value_size
        dtype = self.precision.activation
        return DeltaPlan(work, batch.slots.new_zeros(out_shape, dtype=dtype) if batch.is_padded else None)

    def __call__(
        self, spec: DeltaSpec, inputs: DeltaInputs, weights: DeltaWeights, batch: Batch, cache: StateCache
    ) -> Tensor:
        plan: DeltaPlan = batch.plans[spec]
        out_shape = batch.shape.tokens, spec.value_heads * spec.value_size
        out = inputs.values.new_empty(out_shape) if plan.out is None else plan.out
        scratch = tuple(out.new_empty(size, dtype=dtype) for size, dtype in self.scratch_sizes(spec, batch.shape))
        projections = _strided(inputs.queries), _strided(inputs.keys), _strided(inputs.values)
        planes = tuple((plane.elements, plane.places) for plane in (*cache.state, *cache.recent))
        _, history, recent_inputs, recent_keys, _, recent_decays = planes
        elements = cache.state.matrix.elements
        tables = (
            cache.directory, cache.recent_table,
            cache.directory.stride(0), elements.stride(0) * elements.itemsize, cache.recent_table.stride(0),
        )  # fmt: skip
        sizes = (
            spec.group, spec.key_size, spec.value_size, padded_width(spec.key_size), padded_width(spec.value_size),
            spec.conv_width, GpuShapes.page_size, spec.channel_decays,
        )  # fmt: skip
        # Three TF32 products are nearly as exact as float32, and unlike it they run on tensor cores.
        precision = "tf32x3" if out.dtype == torch.float32 else "ieee"
        for work in plan.work:
            chunk = work.cut.chunk_tokens
            solving, scanning = _options(spec, chunk, out.dtype)
            launch(solve_chunks, spec.value_heads, work.cut.max_chunks)(
                work.chunks, scratch, (*projections, _strided(inputs.rates), _strided(inputs.steps)),
                (weights.convolution, weights.log_decays, weights.step_biases),
                (history, recent_inputs, recent_keys, recent_decays), *tables, *sizes, chunk, precision,
                spec.decay_bound, **solving,
            )  # fmt: skip
            launch(scan_states, spec.value_heads, work.cut.max_rows)(
                work.rows, scratch, (*projections, _strided(inputs.gates)), out, weights.norm, weights.eps,
                planes, *tables, *sizes, chunk, precision, spec.sigmoid_gate, **scanning,
            )  # fmt: skip
        return out


def _options(spec: DeltaSpec, chunk_tokens: int, dtype: torch.dtype) -> tuple[dict[str, int], dict[str, int]]:
    """Return the settings of the two launches. Any settings give the same result, apart from rounding."""
    scan_warps = 8 if spec.value_size > 64 else 4  # four warps multiply 64 rows
    if chunk_tokens > DECODE_WIDTH:
        stages = 2 if dtype.itemsize == 2 else 1
        return {"RUN": 8, "PART": 32, "num_warps": 4}, {"num_warps": scan_warps, "num_stages": stages}
    # The limit on registers spills a few, but lets two programs share a processor, so one reads while the other works.
    registers = 128 if dtype.itemsize == 2 else 255
    return {"RUN": 4, "PART": 64, "num_warps": 2}, {"num_warps": scan_warps, "num_stages": 1, "maxnreg": registers}


def _strided(view: Tensor) -> tuple[Tensor, int, int]:
    return view, view.stride(0), view.stride(1)
