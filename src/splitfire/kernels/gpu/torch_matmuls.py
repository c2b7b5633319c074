"""The backends that give large steps to torch's grouped and scaled matmuls, and all other work to the Triton kernel.

Both take the weights as the Triton kernel does. These calls use torch's first interface to scaled matmuls, which
infers the kind of scaling from the scales' shapes and strides.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from splitfire.kernels.backend import UnavailableError
from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.experts import TritonExperts, TritonQuantized
from splitfire.kernels.gpu.fp8_rows import round_to_fp8
from splitfire.kernels.gpu.launch import only_compiling
from splitfire.kernels.gpu.routes import rows_per_expert
from splitfire.kernels.gpu.shapes import SCRATCH_BYTES
from splitfire.kernels.gpu.trials import BAND, Trial, Trials
from splitfire.kernels.quantized import Coding, QuantizedMatrix
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv

_LEAST_ROWS = 129  # with fewer, reading the weights takes the time, and the Triton kernel splits that work better
_LEAST_EXPERT_ROWS = 256  # with fewer, a faster matmul does not pay for sorting the rows and putting them back
_LEAST_EXPERT_SIDE = 1024  # a chunk of smaller experts takes the GPU less time than the host takes to launch it
_MOST_GROUPS = 1023
_ALIGNMENT = 16
_BLOCK = 128, 128
_ALIGNED_BLOCKS = 4  # cuBLAS wants each row of block scales to be a multiple of 16 bytes


@dataclass(frozen=True, slots=True)
class ScaledMatrix(QuantizedMatrix):
    """A matrix that torch has multiplied correctly in a trial."""


class GroupedExperts(TritonExperts):
    name = "grouped_mm"

    def runs(self, spec: MatmulSpec) -> bool:
        return _suits_groups(spec)

    def activate(self, specs: list[MatmulSpec]) -> None:
        # Elsewhere torch multiplies group by group, after reading the offsets on the host.
        if self.precision.activation != torch.bfloat16 or _capability(self.precision.device) not in ((9, 0), (10, 0)):
            raise UnavailableError("torch's grouped matmul needs BF16, and a Hopper or Blackwell GPU")
        super().activate(specs)
        for spec in filter(self.runs, specs):
            self._trials.require(spec)

    def pack(self, shape: tuple[int, ...], dtype: torch.dtype, parts: Iterable[Tensor]) -> Tensor:
        spec = MatmulSpec("experts", shape[1], shape[2], shape[0])
        if self.runs(spec) and self._trials.passes(spec):
            self._tried_shapes.add(shape)
        return super().pack(shape, dtype, parts)

    def linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes, bias: Tensor | None = None) -> Tensor:
        if packed.shape in self._tried_shapes and bias is None and _has_large_groups(routes):
            return _grouped(x, packed, routes)
        return super().linear(x, packed, outputs, routes, bias)

    @cached_property
    def _tried_shapes(self) -> set[tuple[int, ...]]:
        return set()

    @cached_property
    def _trials(self) -> Trials:
        return Trials("torch's grouped matmul", self._try)

    def _try(self, spec: MatmulSpec) -> None:
        trial = Trial(spec, self.precision)
        assert trial.routes
        shape = spec.experts, spec.outputs, spec.inputs
        packed = super().pack(shape, self.precision.weight, trial.parts()["weights"])
        trial.check(_grouped(trial.x, packed, trial.routes), 0.0)


class ScaledQuantized(TritonQuantized):
    name = "scaled_mm"

    def runs(self, spec: MatmulSpec) -> bool:
        return self._suits_torch(spec)

    def activate(self, specs: list[MatmulSpec]) -> None:
        if not any(spec.coding and self._scales_suit_torch(spec.coding, routed=spec.experts > 0) for spec in specs):
            raise UnavailableError("torch has no scaled matmul for these weights on this GPU")
        super().activate(specs)
        for spec in filter(self._suits_torch, specs):
            self._torch_trials.require(spec)

    def lay_out(self, spec: MatmulSpec, parts: Mapping[str, Iterable[Tensor]]) -> QuantizedMatrix:
        passes = self._suits_torch(spec) and self._torch_trials.passes(spec)
        matrix = super().lay_out(spec, parts)
        return ScaledMatrix(matrix.coding, matrix.outputs, matrix.words, matrix.scales) if passes else matrix

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if isinstance(codes, ScaledMatrix):
            if not routes and len(x) >= _LEAST_ROWS and not only_compiling.get():
                out = _scaled(x, codes)
                return out if bias is None else out.add_(bias)
            if routes and bias is None and _has_large_groups(routes):
                return _scaled_grouped(x, codes, routes)
        return super().linear(x, codes, routes, bias)

    def _scales_suit_torch(self, coding: Coding, *, routed: bool) -> bool:
        is_plain = coding.scales == "float32" and not coding.has_factors and BAND % coding.block[0] == 0
        if self.precision.activation != torch.bfloat16 or not is_plain or not self.uses_fp8_cores(coding):
            return False
        capability = _capability(self.precision.device)
        if coding.constant_along_inputs:
            return capability == (9, 0) if routed else capability >= (8, 9)
        has_blocks = capability == (9, 0) and _cuda_version() >= (12, 9)
        return has_blocks and coding.block == _BLOCK and not routed

    def _suits_torch(self, spec: MatmulSpec) -> bool:
        coding = spec.coding
        if not coding or not self._scales_suit_torch(coding, routed=spec.experts > 0):
            return False
        if spec.experts:
            return _suits_groups(spec)
        input_multiple = _ALIGNMENT if coding.constant_along_inputs else _ALIGNED_BLOCKS * _BLOCK[1]
        return spec.inputs % input_multiple == 0 and spec.outputs % _ALIGNMENT == 0

    @cached_property
    def _torch_trials(self) -> Trials:
        return Trials("torch's scaled matmul", self._try_torch)

    def _try_torch(self, spec: MatmulSpec) -> None:
        trial = Trial(spec, self.precision)
        codes = super().lay_out(spec, trial.parts())
        results = _scaled_grouped(trial.x, codes, trial.routes) if trial.routes else _scaled(trial.x, codes)
        trial.check(results, self.input_rounding(spec))


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0").split(".")))


def _suits_groups(spec: MatmulSpec) -> bool:
    is_aligned = spec.inputs % _ALIGNMENT == 0 and spec.outputs % _ALIGNMENT == 0
    is_large = min(spec.inputs, spec.outputs) >= _LEAST_EXPERT_SIDE
    return is_aligned and is_large and spec.experts <= _MOST_GROUPS and not spec.biased


def _has_large_groups(routes: Routes) -> bool:
    """Partial routes never do, because the host does not know how many of their choices are real."""
    return not routes.partial and rows_per_expert(routes) >= _LEAST_EXPERT_ROWS and not only_compiling.get()


def _output_scales(codes: QuantizedMatrix) -> Tensor:
    """Return the one scale of each output, or of each expert's output."""
    scales = codes.scales[..., 0]
    band = codes.coding.block[0]
    if band > 1:
        scales = scales[..., None].expand(*scales.shape, band).flatten(-2)[..., : codes.outputs]
    return scales.contiguous()


def _scaled(x: Tensor, codes: QuantizedMatrix) -> Tensor:
    weights = codes.words.view(torch.float8_e4m3fn).T
    if codes.coding.constant_along_inputs:
        rounded, x_scales = round_to_fp8(x)
        scales = _output_scales(codes)[None]
    else:
        rounded, x_scales = round_to_fp8(x, codes.scales.shape[1], transposed=True)
        scales = codes.scales.T
    return torch._scaled_mm(rounded, weights, x_scales, scales, out_dtype=x.dtype)[: len(x)]


def _grouped(x: Tensor, packed: Tensor, routes: Routes) -> Tensor:
    def multiply(rows: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x.index_select(0, rows), packed.mT, ends)

    return _in_sorted_chunks(x, packed.shape[1], routes, multiply)


def _scaled_grouped(x: Tensor, codes: QuantizedMatrix, routes: Routes) -> Tensor:
    weights = codes.words.view(torch.float8_e4m3fn).mT
    scales = _output_scales(codes)
    rounded, x_scales = round_to_fp8(x)

    def multiply(rows: Tensor, ends: Tensor) -> Tensor:
        chunk = rounded.view(torch.uint8).index_select(0, rows).view(rounded.dtype)
        return torch._scaled_grouped_mm(chunk, weights, x_scales[rows, 0], scales, ends, out_dtype=x.dtype)

    return _in_sorted_chunks(x, codes.outputs, routes, multiply)


def _in_sorted_chunks(x: Tensor, outputs: int, routes: Routes, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Multiply the choices in the order of their experts, as many at a time as fit the scratch memory.

    `multiply` gets each choice's row of `x`, and where each expert's choices end in the chunk.
    """
    order = routes.order.long()
    out = x.new_empty((len(order), outputs))
    fitting = max(1, SCRATCH_BYTES // (x.itemsize * (x.shape[1] + outputs)))
    size = cdiv(len(order), cdiv(len(order), fitting))
    for first in range(0, len(order), size):
        choices = order[first : first + size]
        ends = (routes.starts[1:] - first).clamp_(0, len(choices))
        out.index_copy_(0, choices, multiply(choices // (len(order) // len(x)), ends))
    return out
