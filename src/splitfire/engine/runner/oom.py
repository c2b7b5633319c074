"""Lets a rank give up on a pass that runs out of device memory, without leaving the other ranks waiting for it."""

from collections.abc import Callable
from typing import TypeVar

import torch

from splitfire.kernels.batch import Batch
from splitfire.layers.collectives import Collective
from splitfire.models.decoder import Decoder

T = TypeVar("T")


class OomGuard:
    """Guards one kind of pass, which always has the same collectives."""

    def __init__(self, model: Decoder) -> None:
        self._collectives = model.collectives
        self._whole_pass: list[Collective] | None = None  # the warm-up shows which they are

    def attempt(self, run_pass: Callable[[], T], batch: Batch) -> T | None:
        """Return the pass's result, or None if it ran out of memory."""
        launched: list[Collective] = []
        self._collectives.log = launched
        try:
            result = run_pass()
        except torch.OutOfMemoryError:
            if self._whole_pass is None:
                raise
        else:
            self._whole_pass = launched
            return result
        finally:
            self._collectives.log = None
        # Only here, outside the handler, has the exception let go of the pass's activations.
        if missing := self._whole_pass[len(launched) :]:
            self._collectives.take_part_in(missing, batch)
        return None
