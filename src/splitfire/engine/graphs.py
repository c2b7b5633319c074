"""Replays small steps from graphs, each captured the first time that its size comes up."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference import Kernels

log = logging.getLogger(__name__)


class Graphs:
    """`forward` takes a batch and any tensors that have a row for each of its tokens."""

    def __init__(self, kernels: Kernels, forward: Callable[..., list[Tensor]]) -> None:
        self._kernels = kernels
        self._forward = forward
        self._captured: dict[int, tuple[list[Tensor], Callable[[], list[Tensor]]]] = {}
        self._rehearsed: set[int] = set()

    def run(self, batch: Batch, *more: Tensor) -> list[Tensor]:
        """The results are good until any graph runs again."""
        if not batch.fits_graph:
            return self._forward(batch, *more)
        size, inputs = len(batch.ids), [batch.ids, batch.slots, batch.positions, batch.short_tiles, *more]
        if size not in self._captured:
            own = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            own_batch = replace(batch, ids=own[0], slots=own[1], positions=own[2], short_tiles=own[3])

            def forward() -> list[Tensor]:
                return self._forward(own_batch, *own[4:])

            if size not in self._rehearsed:  # once, however often capturing fails: other ranks have to do the same
                self._rehearsed.add(size)
                self._kernels.rehearse(forward)
            try:
                self._captured[size] = own, self._kernels.capture(forward)
            except torch.OutOfMemoryError:  # the allocator cannot empty its cache while capturing, so try again later
                torch.cuda.empty_cache()
                return self._forward(batch, *more)
            except RuntimeError as error:
                log.warning("Capturing a graph failed, so steps of its size will run eagerly: %s", first_line(error))
                self._captured[size] = own, forward
        own, replay = self._captured[size]
        for fixed, tensor in zip(own, inputs, strict=True):
            fixed.copy_(tensor)
        return replay()
