"""The backend that gives quantized matrices to `humming-kernels`, and those that it cannot take to the next backend."""

import importlib
import logging
from collections.abc import Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from splitfire.kernels.backend import UnavailableError
from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.experts import TritonQuantized
from splitfire.kernels.gpu.humming_matrix import HummingMatrix, HummingPlan, multiply, transform
from splitfire.kernels.gpu.routes import rows_per_expert
from splitfire.kernels.gpu.torch_matmuls import ScaledQuantized
from splitfire.kernels.gpu.trials import Trial, Trials
from splitfire.kernels.quantized import Coding, QuantizedMatrix
from splitfire.kernels.reference.matmul import QuantizedMatmul
from splitfire.kernels.specs import MatmulSpec

log = logging.getLogger(__name__)

# The library fills the GPU from a narrower matrix only by adding results atomically, which Triton's kernel avoids.
_LEAST_OUTPUTS = 12288
_LEAST_EXPERT_OUTPUTS = 2048
_OUTPUT_MULTIPLE = 128  # other sizes need padded scales, which the memory plan does not have
_INPUT_MULTIPLE = 64


class HummingQuantized(ScaledQuantized):
    name = "humming"

    def runs(self, spec: MatmulSpec) -> bool:
        coding = spec.coding
        if not coding or not _has_coding(coding):
            return False
        is_aligned = spec.outputs % _OUTPUT_MULTIPLE == 0 and spec.inputs % max(_INPUT_MULTIPLE, coding.block[1]) == 0
        return is_aligned and spec.outputs >= (_LEAST_EXPERT_OUTPUTS if spec.experts else _LEAST_OUTPUTS)

    def activate(self, specs: list[MatmulSpec]) -> None:
        if self.precision.activation != torch.bfloat16 or not any(_has_coding(spec.coding) for spec in specs):
            raise UnavailableError("it is used only with BF16, and not for FP8 weights with a scale for each channel")
        self._load_library()
        TritonQuantized.activate(self, specs)
        for spec in filter(self.runs, specs):
            self._trials.require(spec)

    def lay_out(self, spec: MatmulSpec, parts: Mapping[str, Iterable[Tensor]]) -> QuantizedMatrix:
        if self.runs(spec) and self._trials.passes(spec):
            return transform(QuantizedMatmul.lay_out(self, spec, parts), self._plans[spec])
        return super().lay_out(spec, parts)

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if not isinstance(codes, HummingMatrix):
            return super().linear(x, codes, routes, bias)
        rows = rows_per_expert(routes) * len(codes.words) if routes else len(x)
        return multiply(x, codes, routes, bias, codes.plan.kernel_for(rows))

    def _load_library(self) -> None:
        if self.precision.device.type != "cuda":
            raise UnavailableError("it needs a GPU")
        try:
            importlib.import_module("humming")
        except ModuleNotFoundError as error:
            raise UnavailableError(f"{error.name} is not installed: pip install 'splitfire[humming]'") from None

    @cached_property
    def _plans(self) -> dict[MatmulSpec, HummingPlan]:
        return {}

    @cached_property
    def _trials(self) -> Trials:
        return Trials("humming-kernels", self._try)

    def _try(self, spec: MatmulSpec) -> None:
        """Compile and run every kernel of the spec's plan, so that none is compiled or loaded during a step."""
        assert spec.coding
        plan = HummingPlan(spec, self.precision.device, rounds_inputs=self.uses_fp8_cores(spec.coding))
        log.info("Preparing %d humming kernels for %d x %d weights", len(plan.row_limits), spec.outputs, spec.inputs)
        trial = Trial(spec, self.precision)
        matrix = transform(QuantizedMatmul.lay_out(self, spec, trial.parts()), plan)
        for kernel in range(len(plan.row_limits)):
            trial.check(multiply(trial.x, matrix, trial.routes, trial.bias, kernel), self.input_rounding(spec))
        self._plans[spec] = plan


def _has_coding(coding: Coding | None) -> bool:
    """Tell whether the library holds the scales exactly: it has float32 only for blocks of many outputs."""
    if not coding:
        return False
    if coding.codes == "e4m3":
        return coding.scales == "float32" and coding.block == (128, 128) and not coding.constant_along_inputs
    return coding.scales != "float32" and coding.block[0] == 1 and coding.block[1] >= 16
