"""Replays small steps from graphs, each captured the first time that its size comes up."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference import Kernels
from splitfire.parallel.mesh import Mesh

log = logging.getLogger(__name__)

_MOST_TRIES = 3


class Graphs:
    """`forward` takes a batch and any tensors that have a row for each of its tokens."""

    def __init__(self, kernels: Kernels, mesh: Mesh, forward: Callable[..., list[Tensor]]) -> None:
        self._kernels, self._mesh = kernels, mesh
        self._forward = forward
        self._captured: dict[int, tuple[list[Tensor], Callable[[], list[Tensor]]]] = {}
        self._tries: Counter[int] = Counter()

    def run(self, batch: Batch, *more: Tensor) -> list[Tensor]:
        """The results are good until any graph runs again."""
        size, inputs = len(batch.ids), [batch.ids, batch.slots, batch.positions, batch.short_tiles, *more]
        if batch.fits_graph and size not in self._captured and self._tries[size] < _MOST_TRIES:
            self._capture(batch, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
        if not batch.fits_graph or size not in self._captured:
            return self._forward(batch, *more)
        own, replay = self._captured[size]
        for fixed, tensor in zip(own, inputs, strict=True):
            fixed.copy_(tensor)
        return replay()

    def _capture(self, batch: Batch, own: list[Tensor]) -> None:
        """NCCL needs all of a stage's ranks to replay the same capture, or none to."""
        size, replay = len(batch.ids), None
        own_batch = replace(batch, ids=own[0], slots=own[1], positions=own[2], short_tiles=own[3])
        forward = partial(self._forward, own_batch, *own[4:])
        self._tries[size] += 1
        self._kernels.rehearse(forward)
        try:
            replay = self._kernels.capture(forward)
        except torch.OutOfMemoryError:  # the allocator cannot empty its cache while capturing
            torch.cuda.empty_cache()
        except RuntimeError as error:
            log.warning("Capturing a graph failed, so that step runs eagerly: %s", first_line(error))
        if self._mesh.all_agree(replay is not None, self._kernels.device) and replay:
            self._captured[size] = own, replay
