"""Decides where a request resumes, for a model whose cache hits need a snapshot as well as KV pages.

The request starts out with the furthest snapshot on the device. If a tier may have a further one, a fetch loads the KV
and that snapshot into the device's cache, and the request then looks again. Whatever fails, the first snapshot stands.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import msgspec

from splitfire.protocol.keys import OPENER_TOKENS
from splitfire.protocol.request import Sources
from splitfire.scheduler.block_allocator import BlockAllocator
from splitfire.scheduler.cache import PrefixCache
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.sequence import Sequence
from splitfire.scheduler.transfers import Fetch, FetchProgress, SnapshotFetch
from splitfire.sizes import cdiv

# KV that matches this many pages past the snapshot shows a prefix that requests share, which deserves a snapshot.
_BRANCH_PAGES = 2
_MOST_RESUME_POINTS = 4
_MOST_DUE = 8  # snapshots in one prompt, beyond which no more are made for other requests


class Resumption(NamedTuple):
    """What the caches on this worker have for a waiting request. Positions count pages."""

    matched: int  # how far KV matches, on the device and then on the host
    at: int  # the furthest snapshot that is on the device, with its KV
    host_at: int  # the same, counting the host's pages too
    end: int  # how far a fetch would look; there is no fetch unless this is past `at`
    pinned: list[int]  # the device's pages of those two snapshots
    fetched_pages: int  # the blank pages that the fetch needs for a snapshot


class Resumer:
    def __init__(self, capacity: Capacity, cache: PrefixCache, blocks: BlockAllocator) -> None:
        self._capacity = capacity
        self._cache = cache
        self._pool = cache.device
        self._blocks = blocks
        self._groups = blocks.groups
        self._snapshots = blocks.snapshots

    def find(self, sequence: Sequence, on_device: int, on_host: int, has_persistent_tiers: bool) -> Resumption:
        """Look for snapshots, given how many of the sequence's pages the device has, and then the host."""
        keys = sequence.keys
        matched = on_device + on_host
        at = self._snapshots.furthest(keys, on_device)
        host_at = self._snapshots.furthest(keys, matched, on_host_too=True) if self._cache.host.size else at
        held = self._pool.find(self._snapshots.page_keys(keys, at))
        if self._uses_prefiller(sequence, host_at):
            end = self._handoff_point(sequence)
        elif has_persistent_tiers:
            end = sequence.reusable_pages
        else:
            end = max(host_at, min(sequence.sources.held_pages, sequence.reusable_pages))
        if end > at:
            pinned = held + self._pool.find_each(self._snapshots.page_keys(keys, host_at, after=at))
            blank = self._groups.most_snapshot_pages(end - at)
            # A request that nearly fills the pool has no room for two snapshots.
            room = self._pool.size - self._cache.withheld - cdiv(len(sequence.tokens), self._capacity.page_size)
            if len(pinned) + blank <= room:
                return Resumption(matched, at, host_at, end, pinned, blank)
        return Resumption(matched, at, at, at, held, 0)

    def pages_to_take(self, sequence: Sequence, found: Resumption) -> int:
        """Return how many available pages the sequence's blocks would take, now or before its prompt ends."""
        to_come = self._groups.working_pages(len(sequence.tokens)) - len(found.pinned)
        return self._pool.count_idle(found.pinned) + max(found.fetched_pages, to_come)

    def host_keys(self, sequence: Sequence, found: Resumption) -> list[bytes]:
        """Return the keys of the snapshot's pages that have to come from the host."""
        keys = self._snapshots.page_keys(sequence.keys, found.host_at, after=found.at)
        return [key for key in keys if key not in self._pool.keys]

    def start(
        self, sequence: Sequence, found: Resumption, host_pages: list[int], host_keys: list[bytes]
    ) -> Fetch | None:
        """Give a newly admitted sequence its snapshot, and return any fetch.

        The caller has leased `found.pinned`, the host's KV pages `host_pages`, and the host's pages of `host_keys`.
        """
        self._blocks.resume(sequence, found.at)
        sequence.computed = found.at * self._capacity.page_size
        sequence.count_matched(found.matched)
        for at in self._resume_points(sequence):
            self._blocks.keep_snapshot(sequence, at)
        if found.end <= found.at:
            self._pool.release(found.pinned)
            self._add_branch(sequence, found.matched)
            return None
        snapshot = SnapshotFetch(
            after=found.at,
            keys=sequence.keys[: found.end],
            pages=self._pool.allocate(found.fetched_pages),
            pinned=found.pinned,
            host_at=found.host_at,
            host_keys=host_keys,
            host_pages=self._cache.host.find(host_keys),
        )
        uses_prefiller = self._uses_prefiller(sequence, found.host_at)
        fetch = sequence.describe_fetch(found.end, host_pages, uses_prefiller=uses_prefiller)
        request = fetch.request
        if uses_prefiller:  # it computes all but the last token, and so ends at the snapshot
            prompt = sequence.tokens[: found.end * self._capacity.page_size + 1]
            request = msgspec.structs.replace(request, prompt=prompt, generated=[])
        return replace(fetch, request=request, snapshot=snapshot)

    def finish(self, sequence: Sequence, fetch: Fetch, progress: FetchProgress) -> None:
        """Move the sequence to the furthest snapshot that the device has now that its fetch has ended."""
        snapshot = fetch.snapshot
        assert snapshot
        if progress.snapshot_tier == "host":
            arrived = snapshot.host_keys
        else:
            arrived = self._snapshots.page_keys(snapshot.keys, progress.snapshot_at, snapshot.after)
        for page, key in zip(snapshot.pages, arrived, strict=False):
            self._cache.publish(page, key, following=0)
        filled = fetch.first + progress.pages
        matched = progress.matched
        if matched is None:  # pages that a prefiller has just computed did not match in any cache
            hit_pages = [end // self._capacity.page_size for _, end in progress.hits]
            matched = min(filled, max([fetch.first, *hit_pages]))
        at = self._snapshots.furthest(sequence.keys, filled)
        self._blocks.resume(sequence, at)
        self._pool.release(snapshot.pages + snapshot.pinned)
        self._cache.loaded(snapshot.host_pages, snapshot.host_keys)

        # The KV from there on is computed again. Other requests may be reading the cached pages, so it gets others.
        self._pool.release(sequence.pages[at : sequence.published])
        del sequence.pages[at : sequence.published]
        sequence.published = min(sequence.published, at)
        sequence.saved = min(sequence.saved, at)
        sequence.computed = at * self._capacity.page_size
        sequence.sources = Sources()
        sequence.count_matched(matched)
        # This worker's own KV may have matched further than the fetch looked.
        self._add_branch(sequence, max(matched, sequence.matched_tokens // self._capacity.page_size))

    def awaited_key(self, sequence: Sequence, found: Resumption) -> bytes | None:
        """Return the last key of the KV that lacks a snapshot, since another sequence may be about to make that."""
        return sequence.keys[found.matched - 1] if found.matched - found.host_at >= _BRANCH_PAGES else None

    def share(self, owner: Sequence, waiter: Sequence) -> None:
        """Have a running sequence make a snapshot at the end of what a waiting one has in common with it."""
        most = min(len(owner.keys), owner.reusable_pages, waiter.reusable_pages, self._prompt_snapshot(waiter))
        common = bisect_left(range(most), True, key=lambda page: owner.keys[page] != waiter.keys[page])
        if common and self._capacity.looks_ahead and owner.token_after(common) != waiter.token_after(common):
            common -= 1
        # Each snapshot costs the owner a step and the pool a state, so one that is near another is not worth making.
        assert owner.blocks
        earlier = [owner.computed // self._capacity.page_size, *(at for at in owner.blocks.due if at <= common)]
        if common - max(earlier) >= _BRANCH_PAGES and len(owner.blocks.due) < _MOST_DUE:
            self._blocks.keep_snapshot(owner, common)

    def _add_branch(self, sequence: Sequence, matched: int) -> None:
        if matched - sequence.computed // self._capacity.page_size >= _BRANCH_PAGES:
            self._blocks.keep_snapshot(sequence, min(matched, self._prompt_snapshot(sequence)))

    def _resume_points(self, sequence: Sequence) -> list[int]:
        """Return where later requests are likely to resume within this one's prompt."""
        most = self._prompt_snapshot(sequence)
        given = sequence.request.resume_points[:_MOST_RESUME_POINTS]
        points = [*given, len(sequence.request.prompt) - OPENER_TOKENS] if not sequence.hands_over else given
        return [*(min(self._before(tokens), most) for tokens in points), most]

    def _prompt_snapshot(self, sequence: Sequence) -> int:
        """Return the position of the last snapshot to make before sampling."""
        if sequence.hands_over:
            return sequence.reusable_pages
        return self._before(len(sequence.tokens) - OPENER_TOKENS)

    def _handoff_point(self, sequence: Sequence) -> int:
        """Return where a prefill worker stops. It lacks the later tokens, so it may not stop in a whole image."""
        page_size = self._capacity.page_size
        at = self._prompt_snapshot(sequence)
        while sequence.images and (run := sequence.images.whole_run_across(at * page_size)):
            at = run.start // page_size
        return at

    def _before(self, common_tokens: int) -> int:
        """Return the furthest position at which a request can resume if it has that many tokens in common."""
        return max(0, common_tokens - self._capacity.looks_ahead) // self._capacity.page_size

    def _uses_prefiller(self, sequence: Sequence, at: int) -> bool:
        missing_tokens = len(sequence.tokens) - at * self._capacity.page_size
        return sequence.needs_prefiller(missing_tokens) and self._handoff_point(sequence) > at
