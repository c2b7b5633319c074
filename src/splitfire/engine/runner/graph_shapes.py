"""The fixed list of step shapes that have graphs, and which of them a step is padded to."""

from bisect import bisect_left
from collections.abc import Sequence

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import DECODE_WIDTH, BatchShape
from splitfire.scheduler.capacity import Capacity


class GraphShapes:
    """Every rank of a worker has the same list, so all pad a step alike. Each list here has the largest first."""

    def __init__(self, kernels: Kernels, capacity: Capacity) -> None:
        self._slots = capacity.slots
        self._can_share = bool(capacity.min_shared_pages)
        self._decode_sizes = _sizes_up_to(kernels.graph_sizes, capacity.step_tokens)
        self._mixed_sizes = _sizes_up_to(kernels.mixed_sizes, capacity.step_tokens)
        shapes = {self._mixed(size) for size in self._mixed_sizes}
        plain_sizes = _sizes_up_to(self._decode_sizes, capacity.slots)
        for size in self._decode_sizes:
            for shared in (False, self._can_share):
                shapes.add(self._decoding(size, DECODE_WIDTH, shared))
                if size in plain_sizes:
                    shapes.add(self._decoding(size, 1, shared))
        self.batches = sorted(shapes, reverse=True)
        self.max_tokens = self.batches[0].tokens if shapes else 0
        self.max_step_tokens = max(capacity.step_tokens, self.max_tokens)  # padding may make a step larger

        max_draws = min(capacity.slots + capacity.step_drafts, capacity.step_tokens)
        self._draw_sizes = _sizes_up_to(sorted({*self._decode_sizes, *self._mixed_sizes}), max_draws)
        self.draws = self._draw_sizes[::-1]
        self.max_draws = max([max_draws, *self.draws])

    def for_batch(self, tokens: int, max_width: int, shared: bool) -> BatchShape | None:
        """Return the shape to pad a batch to, or None if it is too large for any graph."""
        size = _next_size(self._decode_sizes, tokens) if max_width <= DECODE_WIDTH else None
        if size:
            return self._decoding(size, 1 if max_width == 1 else DECODE_WIDTH, shared)
        size = _next_size(self._mixed_sizes, tokens)
        return self._mixed(size) if size else None

    def for_draws(self, count: int) -> int:
        """Return how many rows of logits to compute for that many tokens to be drawn."""
        return _next_size(self._draw_sizes, count) or count

    def _decoding(self, size: int, max_width: int, shared: bool) -> BatchShape:
        return BatchShape(size, min(size, self._slots), min(size, max_width), shared and size > 1)

    def _mixed(self, size: int) -> BatchShape:
        return BatchShape(size, min(size, self._slots), size, self._can_share)


def _sizes_up_to(sizes: Sequence[int], most: int) -> list[int]:
    """Return the sizes that a count of up to `most` may be padded to."""
    return list(sizes[: bisect_left(sizes, most) + 1])


def _next_size(sizes: Sequence[int], count: int) -> int | None:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None
