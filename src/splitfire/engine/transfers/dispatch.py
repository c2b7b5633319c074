"""Runs the scheduler's transfers beside the step loop, and brings their results back to the loop's thread."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from cachetools import TTLCache
from msgspec.structs import replace

from splitfire.engine.loop import Engine
from splitfire.engine.transfers.exports import KvExports
from splitfire.engine.transfers.snapshot_search import SnapshotSearch
from splitfire.errors import first_line
from splitfire.kv.memory import Fence, wait_for
from splitfire.kv.tier import HOST, PEER, CacheTier, FetchTask, StillWritingError, Tier, WritableTier
from splitfire.kv.tiers.persistent import PersistentTier
from splitfire.kv.tiers.read_cost import ReadCost
from splitfire.protocol.groups import KEY_BYTES
from splitfire.protocol.messages import WorkerLoad
from splitfire.scheduler.transfers import Cancel, Fetch, FetchProgress, Offer, Save, SnapshotSave

log = logging.getLogger(__name__)

_TIER_ORDER = (HOST, "disk", PEER, "store")  # the order in which a fetch tries the caches, before any prefiller
_MAX_SAVES = 4096  # with this many saves to the persistent tiers under way, further saves are dropped
_WARNING_INTERVAL_S = 60  # the same warning is logged at most once in this time
_MAX_RECENT_WARNINGS = 64


class KvTransfers:
    """Runs each fetch on a thread of its own, and each tier's saves on one thread for that tier.

    Those threads post their results for the loop to apply. `wake` may be called from any thread, and asks the loop
    to call `receive` soon.
    """

    def __init__(self, engine: Engine, wake: Callable[[], None]) -> None:
        self.engine = engine
        self.saves = 0  # the number of saves to the persistent tiers that are under way
        self._failures: Counter[str] = Counter()  # by tier
        self._tiers: list[CacheTier] = []  # in the order in which they are tried
        self._prefill: Tier | None = None
        self._read_cost: defaultdict[Tier, ReadCost] = defaultdict(ReadCost)
        self._host: WritableTier | None = None
        self._persistent: list[PersistentTier] = []
        self._writers: defaultdict[WritableTier, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "save")
        )
        # Dispatch as soon as a step is planned. Otherwise, on a CPU, transfers would start only after the step.
        engine.planned = self.dispatch
        self._scheduler = engine.scheduler
        self._wake = wake
        if engine.images:
            engine.images.wake = wake
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._fetch_tasks: dict[Fetch, FetchTask] = {}
        self.exports = KvExports(engine.scheduler, self._post, self.dispatch, self._fetch_tasks.values())
        self._recent_warnings: TTLCache[str, bool] = TTLCache(_MAX_RECENT_WARNINGS, _WARNING_INTERVAL_S)

    def load(self) -> WorkerLoad:
        """Return the scheduler's load, with the state of the tiers and the runner's eager steps."""
        down = [tier.name for tier in self._persistent if not tier.working]
        return replace(
            self._scheduler.load(),
            saves=self.saves,
            encoded_images=self.engine.images.encoded if self.engine.images else 0,
            tiers_down=down,
            tier_failures=dict(self._failures),
            eager_steps=dict(self.engine.runner.eager_steps),
        )

    def add_host(self, tier: WritableTier) -> None:
        self._host = tier
        self._add(tier)

    def grow_host(self, count: int) -> None:
        """Give the scheduler `count` more host pages. Any thread may call this."""
        self._post(self._scheduler.cache.host.grow, count)

    def add_persistent(self, tier: PersistentTier) -> None:
        self._persistent.append(tier)
        self._scheduler.allocator.has_persistent_tiers = True
        self._add(tier)

    def add_peers(self, cached: CacheTier, prefill: Tier) -> None:
        self._add(cached)
        self._prefill = prefill

    def take_changes(self) -> dict[str, dict[bytes, bool]]:
        """Return, for each cache, the keys that have entered (True) or left (False) it since the last call."""
        changes = {"device": self._scheduler.pool.take_changes(), "host": self._scheduler.cache.host.take_changes()}
        changes |= {tier.name: tier.take_changes() for tier in self._persistent}
        return _for_router(changes.items())

    def list_contents(self) -> dict[str, dict[bytes, bool]]:
        """Return every key on the device and on the host, as if it had just entered.

        The persistent tiers list their keys in the background, so a later `take_changes` returns those keys.
        """
        for tier in self._persistent:
            self._writers[tier].submit(tier.list_entries).add_done_callback(lambda _: self._wake())
        pools = {"device": self._scheduler.pool, "host": self._scheduler.cache.host}
        return _for_router((name, dict.fromkeys(pool.keys, True)) for name, pool in pools.items())

    def receive(self) -> list[str]:
        """Run the work that other threads have posted. Return the ids of new requests that peers want prefilled."""
        while not self._posted.empty():
            self._posted.get()()
        started = self.exports.started
        self.exports.started = []
        return started

    def dispatch(self) -> None:
        """Start the transfers that the scheduler has ordered since the last call."""
        transfers = self._scheduler.take_transfers()
        if not transfers:
            return
        fence = self.engine.fence()
        for transfer in transfers:
            if isinstance(transfer, Fetch):
                report = partial(self._post, self._take_progress, transfer)
                task = FetchTask(transfer, self._scheduler.capacity, report)
                self._fetch_tasks[transfer] = task
                threading.Thread(target=self._read, args=[task, fence], name="fetch", daemon=True).start()
            elif isinstance(transfer, Cancel):
                if transfer.fetch in self._fetch_tasks:
                    self._fetch_tasks[transfer.fetch].cancel()
            elif isinstance(transfer, Save | SnapshotSave):
                self._save(transfer, fence)
            elif isinstance(transfer, Offer):
                self.exports.deliver(transfer, fence)

    def _add(self, tier: CacheTier) -> None:
        self._tiers = sorted([*self._tiers, tier], key=lambda entry: _TIER_ORDER.index(entry.name))

    def _post(self, work: Callable[..., None], *arguments: object) -> None:
        """Have the loop's thread call `work`. Any thread may call this."""
        self._posted.put(partial(work, *arguments))
        self._wake()

    def _read(self, task: FetchTask, fence: Fence) -> None:
        """Run a fetch, trying each tier in turn. A tier's failure is logged, and counts as a miss."""
        try:
            wait_for(fence)
            if task.snapshot:
                attempt = partial(self._attempt, task)
                SnapshotSearch(task, self._tiers, attempt, self._read_cost, self._page_s()).run(self._prefill)
                return
            for tier in self._tiers:
                if task.pages:
                    self._attempt(task, tier, partial(self._read_if_quicker, tier, task))
            # A prefiller is no quicker than this worker, but is used because it keeps this worker's streams going.
            if self._prefill and task.pages:
                self._attempt(task, self._prefill, partial(self._prefill.read, task))
        finally:
            task.end()

    def _attempt(self, task: FetchTask, tier: Tier, work: Callable[[], int | None]) -> int | None:
        """Return the result of a tier's work for a fetch, or None if the work fails or the fetch is cancelled."""
        if task.cancelled.is_set():
            return None
        try:
            return work()
        except Exception as error:
            if not task.cancelled.is_set():
                self._post(self._fail, tier, "Reading KV failed (%s: %s), so it is computed", error)
            if isinstance(error, StillWritingError):  # no other tier may write to those pages
                self._post(self._withhold, task.fetch, error)
                task.cancel()
            return None

    def _read_if_quicker(self, tier: Tier, task: FetchTask) -> None:
        """Read from the tier, unless computing the pages is expected to be quicker."""
        read_cost = self._read_cost[tier]
        if read_cost.beats_recompute(len(task.keys), self._page_s()):
            first_before = task.first
            started_s = time.monotonic()
            tier.read(task)
            read_cost.observe(task.first - first_before, time.monotonic() - started_s)

    def _page_s(self) -> float | None:
        """Return the time to compute a page, if that has been measured."""
        token_s = self._scheduler.prefill_budget.token_s
        return token_s and token_s * self._scheduler.capacity.page_size

    def _withhold(self, fetch: Fetch, error: StillWritingError) -> None:
        """Keep the target pages of a stalled read out of use until the read can no longer write to them."""
        offer = self._scheduler.withhold(fetch, error.pages)
        error.finished.add_done_callback(lambda _: self._post(self._scheduler.cache.settle, offer))

    def _save(self, save: Save | SnapshotSave, fence: Fence) -> None:
        """Queue a save for the host tier if it names host pages, and otherwise for every persistent tier."""
        if isinstance(save, Save) and save.host_pages and self._host:
            spilled = partial(self._scheduler.cache.spilled, save)
            self._queue(self._host, partial(self._host.write, save), fence, spilled)
            return
        groups = self._scheduler.capacity.groups
        for tier in self._persistent:
            if isinstance(save, Save):
                self._write(tier, partial(tier.write, save), fence)
            elif groups:
                self._write(tier, partial(tier.write_snapshot, save, groups), fence)

    def _write(self, tier: PersistentTier, work: Callable[[], None], fence: Fence) -> None:
        """Queue work that changes a persistent tier, unless too much is waiting already."""

        def ended(_: bool) -> None:
            self.saves -= 1

        if self.saves < _MAX_SAVES:
            self.saves += 1
            self._queue(tier, work, fence, ended)

    def _queue(self, tier: WritableTier, work: Callable[[], None], fence: Fence, ended: Callable[[bool], None]) -> None:
        """Run `work` on the tier's writing thread. The loop then tells `ended` whether it succeeded."""

        def write() -> None:
            try:
                wait_for(fence)
                work()
            except Exception as error:
                self._post(self._fail, tier, "Saving KV to the %s cache failed: %s", error)
                self._post(ended, False)
            else:
                self._post(ended, True)

        self._writers[tier].submit(write)

    def _fail(self, tier: Tier, message: str, error: Exception) -> None:
        """Count a tier's failure, and log it unless the same line was logged recently."""
        self._failures[tier.name] += 1
        line = message % (tier.name, getattr(error, "strerror", None) or first_line(error))
        if line not in self._recent_warnings:
            self._recent_warnings[line] = True
            log.warning("%s", line)

    def _take_progress(self, fetch: Fetch, progress: FetchProgress) -> None:
        self._scheduler.fetched(fetch, progress)
        if progress.ended:
            del self._fetch_tasks[fetch]


def _for_router(caches: Iterable[tuple[str, dict[bytes, bool]]]) -> dict[str, dict[bytes, bool]]:
    """Leave out empty caches, and the longer keys of a block's other pages. Its last page stands for the block."""
    kept = ((name, {key: has for key, has in keys.items() if len(key) == KEY_BYTES}) for name, keys in caches)
    return {name: keys for name, keys in kept if keys}
