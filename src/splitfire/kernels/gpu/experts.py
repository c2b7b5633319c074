"""The Triton backends for experts and for quantized weights.

Each program finds its expert's tokens on the device, so a CUDA graph can capture the launch.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from msgspec.structs import astuple
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.backend import Precision
from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu import fp8_rows
from splitfire.kernels.gpu.launch import compiling, launch, only_compiling
from splitfire.kernels.gpu.matmul_kernel import _routed_linear
from splitfire.kernels.gpu.matmul_tiles import MatmulKind, MatmulTile, MatmulTiles, count_splits, default_matmul_tiles
from splitfire.kernels.gpu.routes import likely_share, most_blocks, needs_zeros, padded_experts, rows_per_expert
from splitfire.kernels.gpu.splits import add_splits
from splitfire.kernels.gpu.tiles import Card
from splitfire.kernels.gpu.trials import BAND, Trial
from splitfire.kernels.gpu.weight_codes import InterleavedMatrix, interleave, with_outputs_adjacent
from splitfire.kernels.quantized import Coding, QuantizedMatrix
from splitfire.kernels.reference.matmul import ExpertMatmul, Matmul, QuantizedMatmul
from splitfire.kernels.specs import MatmulSpec
from splitfire.sizes import cdiv

log = logging.getLogger(__name__)

_TRIAL_OUTPUTS = 384
_TRIAL_INPUTS = (256, 1024)  # one number for each kind of tiles
_TRIAL_EXPERTS = 4
_FP8_DEPTHS = range(32, 129)  # how many inputs may share a scale on the FP8 tensor cores
_BLOCKS_TOGETHER = 8


@dataclass(frozen=True)
class _Operands:
    x: Tensor
    weights: Tensor
    routes: Routes | None
    bias: Tensor | None
    codes: QuantizedMatrix | None = None  # whose words `weights` is
    x_scales: Tensor | None = None  # only if `x` and `weights` are FP8


class TritonMatmul(Matmul):
    """What the two backends share: choosing and trying tiles, and launching the kernel."""

    name = "triton"

    def __init__(self, precision: Precision, card: Card, tuned: dict[str, MatmulTiles]) -> None:
        super().__init__(precision)
        self.card = card
        self.tuned = tuned  # by `MatmulKind.key`

    def tiles(self, kind: MatmulKind) -> MatmulTiles:
        return self.tuned.get(kind.key) or default_matmul_tiles(kind, self.card.shared_bytes)

    def kind(self, coding: Coding | None, inputs: int) -> MatmulKind:
        return MatmulKind(coding, 8 * self.precision.activation.itemsize, inputs)

    def activate(self, specs: list[MatmulSpec]) -> None:
        """Try every tile, which the comparison at start-up is too small to reach. Defaults replace bad tuned tiles."""
        if self.precision.device.type == "cuda":
            for spec in specs:
                for inputs in _TRIAL_INPUTS:
                    self.try_tiles(replace(spec, inputs=inputs))

    def try_tiles(self, spec: MatmulSpec) -> None:
        """Do as `require_tiles` does, but if tuned tiles fail, forget them and try the default ones."""
        key = self.kind(spec.coding, spec.inputs).key
        try:
            self.require_tiles(spec)
        except Exception as error:  # the compiler may raise anything
            if not self.tuned.pop(key, None):
                raise
            advice = "so the default ones run: try `splitfire check --tune` again"
            log.warning("The tuned tiles for %s failed (%s), %s", key, first_line(error), advice)
            self.require_tiles(spec)

    def require_tiles(self, spec: MatmulSpec) -> None:
        """Raise unless each of the spec's tiles gives the right results for a narrow matrix."""
        if spec.coding and BAND % spec.coding.block[0]:
            return
        spec = replace(spec, outputs=_TRIAL_OUTPUTS, experts=min(spec.experts, _TRIAL_EXPERTS))
        trial = Trial(spec, self.precision)
        multiply = partial(self._multiply, self._trial_operands(spec, trial), self.kind(spec.coding, spec.inputs))
        if self.precision.device.type == "cuda":
            with compiling():
                multiply()
        for tile in dict.fromkeys(astuple(self.tiles(self.kind(spec.coding, spec.inputs)))):
            trial.check(multiply(tile), self.input_rounding(spec))

    def _trial_operands(self, spec: MatmulSpec, trial: Trial) -> _Operands:
        raise NotImplementedError

    def _multiply(self, operands: _Operands, kind: MatmulKind, tile: MatmulTile | None = None) -> Tensor:
        routes = operands.routes
        tiles = self.tiles(kind)
        rows = len(routes.order if routes else operands.x)
        allocate = torch.zeros if needs_zeros(routes) else torch.empty
        out = allocate((rows, operands.weights.shape[-2]), dtype=self.precision.activation, device=operands.x.device)
        if only_compiling.get():  # the warm-up's steps may not reach every tile, or any split
            parts = out.new_empty((1, 1), dtype=torch.float32)
            add_splits(parts, out)
            for each in astuple(tiles):
                _launch(operands, each, out, parts)
            return out

        if tile is None:
            tile = tiles.for_rows(rows_per_expert(routes) if routes else rows, routed=routes is not None)
            if not tile.can_split and 2 * _count_programs(operands, tile) <= self.card.processors:
                tile = tiles.some
        programs = _count_programs(operands, tile)
        splits = count_splits(tile, programs, cdiv(operands.x.shape[1], _depth(operands, tile)), self.card.processors)
        parts = allocate((splits, *out.shape) if splits > 1 else (1, 0), dtype=torch.float32, device=out.device)
        _launch(operands, tile, out, parts)
        if splits > 1:
            add_splits(parts, out)
        return out


class TritonExperts(TritonMatmul, ExpertMatmul):
    reads_on_host = False

    def linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes, bias: Tensor | None = None) -> Tensor:
        return self._multiply(_Operands(x, packed, routes, bias), self.kind(None, x.shape[1]))

    def _trial_operands(self, spec: MatmulSpec, trial: Trial) -> _Operands:
        return _Operands(trial.x, torch.stack(list(trial.parts()["weights"])), trial.routes, trial.bias)


class TritonQuantized(TritonMatmul, QuantizedMatmul):
    reads_on_host = False

    @cached_property
    def has_fp8_cores(self) -> bool:
        return self.precision.activation.itemsize == 2 and fp8_rows.has_fp8_cores(self.precision.device)

    def uses_fp8_cores(self, coding: Coding) -> bool:
        is_fp8 = coding.codes == "e4m3" and coding.fp8_inputs
        return is_fp8 and _fp8_depth(coding) in _FP8_DEPTHS and self.has_fp8_cores

    def kind(self, coding: Coding | None, inputs: int) -> MatmulKind:
        return MatmulKind(coding, 8, inputs) if coding and self.uses_fp8_cores(coding) else super().kind(coding, inputs)

    def input_rounding(self, spec: MatmulSpec) -> float:
        return fp8_rows.ROUNDING if spec.coding and self.uses_fp8_cores(spec.coding) else 0.0

    def lay_out(self, spec: MatmulSpec, parts: Mapping[str, Iterable[Tensor]]) -> QuantizedMatrix:
        matrix = super().lay_out(spec, parts)
        if matrix.coding.block[0] == 1:
            matrix = with_outputs_adjacent(matrix)
        return matrix if self.uses_fp8_cores(matrix.coding) else interleave(matrix)

    def linear(
        self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self._multiply(self._operands(x, codes, routes, bias), self.kind(codes.coding, x.shape[1]))

    def _operands(self, x: Tensor, codes: QuantizedMatrix, routes: Routes | None, bias: Tensor | None) -> _Operands:
        if not self.uses_fp8_cores(codes.coding):
            return _Operands(x, codes.words, routes, bias, codes)
        rounded, scales = fp8_rows.round_to_fp8(x)
        return _Operands(rounded, codes.words.view(torch.float8_e4m3fn), routes, bias, codes, scales)

    def _trial_operands(self, spec: MatmulSpec, trial: Trial) -> _Operands:
        codes = TritonQuantized.lay_out(self, spec, trial.parts())  # a subclass may have another layout
        return self._operands(trial.x, codes, trial.routes, trial.bias)


def _fp8_depth(coding: Coding) -> int:
    """Return the inputs of one step on the FP8 tensor cores, which all need the same scale."""
    return _FP8_DEPTHS[-1] if coding.constant_along_inputs else coding.block[1]


def _depth(operands: _Operands, tile: MatmulTile) -> int:
    return _fp8_depth(operands.codes.coding) if operands.codes and operands.x_scales is not None else tile.depth


def _scale_run(operands: _Operands, tile: MatmulTile) -> int:
    """Return for how many inputs a step loads a scale.

    Triton loads ahead only what gives each thread four bytes or more, so a few small scales are loaded repeatedly.
    """
    codes = operands.codes
    depth = _depth(operands, tile)
    if not codes:
        return depth
    itemsize = 1 if codes.coding.has_zero_points else codes.scales.itemsize
    loads = 1 if operands.x_scales is not None else cdiv(4 * 32 * tile.warps, tile.columns * itemsize)
    return min(codes.coding.block[1], depth // loads)


def _count_blocks(operands: _Operands, tile: MatmulTile, share: float = 1.0) -> int:
    return most_blocks(operands.routes, tile.rows, share) if operands.routes else cdiv(len(operands.x), tile.rows)


def _count_programs(operands: _Operands, tile: MatmulTile) -> int:
    """Return about how many programs have work to do."""
    return _count_blocks(operands, tile, likely_share(operands.routes)) * cdiv(operands.weights.shape[-2], tile.columns)


def _launch(operands: _Operands, tile: MatmulTile, out: Tensor, parts: Tensor) -> None:
    x = operands.x
    routes = operands.routes
    codes = operands.codes
    rows, outputs = out.shape
    inputs = x.shape[1]
    depth = _depth(operands, tile)
    experts = len(routes.starts) - 1 if routes else 1
    blocks = _count_blocks(operands, tile)
    together = 1 if routes else min(blocks, _BLOCKS_TOGETHER)
    scales = codes.scales if codes else None
    if scales is not None and scales.dtype == torch.float8_e4m3fn:
        scales = scales.view(torch.int8)
    launch(_routed_linear, together * cdiv(outputs, tile.columns), cdiv(blocks, together), len(parts))(
        x=x,
        x_scales=operands.x_scales,
        weights=operands.weights,
        scales=scales,
        zero_points=codes.zero_points if codes else None,
        factors=codes.factors if codes else None,
        bias=operands.bias,
        order=routes.order if routes else None,
        starts=routes.starts if routes else None,
        out=out,
        parts=parts if tile.can_split else None,
        x_stride=x.stride(0),
        outputs=outputs,
        inputs=inputs,
        rows=rows,
        choices_per_row=rows // len(x),
        experts=experts,
        together=together,
        CODES=codes.coding.codes if codes and operands.x_scales is None else None,
        INTERLEAVED=isinstance(codes, InterleavedMatrix),
        BAND=codes.coding.block[0] if codes else 1,
        GROUP=codes.coding.block[1] if codes else depth,
        RUN=_scale_run(operands, tile),
        TRANSPOSED=bool(codes and codes.coding.block[0] == 1 and codes.scales.stride(-2) == 1),
        SCALES_SUMS=bool(codes and codes.coding.constant_along_inputs),
        MULTIPLE=math.gcd(inputs, depth),
        EXPERTS=padded_experts(experts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
