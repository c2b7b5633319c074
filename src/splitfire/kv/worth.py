"""Decides from recent timings whether reading a tier beats computing."""

from collections import deque
from statistics import median

_FLOOR_S = 0.1  # a shorter read is always taken: it runs beside the steps, and leaves the device to other requests
_TRY_EVERY = 8  # of the reads that are expected to lose, so that a tier which has become quicker is noticed


class Worth:
    """Of one tier."""

    def __init__(self) -> None:
        self._page_s: deque[float] = deque(maxlen=5)
        self._declined = 0

    def pays(self, pages: int, computing_s: float | None) -> bool:
        """`computing_s` is for one page, if that has been timed."""
        if len(self._page_s) < 3 or computing_s is None:
            return True
        if pages * median(self._page_s) <= max(pages * computing_s, _FLOOR_S):
            return True
        self._declined += 1
        return self._declined % _TRY_EVERY == 0

    def observe(self, pages: int, seconds: float) -> None:
        if pages:
            self._page_s.append(seconds / pages)
