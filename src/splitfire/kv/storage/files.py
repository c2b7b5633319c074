"""Reads and writes the files of the disk tier's entries."""

import os
from collections.abc import Sequence
from pathlib import Path

from splitfire.kv.storage.base import Storage
from splitfire.kv.storage.entries import Entries


class EntryFiles(Storage):
    """The entries under the folder `root`.

    An entry is written as a draft, which the tier then renames. The tier holds the writers' lock meanwhile.
    """

    def __init__(self, root: str) -> None:
        self._root = root

    def path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self._root}/{name[:2]}/{name}"  # a Path would take longer to build than the file takes to find

    def draft_path(self, row: int) -> Path:
        """Return the file for the entry in that row of a buffer. After a crash, the next writer replaces it."""
        return Path(self._root, f"draft-{row}")

    def _get(self, keys: Sequence[bytes], entries: Entries) -> int:
        for index, key in enumerate(keys):
            try:
                with open(self.path(key), "rb", buffering=0) as file:  # noqa: PTH123
                    if file.readinto(entries.view(index)) != entries.size:
                        entries.mark_damaged(index)
            except FileNotFoundError:
                return index
            except OSError:  # an error such as a bad block damages one entry, and does not take the whole tier down
                entries.mark_damaged(index)
        return len(keys)

    def _put(self, keys: Sequence[bytes], entries: Entries) -> None:
        for index in range(len(keys)):
            with open(self.draft_path(entries.first + index), "wb", opener=open_private) as file:
                file.write(entries.view(index))


def open_private(path: str | Path, flags: int) -> int:
    """Open a file. If this creates the file, only its owner may read or write it."""
    return os.open(path, flags, 0o600)
