"""Tracks what peers have asked of this worker. An export is one question, and the offers of pages that answer it."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import Empty, SimpleQueue

from splitfire.kv.memory import Fence, wait_for
from splitfire.kv.snapshot_task import Loan, SnapshotTask
from splitfire.kv.tier import FetchTask
from splitfire.protocol.peers import PageQuestion, Prefill, ReadCached, ReadSnapshot
from splitfire.protocol.request import Event
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.transfers import Offer


class KvExport:
    """Passes the offers for one question from the loop's thread to the thread that serves the peer."""

    def __init__(self, name: str, settle: Callable[["KvExport", Offer], None]) -> None:
        self.name = name
        # Each item is an offer, the fence to wait for before reading its pages, and the time at which it was made.
        # None means that the question is refused.
        self.offers: SimpleQueue[tuple[Offer, Fence, float] | None] = SimpleQueue()
        self.unsettled: set[Offer] = set()  # offers whose pages are still leased; only the loop's thread uses this
        self.lender: SnapshotTask | None = None  # the fetch whose pages are offered, if they are not cached yet
        self._settle = settle
        self._taken: Offer | None = None

    def next(self, wait_s: float) -> tuple[Offer, float] | None:
        """End the lease of the previous offer, and return the next offer with the time at which it was made.

        Returns None if no offer comes within `wait_s`, and raises ConnectionError if the question was refused.
        """
        if self._taken:
            self._settle(self, self._taken)
            self._taken = None
        try:
            offered = self.offers.get(timeout=wait_s)
        except Empty:
            return None
        if not offered:
            raise ConnectionError("the request cannot be prefilled here")
        self._taken, fence, offered_s = offered
        wait_for(fence)
        return self._taken, offered_s


class KvExports:
    """The exports that are open on this worker.

    Any thread may call `export_pages`, which posts its work to the loop. The loop passes new offers to `deliver`.
    `fetches` is a live view of the fetches under way.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        post: Callable[..., None],
        dispatch: Callable[[], None],
        fetches: Iterable[FetchTask] = (),
    ) -> None:
        self.started: list[str] = []  # the ids of requests that peers want prefilled
        self._scheduler = scheduler
        self._post = post
        self._dispatch = dispatch
        self._fetches = fetches
        self._open: dict[str, KvExport] = {}

    @contextlib.contextmanager
    def export_pages(self, question: PageQuestion) -> Iterator[KvExport]:
        """Start on a peer's question, and yield its export. Leaving the block ends the work and every lease."""
        name = question.request.id if isinstance(question, Prefill) else uuid.uuid4().hex
        export = KvExport(name, partial(self._post, self._settle))
        self._post(self._begin, export, question)
        try:
            yield export
        finally:
            self._post(self._end, export)

    def deliver(self, offer: Offer, fence: Fence) -> None:
        """Pass an offer to its export, or release the offer's pages if the export has ended."""
        if export := self._open.get(offer.name):
            export.unsettled.add(offer)
            export.offers.put((offer, fence, time.monotonic()))
        else:
            self._post(self._scheduler.cache.settle, offer)

    def without_failures(self, events: list[Event]) -> list[Event]:
        """Take out the failures of peers' prefills, and tell those peers, which then compute the prompts themselves."""
        if not self._open:
            return events
        failed = {event.id for event in events if event.error and event.id in self._open}
        for name in failed:
            self._open[name].offers.put(None)
        return [event for event in events if event.id not in failed]

    def _begin(self, export: KvExport, question: PageQuestion) -> None:
        # Flush pending offers first, so that those for an earlier export of the same name do not reach this export.
        self._dispatch()
        if isinstance(question, ReadCached):
            self._offer_kv(export, question)
        elif isinstance(question, ReadSnapshot):
            self._offer_snapshot(export, question)
        elif self._queue(question):
            self.started.append(export.name)
        else:
            export.offers.put(None)
            return
        self._open[export.name] = export
        self._dispatch()

    def _offer_kv(self, export: KvExport, question: ReadCached) -> None:
        keys = question.keys
        for lender, loan in self._loans():
            if keys and keys[-1] in loan.pages and (pages := self._borrow(export, lender, loan, keys)) is not None:
                self._scheduler.cache.offer(Offer(export.name, pages))
                return
        self._scheduler.cache.offer_cached(export.name, keys, question.following)

    def _offer_snapshot(self, export: KvExport, question: ReadSnapshot) -> None:
        blocks = self._scheduler.allocator.blocks
        keys = question.keys
        if not blocks:
            self._scheduler.cache.offer(Offer(export.name, []))
            return
        for lender, loan in self._loans():
            if loan.at == len(keys) > max(question.after, question.beyond) and loan.last_key == keys[-1]:
                pages = self._borrow(export, lender, loan, blocks.snapshots.page_keys(keys, loan.at, question.after))
                if pages is not None:
                    self._scheduler.cache.offer(Offer(export.name, pages, snapshot_at=loan.at))
                    return
        blocks.snapshots.offer(export.name, keys, question.after, question.beyond)

    def _loans(self) -> list[tuple[SnapshotTask, Loan]]:
        """Return what the fetches have loaded from this worker's tiers while they wait for a prefiller."""
        snapshots = (task.snapshot for task in self._fetches if task.snapshot)
        return [(snapshot, loan) for snapshot in snapshots if (loan := snapshot.loan)]

    def _borrow(self, export: KvExport, lender: SnapshotTask, loan: Loan, keys: list[bytes]) -> list[int] | None:
        """Return the keys' pages, from the loan or else from the cache, or None if some are in neither."""
        pool = self._scheduler.pool
        if not all(key in loan.pages or key in pool.keys for key in keys) or not lender.lend(loan):
            return None
        export.lender = lender
        return [loan.pages[key] if key in loan.pages else pool.find([key])[0] for key in keys]

    def _queue(self, question: Prefill) -> bool:
        """Add a peer's prefill to the scheduler, and return whether the scheduler accepted it."""
        if question.namespace == self._scheduler.namespace and question.request.id not in self._open:
            with contextlib.suppress(ValueError):
                self._scheduler.add(question.request, question.first, question.snapshot_after or 0)
                return True
        return False

    def _settle(self, export: KvExport, offer: Offer) -> None:
        export.unsettled.remove(offer)
        self._scheduler.cache.settle(offer)

    def _end(self, export: KvExport) -> None:
        if export.lender:
            export.lender.take_back()
        if self._open.get(export.name) is export:
            del self._open[export.name]
            self._scheduler.abort(export.name)
            for offer in export.unsettled:
                self._scheduler.cache.settle(offer)
