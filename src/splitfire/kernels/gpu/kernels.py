"""The kernels on an NVIDIA GPU. Plain matmuls and the embedding stay with torch, which sends them to cuBLAS."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton

from splitfire.errors import first_line
from splitfire.kernels.base import Program
from splitfire.kernels.gpu import launch
from splitfire.kernels.gpu.attention import TritonAttention
from splitfire.kernels.gpu.compressed import TritonCompressedAttention
from splitfire.kernels.gpu.delta import TritonDeltaRule
from splitfire.kernels.gpu.graphs import GraphCapturer
from splitfire.kernels.gpu.hyper import TritonHyperConnections
from splitfire.kernels.gpu.lossless import TritonLossless
from splitfire.kernels.gpu.matmuls import offer_matmuls
from splitfire.kernels.gpu.mla import TritonMla
from splitfire.kernels.gpu.ngrams import TritonNgrams
from splitfire.kernels.gpu.residuals import TritonMixSums
from splitfire.kernels.gpu.rowwise import TritonRmsNorm, TritonRopeAndCache, TritonSiluMul
from splitfire.kernels.gpu.sampling import TritonMask, TritonSample
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.sparse_mla import TritonSparseMla
from splitfire.kernels.gpu.tiles import AttentionTiles, tuning_key
from splitfire.kernels.gpu.varlen import VarlenAttention
from splitfire.kernels.memory import DeviceMemory
from splitfire.kernels.specs import AttentionSpec, Spec
from splitfire.kernels.verify import compare, small_workloads

log = logging.getLogger(__name__)

TRITON_VERSION: str = triton.__version__

_INTERPRETER_PROCESSORS = 4


class GpuKernels(GpuShapes):
    """Offers the Triton backends. On a CPU device they run in Triton's interpreter, which tests them without a GPU."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, *, fp8_kv: bool = False) -> None:
        super().__init__(device, dtype, fp8_kv=fp8_kv)
        self.warms_up = device.type != "cpu"
        self._capturer = None
        if device.type == "cuda":
            properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack some of its fields
            self.card.processors = properties.multi_processor_count
            self.card.shared_bytes = properties.shared_memory_per_block_optin
            self.memory = DeviceMemory(device)
            self._capturer = GraphCapturer(device)
        elif device.type == "cpu":
            self.card.processors = _INTERPRETER_PROCESSORS
        precision = self.precision
        offer_matmuls(self)
        self.offer(
            lossless=TritonLossless(precision, self.card),
            rms_norm=TritonRmsNorm(precision),
            mix_sums=TritonMixSums(precision),
            silu_mul=TritonSiluMul(precision),
            rope_and_cache=TritonRopeAndCache(precision),
            attention=TritonAttention(precision, self.card),
            mla=TritonMla(precision, self.card, self.streams),
            sparse_mla=TritonSparseMla(precision, self.card),
            compressed_attention=TritonCompressedAttention(precision, self.card),
            hyper=TritonHyperConnections(precision, self.card),
            delta_rule=TritonDeltaRule(precision),
            ngrams=TritonNgrams(precision),
            sample=TritonSample(precision),
            mask=TritonMask(precision),
        )
        if not fp8_kv:  # the library cannot read KV that has a scale for each token
            self.candidates["attention"].insert(0, VarlenAttention(precision, self.card))

    def use_tuned(self, tuned: dict[str, AttentionTiles]) -> None:
        """Use the tuned tiles, given by `tuning_key`. The defaults replace any that fail when backends are chosen."""
        if tuned:
            self.card.tuned.update(tuned)
            # Ranks try their candidates in step, so the list stays as long as that of a rank without tuned tiles.
            fast = [_TunedAttention(self)] if self.fp8_kv else [_TunedVarlenAttention(self), _TunedAttention(self)]
            self.candidates["attention"][: len(fast)] = fast
            self.use("attention", fast[-1])

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return launch.compiling()

    def can_capture(self, specs: Iterable[Spec]) -> bool:
        return not any(self.backend(spec.operation).reads_on_host for spec in specs)

    def warm_up_capture(self, program: Program) -> None:
        if self._capturer:
            self._capturer.warm_up(program)
        else:
            program()

    def capture(self, program: Program) -> Program:
        return self._capturer.capture(program) if self._capturer else program

    def start_new_pool(self) -> None:
        if self._capturer:
            self._capturer.start_afresh()


class _TunedAttention(TritonAttention):
    """Attention that checks its tuned tiles on activation, so that bad tiles do not rule out the whole backend."""

    def __init__(self, kernels: GpuKernels) -> None:
        super().__init__(kernels.precision, kernels.card)
        self._kernels = kernels

    def activate(self, specs: list[AttentionSpec]) -> None:
        super().activate(specs)
        for spec in specs:
            key = tuning_key(spec, self.precision.activation)
            if key not in self.card.tuned:
                continue
            try:
                for workload in small_workloads(spec):
                    compare(spec, self._kernels, workload)
            except Exception as error:  # the compiler may raise anything
                del self.card.tuned[key]
                log.warning(
                    "The tuned tiles for %s failed (%s), so the default ones run: try `splitfire check --tune` again",
                    key,
                    first_line(error),
                )


class _TunedVarlenAttention(_TunedAttention, VarlenAttention):
    pass


def watch_compiles(notify: Callable[[str], None]) -> None:
    """From now on, pass on the name of each kernel that this process has to compile or to read from Triton's cache."""

    def hook(*, fn: Any, **_: object) -> None:
        notify(fn.name)

    triton.knobs.runtime.jit_cache_hook = hook
