"""Tries a matmul on made-up weights of any size, before real weights are given to it.

The comparison at start-up uses small matrices, but a library picks its kernels by shape, and may refuse a real one.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.backend import Precision
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routes, Routing
from splitfire.kernels.gpu.launch import only_compiling
from splitfire.kernels.probe_inputs import ProbeInputs, Workload
from splitfire.kernels.probe_matmuls import random_planes
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.reference.matmul import decode
from splitfire.kernels.reference.routing import Router
from splitfire.kernels.specs import MatmulSpec
from splitfire.kernels.verify import DisagreementError
from splitfire.sizes import cdiv

log = logging.getLogger(__name__)

BAND = 128  # a trial needs the outputs that share a scale to divide this
_PERIOD = 7 * BAND
_TOKENS = 203


class Trial:
    """Made-up inputs for a matmul, and its expected results.

    The matrix repeats a few distinct outputs, and each expert starts elsewhere among them. The reference therefore
    has to decode only those few.
    """

    def __init__(self, spec: MatmulSpec, precision: Precision) -> None:
        inputs = ProbeInputs(Kernels(precision.device, precision.weight), Workload(()), precision.device, timed=False)
        self._spec = spec
        self.x = inputs.normal(_TOKENS, spec.inputs, dtype=precision.activation)
        self.bias = inputs.normal(spec.experts, spec.outputs, dtype=precision.activation) if spec.biased else None
        if spec.coding:
            self._planes = random_planes(replace(spec, outputs=_PERIOD, experts=0), precision.weight, inputs)
            weights = decode(QuantizedMatrix(spec.coding, _PERIOD, **self._planes), torch.float32)
        else:
            weights = inputs.normal(_PERIOD, spec.inputs, scale=spec.inputs**-0.5, dtype=precision.weight)
            self._planes = {"weights": weights}
        products = self.x.float() @ weights.float().T
        outputs = torch.arange(spec.outputs, device=precision.device)
        self.routes: Routes | None = None
        self._expected = products[:, outputs % _PERIOD]
        if spec.experts:
            logits = inputs.uniform(_TOKENS, spec.experts)
            logits[:, 0] -= 1  # an idle expert, if there are more than two
            routing = Routing(min(2, spec.experts))
            self.routes = Router(precision).route(logits, routing)
            experts = logits.topk(routing.top_k).indices.reshape(-1, 1)
            each = products.repeat_interleave(routing.top_k, dim=0)
            self._expected = each.gather(1, (outputs + BAND * experts) % _PERIOD)
            if self.bias is not None:
                self._expected += self.bias[experts[:, 0]]

    def parts(self) -> dict[str, Iterator[Tensor]]:
        """Return the matrix, as `lay_out` takes it. Plain weights have the name "weights"."""
        return {name: self._repeat(plane) for name, plane in self._planes.items()}

    def check(self, results: Tensor, input_rounding: float) -> None:
        errors = (results - self._expected).abs().amax(dim=1) / self._expected.abs().amax(dim=1)
        error = float(errors.max())
        if not error <= max(1e-4, 4 * torch.finfo(results.dtype).eps) + input_rounding:
            raise DisagreementError(f"it differs from the reference by {error:.2g}")

    def _repeat(self, plane: Tensor) -> Iterator[Tensor]:
        band = _PERIOD // len(plane)
        rows = torch.arange(cdiv(self._spec.outputs, band), device=plane.device)
        for expert in range(self._spec.experts or 1):
            yield plane.view(torch.uint8)[(rows + expert * BAND // band) % len(plane)].view(plane.dtype)


class Trials:
    """Runs `attempt`, which raises if the library fails, once for each spec."""

    def __init__(self, library: str, attempt: Callable[[MatmulSpec], None]) -> None:
        self._library = library
        self._attempt = attempt
        self._passed: dict[MatmulSpec, bool] = {}

    def require(self, spec: MatmulSpec) -> None:
        """Raise the library's error if the spec fails."""
        if not self._passed.get(spec):
            self._passed[spec] = False
            self._attempt(spec)
            self._passed[spec] = True

    def passes(self, spec: MatmulSpec) -> bool:
        if spec not in self._passed and not only_compiling.get():
            try:
                self.require(spec)
            except Exception as error:  # a library may raise anything
                shape = f"{spec.outputs} x {spec.inputs}"
                log.warning(
                    "%s failed for %s weights, so Triton runs them: %s", self._library, shape, first_line(error)
                )
        return self._passed.get(spec, False)
