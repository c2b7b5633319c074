"""Translates quantized matrices, routes and calls into the terms of the `humming-kernels` library."""

import bisect
import json
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Routes
from splitfire.kernels.gpu.fp8_rows import round_to_fp8
from splitfire.kernels.gpu.launch import launch, only_compiling
from splitfire.kernels.gpu.matmul_kernel import find_block
from splitfire.kernels.gpu.routes import most_blocks, needs_zeros, padded_experts
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.kernels.specs import MatmulSpec

_CODES = {"int4": "uint4", "int8": "uint8", "e2m1": "float4e2m1", "e4m3": "float8e4m3"}
_SCALES = {"model": "bfloat16", "float32": "float32", "e4m3": "float8e4m3", "e8m0": "float8e8m0"}
# The row counts that get their own settings. The library's own table has so many that it takes seconds to make.
_ROW_COUNTS = sorted({size << power for size in (8, 12) for power in range(14)})
_ANY_ROWS = 1 << 30
_MOST_BLOCK_ROWS = 256
_TRANSFORMED_BYTES = 256 << 20  # of experts at a time; each call waits for the device


class HummingPlan:
    """The library's settings for one shape of matrix: one kernel's for each range of row counts."""

    def __init__(self, spec: MatmulSpec, device: torch.device, *, rounds_inputs: bool) -> None:
        from humming.config import LayerConfig
        from humming.transform import transform_humming_bias
        from humming.tune import get_heuristics_config

        coding = spec.coding
        assert coding
        self.spec = spec
        self.input_groups = spec.inputs // coding.block[1] if rounds_inputs else 0
        self.settings = {
            "shape_n": spec.outputs,
            "shape_k": spec.inputs,
            "a_dtype": "float8e4m3" if rounds_inputs else "bfloat16",
            "b_dtype": _CODES[coding.codes],
            "c_dtype": "bfloat16",
            "bs_dtype": _SCALES[coding.scales],
            "input_scale_group_size": coding.block[1] if rounds_inputs else 0,
            "weight_scale_group_size": coding.block[1],
            "weight_scale_group_size_n": coding.block[0] if coding.block[0] > 1 else 0,
            "weight_scale_2_type": "channel" if coding.has_factors else "none",
            "has_zero_point": coding.has_zero_points,
        }
        layer = LayerConfig(**self.settings, num_experts=spec.experts, has_bias=spec.biased)
        gemm_type = "indexed" if spec.experts else "dense"
        self.layer: str = layer.to_str()
        self.compute = json.dumps({"gemm_type": gemm_type})
        ranges: list[list[Any]] = []  # more rows than the first, at most the second, and the kernel's settings
        for rows in _ROW_COUNTS:
            tuning = get_heuristics_config(layer, rows, gemm_type=gemm_type, device=device)
            if tuning.get("use_stream_k", True):  # that adds BF16 results atomically, so they would vary between runs
                tuning = get_heuristics_config(
                    layer, rows, use_batch_invariant=True, gemm_type=gemm_type, device=device
                )
            if ranges and ranges[-1][2] == tuning:
                ranges[-1][1] = rows
            else:
                ranges.append([ranges[-1][1] if ranges else 0, rows, tuning])
        ranges[-1][1] = _ANY_ROWS
        self.tuning = json.dumps(ranges)
        self.row_limits: list[int] = [limit for _, limit, _ in ranges]
        self.block_rows: list[int] = [tuning["block_shape"][0] for _, _, tuning in ranges]
        self.bias_order = transform_humming_bias(torch.arange(spec.outputs, device=device)) if spec.biased else None

    def kernel_for(self, rows: float) -> int:
        return bisect.bisect_left(self.row_limits, rows)


@dataclass(frozen=True, slots=True, kw_only=True)
class HummingMatrix(QuantizedMatrix):
    """A matrix whose tensors have the library's layouts and shapes."""

    plan: HummingPlan


def transform(matrix: QuantizedMatrix, plan: HummingPlan) -> HummingMatrix:
    """Rearrange a matrix from the reference's layout, a few experts at a time, within its own memory."""
    from humming.config import LayerConfig
    from humming.transform import transform_humming_tensors

    planes = {
        "weight": matrix.words,
        "weight_scale": matrix.scales,
        "zero_point": matrix.zero_points,
        "weight_scale_2": matrix.factors,
    }
    experts = plan.spec.experts
    stacked = {name: plane if experts else plane[None] for name, plane in planes.items() if plane is not None}
    results: dict[str, Tensor] = {}
    count = max(1, _TRANSFORMED_BYTES // stacked["weight"][0].nbytes)
    for first in range(0, experts or 1, count):
        some = {name: plane[first : first + count] for name, plane in stacked.items()}
        layer = LayerConfig(**plan.settings, num_experts=len(some["weight"]))
        for name, done in transform_humming_tensors(layer, _as_library_takes(some, matrix.coding.bits)).items():
            # No tensor grows, so this overwrites only what has been read.
            memory = stacked[name].view(-1).view(done.dtype)[: (experts or 1) * done[0].numel()]
            results[name] = memory.view(-1, *done.shape[1:])
            results[name][first : first + count] = done
    if not experts:
        results = {name: plane[0] for name, plane in results.items()}
    return HummingMatrix(matrix.coding, matrix.outputs, *map(results.get, planes), plan=plan)  # type: ignore[arg-type]


def _as_library_takes(planes: dict[str, Tensor], bits: int) -> dict[str, Tensor]:
    planes = dict(planes)
    if planes["weight_scale"].dtype == torch.uint8:
        planes["weight_scale"] = planes["weight_scale"].view(torch.float8_e8m0fnu)
    if "weight_scale_2" in planes:
        planes["weight_scale_2"] = planes["weight_scale_2"][..., 0].bfloat16()
    if "zero_point" in planes:  # they are packed into words along the outputs
        points = planes["zero_point"].mT
        if bits == 4:
            points = points[..., ::2] | points[..., 1::2] << 4
        planes["zero_point"] = points.contiguous().view(torch.int32).mT.contiguous()
    return planes


def multiply(x: Tensor, matrix: HummingMatrix, routes: Routes | None, bias: Tensor | None, kernel: int) -> Tensor:
    """Multiply with one of the plan's kernels. Any of them is right for any number of rows."""
    from humming.ops import humming_gemm

    plan = matrix.plan
    rows = len(routes.order if routes else x)
    out = (x.new_zeros if needs_zeros(routes) else x.new_empty)((rows, matrix.outputs))
    x_scales = None
    if plan.input_groups:
        x, x_scales = round_to_fp8(x, plan.input_groups)
    blocks = _list_blocks(routes, plan.block_rows[kernel]) if routes else {}
    if only_compiling.get():  # the lists have not been written
        return out
    expert_bias = None
    if routes and bias is not None:
        assert plan.bias_order is not None, "the matrix was declared without a bias"
        expert_bias = bias.index_select(1, plan.bias_order)
    humming_gemm(
        layer_config=plan.layer,
        compute_config=plan.compute,
        tuning_config=plan.tuning,
        inputs=x,
        input_scale=x_scales,
        weight=matrix.words,
        weight_scale=matrix.scales,
        weight_scale_2=matrix.factors,
        zero_point=matrix.zero_points,
        bias=expert_bias,
        outputs=out,
        top_k=rows // len(x),
        valid_shape_m=plan.row_limits[kernel],  # the library uses this only to pick the kernel
        **blocks,
    )
    return out if routes or bias is None else out.add_(bias)


@triton.jit(do_not_specialize=["experts", "rows", "choices"], do_not_specialize_on_alignment=["starts"])
def _pad_choices(
    order: tl.tensor,
    starts: tl.tensor,
    padded: tl.tensor,  # [blocks, rows]: the choices, with `choices` where a block has no more
    block_experts: tl.tensor,
    size: tl.tensor,  # how much of `padded` is used
    experts: int,
    rows: int,
    choices: int,
    EXPERTS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    expert, first, end = find_block(starts, experts, block, rows, EXPERTS)
    row = tl.arange(0, MOST_ROWS)
    tl.store(padded + block * rows + row, tl.load(order + first + row, first + row < end, choices), row < rows)
    tl.store(block_experts + block, expert)
    if block == 0:
        each = tl.arange(0, EXPERTS)
        counts = tl.load(starts + each + 1, each < experts, 0) - tl.load(starts + each, each < experts, 0)
        tl.store(size, tl.sum(tl.cdiv(counts, rows)) * rows)


def _list_blocks(routes: Routes, rows: int) -> dict[str, Tensor]:
    """Return the arguments of an indexed matmul, in which each expert's choices fill whole blocks of rows."""
    assert rows <= _MOST_BLOCK_ROWS
    order = routes.order
    experts = len(routes.starts) - 1
    blocks = most_blocks(routes, rows)
    lists = {
        "sorted_ids": order.new_empty(blocks * rows),
        "expert_ids": order.new_empty(blocks),
        "num_tokens_padded": order.new_empty(1),
    }
    launch(_pad_choices, blocks)(
        order, routes.starts, *lists.values(), experts, rows, len(order), padded_experts(experts), _MOST_BLOCK_ROWS
    )
    return lists
