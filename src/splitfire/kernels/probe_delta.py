"""Runs the gated delta rule on made-up inputs, in a made-up pool of pages."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import DECODE_WIDTH
from splitfire.kernels.probe_inputs import Probe, ProbeInputs, Workload
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import (
    NO_STATE,
    UNIT_ALIGNMENT,
    DeltaInputs,
    DeltaWeights,
    Plane,
    PlaneView,
    RecentPlanes,
    StateCache,
    StatePlanes,
)
from splitfire.sizes import cdiv

_BLOCK_PAGES = 3
_UNWRITTEN = 0xFF  # bytes of this value make a NaN in every dtype


class Fold(NamedTuple):
    """Where a row's state is, and where the step moves it. The state at position 0 is `NO_STATE`."""

    base: int
    target: int
    in_place: bool = True


@dataclass(frozen=True)
class DeltaWorkload(Workload):
    """A step that says how each row's state moves."""

    folds: tuple[Fold, ...] = ()


def row_folds(workload: Workload, page_size: int) -> Sequence[Fold]:
    """Return each row's fold. Unless the workload says otherwise, only prompts fold, as far as they can."""
    if isinstance(workload, DeltaWorkload):
        return workload.folds
    reached = [(past, past + width if width > DECODE_WIDTH else past) for past, width in workload.rows]
    return [Fold(start - start % page_size, end - end % page_size) for start, end in reached]


class StatePool:
    """Shuffled pages full of NaN, divided into blocks. Any block can hold a state or a page of recent tokens."""

    def __init__(self, spec: DeltaSpec, kernels: Kernels, blocks: int, table_shape: tuple[int, ...]) -> None:
        kinds = spec.state_planes(kernels.precision), spec.recent_planes(kernels.precision, kernels.page_size)
        places, sizes = zip(*map(_place_units, kinds), strict=True)
        pages = np.random.default_rng(0).permutation((blocks + 1) * _BLOCK_PAGES).reshape(-1, _BLOCK_PAGES)
        self.blocks: list[int] = pages[:-1, 0].tolist()
        self.stale = int(pages[-1, 0])  # the block that every unused entry of a table names
        directory = np.tile(pages[-1], (pages.size, 1))
        directory[pages[:, 0]] = pages
        self._bytes = torch.full((pages.size, max(sizes)), _UNWRITTEN, dtype=torch.uint8, device=kernels.device)

        def view(plane: Plane, plane_places: list[tuple[int, int]]) -> PlaneView:
            return PlaneView(self._bytes.view(plane.dtype), self.ints(plane_places), plane.rows, plane.width)

        self.cache = StateCache(
            state=StatePlanes(*map(view, kinds[0], places[0])),
            recent=RecentPlanes(*map(view, kinds[1], places[1])),
            directory=self.ints(directory),
            recent_table=self.ints(np.full(table_shape, self.stale)),
        )

    def ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._bytes.device)

    def read(self, plane: PlaneView, blocks: list[int]) -> Tensor:
        """Return [blocks, units, rows * width]."""
        return _runs(plane.elements, plane.rows * plane.width)[self._starts(plane, blocks)]

    def write(self, plane: PlaneView, block: int, content: Tensor) -> None:
        """Write [units, rows, width] to the first rows of the block's units."""
        content = content.flatten(1)
        _runs(plane.elements, content.shape[1])[self._starts(plane, [block])[0]] = content

    def is_blank_outside(self, states: list[int], recents: list[int]) -> Tensor:
        """Tell whether nothing was written apart from the units of those blocks."""
        rest = self._bytes.clone()
        for planes, blocks in ((self.cache.state, states), (self.cache.recent, recents)):
            for plane in planes:
                size = plane.elements.itemsize
                _runs(rest, plane.rows * plane.width * size)[self._starts(plane, blocks) * size] = _UNWRITTEN
        return rest.min() == _UNWRITTEN

    def _starts(self, plane: PlaneView, blocks: list[int]) -> Tensor:
        columns, offsets = plane.places.unbind(1)
        return self.cache.directory[self.ints(blocks)][:, columns].long() * plane.elements.shape[1] + offsets


def delta_probe(spec: DeltaSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    """The results are the output, every plane of every block, and whether the rest of the pool is untouched."""
    workload = inputs.workload
    page_size = kernels.page_size
    batch, _ = inputs.batch()
    folds = row_folds(workload, page_size)
    rows = [(start, start + width, fold) for (start, width), fold in zip(workload.rows, folds, strict=True)]
    blocks = sum(len(_recent_pages(*row, page_size)) + 2 for row in rows)
    pool = StatePool(spec, kernels, blocks, batch.page_table.shape)
    unused = iter(pool.blocks)
    entries = []
    recents = []
    for slot, (start, end, fold) in enumerate(rows):
        source = next(unused) if fold.base else NO_STATE
        if source != NO_STATE:
            _fill_state(pool, inputs, source)
        target = pool.stale
        if fold.target > fold.base:
            target = source if fold.in_place and source != NO_STATE else next(unused)
        entries.append((fold.base, fold.target, source, target))
        for page in _recent_pages(start, end, fold, page_size):
            recents.append(next(unused))
            pool.cache.recent_table[slot, page] = recents[-1]
            if page * page_size < start:
                _fill_recent(pool, inputs, recents[-1], min(page_size, start - page * page_size))
    states = sorted({state for entry in entries for state in entry[2:]} - {NO_STATE, pool.stale})
    # A padding row's entry means nothing, so this one asks for a fold that must not happen.
    entries += [(0, page_size, pool.stale, pool.stale)] * workload.padding
    batch = replace(batch, folds=pool.ints(entries))
    batch = replace(batch, plans={spec: kernels.delta_rule.prepare(spec, batch)})
    projections = _projections(spec, inputs)
    weights = _weights(spec, inputs, kernels.exact_dtype)

    def run() -> list[Tensor]:
        out = kernels.delta_rule(spec, projections, weights, batch, pool.cache)
        if inputs.timed:
            return [out]
        # An error counts against the largest value in its row. With few heads, all of a token's outputs may be far
        # smaller than the terms that were rounded on the way, so each row gets one more value of the usual size.
        return [
            functional.pad(out, (0, 1), value=1),
            *(pool.read(plane, states) for plane in pool.cache.state if states),
            *(pool.read(plane, recents) for plane in pool.cache.recent if recents),
            pool.is_blank_outside(states, recents),
        ]

    return run


def _place_units(planes: Sequence[Plane]) -> tuple[list[list[tuple[int, int]]], int]:
    """Deal the units out to a block's pages, with gaps. Return each plane's places, and the bytes that a page needs."""
    used = [0] * _BLOCK_PAGES
    columns = itertools.cycle(reversed(range(_BLOCK_PAGES)))
    places: list[list[tuple[int, int]]] = []
    for plane in planes:
        places.append([])
        for column in itertools.islice(columns, plane.units):
            places[-1].append((column, used[column] // plane.dtype.itemsize))
            used[column] += (cdiv(plane.unit_bytes, UNIT_ALIGNMENT) + 1) * UNIT_ALIGNMENT
    return places, max(used)


def _runs(elements: Tensor, length: int) -> Tensor:
    """View the pool so that index `n` is the run that starts at element `n`."""
    return elements.view(-1).unfold(0, length, 1)


def _recent_pages(start: int, end: int, fold: Fold, page_size: int) -> list[int]:
    """Return the pages of a row's tokens that have a recent block."""
    positions = itertools.chain(range(fold.base, start), range(max(start, fold.target), end))
    return sorted({position // page_size for position in positions})


def _fill_state(pool: StatePool, inputs: ProbeInputs, block: int) -> None:
    for plane, scale in zip(pool.cache.state, (0.5, 1), strict=True):
        shape = len(plane.places), plane.rows, plane.width
        pool.write(plane, block, inputs.normal(*shape, scale=scale, dtype=plane.elements.dtype))


def _fill_recent(pool: StatePool, inputs: ProbeInputs, block: int, tokens: int) -> None:
    recent = pool.cache.recent
    for plane, scale in zip(recent, (1, recent.keys.width**-0.5, 1, 0.01), strict=True):
        content = inputs.normal(len(plane.places), tokens, plane.width, scale=scale, dtype=plane.elements.dtype)
        pool.write(plane, block, -content.abs() if plane is recent.decays else content)


def _projections(spec: DeltaSpec, inputs: ProbeInputs) -> DeltaInputs:
    """Return views of one matmul's result. Each starts at a multiple of 16 elements, as those of a real model do."""
    values = spec.group * spec.value_size
    head_sizes = spec.key_size, spec.key_size, values, values, spec.group, spec.group * spec.decay_size
    sizes = [spec.key_heads * size for size in head_sizes]
    padded = [cdiv(size, 16) * 16 for size in sizes]
    parts = zip(inputs.rows(sum(padded)).split(padded, dim=1), sizes, strict=True)
    return DeltaInputs(*(part[:, :size].unflatten(1, (spec.key_heads, -1)) for part, size in parts))


def _weights(spec: DeltaSpec, inputs: ProbeInputs, dtype: torch.dtype) -> DeltaWeights:
    # The first heads remember for several pages, so that an early token which is wrongly seen or missed shows.
    log_decays = torch.linspace(-6, -1, spec.value_heads).to(dtype)
    biases = inputs.normal(spec.value_heads * spec.decay_size, scale=0.5, dtype=dtype)
    if spec.channel_decays:
        # So do each head's first channels. Its last ones forget so fast that undoing a page's decay would overflow.
        log_decays = torch.linspace(-0.5, 0.5, spec.value_heads).to(dtype)
        biases = biases + torch.linspace(-10, 4, spec.key_size).repeat(spec.value_heads).to(biases)
    return DeltaWeights(
        convolution=inputs.normal(spec.key_heads, spec.conv_width, spec.channels, scale=0.5, dtype=dtype),
        log_decays=log_decays.to(biases.device),
        step_biases=biases,
        norm=1 + inputs.normal(spec.value_size, scale=0.25, dtype=dtype),
        # This is near an output's mean square. A tiny one would hide a wrong scale, and magnify the rounding of an
        # output that happens to be near zero.
        eps=0.1 / spec.key_size,
    )
