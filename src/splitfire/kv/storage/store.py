"""Joins Mooncake Store, and transfers entries to and from it."""

import socket
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from splitfire.kv import mooncake_loader
from splitfire.kv.staging import HostBuffer
from splitfire.kv.storage.base import Storage, UnfinishedReadError
from splitfire.kv.storage.entries import VERSION, Entries

# Mooncake's error codes.
_TOO_LARGE = -600
_FULL = -200
_MISSING = -704
_NO_MASTER = (-900, -901)

_CONNECT_S = 2.0
_CLIENT_BYTES = 1 << 20  # the size of a buffer that Mooncake insists on; transfers use registered buffers instead


class StoreEntries(Storage):
    """The entries that a client of the store can reach."""

    def __init__(self, client: Any) -> None:
        self._client = client
        # These buffers are kept forever, because a transfer that timed out may write to its buffer at any time.
        self._registered: set[HostBuffer] = set()

    def forget(self, buffer: HostBuffer) -> None:
        if buffer in self._registered:
            self._client.unregister_buffer(buffer.tensor.data_ptr())

    def _get(self, keys: Sequence[bytes], entries: Entries) -> int:
        sizes = self._client.batch_get_into(*self._describe(keys, entries))
        if any(size < 0 and size not in (_MISSING, _TOO_LARGE, *_NO_MASTER) for size in sizes):
            raise UnfinishedReadError  # a transfer failed, perhaps by timing out, and that does not cancel it
        for index, size in enumerate(sizes):
            if size != entries.size:
                entries.mark_damaged(index)
        return len(list(takewhile(lambda size: size >= 0 or size == _TOO_LARGE, sizes)))

    def _put(self, keys: Sequence[bytes], entries: Entries) -> None:
        # A put that timed out may go on reading the buffer, but what it then stores fails its checksum.
        code = min(self._client.batch_put_from(*self._describe(keys, entries)))
        if code == _FULL:
            raise OSError("it is full, or no worker has given it memory")
        if code:
            raise OSError(f"Mooncake's error {code}")

    def _describe(self, keys: Sequence[bytes], entries: Entries) -> tuple[list[str], list[int], list[int]]:
        """Return the names, addresses and sizes for a batch call. The buffer is registered at its first use."""
        buffer = entries.buffer
        if buffer not in self._registered:
            if self._client.register_buffer(buffer.tensor.data_ptr(), buffer.tensor.nbytes):
                raise OSError(_with_cure("Mooncake cannot register a buffer"))
            self._registered.add(buffer)
        addresses = [entries.address(index) for index in range(len(keys))]
        return list(map(name_of, keys)), addresses, [entries.size] * len(keys)


def address_towards(master: tuple[str, int]) -> str:
    """Return this machine's address on the way to the master. Raises OSError if nothing listens there."""
    with socket.create_connection(master, _CONNECT_S) as connection:
        host: str = connection.getsockname()[0]
        return host


def join(master: tuple[str, int], contributed_bytes: int = 0, ssd: Path | None = None) -> Any:
    """Join the store, and return the Mooncake client. This holds the GIL until the master has answered."""
    client = mooncake_loader.load("store", "--mooncake-store").MooncakeDistributedStore()
    offload = {"enable_ssd_offload": True, "ssd_offload_path": str(ssd)} if ssd else {}
    protocol = mooncake_loader.protocol()
    name = "{}:{}".format(*master)
    local_host = address_towards(master)
    code = client.setup(local_host, "P2PHANDSHAKE", contributed_bytes, _CLIENT_BYTES, protocol, "", name, **offload)
    if code:
        raise ConnectionError(_with_cure(f"joining it failed with Mooncake's error {code}"))
    return client


def name_of(key: bytes) -> str:
    return f"splitfire-v{VERSION}-{key.hex()}"


def _with_cure(problem: str) -> str:
    """Add the usual cure, if there is one, to a failure of a call that registers host memory."""
    cure = mooncake_loader.registration_cure(on_gpu=False)
    return f"{problem}; you may need to {cure}" if cure else problem
