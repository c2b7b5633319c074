"""Runs the scheduler's transfers beside the step loop, and brings their news back to the loop's thread."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue

from cachetools import TTLCache

from splitfire.engine.loop import Engine
from splitfire.errors import first_line
from splitfire.kv.memory import Fence, wait_for
from splitfire.kv.tier import Reading, Tier
from splitfire.protocol.peers import Prefill, Want
from splitfire.scheduler.transfers import Cancel, Fetch, Offer, Progress

log = logging.getLogger(__name__)


class Pager:
    """`lend` is for other threads. `wake` asks the loop, from any thread, to call `receive` soon."""

    def __init__(self, engine: Engine, wake: Callable[[], None]) -> None:
        self.tiers: list[Tier] = []  # in the order in which they are tried
        self._engine = engine
        self._scheduler = engine.scheduler
        self._wake = wake
        self._mail: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._readings: dict[Fetch, Reading] = {}
        self._loans: dict[str, _Loan] = {}
        self._started: list[str] = []
        self._complaints: TTLCache[tuple[str, str], bool] = TTLCache(64, 60)

    def receive(self) -> list[str]:
        """Take in what other threads have to say. Returns the ids of the requests that peers want prefilled."""
        while not self._mail.empty():
            self._mail.get()()
        started, self._started = self._started, []
        return started

    def dispatch(self) -> None:
        if not (transfers := self._scheduler.take_transfers()):
            return
        fence = self._engine.fence()
        for transfer in transfers:
            if isinstance(transfer, Fetch):
                report = partial(self._post, self._take_progress, transfer)
                self._readings[transfer] = reading = Reading(transfer, self._scheduler.capacity.page_size, report)
                threading.Thread(target=self._read, args=[reading, fence], name="fetch", daemon=True).start()
            elif isinstance(transfer, Cancel):
                if transfer.fetch in self._readings:
                    self._readings[transfer.fetch].cancel()
            elif loan := self._loans.get(transfer.name):
                loan.unsettled.add(transfer)
                loan.offers.put((transfer, fence, time.monotonic()))
            else:
                self._post(self._scheduler.settle, transfer)

    @contextlib.contextmanager
    def lend(self, question: Want | Prefill) -> Iterator["_Loan"]:
        name = question.request.id if isinstance(question, Prefill) else uuid.uuid4().hex
        loan = _Loan(name, partial(self._post, self._settle))
        self._post(self._open, loan, question)
        try:
            yield loan
        finally:
            self._post(self._close, loan)

    def _post(self, work: Callable[..., None], *arguments: object) -> None:
        self._mail.put(partial(work, *arguments))
        self._wake()

    def _read(self, reading: Reading, fence: Fence) -> None:
        try:
            wait_for(fence)
            for tier in self.tiers:
                if reading.cancelled.is_set() or not reading.pages:
                    break
                try:
                    tier.read(reading)
                except Exception as error:
                    if not reading.cancelled.is_set():
                        self._post(self._complain, tier.name, first_line(error))
        finally:
            reading.end()

    def _complain(self, tier: str, cause: str) -> None:
        if (tier, cause) not in self._complaints:
            self._complaints[tier, cause] = True
            log.warning("Reading KV failed (%s: %s), so it is computed instead", tier, cause)

    def _take_progress(self, fetch: Fetch, progress: Progress) -> None:
        self._scheduler.fetched(fetch, progress)
        if progress.ended:
            del self._readings[fetch]

    def _open(self, loan: "_Loan", question: Want | Prefill) -> None:
        self.dispatch()  # what an earlier loan of this name was offered is not for this one
        try:
            if isinstance(question, Want):
                self._scheduler.offer_cached(loan.name, question.keys, question.following)
            elif question.space != self._scheduler.space or loan.name in self._loans:
                raise ValueError
            else:
                self._scheduler.add(question.request, question.first)
                self._started.append(loan.name)
        except ValueError:
            loan.offers.put(None)
        else:
            self._loans[loan.name] = loan
            self.dispatch()

    def _settle(self, loan: "_Loan", offer: Offer) -> None:
        loan.unsettled.remove(offer)
        self._scheduler.settle(offer)

    def _close(self, loan: "_Loan") -> None:
        if self._loans.get(loan.name) is loan:
            del self._loans[loan.name]
            self._scheduler.abort(loan.name)
            for offer in loan.unsettled:
                self._scheduler.settle(offer)


class _Loan:
    def __init__(self, name: str, settle: Callable[["_Loan", Offer], None]) -> None:
        self.name = name
        self.offers: SimpleQueue[tuple[Offer, Fence, float] | None] = SimpleQueue()  # None refuses
        self.unsettled: set[Offer] = set()  # the loop's own
        self._settle = settle
        self._taken: Offer | None = None

    def next(self, wait_s: float) -> tuple[Offer, float] | None:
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
