"""The kernels as instructions for the C library: run one by one, or recorded and replayed as a single call."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from splitfire.kernels.batch import Batch, Codes, HeadNorm, LayerCache, Routes, Routing, Squeezed, Unrotated
from splitfire.kernels.cpu.library import Argument, Library, Op, encode
from splitfire.kernels.cpu.memory import Arena, Scratch
from splitfire.kernels.reference import Kernels

# These repeat constants in csrc/.
_PANEL = 32
_MAX_HEAD = 256
_MAX_QUERIES = 48
_TYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_NOT_SQUEEZED = None, None, None, None, 0


class _UnrecordableError(Exception):
    pass


class CpuKernels(Kernels):
    page_size = band = _PANEL
    fused_rows = 8  # more share squeezed weights that were decoded first
    transposes_keys = scales_each_output = True
    graph_sizes = tuple(range(1, 65))  # a recording is cheap and a padded row is not

    def __init__(self, dtype: torch.dtype, build: str, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = f"native {build}, {threads} thread{'s' * (threads > 1)}"
        self._library = Library(build, threads)
        self._arena = Arena()
        self._scratch = Scratch()
        self._recording: list[bytes | Callable[[], None]] | None = None

    @staticmethod
    def supports(dtype: torch.dtype, head_size: int, group: int) -> bool:
        return dtype in _TYPES and head_size <= _MAX_HEAD and group <= _MAX_QUERIES

    def tile_rows(self, head_size: int, group: int) -> tuple[int, int]:
        return _MAX_QUERIES, _MAX_QUERIES

    def allocate_pages(self, pages: int, elements: int) -> Tensor:
        return self._arena.allocate((pages, elements), self.kv_dtype)

    def packed_bytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return super().packed_bytes((*shape[:-2], _whole_panels(shape[-2]), shape[-1]), dtype)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(shape, dtype)

    def give_back(self, tensor: Tensor) -> None:
        self._arena.give_back(tensor)

    def pack(self, shape: tuple[int, ...], dtype: torch.dtype, parts: Iterable[Tensor]) -> Tensor:
        (*experts, outputs, inputs), first = shape, 0
        packed = self.allocate((*experts, -(-outputs // _PANEL), inputs, _PANEL), dtype)
        kind = _TYPES[torch.float32 if dtype == torch.int32 else dtype]  # packing only moves them
        for part in (one.flatten(0, -2).to(dtype).contiguous() for one in parts):
            into = packed[first // outputs] if experts else packed
            self._emit(Op.PACK, part, into, kind, first % outputs, len(part), inputs)
            first += len(part)
        return packed

    def squeezed_words(self, inputs: int) -> int:
        return 3 * -(-inputs // 4) * _PANEL // 2

    def squeeze(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = len(words), weights.shape[1]
        plain, counts = torch.zeros((*sizes, _PANEL), dtype=weights.dtype), torch.empty(len(words), dtype=torch.int32)
        self._emit(Op.PACK, weights, plain, _TYPES[weights.dtype], 0, *weights.shape)
        self._emit(Op.SQUEEZE, plain, words, bases, counts, None, None, 0, *sizes)
        places, values = (torch.empty(int(counts.sum()), dtype=dtype) for dtype in (torch.int32, weights.dtype))
        if len(places):
            self._emit(Op.SQUEEZE, plain, words, bases, counts.cumsum(0).int() - counts, places, values, 0, *sizes)
        return counts, places, values

    def embed(self, ids: Tensor, packed: Tensor | Squeezed, own: range | None = None) -> Tensor:
        rows, size = (
            (packed.outputs, packed.inputs) if isinstance(packed, Squeezed) else (len(packed) * _PANEL, packed.shape[1])
        )
        out, own = self._empty(len(ids), size), own or range(rows)
        self._emit(Op.EMBED, ids, out, *self._weights(packed), *out.shape, own.start, own.stop)
        return out

    def linear(self, x: Tensor, packed: Tensor | Squeezed, outputs: int, bias: Tensor | None = None) -> Tensor:
        rows, inputs = x.shape
        out = self._empty(rows, _whole_panels(outputs))
        self._emit(Op.LINEAR, x, bias, out, *self._weights(packed), rows, x.stride(0), inputs, outputs)
        return out[:, :outputs]

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> Routes:
        (tokens, experts), top_k = logits.shape, routing.top_k
        weights = self._empty(tokens, top_k)
        sizes = tokens * top_k, tokens * top_k, experts + 1
        chosen, order, starts = (self._empty(1, size)[0].view(torch.int32) for size in sizes)
        rule = top_k, routing.sigmoid, routing.normalise, routing.groups, routing.top_groups, float(routing.scale)
        self._emit(Op.ROUTE, logits, bias, weights, chosen, order, starts, tokens, experts, logits.stride(0), *rule)
        return Routes(weights, order, starts)

    def routed_linear(self, x: Tensor, packed: Tensor | Squeezed, outputs: int, routes: Routes) -> Tensor:
        return self._gathered_linear(x, (*self._weights(packed), None, 0, 0), outputs, routes, None)

    def coded_linear(self, x: Tensor, codes: Codes, routes: Routes | None = None, bias: Tensor | None = None) -> Tensor:
        weights = codes.words, _TYPES[codes.scales.dtype], *_NOT_SQUEEZED, codes.scales, codes.bits, codes.block[1]
        return self._gathered_linear(x, weights, codes.outputs, routes, bias)

    def squeezed_linear(
        self, x: Tensor, matrix: Squeezed, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if routes:
            return self.routed_linear(x, matrix, matrix.outputs, routes)
        return self.linear(x, matrix, matrix.outputs, bias)

    def _gathered_linear(
        self, x: Tensor, weights: tuple[Argument, ...], outputs: int, routes: Routes | None, bias: Tensor | None
    ) -> Tensor:
        out = self._empty(len(routes.order if routes else x), _whole_panels(outputs))
        choices = (routes.order, routes.starts, len(routes.starts) - 1) if routes else (None, None, 1)
        sizes = len(out), len(out) // len(x), x.stride(0), x.shape[1], outputs
        self._emit(Op.ROUTED_LINEAR, x, bias, out, *weights, *choices, *sizes)
        return out[:, :outputs]

    def _weights(self, packed: Tensor | Squeezed) -> tuple[Argument, ...]:
        if isinstance(packed, Tensor):
            return packed, _TYPES[packed.dtype], *_NOT_SQUEEZED
        rare = packed.starts, packed.places, packed.values
        return packed.words, _TYPES[torch.bfloat16], packed.bases, *rare, self.fused_rows

    def combine(self, results: Tensor, routes: Routes) -> Tensor:
        tokens, top_k = routes.weights.shape
        out = self._empty(tokens, results.shape[1])
        self._emit(Op.COMBINE, results, routes.weights, out, *out.shape, results.stride(0), top_k)
        return out

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, scale: float = 1) -> Tensor:
        out = self._empty(*residual.shape)
        strides = residual.stride(0), 0 if update is None else update.stride(0)
        self._emit(Op.NORM, residual, update, weight, out, *out.shape, *strides, float(eps), float(scale))
        return out

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._empty(len(parts[0]), sum(widths))
        for part, columns in zip(parts, out.split(widths, dim=1), strict=True):
            self._emit(Op.COPY, part, columns, *part.shape, part.stride(0), out.stride(0), False)
        return out

    def add(self, x: Tensor, more: Tensor) -> Tensor:
        self._emit(Op.COPY, more, x, *x.shape, more.stride(0), x.stride(0), True)
        return x

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = self._empty(len(gate_up), gate_up.shape[1] // 2)
        self._emit(Op.SILU_MUL, gate_up, out, *out.shape, gate_up.stride(0))
        return out

    def rope_and_cache(
        self, qkv: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor | Unrotated, norm: HeadNorm | None
    ) -> Tensor:
        _, kv_heads, _, head_size = cache.keys.shape
        q = qkv[:, : -2 * kv_heads * head_size]
        query_norm, key_norm, eps = (norm.query, norm.key, float(norm.eps)) if norm else (None, None, 0.0)
        fields = _cache_fields(q, batch, cache)
        turn = (None, cos_sin.period, float(cos_sin.growth)) if isinstance(cos_sin, Unrotated) else (cos_sin, 0, 0.0)
        self._emit(Op.ROPE, *fields, qkv, query_norm, key_norm, *turn, len(qkv), qkv.stride(0), eps)
        return q

    def rope_and_cache_latents(
        self, q: Tensor, latents: Tensor, batch: Batch, cache: LayerCache, cos_sin: Tensor, weight: Tensor, eps: float
    ) -> None:
        """Latent attention, which starts with this, is left to torch."""
        if self._recording is not None:
            raise _UnrecordableError
        super().rope_and_cache_latents(q, latents, batch, cache, cos_sin, weight, eps)

    def attention(self, q: Tensor, batch: Batch, cache: LayerCache, scale: float, chunk: int = 0) -> Tensor:
        out, fields = self._empty(*q.shape), _cache_fields(q, batch, cache)
        for tiles in (batch.long_tiles, batch.short_tiles):
            if len(tiles):
                self._emit(Op.ATTENTION, *fields, q, out, tiles, len(tiles), q.stride(0), chunk, float(scale))
        return out

    def sample(self, logits: Tensor, controls: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.int32)
        self._emit(Op.SAMPLE, logits, controls, seeds, positions, out, *logits.shape, logits.stride(0))
        return out

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        if self._recording is None:
            change(x)
        else:
            self._recording.append(partial(change, self._scratch.alias(x)))

    def capture(self, forward: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
        self._recording = []
        try:
            out, parts = forward(), self._recording
        except _UnrecordableError:
            return forward
        finally:
            self._recording = None
        calls: list[Callable[[], None]] = []
        for is_code, run in groupby(parts, lambda part: isinstance(part, bytes)):
            alike: list[Any] = list(run)
            calls += [partial(self._library.run, b"".join(alike))] if is_code else alike

        def replay(_inputs: object = forward) -> list[Tensor]:  # programs hold addresses; `forward` holds the tensors
            for call in calls:
                call()
            return out

        return replay

    def _empty(self, rows: int, columns: int) -> Tensor:
        if self._recording is None:
            return torch.empty(rows, columns, dtype=torch.float32)
        return self._scratch.allocate(rows, columns)

    def _emit(self, op: Op, *arguments: Argument) -> None:
        if self._recording is None:
            self._library.run(encode(op, *arguments))
        else:
            self._recording.append(encode(op, *arguments))


def _whole_panels(outputs: int) -> int:
    return -(-outputs // _PANEL) * _PANEL


def _cache_fields(q: Tensor, batch: Batch, cache: LayerCache) -> tuple[Argument, ...]:
    _, kv_heads, _, head_size = cache.keys.shape
    tensors = cache.keys, cache.values, batch.slots, batch.positions, batch.page_table
    strides = cache.keys.stride(0), batch.page_table.stride(0)
    return *tensors, _TYPES[cache.keys.dtype], *strides, q.shape[1] // head_size, kv_heads, head_size
