"""Converts a page that release 0.1.0 stored, for a model whose pages have had other bytes since."""

import torch
from torch import Tensor

from splitfire.kv.spans import ByteRun
from splitfire.kv.spec import KvPart, KvSpec
from splitfire.sizes import cdiv


class ReleasedPages:
    """The released page had every layer's KV in order, and then that of any EAGLE-3 head. It had no MTP layer's.

    `spec` must be that of the last stage, because only that stage knows of a draft head.
    """

    def __init__(self, spec: KvSpec, page_bytes: int) -> None:
        released = spec.released
        assert released
        self._page_bytes = page_bytes
        self.entry_bytes = sum(part.layers * _whole_layer_bytes(spec, part) for part in released.parts)
        self.lacks_draft = len(released.parts) < len(spec.parts)

        layer_bytes = _whole_layer_bytes(spec, released.parts[0])
        self._runs: dict[str, list[ByteRun]] = {"full": [], "window": []}
        for layer, kind in enumerate(spec.kinds):
            runs = self._runs[kind]
            runs.append(ByteRun(layer * layer_bytes, len(runs) * layer_bytes, layer_bytes))
        self._window_bytes = len(self._runs["window"]) * layer_bytes
        head_start = len(spec.kinds) * layer_bytes
        full_runs = self._runs["full"]
        full_runs.append(ByteRun(head_start, len(full_runs) * layer_bytes, self.entry_bytes - head_start))

    def pages(self, entries: Tensor) -> Tensor:
        """Return today's whole page for each row of `entries`. An MTP layer's KV is zero, which only spoils drafts."""
        return self._gather(entries, "full", self._page_bytes)

    def window_slices(self, entries: Tensor) -> Tensor:
        """Return the slices of each row's window block, in turn."""
        padded_bytes = cdiv(self._window_bytes, self._page_bytes) * self._page_bytes
        return self._gather(entries, "window", padded_bytes).view(-1, self._page_bytes)

    def _gather(self, entries: Tensor, kind: str, row_bytes: int) -> Tensor:
        rows = torch.zeros((len(entries), row_bytes), dtype=torch.uint8)
        for source, target, size in self._runs[kind]:
            rows[:, target : target + size] = entries[:, source : source + size]
        return rows


def _whole_layer_bytes(spec: KvSpec, part: KvPart) -> int:
    return part.halves * part.heads * spec.head_bytes(part)
