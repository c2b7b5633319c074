"""The one interface to any place that pages can be read from instead of being computed."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from splitfire.scheduler.transfers import Fetch, Progress


class Reading:
    """A fetch under way. Tiers take it in turn, each from where the one before stopped."""

    def __init__(self, fetch: Fetch, page_size: int, report: Callable[[Progress], None]) -> None:
        self.fetch = fetch
        self.progress = Progress()
        self.cancelled = threading.Event()
        self._page_size = page_size
        self._report = report
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

    @property
    def first(self) -> int:
        """The place in the request of the first page that is still missing."""
        return self.fetch.first + self.progress.pages

    @property
    def pages(self) -> list[int]:
        """Those that are still to be filled, with `keys` and `following` to match."""
        return self.fetch.pages[self.progress.pages :]

    @property
    def keys(self) -> list[bytes]:
        return self.fetch.keys[self.progress.pages :]

    @property
    def following(self) -> list[int]:
        return self.fetch.following[self.progress.pages :]

    def found(self, count: int) -> None:
        """The next pages are whole in device memory, and came from a cache."""
        self.computed(count, (self.first + count) * self._page_size)

    def computed(self, count: int, cached_tokens: int, prefilled_s: float | None = None) -> None:
        """The same, for pages that were computed for this request beyond its first `cached_tokens`."""
        cached_tokens = max(cached_tokens, self.progress.cached_tokens)
        self.progress = Progress(self.progress.pages + count, cached_tokens, prefilled_s)
        if self.pages:  # otherwise the end is about to be reported
            self._report(self.progress)

    def end(self) -> None:
        self._report(replace(self.progress, ended=True))

    def cancel(self) -> None:
        """From any thread."""
        with self._lock:
            self.cancelled.set()
            if self._interrupt:
                self._interrupt()

    @contextlib.contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Within the block, cancelling calls `interrupt`."""
        with self._lock:
            self._interrupt = interrupt
            if self.cancelled.is_set():
                interrupt()
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None


class Tier(Protocol):
    name: str

    def read(self, reading: Reading) -> None:
        """Fill the next pages, as far as this tier has them. It runs beside the step loop, on many threads at once.

        It ends in bounded time, and once it has, nothing writes to the pages. Raising OSError is just a miss.
        """
