"""The kernels on a CPU: backends from the C library, whose steps are recorded instead of captured as graphs."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels, Program
from splitfire.kernels.cpu import backends, matmuls
from splitfire.kernels.cpu.delta import NativeDeltaRule
from splitfire.kernels.cpu.library import Op
from splitfire.kernels.cpu.recorder import Recorder
from splitfire.kernels.specs import Spec


class CpuKernels(Kernels):
    """Offers the native backends, which all share one recorder."""

    page_size = backends.PANEL
    transposes_keys = True
    graph_sizes = tuple(range(1, 65))  # a recording is cheap and a padded row is not

    def __init__(self, dtype: torch.dtype, build: str, threads: int, *, fp8_kv: bool = False) -> None:
        super().__init__(torch.device("cpu"), dtype, fp8_kv=fp8_kv)
        noun = "threads" if threads > 1 else "thread"
        self.name = f"native {build}, {threads} {noun}"
        self._recorder = Recorder(build, threads)
        shared = self.precision, self._recorder
        self.offer(
            dense=matmuls.NativeDense(*shared),
            experts=matmuls.NativeExperts(*shared),
            quantized=matmuls.NativeQuantized(*shared),
            lossless=matmuls.NativeLossless(*shared),
            routing=matmuls.NativeRouter(*shared),
            rms_norm=backends.NativeRmsNorm(*shared),
            silu_mul=backends.NativeSiluMul(*shared),
            rope_and_cache=backends.NativeRopeAndCache(*shared),
            attention=backends.NativeAttention(*shared),
            delta_rule=NativeDeltaRule(*shared),
            sample=backends.NativeSample(*shared),
        )

    @staticmethod
    def supports(dtype: torch.dtype, head_size: int, group: int) -> bool:
        """Tell whether the C library can run a model. `group` is the number of query heads for each KV head."""
        return dtype in backends.TYPES and head_size <= backends.MAX_HEAD and group <= backends.MAX_QUERIES

    def allocate_pages(self, pages: int, elements: int) -> Tensor:
        return self._recorder.arena.allocate((pages, elements), self.kv_dtype)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._recorder.empty(len(parts[0]), sum(widths))
        for part, columns in zip(parts, out.split(widths, dim=1), strict=True):
            self._recorder.emit(Op.COPY, part, columns, *part.shape, part.stride(0), out.stride(0), False)
        return out

    def add(self, x: Tensor, more: Tensor) -> Tensor:
        self._recorder.emit(Op.COPY, more, x, *x.shape, more.stride(0), x.stride(0), True)
        return x

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._recorder.emit(Op.COPY, source, target, *target.shape, source.stride(0), target.stride(0), False)

    def apply(self, function: Callable[..., object], *tensors: Tensor) -> None:
        self._recorder.call(function, *tensors)

    def can_capture(self, specs: Iterable[Spec]) -> bool:
        """Tell whether the specs' backends are all native, because only the C library's instructions can be recorded.

        Sampling and masking run under `apply`, so any backend will do for those two.
        """
        operations = {spec.operation for spec in specs} - {"sample", "mask"}
        return all(isinstance(self.backend(operation), backends.Native) for operation in operations)

    def capture(self, program: Program) -> Program:
        return self._recorder.record(program)
