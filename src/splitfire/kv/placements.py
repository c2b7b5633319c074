"""Works out which bytes of a block to copy between two holders that pack it differently."""

from collections.abc import Sequence
from typing import NamedTuple

from splitfire.kv.blocks import Placement


class PageRun(NamedTuple):
    """A range of bytes that lies within one page of the source and within one page of the target."""

    source_page: int
    source: int
    target_page: int
    target: int
    size: int

    def reversed(self) -> "PageRun":
        """Return the run that copies the same bytes the other way."""
        return PageRun(self.target_page, self.target, self.source_page, self.source, self.size)


def cut(whole_bytes: int, slice_bytes: int) -> list[Placement]:
    """Return the placements of a whole block that is cut into slices, with each slice as a page."""
    starts = range(0, whole_bytes, slice_bytes)
    return [Placement(start, index, 0, min(slice_bytes, whole_bytes - start)) for index, start in enumerate(starts)]


def match_placements(target: Sequence[Placement], sources: Sequence[Sequence[Placement]]) -> list[list[PageRun]]:
    """Return, for each source, the runs that the target copies from it. Their pages are counted within the block.

    A byte that several sources hold comes from the first of them.
    """
    missing = sorted(target)
    matched = []
    for source in sources:
        runs, missing = _take(missing, sorted(source))
        matched.append(runs)
    if missing:
        raise RuntimeError("the other ranks do not hold all the bytes that this one needs")
    return matched


def _take(wanted: list[Placement], held: list[Placement]) -> tuple[list[PageRun], list[Placement]]:
    """Return the runs that `held` has of `wanted`, and what it lacks. Both are sorted, so one pass is enough."""
    runs = []
    lacking = []
    index = 0
    for start, page, offset, size in wanted:
        position = start
        end = start + size
        while position < end:
            while index < len(held) and held[index].whole + held[index].size <= position:
                index += 1
            source = held[index] if index < len(held) else None
            target_offset = offset + position - start
            if source and source.whole <= position:
                stop = min(end, source.whole + source.size)
                source_offset = source.offset + position - source.whole
                runs.append(PageRun(source.page, source_offset, page, target_offset, stop - position))
            else:
                stop = min(end, source.whole) if source else end
                lacking.append(Placement(position, page, target_offset, stop - position))
            position = stop
    return runs, lacking
