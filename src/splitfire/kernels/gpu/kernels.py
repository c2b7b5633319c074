"""The kernels on an NVIDIA GPU. Matmuls and the embedding stay with torch, which sends them to cuBLAS."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, Codes, HeadNorm, LayerCache, Routes, Squeezed, Unrotated
from splitfire.kernels.gpu import attention, experts, latent, launch, rowwise, sampling, squeezed
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.squeeze import squeeze


class GpuKernels(GpuShapes):
    """Given a CPU device, these run in Triton's interpreter, which is how they are tested without a GPU."""

    name = "triton"
    compiles = True
    latent_tile_tokens = latent.TILE_TOKENS
    fused_rows = 128  # more are multiplied by cuBLAS, by squeezed weights that were decoded first

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        self.processors: int = gpu.multi_processor_count if gpu else 4
        self._primed: set[tuple[int, int]] = set()

    def tile_rows(self, head_size: int, group: int) -> tuple[int, int]:
        return attention.tile_rows(head_size, group, self.activation_dtype)

    def routed_linear(self, x: Tensor, packed: Tensor, outputs: int, routes: Routes) -> Tensor:
        return experts.linear(x, packed, routes)

    def coded_linear(self, x: Tensor, codes: Codes, routes: Routes | None = None, bias: Tensor | None = None) -> Tensor:
        out = experts.linear(x, codes, routes)
        return out if bias is None else out.add_(bias)

    def squeezed_linear(
        self, x: Tensor, matrix: Squeezed, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if routes or len(x) <= self.fused_rows:
            out = squeezed.fused_linear(x, matrix, routes, self.processors)
        else:
            out, most = x.new_empty((len(x), matrix.outputs)), self.scratch_bytes // x.itemsize // matrix.inputs
            for first in range(0, matrix.outputs, count := max(1, most - most % 256 or most)):
                own = range(matrix.outputs)[first : first + count]
                torch.mm(x, squeezed.unsqueeze(matrix, own, x.dtype).T, out=out[:, own.start : own.stop])
        return out if bias is None else out.add_(bias)

    def squeeze(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """A rare weight's product is rounded as coarsely as its base's, which is harmless if most are larger."""
        rare, zeros = squeeze(weights, words, bases), (weights == 0).sum(dim=1)
        return None if (2 * (rare[0] - zeros) > weights.shape[1] - zeros).any() else rare

    def prime(self, matrix: Squeezed) -> None:
        shape = matrix.outputs, matrix.inputs
        if self.device.type != "cpu" and shape not in self._primed and len(matrix.words) == matrix.outputs:
            self._primed.add(shape)
            for mode in (self.compiling, contextlib.nullcontext):
                with mode():
                    for rows in (1, *squeezed.TILE_ROWS, self.fused_rows + 1):
                        self.squeezed_linear(self.allocate((rows, matrix.inputs), self.activation_dtype), matrix)

    def exact_linear(self, x: Tensor, packed: Tensor, outputs: int) -> Tensor:
        if x.is_cpu or x.dtype == self.exact_dtype:
            return super().exact_linear(x, packed, outputs)
        return torch.mm(x, packed.T, out_dtype=self.exact_dtype)

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        return rowwise.rms_norm(residual, update, weight, eps, float(scale))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(gate_up)

    def rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor | Unrotated, norm: HeadNorm | None
    ) -> Tensor:
        return rowwise.rope_and_cache(qkv, batch, cache, cos_sin, norm)

    def attention(self, q: Tensor, batch: Batch, cache: LayerCache, scale: float, chunk: int = 0) -> Tensor:
        return attention.attention(q, batch, cache, scale, chunk, self.processors)

    def rope_and_cache_latents(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
    ) -> None:
        latent.rope_and_cache_latents(q, latents, batch, cache, cos_sin, weight, eps)

    def latent_attention(
        self, absorbed: Tensor, rotated: Tensor, batch: Batch, cache: LayerCache, scale: float
    ) -> Tensor:
        return latent.attention(absorbed, rotated, batch, cache, scale, self.processors)

    def sample(self, logits: Tensor, controls: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        return sampling.sample(logits, controls, seeds, positions)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return launch.compiling()

    def rehearse(self, forward: Callable[[], list[Tensor]]) -> None:
        """cuBLAS picks and loads its kernels for a new shape, which it cannot do while capturing."""
        if self.device.type == "cuda":
            with self._on_capture_stream():
                forward()

    def capture(self, forward: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        if self.device.type != "cuda":
            return forward
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache, stalling every stream.
        graph = torch.cuda.CUDAGraph()
        with self._on_capture_stream():
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                out = forward()
            finally:
                graph.capture_end()

        def replay(_inputs: object = forward) -> list[Tensor]:  # the graph holds addresses; `forward` holds the tensors
            graph.replay()
            return out

        return replay

    def _unsqueeze(self, matrix: Squeezed, ids: Tensor) -> Tensor:
        return squeezed.unsqueeze(matrix, ids, self.activation_dtype)

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        main, side = torch.cuda.current_stream(), self._capture_stream
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @cached_property
    def _graph_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()  # shared, since graphs run one at a time
