"""Simulated time: it jumps from one thing that is due to the next."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from functools import partial

Action = Callable[[], None]
Wait = Callable[[Action], None]  # sees to it that the action is called when the wait is over
Process = Iterator[Wait]  # what a thread is to a real worker


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def at(self, when_s: float, action: Action) -> None:
        heapq.heappush(self._due, (when_s, next(self._order), action))

    def start(self, process: Process) -> None:
        if wait := next(process, None):
            wait(partial(self.start, process))

    def run(self) -> None:
        while self._due:
            self.now_s, _, action = heapq.heappop(self._due)
            action()


class Link:
    """Carries one copy at a time."""

    def __init__(self, clock: Clock, page_s: float) -> None:
        self._clock, self._page_s = clock, page_s
        self._free_s = 0.0

    def copy(self, pages: int) -> Wait:
        self._free_s = max(self._free_s, self._clock.now_s) + pages * self._page_s
        return partial(self._clock.at, self._free_s)
