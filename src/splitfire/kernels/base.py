"""One device's kernels: a backend for each operation, the layout of KV pages, and the device's way to replay steps."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from splitfire.kernels.backend import Backend, Precision
from splitfire.kernels.batch import Batch, LayerCache
from splitfire.kernels.kv_format import head_planes, plane_bytes, row_planes, view_planes
from splitfire.kernels.memory import DeviceMemory
from splitfire.kernels.reference.attention import Mla, PagedAttention
from splitfire.kernels.reference.compressed import CompressedAttention
from splitfire.kernels.reference.delta import DeltaRule
from splitfire.kernels.reference.hyper import HyperConnections
from splitfire.kernels.reference.matmul import DenseMatmul, ExpertMatmul, LosslessMatmul, QuantizedMatmul
from splitfire.kernels.reference.ngrams import Ngrams
from splitfire.kernels.reference.residuals import MixSums
from splitfire.kernels.reference.routing import Router
from splitfire.kernels.reference.rowwise import AddRmsNorm, RopeAndCache, SiluMul
from splitfire.kernels.reference.sampling import Mask, Sample
from splitfire.kernels.reference.sparse import SparseMla
from splitfire.kernels.specs import MixerSpec, Spec
from splitfire.kernels.streams import CudaStreams, Streams

Program = Callable[[], None]


class Kernels:
    """This class runs every operation's reference, on any device. A device's subclass offers faster backends.

    The page layout belongs to the device and not to a backend, because it is part of every page's key.
    """

    name = "torch"
    page_size = 32
    transposes_keys = False  # whether a head's keys lie in a page as [head_size, page_size]
    free_rows = 8  # how many rows a matmul multiplies in the time that it takes to read its weights
    min_shared_pages = (
        0  # the fewest pages of a common prefix that attention gains by reading once; 0 if it never gains
    )
    scratch_bytes = 0  # the memory that a step may decode lossless weights into, or sort experts' rows in
    graph_sizes: tuple[int, ...] = ()  # token counts of decoding steps that have graphs; a step is padded up to one
    mixed_sizes: tuple[int, ...] = ()  # the same for steps that have prompts, or more tokens than any graph size
    warms_up = False  # whether first uses compile, load or capture so slowly that all must happen at start-up

    def __init__(self, device: torch.device, dtype: torch.dtype, *, fp8_kv: bool = False) -> None:
        self.device = device
        self.fp8_kv = fp8_kv  # if set, `kv_dtype` is only that of latent attention's rope keys
        self.weight_dtype = dtype
        self.activation_dtype, self.kv_dtype = self._working_dtypes()
        self.exact_dtype = torch.promote_types(dtype, torch.float32)  # for sums, rope and logits
        self.streams = CudaStreams(device) if device.type == "cuda" else Streams(device)
        self.memory: DeviceMemory | None = None  # None on a device whose memory cannot be measured
        precision = Precision(device, dtype, self.activation_dtype, self.kv_dtype, self.exact_dtype)
        self.precision = precision

        self.dense = DenseMatmul(precision)
        self.experts = ExpertMatmul(precision)
        self.quantized = QuantizedMatmul(precision)
        self.lossless = LosslessMatmul(precision)
        self.routing = Router(precision)
        self.rms_norm = AddRmsNorm(precision)
        self.mix_sums = MixSums(precision)
        self.silu_mul = SiluMul(precision)
        self.rope_and_cache = RopeAndCache(precision)
        self.attention = PagedAttention(precision)
        self.mla = Mla(precision)
        self.sparse_mla = SparseMla(precision)
        self.compressed_attention = CompressedAttention(precision)
        self.hyper = HyperConnections(precision)
        self.delta_rule = DeltaRule(precision)
        self.ngrams = Ngrams(precision)
        self.sample = Sample(precision)
        self.mask = Mask(precision)
        # For each operation, the backends to try in turn. The last is always the reference.
        self.candidates = {name: [value] for name, value in vars(self).items() if isinstance(value, Backend)}

    def offer(self, **backends: Backend) -> None:
        """Put each backend first among the candidates for its operation, and use it until `choose_backends` has run."""
        for operation, backend in backends.items():
            self.candidates[operation].insert(0, backend)
            self.use(operation, backend)

    def use(self, operation: str, backend: Backend) -> None:
        setattr(self, operation, backend)

    def backend(self, operation: str) -> Any:
        return getattr(self, operation)

    def prepare(self, batch: Batch, specs: Iterable[MixerSpec]) -> Batch:
        """Return the batch with a plan for each kind of attention. Call this once for each pass over the layers."""
        return replace(batch, plans={spec: self.backend(spec.operation).prepare(spec, batch) for spec in specs})

    def allocate_pages(self, pages: int, elements: int) -> Tensor:
        """Allocate the KV pages. They hold arbitrary bits, so an unwritten position must never affect a result."""
        return torch.empty((pages, elements), dtype=self.kv_dtype, device=self.device)

    def layer_cache(self, columns: Tensor, head_size: int) -> LayerCache:
        """View the columns that one layer has in every page: its keys, then its values, each head by head."""
        planes = view_planes(columns, head_planes(head_size, 0, self.kv_dtype, self.fp8_kv), self.page_size)
        keys, values = planes[0].chunk(2, dim=1)
        if self.transposes_keys:
            keys = keys.flatten(2).unflatten(2, (head_size, self.page_size)).transpose(2, 3)
        if not self.fp8_kv:
            return LayerCache(keys, values)
        key_scales, value_scales = planes[1].chunk(2, dim=1)
        return LayerCache(keys, values, key_scales=key_scales, value_scales=value_scales)

    def latent_cache(self, columns: Tensor, width: int, latent: int, index_size: int = 0) -> LayerCache:
        """View the columns of a latent attention layer, where a token has a latent and a rope key, `width` in all."""
        planes = view_planes(
            columns, head_planes(width, latent, self.kv_dtype, self.fp8_kv, index_size), self.page_size
        )
        if not self.fp8_kv:
            cache = LayerCache(keys=planes[0][..., latent:], values=planes[0][..., :latent])
            return replace(cache, index_keys=planes[1]) if index_size else cache
        codes, scales, rope_keys, *index_planes = planes
        cache = LayerCache(keys=rope_keys, values=codes, value_scales=scales)
        return replace(cache, index_keys=index_planes[0], index_scales=index_planes[1]) if index_size else cache

    def row_cache(self, columns: Tensor, size: int, rows: int, fp8: bool, index_size: int = 0) -> LayerCache:
        """View the columns of a cache that has only keys, of which a page has `rows`. They serve as the values too."""
        planes = row_planes(size, self.kv_dtype, fp8, index_size)
        views = []
        for plane, part in zip(planes, columns.split([plane_bytes(plane, rows) for plane in planes], 1), strict=True):
            views.append(part.view(plane.dtype)[:, : rows * plane.width].unflatten(1, (1, rows, plane.width)))
        keys, *index_keys = views[:: 1 + fp8]
        scales, *index_scales = views[1::2] if fp8 else [None]
        return LayerCache(keys, keys, None, scales, scales, *index_keys, *index_scales)

    def new_row_cache(self, pages: int, size: int) -> LayerCache:
        """Allocate pages like those of `row_cache`, with a row for each token, for keys that last only for one pass."""
        planes = row_planes(size, self.kv_dtype, self.fp8_kv)
        page_bytes = sum(plane_bytes(plane, self.page_size) for plane in planes)
        columns = torch.empty((pages, page_bytes), dtype=torch.uint8, device=self.device)
        return self.row_cache(columns, size, self.page_size, self.fp8_kv)

    def add(self, x: Tensor, more: Tensor) -> Tensor:
        """Return the sum. `x` may be overwritten."""
        return x.add_(more)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return `x` times the sigmoid of `logits`, which may have a single column. Both may be overwritten."""
        self.apply(lambda values, gates: values.mul_(gates.sigmoid_()), x, logits)
        return x

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Return a new tensor with the parts' columns side by side."""
        return torch.cat(list(parts), dim=1)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copy a [rows, columns] result into a buffer that outlives the program."""
        self.apply(target.copy_, source)

    def apply(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Call the function with the tensors. A program does all its work through backends, or through this method.

        The function may use torch freely, but must leave its results in tensors that already exist.
        """
        function(*tensors)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Within this context, kernels that need compiling are compiled side by side instead of run."""
        return contextlib.nullcontext()

    def can_capture(self, specs: Iterable[Spec]) -> bool:
        """Tell whether `capture` works for programs that use those specs' backends."""
        return True

    def warm_up_capture(self, program: Program) -> None:
        """Run a program, if the device needs that before programs of its size can be captured."""

    def capture(self, program: Program) -> Program:
        """Return a cheaper way to run the program again. Nothing runs yet.

        The program must read everything that varies from tensors at fixed addresses, and write its results to such
        tensors too.
        """
        return program

    def start_new_pool(self) -> None:
        """Capture into new memory from now on. Call this after dropping graphs, whose memory may go with them."""

    def _working_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtypes of activations and of KV."""
        # A CPU multiplies fastest in float32. Half-size KV halves attention's reads, and float16 rounds it eight
        # times more finely than BF16 would.
        if self.device.type == "cpu" and self.weight_dtype.itemsize == 2:
            return torch.float32, torch.float16
        return self.weight_dtype, self.weight_dtype
