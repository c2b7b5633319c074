"""Makes the inputs of probes. Any kernels get the same numbers, so that their results can be compared."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import (
    DECODE_WIDTH,
    Batch,
    BatchShape,
    LayerCache,
    ramps,
)
from splitfire.kernels.kv_format import FP8_CODES, head_planes, to_fp8, token_bytes
from splitfire.kernels.specs import AttentionSpec

Probe = Callable[[], list[Tensor]]  # each call runs the operation once more; the first gives the results to compare


@dataclass(frozen=True)
class Workload:
    """A step to run an operation for."""

    rows: tuple[tuple[int, int], ...]  # each row's tokens in the cache, and its new tokens
    shared_pages: int = 0  # how many pages all decoding rows have in common
    padding: int = 0  # padding tokens, and as many padding rows; with any, a graph could replay the batch
    overrated: int = 0  # how far the host's bounds exceed the rows' lengths, as they do while drafts are in flight

    @property
    def tokens(self) -> int:
        return sum(width for _, width in self.rows) + self.padding


class ProbeInputs:
    """Makes a probe's random inputs. Normal values are exact in BF16, and so in each dtype that kernels use."""

    def __init__(self, kernels: Kernels, workload: Workload, source: torch.device, timed: bool) -> None:
        self.workload = workload
        self.timed = timed
        self._kernels = kernels
        self._source = source
        self._generator = torch.Generator(source).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._source).mul_(scale).bfloat16()
        return values.to(self._kernels.device, dtype or self._kernels.activation_dtype)

    def rows(self, *shape: int, scale: float = 1) -> Tensor:
        """Return activations, with a row for each token."""
        return self.normal(self.workload.tokens, *shape, scale=scale)

    def uniform(self, *shape: int) -> Tensor:
        """Return float32 values from 0 to 1 that are not rounded, and so have no ties."""
        return torch.rand(shape, generator=self._generator, device=self._source).to(self._kernels.device)

    def integers(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return whole numbers from -4 to 4, whose sums of products are exact in whatever order they are added."""
        values = torch.randint(-4, 5, shape, generator=self._generator, device=self._source)
        return values.to(self._kernels.device, dtype or self._kernels.activation_dtype)

    def words(self, *shape: int) -> Tensor:
        bits = torch.randint(256, (*shape, 4), generator=self._generator, device=self._source, dtype=torch.uint8)
        return bits.view(torch.int32)[..., 0].to(self._kernels.device)

    def cos_sin(self, size: int) -> Tensor:
        angles = 7 * self.uniform(max(past + width for past, width in self.workload.rows), size // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def batch(self, spec: AttentionSpec | None = None) -> tuple[Batch, int]:
        """Return a batch whose rows have shuffled pages, and the number of pages. Padding has the last page.

        For a local spec, that page also stands for those that a row no longer sees, and `fill` leaves it full of NaN.
        Rows then have no pages in common, even if the batch says so for the sake of other layers.
        """
        workload = self.workload
        past, widths = np.array(workload.rows, np.int32).T
        first_pages = np.array([self._first_page(spec, position) for position in past.tolist()], np.int32)
        end_pages = (past + widths - 1) // self._kernels.page_size + 1
        page_counts = end_pages - first_pages
        pages = int(page_counts.sum()) + 1
        table = np.full((len(widths) + 1, end_pages.max()), pages - 1)
        slots = np.arange(len(widths))
        columns = np.repeat(first_pages, page_counts) + ramps(page_counts)
        table[np.repeat(slots, page_counts), columns] = np.random.default_rng(0).permutation(pages - 1)
        shares = (widths <= DECODE_WIDTH) & (workload.shared_pages > 0)
        if not (spec and spec.is_local):
            table[:-1][shares, : workload.shared_pages] = table[shares.argmax(), : workload.shared_pages]

        def tensor(values: np.ndarray, padding_value: int) -> Tensor:
            padded = np.concatenate([values, np.full(workload.padding, padding_value)])
            return torch.tensor(padded, dtype=torch.int32, device=self._kernels.device)

        shape = BatchShape(workload.tokens, len(widths) + workload.padding, int(widths.max()), bool(shares.any()))
        batch = Batch(
            shape=shape,
            ids=tensor(ramps(widths), 0),
            slots=tensor(np.repeat(slots, widths), len(widths)),
            positions=tensor(np.repeat(past, widths) + ramps(widths), 0),
            row_starts=tensor(np.cumsum([0, *widths]), int(widths.sum())),
            row_slots=tensor(slots, len(widths)),
            shared_groups=tensor(shares - 1, -1),
            shared_pages=tensor(shares * workload.shared_pages, 0),
            page_table=torch.tensor(table, dtype=torch.int32, device=self._kernels.device),
            widths=None if workload.padding else widths,
            pasts=None if workload.padding else past + workload.overrated,
        )
        return batch, pages

    def empty_pages(self, pages: int, token_size: int) -> Tensor:
        """Return pages full of NaN, as fresh GPU memory may be. One extra page lets kernels prefetch past the end.

        A token takes `token_size` bytes. With every bit set, they are NaN in any dtype.
        """
        shape = pages + 1, self._kernels.page_size * token_size
        return torch.full(shape, 255, dtype=torch.uint8, device=self._kernels.device)

    def empty_cache(
        self, pages: int, kv_heads: int, head_size: int, latent: int = 0, index_size: int = 0
    ) -> LayerCache:
        kernels = self._kernels
        head_bytes = token_bytes(head_planes(head_size, latent, kernels.kv_dtype, kernels.fp8_kv, index_size))
        if latent:
            return kernels.latent_cache(self.empty_pages(pages, head_bytes), head_size, latent, index_size)
        return kernels.layer_cache(self.empty_pages(pages, 2 * kv_heads * head_bytes), head_size)

    def fill(self, cache: LayerCache, batch: Batch, spec: AttentionSpec | None = None) -> None:
        """Give every row KV for its old and new tokens, from the first page that it sees."""
        for pages, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales)):
            _, heads, page_size, size = pages.shape
            for slot, (past, width) in enumerate(self.workload.rows):
                positions = torch.arange(self._first_page(spec, past) * page_size, past + width, device=pages.device)
                at = batch.page_table[slot, positions // page_size], slice(None), positions % page_size
                if scales is None:
                    pages[at] = self.normal(len(positions), heads, size, dtype=pages.dtype)
                else:  # rounded where they are drawn, because two devices might round a tie differently
                    values = torch.randn((len(positions), heads, size), generator=self._generator, device=self._source)
                    pages[at], scales[at] = (part.to(pages.device) for part in to_fp8(values))

    def _first_page(self, spec: AttentionSpec | None, position: int) -> int:
        return spec.first_visible(position) // self._kernels.page_size if spec else 0


def written_pages(cache: LayerCache, pages: int) -> list[Tensor]:
    """Return the cache's planes. Padding tokens all write to one place, in any order, so their page is left out."""
    planes = [cache.keys, cache.values, cache.key_scales, cache.value_scales]
    present = [plane[: pages - 1] for plane in planes if plane is not None and plane.numel()]
    return [plane.view(torch.float8_e4m3fn) if plane.dtype == FP8_CODES else plane for plane in present]
