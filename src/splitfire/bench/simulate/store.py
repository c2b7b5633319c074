"""A pretend tier that a whole fleet shares, as it would a Mooncake Store or a folder."""

from collections import OrderedDict
from collections.abc import MutableMapping, Sequence
from itertools import takewhile

from splitfire.protocol.keys import short_key


class Store:
    """The least recently used pages go first, and a prefix's end before its start."""

    def __init__(self, pages: int, index: MutableMapping[int, None]) -> None:
        """`index` is the router's. As with a real store, it hears of an eviction only when a worker misses the page."""
        self._pages, self._index = pages, index
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def count(self, keys: Sequence[bytes]) -> int:
        """The longest run at the start of `keys` that it has."""
        found = sum(1 for _ in takewhile(self._keys.__contains__, keys))
        for key in keys[found:]:
            self._index.pop(short_key(key), None)
        return found

    def save(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            if key in self._keys:
                self._keys.move_to_end(key)
            else:
                self._keys[key] = self._index[short_key(key)] = None
        while len(self._keys) > self._pages:
            self._keys.popitem(last=False)
