"""Keeps KV pages in Mooncake Store, which pools the memory and SSDs of a cluster's workers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitfire.kv import mooncake_loader
from splitfire.kv.pages import WorkerPages
from splitfire.kv.storage.store import StoreEntries, address_towards, join, name_of
from splitfire.kv.tiers.persistent import PersistentTier


class StoreTier(PersistentTier):
    """A client of the store whose master is at the address `master`.

    The worker gives the store `contributed_bytes` of its memory and, with `ssd`, a folder to offload that memory to.
    """

    name = "store"
    trust_s = 60.0  # looking up a key leases it, and a store whose keys are all leased accepts no new keys

    def __init__(
        self, pages: WorkerPages, stamps: list[int], master: tuple[str, int], contributed_bytes: int, ssd: Path | None
    ) -> None:
        super().__init__(pages, stamps)
        self.scope = "{}:{}".format(*master)
        mooncake_loader.load("store", "--mooncake-store")
        self._master = master
        self._contributed_bytes = contributed_bytes
        self._ssd = ssd
        self._client: Any = None
        try:
            self._probe()
        except OSError as error:
            self._suspend(f"no master answers at {self.scope} ({error.strerror or error})")

    def _has(self, keys: Sequence[bytes]) -> list[bool]:
        answers = self._client.batch_is_exist(list(map(name_of, keys)))
        if min(answers, default=0) < 0:
            raise ConnectionError(f"its master at {self.scope} does not answer")
        return [answer == 1 for answer in answers]

    def _remove(self, keys: Sequence[bytes]) -> None:
        self._client.batch_remove(list(map(name_of, keys)), True)

    def _probe(self) -> None:
        """Check that the master answers, and join the store if this worker has not joined yet."""
        local_host = address_towards(self._master)
        if not self._carriers.ranks:
            self._join(local_host)
        self._has([b"probe"])

    def _join(self, local_host: str) -> None:
        """Join the store. Each rank that carries entries is a client too, but only the leader contributes memory."""
        mooncake_loader.try_master(local_host, self.scope)
        if self._ssd:
            self._ssd.mkdir(0o700, exist_ok=True)
        if not self._client:
            self._client = join(self._master, self._contributed_bytes, self._ssd)
        if self._pages.shards.nearby:
            self._carriers.use_nearby_ranks(*self._master)
        else:
            self._carriers.use_leader(StoreEntries(self._client))
        self._carriers.use_other_machines(*self._master)
