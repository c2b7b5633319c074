"""Divides the reading, checking and writing of a batch of entries among a worker's ranks."""

import itertools
from collections.abc import Sequence

from splitfire.kv.shard import Shard
from splitfire.kv.shards import Shards, deal
from splitfire.kv.storage.base import ReadResult, Storage
from splitfire.kv.storage.entries import Entries


class Carriers:
    """The ranks that move a tier's entries between the tier and a buffer that they share.

    An entry's checksum covers the whole page, so each entry has one carrier, whichever ranks hold its bytes. The
    carriers are the other ranks on the leader's machine. The leader carries entries only if there is no such rank.
    """

    def __init__(self, shards: Shards, tier: str) -> None:
        self._shards = shards
        self._tier = tier
        self._turns = itertools.count()
        self.ranks: list[int] = []  # empty until the carriers have access to the tier

    def use_leader(self, storage: Storage) -> None:
        self._shards.leader.storages[self._tier] = storage
        self.ranks = [0]

    def use_nearby_ranks(self, *arguments: str) -> None:
        """Have those ranks open the tier's storage, with the arguments of its factory in `STORAGES`."""
        self._shards.on_ranks(self._shards.nearby, lambda shard, _: shard.open_storage(self._tier, *arguments))
        self.ranks = self._shards.nearby

    def read(self, keys: Sequence[bytes], entries: Entries) -> ReadResult:
        """Do what `Storage.read` does."""
        shares = self._deal(len(keys))

        def read(shard: Shard, rank: int) -> ReadResult:
            rows = shares[rank]
            return ReadResult(*shard.read_entries(self._tier, entries.place(rows.start), keys[rows.start : rows.stop]))

        results = self._shards.on_ranks(list(shares), read)
        if any(result.is_unfinished for result in results):
            return ReadResult(0, 0, is_unfinished=True)
        for rows, result in zip(shares.values(), results, strict=True):
            if result.intact < len(rows):
                return ReadResult(rows.start + result.present, rows.start + result.intact)
        return ReadResult(len(keys), len(keys))

    def write(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries, first: int = 0) -> None:
        """Do what `Storage.write` does, for the rows from `first` on."""
        shares = self._deal(len(keys))

        def write(shard: Shard, rank: int) -> None:
            share = slice(shares[rank].start, shares[rank].stop)
            shard.write_entries(self._tier, entries.place(first + share.start), keys[share], following[share])

        self._shards.on_ranks(list(shares), write)

    def _deal(self, count: int) -> dict[int, range]:
        """Return each carrier's share of that many entries, in the order of the entries."""
        if not self.ranks:
            raise ConnectionError("the ranks have no access to it yet")
        return dict(deal(count, self.ranks, next(self._turns)))
