"""Replays small steps from graphs, each captured the first time that its size comes up."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference import Kernels

log = logging.getLogger(__name__)

_INPUTS = ("ids", "slots", "positions", "short_tiles")


class Graphs:
    def __init__(self, kernels: Kernels, forward: Callable[[Batch], Tensor]) -> None:
        self._kernels = kernels
        self._forward = forward
        self._sizes = kernels.graph_sizes
        self._captured: dict[int, tuple[Batch, Callable[[], Tensor]]] = {}

    def size_for(self, tokens: int) -> int | None:
        """What to pad a step's tokens and short tiles to, or None if it has to run eagerly."""
        index = bisect_left(self._sizes, tokens)
        return self._sizes[index] if index < len(self._sizes) else None

    def run(self, batch: Batch) -> Tensor:
        size = len(batch.ids)
        if size not in self._captured:
            own = replace(batch, **{name: getattr(batch, name).clone() for name in _INPUTS})
            try:
                self._captured[size] = own, self._kernels.capture(lambda: self._forward(own))
            except torch.OutOfMemoryError:  # the allocator cannot empty its cache while capturing, so try again later
                torch.cuda.empty_cache()
                return self._forward(batch)
            except RuntimeError as error:
                log.warning("Capturing a graph failed, so steps of its size will run eagerly: %s", first_line(error))
                self._captured[size] = own, lambda: self._forward(own)
        own, replay = self._captured[size]
        for name in _INPUTS:
            getattr(own, name).copy_(getattr(batch, name))
        return replay()
