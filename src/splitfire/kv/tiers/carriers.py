"""Divides the reading, checking and writing of a batch of entries among a worker's ranks."""

import itertools
import logging
from collections import ChainMap
from collections.abc import Sequence

from splitfire.errors import SplitfireError, first_line
from splitfire.kv.shard import Shard
from splitfire.kv.shards import Shards, deal
from splitfire.kv.storage.base import ReadResult, Storage
from splitfire.kv.storage.entries import Entries

log = logging.getLogger(__name__)


class Carriers:
    """The ranks that move a tier's entries between the tier and a buffer that they share.

    An entry's checksum covers the whole page, so each entry has one carrier, whichever ranks hold its bytes. The
    carriers are the other ranks on the leader's machine. The leader carries entries only if there is no such rank.

    Where the other machines can reach the tier too, each reads every entry into its mirror of the buffer.
    """

    def __init__(self, shards: Shards, tier: str) -> None:
        self._shards = shards
        self._tier = tier
        self._turns = itertools.count()
        self.ranks: list[int] = []  # empty until the carriers have access to the tier
        self._far: list[list[int]] = []  # the ranks of each other machine, if those read for themselves

    def use_leader(self, storage: Storage) -> None:
        self._shards.leader.storages[self._tier] = storage
        self.ranks = [0]

    def use_nearby_ranks(self, *arguments: object) -> None:
        """Have those ranks open the tier's storage, with the arguments of its factory in `STORAGES`."""
        self._shards.on_ranks(self._shards.nearby, lambda shard, _: shard.open_storage(self._tier, *arguments))
        self.ranks = self._shards.nearby

    def use_other_machines(self, *arguments: object) -> None:
        """Have the ranks on other machines open the storage too, and read for themselves if they all can."""
        ranks = list(itertools.chain(*self._shards.far))
        try:
            self._shards.on_ranks(ranks, lambda shard, _: shard.open_storage(self._tier, *arguments))
        except (OSError, SplitfireError) as error:
            self._give_up_other_machines(first_line(error))
        else:
            self._far = self._shards.far

    def read(self, keys: Sequence[bytes], entries: Entries) -> ReadResult:
        """Do what `Storage.read` does. An entry counts only if it is intact on every machine that has read it."""
        near, *far = [self._deal(len(keys), ranks) for ranks in (self.ranks, *self._far)]
        shares = dict(ChainMap(near, *far))

        def read(shard: Shard, rank: int) -> ReadResult:
            rows = shares[rank]
            return ReadResult(*shard.read_entries(self._tier, entries.place(rows.start), keys[rows.start : rows.stop]))

        results = dict(zip(shares, self._shards.on_ranks(list(shares), read), strict=True))
        entries.buffer.is_mirrored = bool(far)
        if unfinished := {rank for rank, result in results.items() if result.is_unfinished}:
            if unfinished.isdisjoint(near):
                self._give_up_other_machines("a read failed only there")
            return ReadResult(0, 0, is_unfinished=True)
        shortfalls = [
            ReadResult(rows.start + results[rank].present, rows.start + results[rank].intact)
            for rank, rows in shares.items()
            if results[rank].intact < len(rows)
        ]
        return min(shortfalls, key=lambda result: result.intact, default=ReadResult(len(keys), len(keys)))

    def write(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries, first: int = 0) -> None:
        """Do what `Storage.write` does, for the rows from `first` on."""
        shares = self._deal(len(keys), self.ranks)

        def write(shard: Shard, rank: int) -> None:
            share = slice(shares[rank].start, shares[rank].stop)
            shard.write_entries(self._tier, entries.place(first + share.start), keys[share], following[share])

        self._shards.on_ranks(list(shares), write)

    def _deal(self, count: int, ranks: list[int]) -> dict[int, range]:
        """Return each rank's share of that many entries."""
        if not ranks:
            raise ConnectionError("the ranks have no access to it yet")
        return dict(deal(count, ranks, next(self._turns)))

    def _give_up_other_machines(self, cause: str) -> None:
        log.warning("Ranks on other machines get the pages of the %s cache through the leader: %s", self._tier, cause)
        self._far = []
