"""Performs the operations on one rank's part of the KV pages.

The leader calls the other ranks' shards through sockets, so arguments and results are plain data.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from splitfire.kv.blocks import Placement
from splitfire.kv.memory import HostPages, PageMemory
from splitfire.kv.placements import PageRun, match_placements
from splitfire.kv.remote.base import RemoteMemory, RemoteRegion
from splitfire.kv.remote.cuda_ipc import CudaIpc
from splitfire.kv.remote.mooncake import Mooncake
from splitfire.kv.spans import ByteRun, Spans, append_or_merge, match, size_of
from splitfire.kv.staging import CAN_SHARE, Box, BufferHandle, Bytes, HostBuffer, Range, pack, unpack
from splitfire.kv.storage.base import ReadResult, Storage
from splitfire.kv.storage.entries import Entries, EntriesPlace
from splitfire.kv.storage.files import EntryFiles
from splitfire.kv.storage.store import StoreEntries, join
from splitfire.kv.tier import StillWritingError
from splitfire.protocol.groups import BlockKind

BlockCopy = tuple[BlockKind, list[int], list[int]]  # a block's kind, its pages on a peer, and its pages here


class RankLayout(msgspec.Struct):
    """Which bytes a rank holds of a whole page and of each kind of block that is cached."""

    spans: Spans
    page_bytes: int
    blocks: dict[BlockKind, list[Placement]]


class RankHandle(msgspec.Struct, array_like=True):
    """A handle on a rank's memory, and its layout. A model without blocks sends only the first two fields."""

    memory: bytes
    spans: Spans
    page_bytes: int = 0
    blocks: dict[BlockKind, list[Placement]] = {}


class _Attachment(NamedTuple):
    """One of a peer's ranks, and what this rank reads from it."""

    region: RemoteRegion
    has_kv: bool
    block_runs: dict[BlockKind, list[PageRun]]


# A factory for each transport that reads remote memory. It takes the rank's memory, machine id and address.
REMOTE_MEMORIES: dict[str, Callable[[PageMemory, str, str], RemoteMemory]] = {
    "cuda-ipc": lambda memory, machine, host: CudaIpc(memory, machine),
    "mooncake": lambda memory, machine, host: Mooncake(memory, host),
}

# A factory for each persistent tier's storage, as a rank other than the leader opens it.
STORAGES: dict[str, Callable[..., Storage]] = {
    "disk": EntryFiles,
    "store": lambda host, port: StoreEntries(join((host, port))),
}


class Shard:
    """One rank's part of the pages, with its part of the host cache and its access to buffers, tiers and peers.

    `host` is the rank's address. It is given if the rank may be on another machine than its leader.
    """

    def __init__(self, memory: PageMemory, machine: str, host: str | None = None) -> None:
        self._memory = memory
        self._machine = machine
        self._host = host
        self.buffers: dict[str, HostBuffer] = {}  # by name
        self.storages: dict[str, Storage] = {}  # by the tier's name
        self._remotes: dict[str, RemoteMemory] = {}  # by the transport's name
        self._attached: dict[str, list[_Attachment]] = {}  # by the peer's instance
        self._stalled: dict[str, set[Future[None]]] = {}  # reads that may still write, by the peer's instance

    def layout(self) -> RankLayout:
        spec = self._memory.spec
        kinds: tuple[BlockKind, ...] = ("window", "state")
        layouts = {kind: spec.block_layout(kind) for kind in kinds}
        blocks = {kind: layout.placements for kind, layout in layouts.items() if layout.whole_bytes}
        return RankLayout(self._memory.spans, self._memory.page_bytes, blocks)

    def read_ranges(self, ranges: Sequence[Range]) -> memoryview:
        """Return those bytes of this rank's pool, end to end."""
        packed, runs = self._stage(ranges)
        self._memory.copy_page_runs(self._pool, packed, [PageRun(0, pool, 0, at, size) for pool, at, size in runs])
        return packed.numpy().reshape(-1).data

    def write_ranges(self, ranges: Sequence[Range], data: memoryview) -> None:
        """Fill those bytes of this rank's pool from `data`, which is laid out as `read_ranges` returns it."""
        self._upload(ranges, lambda packed: np.copyto(packed, np.frombuffer(data, np.uint8)))

    def make_buffer(self, name: str, size: int, is_shared: bool) -> BufferHandle | None:
        """Make a buffer. Return a handle with which other ranks can open it, if it is shared and this system can."""
        if is_shared and CAN_SHARE:
            with contextlib.suppress(OSError):
                self.buffers[name] = HostBuffer.shared(name, size)
                return self.buffers[name].handle
        self.buffers[name] = HostBuffer.private(name, size)
        return None

    def open_buffer(self, handle: BufferHandle) -> bool:
        """Map another rank's buffer, and return whether that was possible."""
        try:
            buffer = HostBuffer.open(BufferHandle(*handle))
        except OSError:
            return False
        self.buffers[buffer.name] = buffer
        return True

    def close_buffer(self, name: str, is_idle: bool) -> None:
        """Retire a buffer. A call that is still using it keeps it mapped; `is_idle` says that there is none."""
        buffer = self.buffers.pop(name, None)
        if not buffer:
            return
        if is_idle:
            for storage in self.storages.values():
                storage.forget(buffer)
        buffer.retire()

    def to_buffer(self, name: str, ranges: list[Range], boxes: list[Box]) -> None:
        """Copy a `Part` from this rank's pool to a buffer."""
        self.fill_buffer(name, boxes, self.read_ranges(ranges))

    def fill_buffer(self, name: str, boxes: list[Box], packed: memoryview) -> None:
        """Copy a part's packed bytes to their places in a buffer."""
        unpack(boxes, np.frombuffer(packed, np.uint8), self.buffers[name].array)

    def from_buffer(self, name: str, ranges: list[Range], boxes: list[Box]) -> None:
        """Copy a `Part` from a buffer to this rank's pool."""
        self._upload(ranges, partial(pack, boxes, self.buffers[name].array))

    def open_storage(self, tier: str, *arguments: object) -> None:
        if tier not in self.storages:
            self.storages[tier] = STORAGES[tier](*arguments)

    def read_entries(self, tier: str, place: EntriesPlace, keys: Sequence[bytes]) -> ReadResult:
        return self.storages[tier].read(keys, self._entries_at(place))

    def write_entries(self, tier: str, place: EntriesPlace, keys: Sequence[bytes], following: Sequence[int]) -> None:
        self.storages[tier].write(keys, following, self._entries_at(place))

    def open_host(self, count: int) -> None:
        """Allocate this rank's part of a host cache of `count` pages."""
        self._host_pages = HostPages(self._memory, count)

    def prepare_host(self, min_pages: int) -> int:
        """Make at least `min_pages` host pages ready for use, and return how many are ready."""
        return self._host_pages.prepare(min_pages)

    def to_host(self, pages: list[int], host_pages: list[int]) -> None:
        self._host_pages.save(pages, host_pages)

    def from_host(self, host_pages: list[int], pages: list[int]) -> None:
        self._host_pages.load(host_pages, pages)

    def open_remote(self, name: str, leader_host: str) -> None:
        """Start the transport `name` on this rank."""
        self._remotes[name] = REMOTE_MEMORIES[name](self._memory, self._machine, self._host or leader_host)

    def handle(self, name: str) -> bytes:
        """Return what a peer needs to read this rank's memory through the transport `name`."""
        return self._remotes[name].handle()

    def attach(self, name: str, peer: str, handle: bytes, preferred: int) -> None:
        """Attach to those of the peer's ranks that hold bytes which this rank needs.

        Bytes that several of the peer's ranks hold are read from rank `preferred`, or the next rank that has them.
        """
        ranks = _decode_handles(handle)
        first = preferred % len(ranks)
        ranks = ranks[first:] + ranks[:first]
        self._attached[peer] = []
        self._stalled[peer] = set()
        own = self.layout()
        kv_runs = match(own.spans, [rank.spans for rank in ranks])
        runs_by_kind = {
            kind: match_placements(placements, [rank.blocks.get(kind, []) for rank in ranks])
            for kind, placements in own.blocks.items()
        }
        for index, (rank, runs) in enumerate(zip(ranks, kv_runs, strict=True)):
            block_runs = {kind: by_rank[index] for kind, by_rank in runs_by_kind.items()}
            if runs or any(block_runs.values()):
                region = self._remotes[name].attach(rank.memory, rank.page_bytes or size_of(rank.spans), runs)
                self._attached[peer].append(_Attachment(region, bool(runs), block_runs))

    def pull(self, peer: str, peer_pages: list[int], local_pages: list[int]) -> list[int]:
        """Copy this rank's part of the peer's pages into local pages, and return an empty list.

        If the copy stalls, return the local pages that it may still write to until `settle` returns.
        """

        def copy(attachment: _Attachment) -> None:
            if attachment.has_kv:
                attachment.region.copy(peer_pages, local_pages)

        return self._pull(peer, copy)

    def pull_blocks(self, peer: str, blocks: Sequence[BlockCopy]) -> list[int]:
        """Copy this rank's part of the peer's blocks into local blocks. The result is as for `pull`."""

        def copy(attachment: _Attachment) -> None:
            runs = []
            for kind, peer_pages, local_pages in blocks:
                for source_page, source, target_page, target, size in attachment.block_runs[kind]:
                    if source_page >= len(peer_pages):
                        raise ConnectionError("the peer announced too few pages for a block")
                    runs.append(PageRun(peer_pages[source_page], source, local_pages[target_page], target, size))
            attachment.region.copy_page_runs(runs)

        return self._pull(peer, copy)

    def settle(self, peer: str) -> None:
        """Wait until the stalled reads from the peer can no longer write to any page."""
        wait(self._stalled[peer].copy())

    def detach(self, peer: str) -> None:
        for attachment in self._attached.pop(peer, ()):
            attachment.region.close()

    @property
    def _pool(self) -> Tensor:
        """All of the pages as a single row, in which a run of adjacent pages takes one copy."""
        return self._memory.pages.view(1, -1)

    def _stage(self, ranges: Sequence[Range]) -> tuple[Tensor, list[ByteRun]]:
        """Return a pinned row with room for the ranges, and the runs from the pool to that row."""
        runs: list[ByteRun] = []
        total = 0
        for start, size in ranges:
            append_or_merge(runs, ByteRun(start, total, size))
            total += size
        return self._memory.staging(1, total), runs

    def _upload(self, ranges: Sequence[Range], fill: Callable[[Bytes], None]) -> None:
        """Have `fill` write the ranges' bytes end to end, and copy them to the pool."""
        packed, runs = self._stage(ranges)
        fill(packed.numpy().reshape(-1))
        self._memory.copy_page_runs(packed, self._pool, [PageRun(0, at, 0, pool, size) for pool, at, size in runs])

    def _entries_at(self, place: EntriesPlace) -> Entries:
        name, page_bytes, first = place
        return Entries(self.buffers[name], page_bytes, first)

    def _pull(self, peer: str, copy: Callable[[_Attachment], None]) -> list[int]:
        attachments = self._attached.get(peer)
        if not attachments:
            raise ConnectionError("the peer has gone")
        stalled = self._stalled[peer]
        try:
            for attachment in attachments:
                copy(attachment)
        except StillWritingError as error:
            stalled.add(error.finished)
            error.finished.add_done_callback(stalled.discard)
            return error.pages
        return []


def _decode_handles(handle: bytes) -> list[RankHandle]:
    """Return the handles on a peer's ranks. Raises RuntimeError if they make no sense."""
    try:
        ranks = msgspec.msgpack.decode(handle, type=list[RankHandle])
    except msgspec.DecodeError as error:
        raise RuntimeError(f"its handle is malformed: {error}") from None
    placed = [(rank, one) for rank in ranks for placements in rank.blocks.values() for one in placements]
    if not ranks or any(min(one) < 0 or one.offset + one.size > rank.page_bytes for rank, one in placed):
        raise RuntimeError("its handle has no ranks, or places a block outside a page")
    return ranks
