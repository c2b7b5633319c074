"""Gives requests their slots and KV pages, reusing cached pages, and takes them back once nothing writes to them."""

from collections.abc import Collection, Iterable
from itertools import chain, islice, product
from typing import NamedTuple

from splitfire.protocol.request import Sources
from splitfire.scheduler.block_allocator import BlockAllocator
from splitfire.scheduler.cache import PrefixCache
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.resuming import Resumer, Resumption
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.state import ACTIVE, RequestState
from splitfire.scheduler.step import Row, Step
from splitfire.scheduler.transfers import Cancel, Fetch, FetchProgress, Offer, SnapshotSave, Transfer
from splitfire.sizes import cdiv

_SAVE_PAGES = 8  # a running request's new pages go to the persistent tiers in runs of this many
_MOST_COMPARED = 64  # requests that a new one is compared with, to find a prefix that they share


class Prefix(NamedTuple):
    """The cached start of a waiting request."""

    device_pages: list[int]
    host_pages: list[int]  # these follow the device's pages
    resumption: Resumption | None = None  # only for a model with window or recurrent layers


class Allocator:
    """The scheduler decides which requests run, and this class tracks the slots and pages that they hold.

    A sequence that stops running keeps its slot and pages until its last step in flight is committed and its fetch
    has ended. Steps and fetches therefore need no lease on each page.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.transfers: list[Transfer] = []  # requested, but not yet started
        self.cache = PrefixCache(capacity.pages, capacity.looks_ahead, self.transfers.append)
        self.has_persistent_tiers = False  # if so, every page is saved to them, and any page may be found in them
        self.by_slot: dict[int, Sequence] = {}
        self.free_slots = list(reversed(range(capacity.slots)))
        self.fetching: dict[Fetch, Sequence] = {}
        self._capacity = capacity
        self._pool = self.cache.device
        self._promised: dict[bytes, Sequence] = {}  # the keys of prompt pages that an active sequence will compute
        self.blocks: BlockAllocator | None = None
        self._resumer: Resumer | None = None
        self.growth_pages = 1  # what a request takes for each further page of tokens
        self.room_to_grow = 1  # what is left available for each running request
        if groups := capacity.groups:
            self.blocks = BlockAllocator(groups, self.cache, self._save_snapshot)
            self._resumer = Resumer(capacity, self.cache, self.blocks)
            self.growth_pages += groups.window_pages + groups.recent_pages
            # A request holds a second recent block only for the few steps around a page's edge.
            self.room_to_grow += groups.window_pages + cdiv(groups.recent_pages, 6)

    def keep_cached_pages(self, sequence: Sequence) -> None:
        """Have the cache evict a queued sequence's pages last, and note how many of its tokens they cover."""
        sequence.hash_full_pages()
        reusable_keys = sequence.keys[: sequence.reusable_pages]
        cached_pages = len(reusable_keys) - self.cache.lacks(reusable_keys)
        sequence.wanted = sequence.keys.copy()
        if self.blocks:
            at = self.blocks.snapshots.furthest(reusable_keys, len(reusable_keys), on_host_too=True)
            cached_pages = min(cached_pages, at)
            # A pre-empted sequence is about to leave a snapshot at its end.
            stopped = self.blocks.kept_keys(sequence) if sequence.blocks else []
            sequence.wanted = list(dict.fromkeys(stopped + self.blocks.snapshots.in_order(sequence.keys, [at])))
        sequence.uncached_tokens = len(sequence.tokens) - int(cached_pages * self._capacity.page_size)
        self.cache.retention.want(sequence.wanted)

    def plan_shared_snapshots(self, owners: Iterable[Sequence], waiters: Iterable[Sequence]) -> None:
        """Have admitted prompts make a snapshot at the end of what each queued request has in common with them.

        This cannot wait for a queued request's turn, because by then the prompt has gone past that point.
        """
        if self._resumer:
            prompts = filter(_is_in_its_prompt, owners)
            for owner, waiter in product(islice(prompts, _MOST_COMPARED), islice(waiters, _MOST_COMPARED)):
                self._resumer.share(owner, waiter)

    def find_prefix(self, sequence: Sequence) -> Prefix | None:
        """Return the sequence's cached pages on the device and on the host.

        Return None if the sequence should wait, because another one is about to compute its next page.
        """
        if self.awaits_another(sequence):
            return None
        sequence.hash_full_pages()
        keys = sequence.keys[: sequence.reusable_pages]
        device_pages, host_pages = self.cache.find(keys, sequence.token_after)
        next_keys = keys[len(device_pages) : len(device_pages) + 2]  # the first may be cached with another lookahead
        sequence.awaits = next((key for key in next_keys if key not in self._pool.keys), None)
        if not self._resumer:
            return None if self.awaits_another(sequence) else Prefix(device_pages, host_pages)

        found = self._resumer.find(sequence, len(device_pages), len(host_pages), self.has_persistent_tiers)
        if not self.awaits_another(sequence):
            sequence.awaits = self._resumer.awaited_key(sequence, found)
        if sequence.awaits and self.awaits_another(sequence):
            self._resumer.share(self._promised[sequence.awaits], sequence)
            return None
        return Prefix(device_pages[: found.end], host_pages[: max(0, found.end - len(device_pages))], found)

    def awaits_another(self, sequence: Sequence) -> bool:
        return sequence.awaits in self._promised

    def pages_to_take(self, sequence: Sequence, prefix: Prefix) -> int:
        """Return how many available pages a waiting sequence would lease: blank ones, and its idle cached ones."""
        blank = cdiv(len(sequence.tokens), self._capacity.page_size) - len(prefix.device_pages)
        in_blocks = (
            self._resumer.pages_to_take(sequence, prefix.resumption) if self._resumer and prefix.resumption else 0
        )
        return blank + self._pool.count_idle(prefix.device_pages) + in_blocks

    def spare_pages(self, running: Collection[Sequence]) -> int:
        """Return how many pages a newcomer must leave to the running sequences, or it would soon be pre-empted."""
        if not self.blocks:
            return len(running)
        prompts = filter(_is_in_its_prompt, running)
        return len(running) * self.room_to_grow + sum(map(self.blocks.owed, prompts))

    def pages_for(self, sequence: Sequence, count: int) -> int:
        """Return how many more pages a running sequence takes for a row of `count` tokens."""
        end = sequence.planned + count
        pages = max(0, cdiv(end, self._capacity.page_size) - len(sequence.pages))
        return pages + sequence.blocks.pages_for(end, sequence.certain_after(count)) if sequence.blocks else pages

    def admit(self, sequence: Sequence, prefix: Prefix, spare_pages: int) -> bool:
        """Give a waiting sequence a slot and pages for all of its tokens, if that leaves `spare_pages` available."""
        page_size = self._capacity.page_size
        device_pages, host_pages, found = prefix
        needed = cdiv(len(sequence.tokens), page_size) - len(device_pages)
        if self.pages_to_take(sequence, prefix) + spare_pages > self._pool.available:
            return False
        # Lease the cached pages first, so that making room cannot evict them.
        host_keys = self._resumer.host_keys(sequence, found) if self._resumer and found else []
        on_device = device_pages + found.pinned if found else device_pages
        on_host = host_pages + self.cache.host.find(host_keys)
        self._pool.lease(on_device)
        self.cache.host.lease(on_host)
        if not self.cache.vacate(needed + (found.fetched_pages if found else 0), needed=True):
            self._pool.release(on_device)
            self.cache.host.release(on_host)
            return False
        self.cache.retention.unwant(sequence.wanted)

        sequence.slot = self.free_slots.pop()
        self.by_slot[sequence.slot] = sequence
        sequence.pages = device_pages + self._pool.allocate(needed)
        sequence.pages_sent = 0
        sequence.published = len(device_pages)
        sequence.saved = len(device_pages)
        sequence.computed = len(device_pages) * page_size
        sequence.admissions += 1
        if self._resumer and found:
            sequence.fetch = self._resumer.start(sequence, found, host_pages, host_keys)
        else:
            sequence.fetch = sequence.plan_fetch(host_pages, self.has_persistent_tiers)
        sequence.count_hits([("device", sequence.computed)])
        self._promise(sequence)
        if sequence.fetch:
            self.fetching[sequence.fetch] = sequence
            self.transfers.append(sequence.fetch)
            sequence.move_to(RequestState.FETCHING)
        else:
            sequence.sources = Sources()
            sequence.move_to(RequestState.ADMITTED)
        return True

    def fetched(self, fetch: Fetch, progress: FetchProgress) -> Sequence:
        """Count the pages that a fetch has filled as computed, and return the fetch's sequence."""
        sequence = self.fetching[fetch]
        if not self._resumer:
            filled_tokens = (fetch.first + progress.pages) * self._capacity.page_size
            sequence.computed = min(filled_tokens, len(sequence.tokens) - 1)
        elif progress.ended:
            self._resumer.finish(sequence, fetch, progress)
            if sequence.state is RequestState.FETCHING:
                self._promise(sequence)
        else:  # the pages are of no use until a snapshot has come too
            return sequence
        sequence.prefilled_s = progress.prefilled_s
        sequence.count_hits(progress.hits)
        self.publish(sequence)
        if progress.ended:
            del self.fetching[fetch]
            self.cache.loaded(fetch.host_pages, fetch.keys[: len(fetch.host_pages)])
            sequence.fetch = None
            if sequence.state is RequestState.FETCHING:
                sequence.sources = Sources()
                sequence.move_to(RequestState.ADMITTED)
            else:
                self.release_if_unused(sequence)
        return sequence

    def add_row(self, sequence: Sequence, step: Step, row: Row) -> None:
        """Add a row to the step, and give its tokens pages."""
        step.rows.append(row)
        if self.blocks:
            self.blocks.fold(sequence, row)
        self.extend(sequence, step, row.count)

    def extend(self, sequence: Sequence, step: Step, tokens: int) -> None:
        """Count that many more tokens as in flight, give them pages, and have the step tell the device of new pages."""
        assert sequence.slot is not None
        sequence.in_flight += tokens
        missing = cdiv(sequence.planned, self._capacity.page_size) - len(sequence.pages)
        if missing > 0:
            sequence.pages += self._pool.allocate(missing)
        for place in range(sequence.pages_sent, len(sequence.pages)):
            step.new_pages.append((sequence.slot, place, sequence.pages[place]))
        sequence.pages_sent = len(sequence.pages)
        if self.blocks:
            self.blocks.extend(sequence, step)

    def publish(self, sequence: Sequence) -> None:
        """Enter the sequence's newly completed pages in the prefix cache."""
        while sequence.published < sequence.computed // self._capacity.page_size:
            sequence.hash_full_pages()
            key = sequence.keys[sequence.published]
            self.cache.publish(sequence.pages[sequence.published], key, sequence.token_after(sequence.published + 1))
            self._promised.pop(key, None)
            sequence.published += 1
        if sequence.published - sequence.saved >= _SAVE_PAGES:
            self._save(sequence, first_page=sequence.saved)

    def kept_keys(self, sequence: Sequence) -> list[bytes]:
        """Return the keys of all that a sequence which has just stopped leaves in the cache."""
        return self.blocks.kept_keys(sequence) if self.blocks else sequence.keys[: sequence.published]

    def offer_pages(self, sequence: Sequence) -> bool:
        """Offer another worker the new pages of a prefill for it, and return whether they were the last."""
        page_size = self._capacity.page_size
        name = sequence.request.id
        is_complete = sequence.computed == len(sequence.tokens) - 1
        end = cdiv(sequence.computed, page_size) if is_complete else sequence.computed // page_size
        if end > sequence.offered or is_complete:
            pages = sequence.pages[sequence.offered : end]
            self.cache.offer(Offer(name, pages, sequence.cached_tokens, last=is_complete and not sequence.blocks))
            sequence.offered = end
        if is_complete and sequence.blocks:
            if end > sequence.offered_snapshot:
                held = sequence.blocks
                window = (pages for index, pages in held.window.items() if index >= sequence.offered_snapshot)
                pages = list(chain(*(state.pages for state in held.states[-1:]), *window))
                self.cache.offer(Offer(name, pages, sequence.cached_tokens, snapshot_at=end))
            else:
                self.cache.offer(Offer(name, [], sequence.cached_tokens, snapshot_at=0))
        return is_complete

    def stop(self, sequence: Sequence) -> None:
        """Wind up the work of a sequence that has just been pre-empted or has just ended."""
        # Save every page again: a tier may have evicted the first ones, and those are the ones to keep longest.
        self._save(sequence, first_page=0)
        if sequence.images:
            sequence.images.stop()
        if sequence.fetch:
            self.transfers.append(Cancel(sequence.fetch))
        for key in sequence.keys[sequence.published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        self.release_if_unused(sequence)

    def release_if_unused(self, sequence: Sequence) -> None:
        """Take back a stopped sequence's slot and pages, unless a step in flight or a fetch still uses them."""
        if sequence.slot is None or sequence.in_flight or sequence.fetch:
            return
        if self.blocks:
            self.blocks.release(sequence)
        else:
            self._pool.release(sequence.pages)
        self.free_slots.append(sequence.slot)
        del self.by_slot[sequence.slot]
        sequence.slot = None
        sequence.pages = []
        sequence.move_to(RequestState.FINISHED if sequence.state is RequestState.FINISHING else RequestState.WAITING)

    def check(self) -> None:
        """Raise AssertionError if a page, a slot or a promise has leaked."""
        on_device = [sequence.pages for sequence in self.by_slot.values()]
        on_host = [fetch.host_pages for fetch in self.fetching]
        on_device += [sequence.blocks.pages for sequence in self.by_slot.values() if sequence.blocks]
        for snapshot in (fetch.snapshot for fetch in self.fetching if fetch.snapshot):
            on_device += [snapshot.pages, snapshot.pinned]
            on_host.append(snapshot.host_pages)
        self.cache.check(on_device, on_host)
        if sorted([*self.by_slot, *self.free_slots]) != list(range(self._capacity.slots)):
            raise AssertionError("a slot is lost, or is both free and in use")
        if any(sequence.state in (RequestState.WAITING, RequestState.FINISHED) for sequence in self.by_slot.values()):
            raise AssertionError("a sequence holds a slot in a state that has none")
        if any(sequence.state not in ACTIVE for sequence in self._promised.values()):
            raise AssertionError("a page is promised by a sequence that has stopped")

    def _promise(self, sequence: Sequence) -> None:
        for key in sequence.keys[sequence.published :]:
            self._promised.setdefault(key, sequence)

    def _save_snapshot(self, save: SnapshotSave) -> None:
        if self.has_persistent_tiers:
            self.transfers.append(save)

    def _save(self, sequence: Sequence, first_page: int) -> None:
        if self.has_persistent_tiers and sequence.published:
            self.transfers.append(self.cache.describe(sequence.keys[first_page : sequence.published]))
        sequence.saved = sequence.published


def _is_in_its_prompt(sequence: Sequence) -> bool:
    """Whether an admitted sequence is still fetching or computing its prompt."""
    return sequence.is_prefilling or sequence.state is RequestState.FETCHING
