"""Chooses each operation's backend at start-up: the first that loads, runs and agrees with the reference."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels import specs
from splitfire.kernels.backend import Backend, UnavailableError
from splitfire.kernels.base import Kernels
from splitfire.kernels.probe_delta import DeltaWorkload, Fold
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import Spec
from splitfire.sizes import cdiv

log = logging.getLogger(__name__)

_SMALL_SIDE = 256  # of a matrix at start-up, where the reference runs on one core of the host
_SMALL_EXPERTS = 4
_SMALL_TOP_K = 70  # the shorter rows below see fewer positions, and the longest see over four times as many
_SMALL_KEY_HEADS = 2  # of the delta rule
_SMALL_WINDOW = 180  # the longer rows below have left whole pages behind it, and still see enough pages to split
_SMALL_EXPANDED_WIDTH = 20  # with the next, one of the prompts below has its keys expanded, in three blocks
_SMALL_EXPANDED_PAGES = 2
# Together, these workloads use every tile of attention, with split keys, a shared prefix, page edges and padding.
_ATTENTION_WORKLOADS = (
    Workload(((300, 1), (63, 1), (64, 1)), padding=1),
    Workload(((330, 5), (140, 16), (130, 1)), shared_pages=2, padding=2),
    Workload(((10, 2), (250, 20)), overrated=3),
    Workload(((0, 1), (60, 17)), padding=1),
)
# Together, these read no state, a state alone and several recent blocks. They fold before a row's tokens, among them
# and at their end, both in place and to another state. The convolution reaches into the history and across pages.
_DELTA_WORKLOADS = (
    DeltaWorkload(((65, 1), (193, 1)), padding=1, folds=(Fold(64, 64), Fold(64, 128))),
    DeltaWorkload(((0, 3), (120, 16), (65, 62)), folds=(Fold(0, 0), Fold(64, 128, in_place=False), Fold(64, 64))),
    DeltaWorkload(((64, 70), (40, 24)), padding=2, folds=(Fold(64, 128), Fold(0, 64))),
)
_MATMUL_WORKLOADS = tuple(Workload(((0, tokens),)) for tokens in (1, 21, 130))
_ROWWISE_WORKLOADS = (Workload(((0, 1), (62, 3))),)


class DisagreementError(Exception):
    """A backend's result is further from the reference's than rounding explains."""


def choose_backends(
    kernels: Kernels, needed: Iterable[Spec], all_agree: Callable[[bool], bool] = lambda works: works
) -> dict[str, str]:
    """Set the kernels' backend for each operation that is needed, and return their names.

    `all_agree` tells whether a backend works on every rank of a stage. Those ranks have to round alike.
    """
    by_operation: dict[str, list[Spec]] = {}
    for spec in dict.fromkeys(map(_shrink, needed)):
        by_operation.setdefault(spec.operation, []).append(spec)
    if kernels.warms_up:
        _compile_side_by_side(kernels, by_operation)
    for operation, operation_specs in by_operation.items():
        *fast, reference = kernels.candidates[operation]
        working = (backend for backend in fast if all_agree(_works(kernels, operation, backend, operation_specs)))
        kernels.use(operation, next(working, reference))
    return {operation: kernels.backend(operation).name for operation in by_operation}


def compare(spec: Spec, kernels: Kernels, workload: Workload, device: torch.device | None = None) -> float:
    """Return the relative error of the kernels' backend, or raise `DisagreementError` if that is too large.

    The reference runs in float32 on `device`, or on the CPU.
    """
    reference = Kernels(device or torch.device("cpu"), torch.float32, fp8_kv=kernels.fp8_kv)
    reference.page_size = kernels.page_size
    actual = make_probe(spec, kernels, workload, device)()
    expected = make_probe(spec, reference, workload, device)()
    error = max(map(_relative_error, actual, expected))
    writes_kv = isinstance(spec, specs.RopeSpec | specs.MlaSpec | specs.CompressedSpec)
    dtype = kernels.kv_dtype if writes_kv else kernels.activation_dtype
    roundings = 8 if isinstance(spec, specs.DeltaSpec) else 4  # the delta rule multiplies rounded products again
    allowed = max(1e-4, roundings * torch.finfo(dtype).eps) + kernels.backend(spec.operation).input_rounding(spec)
    if error > allowed:
        raise DisagreementError(f"it differs from the reference by {error:.2g}, where rounding explains {allowed:.2g}")
    return error


def small_workloads(spec: Spec) -> tuple[Workload, ...]:
    if isinstance(spec, specs.AttentionSpec) and spec.chunk:
        # A chunk's size is compiled into the kernels, so it cannot shrink. One row is past its end, and one crosses it.
        return (*_ATTENTION_WORKLOADS, Workload(((spec.chunk + 70, 3), (spec.chunk - 1, 20))))
    if isinstance(spec, specs.AttentionSpec | specs.MlaSpec | specs.CompressedSpec):
        return _ATTENTION_WORKLOADS
    if isinstance(spec, specs.DeltaSpec):
        return _DELTA_WORKLOADS
    return _MATMUL_WORKLOADS if isinstance(spec, specs.MatmulSpec) else _ROWWISE_WORKLOADS


def _works(kernels: Kernels, operation: str, backend: Backend, operation_specs: list[Spec]) -> bool:
    """Put the backend in use, and tell whether it loads, runs and agrees with the reference."""
    kernels.use(operation, backend)
    try:
        backend.activate(operation_specs)
        for spec in operation_specs:
            for workload in small_workloads(spec):
                compare(spec, kernels, workload)
    except UnavailableError as error:
        log.info("The %s backend for %s is not used: %s", backend.name, operation, error)
        return False
    except Exception as error:  # a compiler or a library may raise anything
        log.warning(
            "The %s backend for %s failed, so a slower one runs: %s", backend.name, operation, first_line(error)
        )
        return False
    return True


def _compile_side_by_side(kernels: Kernels, by_operation: dict[str, list[Spec]]) -> None:
    """Compile the probes' kernels in parallel. A failure recurs, and is reported, when that backend is tried."""
    with contextlib.suppress(Exception), kernels.compiling():
        for operation_specs in by_operation.values():
            for spec in operation_specs:
                for workload in small_workloads(spec):
                    with contextlib.suppress(Exception):
                        make_probe(spec, kernels, workload)()


def _shrink(spec: Spec) -> Spec:
    """Return the spec to check at start-up, whose sizes are small wherever they are not compiled into kernels."""
    if isinstance(spec, specs.DeltaSpec):
        key_heads = min(spec.key_heads, _SMALL_KEY_HEADS)
        return replace(spec, key_heads=key_heads, value_heads=key_heads * spec.group)
    if isinstance(spec, specs.AttentionSpec):
        return replace(spec, window=min(spec.window, _SMALL_WINDOW))
    if isinstance(spec, specs.SparseMlaSpec | specs.CompressedSpec) and spec.indexer:
        top_k = min(spec.indexer.top_k, cdiv(_SMALL_TOP_K, spec.indexer.ratio))
        blocks = min(spec.indexer.candidate_blocks, cdiv(3 * top_k, 2 * spec.indexer.block_size) + 1)
        return replace(spec, indexer=replace(spec.indexer, top_k=top_k, candidate_blocks=blocks))
    if isinstance(spec, specs.MlaSpec):
        return replace(spec, expanded_width=_SMALL_EXPANDED_WIDTH, expanded_pages=_SMALL_EXPANDED_PAGES)
    if not isinstance(spec, specs.MatmulSpec):
        return spec
    experts = _SMALL_EXPERTS if spec.experts else 0
    return replace(spec, outputs=_SMALL_SIDE, inputs=_SMALL_SIDE, experts=experts)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference as a share of the largest value in its row. Integers have to be equal."""
    actual = actual.to(expected.device)
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    is_fp8 = expected.dtype == torch.float8_e4m3fn
    actual = actual.float()
    expected = expected.float()
    if not torch.equal(actual.isfinite(), expected.isfinite()) or not torch.equal(actual.isnan(), expected.isnan()):
        return math.inf
    actual = actual.nan_to_num(0, 0, 0)
    expected = expected.nan_to_num(0, 0, 0)
    scale = expected.abs().amax(dim=-1, keepdim=True).clamp(min=1e-6)
    difference = (actual - expected).abs()
    if is_fp8:  # a value halfway between two codes may get either, and they are at most an eighth apart
        difference = (difference - expected.abs() / 8).clamp(min=0)
    return float((difference / scale).max())
