"""Locates a rank's bytes in a whole page, to work out what differently sharded ranks copy from each other."""

from collections.abc import Sequence
from typing import NamedTuple

from splitfire.kv.blocks import Placement
from splitfire.kv.placements import match_placements

# The (offset, size) of each piece of a whole page that a rank holds. The rank stores the pieces end to end.
Spans = Sequence[tuple[int, int]]


class ByteRun(NamedTuple):
    """A range of bytes that is contiguous in both the source's page and the target's, with its offset in each."""

    source: int
    target: int
    size: int


class RunGroup(NamedTuple):
    """`number` runs of one size that are evenly spaced on both sides, so that one strided copy moves them all."""

    source: int
    target: int
    size: int
    number: int
    source_step: int
    target_step: int


def match(target: Spans, sources: Sequence[Spans]) -> list[list[ByteRun]]:
    """Return, for each source, the runs that the target copies from that source.

    A byte that several sources hold comes from the first of them.
    """
    matched = []
    for page_runs in match_placements(_placements(target), list(map(_placements, sources))):
        runs: list[ByteRun] = []
        for run in page_runs:
            append_or_merge(runs, ByteRun(run.source, run.target, run.size))
        matched.append(runs)
    return matched


def size_of(spans: Spans) -> int:
    return sum(size for _, size in spans)


def append_or_merge(runs: list[ByteRun], run: ByteRun) -> None:
    """Add `run` to `runs`. If it continues the last run in both the source and the target, lengthen that run."""
    if runs:
        last = runs[-1]
        if last.source + last.size == run.source and last.target + last.size == run.target:
            runs[-1] = last._replace(size=last.size + run.size)
            return
    runs.append(run)


def group_runs(runs: Sequence[ByteRun]) -> list[RunGroup]:
    """Group consecutive runs. A rank's heads have the same place in every layer, so its runs make very few groups."""
    groups: list[RunGroup] = []
    previous = ByteRun(0, 0, 0)
    for run in runs:
        steps = run.source - previous.source, run.target - previous.target
        last = groups[-1] if groups and run.size == previous.size and min(steps) > 0 else None
        if last and (last.number == 1 or steps == (last.source_step, last.target_step)):
            groups[-1] = RunGroup(last.source, last.target, last.size, last.number + 1, *steps)
        else:
            groups.append(RunGroup(*run, 1, run.size, run.size))
        previous = run
    return groups


def _placements(spans: Spans) -> list[Placement]:
    """Describe the spans as a block of one page."""
    placements = []
    offset = 0
    for start, size in spans:
        placements.append(Placement(start, 0, offset, size))
        offset += size
    return placements
