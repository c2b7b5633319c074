"""Works out what a pipeline stage's pages hold, from what each of the model's layers declares that it caches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kv.spec import CacheKind, KvPart, KvSpec, StatePart


def kv_spec_of(declared: Sequence[KvPart | StatePart], layers: range, kernels: Kernels) -> KvSpec:
    """`declared` has a part for each of the model's layers, and `layers` are this stage's."""
    kinds = list(map(_kind, declared))
    if "full" not in kinds:  # a page of tokens would hold nothing, so there is no gain in freeing the windows' KV
        declared = whole_parts(declared)
        kinds = list(map(_kind, declared))
    parts: dict[CacheKind, Any] = {}
    for kind in dict.fromkeys(kinds):
        first, *others = (part for part, its_kind in zip(declared, kinds, strict=True) if its_kind == kind)
        if any(other != first for other in others):
            raise SplitfireError(f"the model's {kind} layers differ in their heads or windows, which is not supported")
        local = range(kinds[: layers.start].count(kind), kinds[: layers.stop].count(kind))
        parts[kind] = replace(first, layers=kinds.count(kind), local_layers=local)
    return KvSpec(
        parts=(parts["full"],),
        page_size=kernels.page_size,
        dtype=kernels.kv_dtype,
        transposed_keys=kernels.transposes_keys,
        window=parts.get("window"),
        state=parts.get("state"),
        kinds=tuple(kinds),
        layers=layers,
        fp8=kernels.fp8_kv,
    )


def whole_parts(declared: Sequence[KvPart | StatePart]) -> list[KvPart | StatePart]:
    """Return the declarations with every window layer caching every token."""
    return [replace(part, window=0, chunked=False) if isinstance(part, KvPart) else part for part in declared]


def _kind(part: KvPart | StatePart) -> CacheKind:
    if isinstance(part, StatePart):
        return "state"
    return "window" if part.window else "full"
