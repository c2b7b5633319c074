"""Implements what the disk and store tiers have in common: both outlive a worker, are shared, and can fail."""

import contextlib
import itertools
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from enum import IntEnum
from itertools import groupby, takewhile
from typing import TypeVar

from cachetools import TTLCache
from torch import Tensor

from splitfire.errors import first_line
from splitfire.kv.pages import WorkerPages
from splitfire.kv.released import ReleasedPages
from splitfire.kv.storage.base import ReadResult
from splitfire.kv.storage.entries import Entries, batch_bytes
from splitfire.kv.tier import FetchTask
from splitfire.kv.tiers.carriers import Carriers
from splitfire.kv.tiers.naming import EntryKeys, is_inner_slice
from splitfire.protocol.groups import Block, BlockPages, CacheGroups, block_key
from splitfire.scheduler.transfers import Save, SnapshotSave

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_S = 2.0  # how long to wait for one look-up, or for one batch of entries
_PROBE_S = 1.0  # the wait before the first probe of a failed tier; each later wait is this much longer
_MAX_PROBE_BACKOFF = 10  # the longest wait between probes, as a multiple of _PROBE_S
_READERS = 4  # the number of fetches that may read entries at once
_MAX_TRUSTED_KEYS = 1 << 17


class _Found(IntEnum):
    """Where the tier has a page or a block."""

    NOWHERE = 0
    CURRENT = 1
    RELEASED = 2  # only within the entry that release 0.1.0 stored for the page


class PersistentTier(ABC):
    """The base class of the tiers that outlive a worker.

    After one failure or late answer, the tier is skipped, at no cost to requests, until a probe finds it working.
    """

    name: str
    is_listed = True
    scope: str  # a name that is the same for all workers that share the tier's contents
    trust_s = 0.0  # for how long after an entry was seen a save assumes that the entry is still there

    def __init__(self, pages: WorkerPages, stamps: list[int]) -> None:
        self._pages = pages
        self._stamps = stamps  # the device pool's list: a page's stamp changes when the page is evicted
        self._keys = EntryKeys(pages.variant)
        self._carriers = Carriers(pages.shards, self.name)
        self._readers = threading.Semaphore(_READERS)
        self._down = threading.Lock()  # held for as long as the tier is out of use
        self._changes: dict[bytes, bool] = {}
        self._trusted: TTLCache[bytes, bool] = TTLCache(_MAX_TRUSTED_KEYS, self.trust_s)
        self._changes_lock = threading.Lock()  # guards `_changes` and `_trusted`

    @abstractmethod
    def _has(self, keys: Sequence[bytes]) -> list[bool]:
        """Return, for each key, whether the tier has its entry."""

    @abstractmethod
    def _remove(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def _probe(self) -> None:
        """Raise OSError unless the tier works."""

    def _get(self, keys: Sequence[bytes], entries: Entries) -> ReadResult:
        """Read the keys' entries into the first rows of `entries`, and check them."""
        return self._carriers.read(keys, entries)

    def _put(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries) -> None:
        """Store the pages in the first rows of `entries` under the keys. `following` has the token after each."""
        self._carriers.write(keys, following, entries)

    def _touch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Mark the keys' entries as just used. The first entry should be kept longest."""

    def list_entries(self) -> None:  # noqa: B027
        """Note every entry that the tier can list as a change, for a gateway that knows of no entry yet."""

    @property
    def working(self) -> bool:
        return not self._down.locked()

    def take_changes(self) -> dict[bytes, bool]:
        """Return the keys that were seen to appear (True) or disappear (False) since the last call.

        These are the entries' keys. Each has the same short form as the key of its page or block.
        """
        with self._changes_lock:
            changes = self._changes
            self._changes = {}
        return {key: present for key, present in changes.items() if not is_inner_slice(key)}

    def read(self, task: FetchTask) -> None:
        """Fill the task's next pages from the longest run of intact entries that the tier has."""
        if not self.working or not task.keys:
            return
        first = task.first
        for found, run in groupby(takewhile(bool, self._locate(task.keys, task.keys))):
            count = len(list(run))
            self._read_pages(task, count, self._pages.released if found is _Found.RELEASED else None)
            first += count
            if task.first < first:
                return

    def reach(self, task: FetchTask, start: int) -> int:
        snapshot = task.snapshot
        assert snapshot
        keys = snapshot.wanted.keys[start:]
        if not self.working or not keys:
            return start
        end = start + len(list(takewhile(bool, self._locate(keys, keys))))
        snapshot.note_match(start, end)
        return end

    def find_snapshot(self, task: FetchTask, most: int) -> int:
        snapshot = task.snapshot
        assert snapshot
        groups = snapshot.groups
        after = snapshot.wanted.after
        keys = snapshot.wanted.keys[after:most]
        if not self.working or not keys:
            return 0
        states = self._locate([block_key(key, "state") for key in keys]) if groups.state_pages else None
        windows = self._locate([block_key(key, "window") for key in keys], keys) if groups.window_pages else None
        furthest = 0
        run_start = 0  # the request or the tier has every window block from here to `at`
        for index, at in enumerate(range(after + 1, most + 1)):
            if windows and not windows[index]:
                run_start = at
            if run_start <= groups.first_window_block(at) and (not states or states[index]):
                furthest = at
        return furthest

    def read_snapshot(self, task: FetchTask, positions: range) -> int:
        snapshot = task.snapshot
        assert snapshot
        at = positions[-1]
        blocks = snapshot.blocks(at)
        if not self.working:
            return 0
        # Only a model without states has released entries, so each of its blocks is the window block of a page.
        page_keys = snapshot.wanted.keys[at - len(blocks) : at] if self._pages.released else []
        locations = self._locate([block.key for block in blocks], page_keys)
        if not all(locations):
            return 0
        current = [index for index, found in enumerate(locations) if found is _Found.CURRENT]
        earlier = [index for index, found in enumerate(locations) if found is _Found.RELEASED]
        if not self._has_every_slice([blocks[index] for index in current]):
            return 0
        targets = snapshot.overwrite(at)
        is_whole = self._read_blocks(
            task, self._slice_keys([blocks[n] for n in current]), [targets[n] for n in current]
        )
        if is_whole and earlier:
            is_whole = self._read_released_blocks(task, [page_keys[n] for n in earlier], [targets[n] for n in earlier])
        return at if is_whole else 0

    def write(self, save: Save) -> None:
        """Store the pages of `save` that the tier lacks. Only one thread may write."""

        def copy(batch: list[int], rows: Tensor) -> int:
            self._pages.read([save.pages[index] for index in batch], rows)
            return sum(takewhile(bool, (self._stamps[save.pages[index]] == save.stamps[index] for index in batch)))

        self._write_entries(list(map(self._keys.of, save.keys)), save.following, copy)

    def write_snapshot(self, save: SnapshotSave, groups: CacheGroups) -> None:
        """Store the blocks of `save` that the tier lacks. Only one thread may write."""
        slices = self._pages.slices.of(groups.split(save.pages))
        stamps = dict(zip(save.pages, save.stamps, strict=True))

        def copy(batch: list[int], rows: Tensor) -> int:
            copied = [slices[index] for index in batch]
            self._pages.slices.read(copied, rows)
            intact = 0
            for block, run in groupby(one.block for one in copied):
                if any(self._stamps[page] != stamps[page] for page in block.pages):
                    break
                intact += len(list(run))
            return intact

        self._write_entries(self._slice_keys(save.blocks), [0] * len(slices), copy)

    def _slice_keys(self, blocks: Sequence[Block]) -> list[bytes]:
        count = self._pages.slices.count
        return [key for block in blocks for key in self._keys.of_slices(block.key, count(block.kind))]

    def _locate(self, keys: Sequence[bytes], page_keys: Sequence[bytes] = ()) -> list[_Found]:
        """Look up pages or blocks. `page_keys` has, for each, the key of a released entry that would hold it."""
        entry_keys = list(map(self._keys.of, keys))
        present = self._call_with_timeout(self._has, entry_keys) if keys else []
        locations = [_Found.CURRENT if has else _Found.NOWHERE for has in present]
        lacking = [index for index, has in enumerate(present) if not has]
        if self._pages.released and page_keys and lacking:
            answers = self._call_with_timeout(self._has, [page_keys[index] for index in lacking])
            for index in itertools.compress(lacking, answers):
                locations[index] = _Found.RELEASED
        self._note_changes(dict(zip(entry_keys, present, strict=True)))
        with self._changes_lock:  # the router may count on these, but a save must still find their own entries missing
            self._changes.update(dict.fromkeys(itertools.compress(entry_keys, locations), True))
        return locations

    def _has_every_slice(self, blocks: list[Block]) -> bool:
        """Return whether the blocks are whole. One that has lost a slice stops being listed, until a save mends it."""
        keys = self._slice_keys(blocks)
        present = dict(zip(keys, self._call_with_timeout(self._has, keys) if keys else [], strict=True))
        if all(present.values()):
            return True
        each_block = (self._slice_keys([block]) for block in blocks)
        broken = [block_keys[-1] for block_keys in each_block if not all(map(present.get, block_keys))]
        self._note_changes(present | dict.fromkeys(broken, False))
        self._call_with_timeout(self._remove, broken)
        return False

    def _read_pages(self, task: FetchTask, count: int, released: ReleasedPages | None) -> None:
        """Fill up to `count` of the task's next pages, from their own entries or from released ones."""

        def take(entries: Entries, _: int, intact: int, is_last: bool) -> None:
            # The hit's last page is of no use if it was computed with another token after it.
            depends_on_token = not (released and released.lacks_draft)
            if is_last and depends_on_token and not task.may_end_with(intact - 1, entries.token(intact - 1)):
                intact -= 1
            if intact:
                rows = released.pages(entries.pages[:intact]) if released else entries.pages
                self._pages.write(rows, task.pages[:intact])
                task.found(self.name, intact)

        if released:
            self._read_entries(task, task.keys[:count], released.entry_bytes, take)
        else:
            self._read_entries(task, list(map(self._keys.of, task.keys[:count])), self._pages.page_bytes, take)

    def _read_blocks(self, task: FetchTask, keys: list[bytes], targets: list[BlockPages]) -> bool:
        """Fill blocks from the entries of their slices, and return whether all were intact."""
        slices = self._pages.slices.of(targets)

        def take(entries: Entries, first: int, intact: int, _: bool) -> None:
            self._pages.slices.write(entries.pages, slices[first : first + intact])

        return self._read_entries(task, keys, self._pages.page_bytes, take)

    def _read_released_blocks(self, task: FetchTask, page_keys: list[bytes], targets: list[BlockPages]) -> bool:
        """Fill window blocks from the released entries of their pages, and return whether all were intact."""
        released = self._pages.released
        assert released

        def take(entries: Entries, first: int, intact: int, _: bool) -> None:
            slices = self._pages.slices.of(targets[first : first + intact])
            self._pages.slices.write(released.window_slices(entries.pages[:intact]), slices)

        return self._read_entries(task, page_keys, released.entry_bytes, take)

    def _read_entries(
        self, task: FetchTask, keys: list[bytes], page_bytes: int, take: Callable[[Entries, int, int, bool], None]
    ) -> bool:
        """Read entries in batches, up to the first that is missing or damaged. Return whether all were read.

        `take` gets each batch, the index of its first key, its number of intact entries, and whether it is the last.
        """
        done = 0
        with self._readers, self._entries_buffer(page_bytes) as entries:
            while done < len(keys) and self.working and not task.cancelled.is_set():
                intact = self._call_with_timeout(self._get_intact, keys[done:], entries)
                is_last = intact < entries.count or done + intact == len(keys)
                if intact:
                    take(entries, done, intact, is_last)
                done += intact
                if is_last:
                    break
        return done == len(keys)

    def _write_entries(self, keys: list[bytes], following: list[int], copy: Callable[[list[int], Tensor], int]) -> None:
        """Store those entries that the tier lacks, in order.

        `copy` fills rows for the keys with the given indices, and returns how many at the start are valid. A page
        whose stamp has changed was evicted, so a copy of it may hold other data.
        """
        if not self.working:
            return
        with self._entries_buffer(self._pages.page_bytes) as entries:
            with self._changes_lock:
                unknown = {key: index for index, key in enumerate(keys) if key not in self._trusted}
            answers = self._call_with_timeout(self._has, list(unknown)) if unknown else []
            present = dict(zip(unknown, answers, strict=True))
            self._note_changes({key: True for key in present if present[key]})
            missing = [index for key, index in unknown.items() if not present[key]]
            # Touch the prefix before writing too, so that making room for its end does not evict its start.
            self._touch(keys)
            for first in range(0, len(missing), entries.count):
                batch = missing[first : first + entries.count]
                intact = batch[: copy(batch, entries.pages)]
                self._put([keys[index] for index in intact], [following[index] for index in intact], entries)
                self._note_changes({keys[index]: True for index in intact})
                if intact != batch:
                    break
        if missing:
            self._touch(keys)

    def _get_intact(self, keys: Sequence[bytes], entries: Entries) -> int:
        """Read one batch of entries, and return how many at its start are intact.

        A damaged entry is removed together with the entries of all later keys. Damage seldom stops at one entry, and
        the later pages have to be computed anyway.
        """
        present, whole, is_unfinished = self._get(keys[: entries.count], entries)
        if is_unfinished:
            self._pages.shards.retire(entries.buffer, is_idle=True)
        if whole < present and not entries.buffer.retired:  # retiring a buffer blanks its entries, which is not damage
            log.warning("An entry of the %s cache is damaged, and will be computed and written again", self.name)
            self._note_changes(dict.fromkeys(keys[whole:], False))
            self._remove(keys[whole:])
        return whole

    def _note_changes(self, changes: dict[bytes, bool]) -> None:
        """Record which keys were seen to be present (True) or absent (False)."""
        with self._changes_lock:
            self._changes.update(changes)
            if not self.trust_s:
                return
            for key, present in changes.items():
                if present:
                    self._trusted[key] = True
                else:
                    self._trusted.pop(key, None)

    @contextlib.contextmanager
    def _entries_buffer(self, page_bytes: int) -> Iterator[Entries]:
        """Yield a spare buffer. After a timeout the buffer is retired, because the late read may still write to it."""
        shards = self._pages.shards
        with shards.buffer(batch_bytes(page_bytes, len(shards.nearby))) as buffer:
            try:
                yield Entries(buffer, page_bytes)
            except TimeoutError:
                shards.retire(buffer, is_idle=False)
                raise

    def _call_with_timeout(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` on a new thread and return its result. A timeout or an OSError takes the tier out of use."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work(*arguments))
            except Exception as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, name=self.name, daemon=True)
        thread.start()
        try:
            return result.result(PATIENCE_S)
        except TimeoutError:
            self._suspend("it does not answer", thread)
            raise TimeoutError(f"no answer in {PATIENCE_S:g} s") from None
        except OSError as error:
            self._suspend(first_line(error))
            raise

    def _suspend(self, cause: str, stuck: threading.Thread | None = None) -> None:
        """Take the tier out of use, and probe it in the background until it works again.

        `stuck` is a thread whose call timed out. Probing starts only after that thread has ended.
        """

        def recover() -> None:
            if stuck:
                stuck.join()
            for tries in itertools.count(1):
                time.sleep(_PROBE_S * min(tries, _MAX_PROBE_BACKOFF))
                with contextlib.suppress(OSError):
                    self._probe()
                    log.warning("The %s cache works again", self.name)
                    with self._changes_lock:
                        self._trusted.clear()
                    self._down.release()
                    return

        if self._down.acquire(blocking=False):
            log.warning("Going on without the %s cache until it works again: %s", self.name, cause)
            threading.Thread(target=recover, name=f"{self.name} probe", daemon=True).start()
