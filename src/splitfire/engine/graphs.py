"""Replays small steps from graphs, each captured the first time that its size comes up."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kernels.batch import Batch
from splitfire.kernels.reference import Kernels
from splitfire.parallel.mesh import Mesh

log = logging.getLogger(__name__)

_MOST_TRIES = 3
_FIELDS = "ids", "slots", "positions", "short_tiles"

_Kind = tuple[int, tuple[str, ...]]  # a batch's tokens, and those of its fields that change


class Graphs:
    """`forward` takes a batch and any tensors that have a row for each of its tokens."""

    def __init__(self, kernels: Kernels, mesh: Mesh, forward: Callable[..., list[Tensor]]) -> None:
        self._kernels, self._mesh = kernels, mesh
        self._forward = forward
        self._captured: dict[_Kind, tuple[list[Tensor], Callable[[], list[Tensor]]]] = {}
        self._tries: Counter[_Kind] = Counter()

    def run(self, batch: Batch, *more: Tensor) -> list[Tensor]:
        """The results are good until any graph runs again."""
        if not batch.fits_graph:
            return self._forward(batch, *more)
        fields = _FIELDS if batch.shared_tiles is None else (*_FIELDS, "shared_tiles", "shared_pages")
        kind, inputs = (len(batch.ids), fields), [*(getattr(batch, name) for name in fields), *more]
        if kind not in self._captured and self._tries[kind] < _MOST_TRIES:
            self._capture(kind, batch, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
        if kind not in self._captured:
            return self._forward(batch, *more)
        own, replay = self._captured[kind]
        for fixed, tensor in zip(own, inputs, strict=True):
            fixed.copy_(tensor)
        return replay()

    def _capture(self, kind: _Kind, batch: Batch, own: list[Tensor]) -> None:
        """NCCL needs all of a stage's ranks to replay the same capture, or none to."""
        fields: dict[str, Any] = dict(zip(kind[1], own, strict=False))
        forward, replay = partial(self._forward, replace(batch, **fields), *own[len(fields) :]), None
        self._tries[kind] += 1
        self._kernels.rehearse(forward)
        try:
            replay = self._kernels.capture(forward)
        except torch.OutOfMemoryError:  # the allocator cannot empty its cache while capturing
            torch.cuda.empty_cache()
        except RuntimeError as error:
            log.warning("Capturing a graph failed, so that step runs eagerly: %s", first_line(error))
        if self._mesh.all_agree(replay is not None, self._kernels.device) and replay:
            self._captured[kind] = own, replay
