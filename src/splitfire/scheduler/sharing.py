"""Finds the decoding rows of a step that have a long prefix in common, so that attention can read it once."""

from bisect import bisect_left

from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.step import Shared

MOST_GROUPS = 4


def find_shared(sequences: list[Sequence], least_pages: int) -> list[Shared]:
    """Equal keys mean equal KV, so any member's pages can stand for all. It takes the same time at any context."""
    alike: dict[bytes, list[int]] = {}
    for row, sequence in enumerate(sequences):
        if sequence.published >= least_pages:
            alike.setdefault(sequence.keys[least_pages - 1], []).append(row)
    groups = [_best_group(sequences, rows) for rows in alike.values() if len(rows) > 1]
    return sorted(groups, key=lambda group: (1 - len(group.rows)) * group.pages)[:MOST_GROUPS]


def _best_group(sequences: list[Sequence], rows: list[int]) -> Shared:
    """One that shares little with the rest is left out, rather than cut their prefix short."""
    first, *others = rows
    ranked = sorted(((_common_pages(sequences[row], sequences[first]), row) for row in others), reverse=True)
    count = max(range(1, len(rows)), key=lambda count: count * ranked[count - 1][0])
    return Shared([first, *(row for _, row in ranked[:count])], ranked[count - 1][0])


def _common_pages(sequence: Sequence, other: Sequence) -> int:
    most = min(sequence.published, other.published)
    if sequence.shares[0] is not other.keys:
        pages = bisect_left(range(most), True, key=lambda page: sequence.keys[page] != other.keys[page])
        sequence.shares = other.keys, pages
    return min(sequence.shares[1], most)
