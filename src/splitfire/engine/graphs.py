"""Replays small steps from graphs, each captured once its kind has come up."""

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
_FIELDS = "ids", "slots", "positions", "short_tiles", "long_tiles", "shared_tiles", "shared_pages"
# Steps with prompts come in many kinds. A capture costs as much as several replays save, so a kind has to recur first.
_MIXED_SIGHTINGS = 4
_MIXED_BYTES = 96 << 20  # of inputs and results that their graphs may keep

_Kind = tuple[tuple[str, int], ...]  # the name and length of each field that a batch has


class Graphs:
    """`forward` takes a batch and any tensors that have a row for each of its tokens."""

    def __init__(self, kernels: Kernels, mesh: Mesh, forward: Callable[..., list[Tensor]]) -> None:
        self._kernels, self._mesh = kernels, mesh
        self._forward = forward
        self._captured: dict[_Kind, tuple[list[Tensor], Callable[[], list[Tensor]]]] = {}
        self._sightings: Counter[_Kind] = Counter()
        self._mixed_bytes = 0

    def run(self, batch: Batch, *more: Tensor) -> list[Tensor]:
        """The results are good until any graph runs again."""
        if not batch.fits_graph:
            return self._forward(batch, *more)
        fields = {name: one for name in _FIELDS if (one := getattr(batch, name)) is not None and one.numel()}
        kind, inputs = tuple((name, one.shape[0]) for name, one in fields.items()), [*fields.values(), *more]
        mixed = "long_tiles" in fields or len(batch.ids) not in self._kernels.graph_sizes
        if new := kind not in self._captured and self._is_due(kind, mixed):
            self._capture(kind, batch, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
        if kind not in self._captured:
            return self._forward(batch, *more)
        own, replay = self._captured[kind]
        for fixed, tensor in zip(own, inputs, strict=True):
            fixed.copy_(tensor)
        results = replay()
        if new and mixed:
            self._mixed_bytes += sum(tensor.nbytes for tensor in (*own, *results))
        return results

    def _is_due(self, kind: _Kind, mixed: bool) -> bool:
        """It depends on shapes alone, so all of a stage's ranks decide alike."""
        self._sightings[kind] += 1
        tries = self._sightings[kind] - (_MIXED_SIGHTINGS if mixed else 1)
        return 0 <= tries < _MOST_TRIES and not (mixed and self._mixed_bytes >= _MIXED_BYTES)

    def _capture(self, kind: _Kind, batch: Batch, own: list[Tensor]) -> None:
        """NCCL needs all of a stage's ranks to replay the same capture, or none to."""
        fields: dict[str, Any] = {name: tensor for (name, _), tensor in zip(kind, own, strict=False)}
        forward, replay = partial(self._forward, replace(batch, **fields), *own[len(fields) :]), None
        self._kernels.rehearse(forward)
        try:
            replay = self._kernels.capture(forward)
        except torch.OutOfMemoryError:  # the allocator cannot empty its cache while capturing
            torch.cuda.empty_cache()
        except RuntimeError as error:
            log.warning("Capturing a graph failed, so that step runs eagerly: %s", first_line(error))
        if self._mesh.all_agree(replay is not None, self._kernels.device) and replay:
            self._captured[kind] = own, replay
