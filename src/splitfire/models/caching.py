"""Works out what a pipeline stage's pages hold, from what each of the model's layers declares that it caches."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kv.spec import CacheKind, KvPart, KvSpec, StatePart


def kv_spec_of(declared: Sequence[KvPart | StatePart], layers: range, kernels: Kernels) -> KvSpec:
    """`declared` has a part for each of the model's caches, and `layers` says which of them are this stage's."""
    kinds = list(map(_kind, declared))
    if "full" not in kinds:  # a page of tokens would hold nothing, so there is no gain in freeing the windows' KV
        declared = whole_parts(declared)
        kinds = list(map(_kind, declared))
    runs: dict[CacheKind, Any] = {}
    for kind in dict.fromkeys(kinds):
        runs[kind] = _runs({index: part for index, part in enumerate(declared) if kinds[index] == kind}, layers)
    windows = tuple(runs.get("window", ()))
    states = runs.get("state", [None])
    if len(states) > 1 or len({part.window if part.chunked else 0 for part in windows}) > 1:
        raise SplitfireError("the model's layers differ in their states or their chunks, which is not supported")
    return KvSpec(
        parts=tuple(runs["full"]),
        page_size=kernels.page_size,
        dtype=kernels.kv_dtype,
        transposed_keys=kernels.transposes_keys,
        windows=windows,
        state=states[0],
        kinds=tuple(kinds),
        layers=layers,
        fp8=kernels.fp8_kv,
    )


def whole_parts(declared: Sequence[KvPart | StatePart]) -> list[KvPart | StatePart]:
    """Return the declarations with every window layer caching every token."""
    return [replace(part, window=0, chunked=False) if isinstance(part, KvPart) else part for part in declared]


def _runs(declared: dict[int, KvPart | StatePart], layers: range) -> list[KvPart | StatePart]:
    """Join each run of layers that declare the same into one part. `declared` is keyed by the caches' indices."""
    runs = []
    for part, run in groupby(declared, declared.__getitem__):
        indices = list(run)
        local = range(bisect_left(indices, layers.start), bisect_left(indices, layers.stop))
        runs.append(replace(part, layers=len(indices), local_layers=local))
    return runs


def _kind(part: KvPart | StatePart) -> CacheKind:
    if isinstance(part, StatePart):
        return "state"
    return "window" if part.window else "full"
