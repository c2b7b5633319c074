"""Keeps KV pages on a local disk, with a file for each page, in a folder that any number of workers can share.

A file is named by its page's key and appears through a rename, so reading takes no lock. A file's modification time
is the time of its last use. Writers take turns under a lock on the file `usage`, which holds the bytes in use.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from splitfire.errors import SplitfireError
from splitfire.kv.pages import WorkerPages
from splitfire.kv.storage.entries import HEADER_BYTES, VERSION, Entries
from splitfire.kv.storage.files import EntryFiles, open_private
from splitfire.kv.tiers.persistent import PersistentTier
from splitfire.sizes import cdiv, format_size

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_BLOCK_BYTES = 4096
_TRIM_TO = 0.9  # a full cache is trimmed to this fraction of its limit, so that the folder is seldom walked
_USAGE_DIGITS = 20  # the fixed width of the number in the file `usage`
_TOUCH_STEP_NS = 100  # each page of a prefix is dated this much before the previous page, so the end is evicted first


class DiskTier(PersistentTier):
    """A cache of at most `limit` bytes under `folder`, which evicts the least recently used pages."""

    name = "disk"

    def __init__(self, pages: WorkerPages, stamps: list[int], folder: Path, limit: int, machine: str) -> None:
        super().__init__(pages, stamps)
        self._entry_bytes = _round_up_to_blocks(HEADER_BYTES + pages.page_bytes)
        if limit < 2 * self._entry_bytes:
            raise SplitfireError(
                f"--disk-cache-size should hold two pages of {format_size(self._entry_bytes)}: raise it"
            )
        self._root = folder / f"kv-v{VERSION}"
        self._limit = limit
        self.scope = f"{machine}:{self._root.resolve()}"
        root = str(self._root.absolute())  # another rank may have another working directory
        self._files = EntryFiles(root)
        self._path = self._files.path
        if pages.shards.nearby:
            self._carriers.use_nearby_ranks(root)
        else:
            self._carriers.use_leader(self._files)
        try:
            self._probe()
        except OSError as error:
            raise SplitfireError(f"--disk-cache {folder} cannot be used: {error.strerror}") from None

    def list_entries(self) -> None:
        with self._locked() as usage:
            _write_usage(usage, self._trim(self._limit, announce=True))

    def _has(self, keys: Sequence[bytes]) -> list[bool]:
        return [os.access(self._path(key), os.R_OK) for key in keys]

    def _put(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries) -> None:
        # Room is made for several entries at once, so that ranks can write them side by side. To evict little more
        # than is needed, those take no more than one trim frees.
        step = max(1, int((1 - _TRIM_TO) * self._limit) // self._entry_bytes)
        with self._locked() as usage:
            for first in range(0, len(keys), step):
                group = slice(first, first + step)
                create = partial(self._create, keys[group], following[group], entries, first)
                self._within_limit(create, len(keys[group]) * self._entry_bytes, usage)

    def _within_limit(self, create: Callable[[], int], needed: int, usage: int) -> None:
        """Make room for `needed` bytes, and call `create`, which returns how many entries it has added."""
        used = _read_usage(usage)
        if used is None or used + needed > self._limit:
            used = self._trim(min(int(_TRIM_TO * self._limit), self._limit - needed))
        # Count the entries before writing them, because after a crash a count that is too high is harmless.
        _write_usage(usage, used + needed)
        try:
            added = create()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The disk filled up before the limit was reached, so treat the cache's size as the limit for now.
            cache_bytes = self._trim(used + needed)
            used = self._trim(int(_TRIM_TO * cache_bytes) - needed)
            _write_usage(usage, used + needed)
            added = create()
        _write_usage(usage, used + added * self._entry_bytes)

    def _create(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries, first: int) -> int:
        """Write the entries from row `first` on, and return how many were new.

        The carriers write drafts, which are then renamed in order, so that readers never see a partial file.
        """
        drafts = [self._files.draft_path(row) for row in range(first, first + len(keys))]
        added = 0
        try:
            self._carriers.write(keys, following, entries, first)
            for key, draft in zip(keys, drafts, strict=True):
                path = Path(self._path(key))
                if not path.exists():  # another worker may have just written it
                    path.parent.mkdir(0o700, exist_ok=True)
                    draft.rename(path)
                    added += 1
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
        return added

    def _remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(OSError):
                Path(self._path(key)).unlink()

    def _touch(self, keys: Sequence[bytes]) -> None:
        now_ns = time.time_ns()
        for place, key in enumerate(keys):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(now_ns, now_ns - _TOUCH_STEP_NS * place))

    def _probe(self) -> None:
        """Check that the folder is usable and private. Create it if needed, since someone may have deleted it."""
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        status = self._root.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(0, f"{self._root.name} in it is another user's, or a link")
        if status.st_mode & 0o777 != 0o700:
            self._root.chmod(0o700)
        os.close(open_private(self._root / "usage", os.O_RDWR | os.O_CREAT))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Hold the writers' lock, and yield the descriptor of the file `usage`."""
        self._probe()
        usage = open_private(self._root / "usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _trim(self, limit: int, *, announce: bool = False) -> int:
        """Delete the least recently used entries, of any model, down to `limit` bytes. Return the bytes left.

        With `announce`, the entries that remain are also noted as present.
        """
        found = []
        changes = {}
        for path in self._root.glob("??/*"):
            with contextlib.suppress(FileNotFoundError):
                if not _ENTRY_NAME.fullmatch(path.name):
                    continue
                status = path.lstat()
                if stat.S_ISREG(status.st_mode):
                    found.append((status.st_mtime_ns, _round_up_to_blocks(status.st_size), path))
        used = sum(size for _, size, _ in found)
        for _, size, path in sorted(found):
            if used > limit:
                path.unlink(missing_ok=True)
                used -= size
                changes[bytes.fromhex(path.name)] = False
            elif announce:
                changes[bytes.fromhex(path.name)] = True
        self._note_changes(changes)
        return used


def _round_up_to_blocks(size: int) -> int:
    return cdiv(size, _BLOCK_BYTES) * _BLOCK_BYTES


def _read_usage(descriptor: int) -> int | None:
    """Return the recorded number of bytes in use, or None if the file is new or damaged."""
    text = os.pread(descriptor, _USAGE_DIGITS, 0)
    return int(text) if len(text) == _USAGE_DIGITS and text.isdigit() else None


def _write_usage(descriptor: int, used: int) -> None:
    os.pwrite(descriptor, b"%0*d" % (_USAGE_DIGITS, used), 0)
