"""The pool of KV pages: who leases each one, and which are worth keeping for their contents."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """Every page is free, leased (by one holder or more), or idle: unleased but findable by its key."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # a stack, so that untouched memory stays untouched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * size
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}
        self.following = [0] * size  # the token that came after each cached page's

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def leased(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> int:
        return len(self._page_of)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run at the start of `keys`."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def keys(self) -> list[bytes]:
        return list(self._page_of)

    def take_changes(self) -> dict[bytes, bool]:
        """The keys that have come (true) or gone since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def lease(self, pages: Iterable[int]) -> None:
        """Become one more holder of pages that are cached or already leased."""
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self, count: int) -> list[int]:
        """Lease `count` blank pages, evicting idle ones when none is free."""
        pages = [self._free.pop() if self._free else self._evict(next(iter(self._idle))) for _ in range(count)]
        self.lease(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a chain is evicted from its tail and what remains is still a prefix.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes, following: int) -> None:
        """Make a leased page, full of committed tokens, findable."""
        if (twin := self._page_of.get(key)) is not None:
            if twin not in self._idle:
                return
            self._free.append(self._evict(twin))  # the leased copy cannot be evicted before the pages that follow it
        self._page_of[key] = page
        self._key_of[page], self.following[page] = key, following
        self._note(key, True)

    def check(self, held: Iterable[int]) -> None:
        """Raise unless the books balance, given one entry in `held` for each lease that should exist."""
        holders = {page: count for page, count in enumerate(self._holders) if count}
        if holders != Counter(held):
            raise AssertionError("page leases do not match their holders")
        if sorted([*self._free, *self._idle, *holders]) != list(range(self.size)):
            raise AssertionError("a page is lost, or in two states")
        if self._page_of != {key: page for page, key in self._key_of.items()}:
            raise AssertionError("the cache's two indexes disagree")
        if not self._idle.keys() <= self._key_of.keys() or not self._key_of.keys().isdisjoint(self._free):
            raise AssertionError("an idle page has no key, or a free page has one")

    def _evict(self, page: int) -> int:
        key = self._key_of.pop(page)
        del self._idle[page], self._page_of[key]
        self._note(key, False)
        return page

    def _note(self, key: bytes, present: bool) -> None:
        if self._changes.pop(key, None) is None:  # otherwise this undoes the change before
            self._changes[key] = present
