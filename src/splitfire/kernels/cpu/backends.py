"""The CPU backends, which turn each operation into an instruction for the C library.

An instruction's arguments are the fields of the operation's struct in csrc/, in order.
"""

import torch
from torch import Tensor

from splitfire.kernels.backend import Backend, Precision, UnavailableError
from splitfire.kernels.batch import (
    SILU,
    Activation,
    Batch,
    HeadNorm,
    LayerCache,
    NopeScaling,
)
from splitfire.kernels.cpu.library import Argument, Op
from splitfire.kernels.cpu.recorder import Recorder
from splitfire.kernels.kv_format import FP8_CODES
from splitfire.kernels.reference.attention import PagedAttention
from splitfire.kernels.reference.rowwise import AddRmsNorm, RopeAndCache, SiluMul
from splitfire.kernels.reference.sampling import Sample
from splitfire.kernels.specs import AttentionSpec

# These repeat constants in csrc/.
PANEL = 32
MAX_HEAD = 512
MAX_QUERIES = 48
TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_KV_TYPES = TYPES | {FP8_CODES: -1}
_ACTIVATIONS = {"silu": 0, "gelu": 1, "clamped": 2, "limited": 3, "situ": 4}


class Native(Backend):
    """A backend that emits instructions to the recorder, and so can be part of a recorded step."""

    name = "native"

    def __init__(self, precision: Precision, recorder: Recorder) -> None:
        super().__init__(precision)
        self._arena = recorder.arena
        self._empty = recorder.empty
        self._emit = recorder.emit


class NativeRmsNorm(Native, AddRmsNorm):
    def __call__(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        out = self._empty(*residual.shape)
        update_stride = 0 if update is None else update.stride(0)
        strides = residual.stride(0), update_stride
        self._emit(Op.NORM, residual, update, weight, out, *out.shape, *strides, float(eps), float(scale))
        return out


class NativeSiluMul(Native, SiluMul):
    def __call__(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        out = self._empty(len(gate_up), gate_up.shape[1] // 2)
        settings = _ACTIVATIONS[activation.kind], float(activation.limit), float(activation.alpha)
        self._emit(Op.SILU_MUL, gate_up, out, *out.shape, gate_up.stride(0), *settings)
        return out


class NativeRopeAndCache(Native, RopeAndCache):
    def __call__(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        cos_sin: Tensor | NopeScaling,
        norm: HeadNorm | None,
        pair_gap: int = 0,
    ) -> Tensor:
        _, kv_heads, _, head_size = cache.keys.shape
        q = qkv[:, : -2 * kv_heads * head_size]
        norms = (norm.query, norm.key, norm.values) if norm else (None, None, False)
        eps = float(norm.eps) if norm else 0.0
        rotation: tuple[Argument, ...]  # the fields from `cos_sin` to `growth`
        if isinstance(cos_sin, NopeScaling):
            rotation = None, 0, 0, cos_sin.period, float(cos_sin.growth)
        else:
            pairs = cos_sin.shape[1] // 2
            rotation = cos_sin, pairs, pair_gap or pairs, 0, 0.0
        fields = _cache_fields(q, batch, cache)
        self._emit(Op.ROPE, *fields, qkv, *norms, *rotation, len(qkv), qkv.stride(0), eps, batch.rope_offsets)
        return q


class NativeAttention(Native, PagedAttention):
    def activate(self, specs: list[AttentionSpec]) -> None:
        """Check every kind of layer, because some may have other heads than those that the kernels were chosen for."""
        if any(spec.head_size > MAX_HEAD or spec.group > MAX_QUERIES for spec in specs):
            raise UnavailableError(f"it takes heads of at most {MAX_HEAD}, and at most {MAX_QUERIES} for each KV head")

    def prepare(self, spec: AttentionSpec, batch: Batch) -> None:
        """Plan nothing, because the instruction cuts the rows into tasks as it runs."""

    def __call__(
        self, spec: AttentionSpec, q: Tensor, batch: Batch, cache: LayerCache, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        out = self._empty(*q.shape)
        rows = batch.row_starts, batch.shape.rows, len(q)
        scoring = spec.chunk, spec.window, float(spec.cap), float(scale), sinks
        self._emit(Op.ATTENTION, *_cache_fields(q, batch, cache), q, out, *rows, q.stride(0), *scoring)
        return out


class NativeSample(Native, Sample):
    def __call__(self, logits: Tensor, controls: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.int32)
        self._emit(Op.SAMPLE, logits, controls, seeds, positions, out, *logits.shape, logits.stride(0))
        return out


def _cache_fields(q: Tensor, batch: Batch, cache: LayerCache) -> tuple[Argument, ...]:
    """Return the fields of a `Cache` struct."""
    _, kv_heads, _, head_size = cache.keys.shape
    tensors = cache.keys, cache.values, batch.slots, batch.positions, batch.page_table
    strides = *cache.values.stride()[:2], batch.page_table.stride(0)
    return *tensors, _KV_TYPES[cache.keys.dtype], *strides, q.shape[1] // head_size, kv_heads, head_size
