"""Defines an entry, the form in which the disk and the store keep a page.

An entry is a header of 64 bytes, and then the whole page as a single rank would hold it. The header has an XXH3-64
checksum of the rest of the entry, "SFKV", the version, the token after the page, the page's size and the page's key.
Numbers are little-endian. The key covers the weights and the page's layout.

A block is cut into slices of a page's size, and each slice is an entry whose token is 0. `naming.py` gives the keys.
"""

import struct

from splitfire.kv.staging import HostBuffer

VERSION = 1
_MAGIC = b"SFKV"
_CHECKSUM = struct.Struct("<Q")
_FIELDS = struct.Struct("<4sIQQ32s")
HEADER_BYTES = _CHECKSUM.size + _FIELDS.size
_BATCH_BYTES = 32 << 20
_MAX_BATCH_BYTES = 128 << 20  # a batch grows up to this size to have an entry for each rank that carries them
_BATCH_ENTRIES = 128

# The name of a buffer, the size of a page, and a row. Another rank makes `Entries` of them.
EntriesPlace = tuple[str, int, int]


def batch_bytes(page_bytes: int, carriers: int) -> int:
    """Return the size of a buffer for a batch of entries, which that many ranks divide among them."""
    size = HEADER_BYTES + page_bytes
    count = max(1, _BATCH_BYTES // size, min(carriers, _MAX_BATCH_BYTES // size))
    return min(count, _BATCH_ENTRIES) * size


class Entries:
    """The entries in a host buffer, from row `first` on.

    Slow tiers touch only this buffer and never the device's pages, so their reads can be abandoned at any moment.
    """

    def __init__(self, buffer: HostBuffer, page_bytes: int, first: int = 0) -> None:
        self.buffer = buffer
        self.first = first
        self.size = HEADER_BYTES + page_bytes  # the bytes of one entry
        self._rows = buffer.array.reshape(-1, self.size)[first:]
        self.count = len(self._rows)
        self.pages = buffer.tensor.view(-1, self.size)[first:, HEADER_BYTES:]

    def place(self, index: int) -> EntriesPlace:
        return self.buffer.name, self.size - HEADER_BYTES, self.first + index

    def address(self, index: int) -> int:
        return self.buffer.tensor.data_ptr() + (self.first + index) * self.size

    def view(self, index: int) -> memoryview:
        view: memoryview = self._rows[index].data
        return view

    def seal(self, index: int, key: bytes, following: int) -> None:
        """Write the header of an entry whose page is already in place."""
        entry = self.view(index)
        _FIELDS.pack_into(entry, _CHECKSUM.size, _MAGIC, VERSION, following, self.size - HEADER_BYTES, key)
        _CHECKSUM.pack_into(entry, 0, _checksum(entry))

    def token(self, index: int) -> int:
        """Return the token that followed the entry's page."""
        return int(_FIELDS.unpack_from(self.view(index), _CHECKSUM.size)[2])

    def is_intact(self, index: int, key: bytes) -> bool:
        """Return whether the entry has the expected header for `key`, and a correct checksum."""
        entry = self.view(index)
        magic, version, _, size, stored_key = _FIELDS.unpack_from(entry, _CHECKSUM.size)
        header_matches = (magic, version, size, stored_key) == (_MAGIC, VERSION, self.size - HEADER_BYTES, key)
        return header_matches and _CHECKSUM.unpack_from(entry) == (_checksum(entry),)

    def mark_damaged(self, index: int) -> None:
        """Blank the header of an entry that was read only in part, so that an earlier entry cannot show through."""
        self._rows[index, :HEADER_BYTES] = 0


def _checksum(entry: memoryview) -> int:
    from xxhash import xxh3_64_intdigest  # only a worker with a disk or store tier needs xxhash

    return xxh3_64_intdigest(entry[_CHECKSUM.size :])
