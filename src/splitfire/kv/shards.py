"""Lets the leader work with all of a worker's ranks at once, and moves their parts of pages to and from buffers.

The ranks on a machine map the same host buffers, and each copies its own part. Only a rank on another machine than
the leader's may have to send and receive its bytes through the leader.
"""

import contextlib
import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from splitfire.kv.memory import PageMemory
from splitfire.kv.shard import Shard
from splitfire.kv.staging import Bytes, HostBuffer, Part, pack, unpack

T = TypeVar("T")

_STAGING_BYTES = 16 << 20
_MAX_THREADS = 4096  # high, because calls that wait for a frozen peer must not keep other calls waiting


class Shards:
    """The shards of a worker's ranks, of which the leader's is the first.

    `memory` is the leader's part. Each of `others` is a function that calls the methods of another rank's `Shard`.
    """

    def __init__(self, memory: PageMemory, machine: str, others: Sequence[Callable[..., Any]] = ()) -> None:
        self.leader = Shard(memory, machine)
        self._memory = memory
        self._shards = [self.leader, *(cast(Shard, _ShardProxy(call)) for call in others)]
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "shard")
        self._buffers: dict[int, HostBuffer] = {}  # by address
        self._spare: defaultdict[int, list[HostBuffer]] = defaultdict(list)  # by size
        self._machines = self._find_machines()
        self.nearby = self._machines[0][1:]  # the other ranks that share the leader's buffers
        self.far = self._machines[1:]  # the ranks of each other machine, which has a mirror of each buffer

    def __len__(self) -> int:
        return len(self._shards)

    def on_ranks(self, ranks: Sequence[int], work: Callable[[Shard, int], T]) -> list[T]:
        """Run `work(shard, rank)` for those ranks at once, and return the results in the same order.

        Every call has ended by the time that this method returns or raises.
        """
        futures = [self._threads.submit(work, self._shards[rank], rank) for rank in ranks[1:]]
        try:
            first_results = [work(self._shards[rank], rank) for rank in ranks[:1]]
        finally:
            wait(futures)
        return [*first_results, *(future.result() for future in futures)]

    def on_each_rank(self, work: Callable[[Shard, int], T]) -> list[T]:
        return self.on_ranks(range(len(self)), work)

    def source_orders(self) -> list[list[int]]:
        """Return orders in which to prefer the ranks for bytes that several hold. Taking turns shares the work.

        The leader has the most else to do, and a rank on another machine is the dearest to read.
        """
        far = [rank for ranks in self.far for rank in ranks]
        turns = range(max(1, len(self.nearby), len(far)))
        return [[*_rotated(self.nearby, turn), 0, *_rotated(far, turn)] for turn in turns]

    @contextlib.contextmanager
    def buffer(self, size: int) -> Iterator[HostBuffer]:
        """Lend a buffer that the ranks share. It is lent again later, unless it has been retired meanwhile."""
        try:
            buffer = self._spare[size].pop()
        except IndexError:
            buffer = self._new_buffer(size)
        buffer.is_mirrored = False
        try:
            yield buffer
        finally:
            if not buffer.retired:
                self._spare[size].append(buffer)

    def retire(self, buffer: HostBuffer, *, is_idle: bool) -> None:
        """Give up a buffer that a read may still write to. With `is_idle`, every call that used it has returned."""
        buffer.retired = True  # before any rank blanks it
        self._buffers.pop(buffer.tensor.data_ptr(), None)
        self.on_each_rank(lambda shard, _: shard.close_buffer(buffer.name, is_idle))

    def in_batches(self, items: Sequence[T], row_bytes: int) -> Iterator[tuple[Tensor, Sequence[T]]]:
        """Split the items into batches, and yield each batch after a host tensor that has a row for each item."""
        count = max(1, _STAGING_BYTES // row_bytes)
        with contextlib.ExitStack() as stack:
            if len(self) == 1:
                rows = self._memory.staging(min(count, len(items)), row_bytes)
            else:
                rows = stack.enter_context(self.buffer(count * row_bytes)).tensor.view(count, row_bytes)
            for first in range(0, len(items), count):
                yield rows, items[first : first + count]

    def copies_directly(self, rows: Tensor) -> bool:
        """Return whether there is one rank, which may copy straight between its pages and `rows`.

        A GPU may not if the rows are in one of the buffers. Those are not pinned, so that they can be retired.
        """
        return len(self) == 1 and not (self._memory.pages.is_cuda and self._buffer_of(rows))

    def gather(self, parts: Sequence[Part], rows: Tensor) -> None:
        """Copy each rank's part to `rows`. The parts' boxes count from the start of the storage of `rows`."""
        buffer = self._buffer_of(rows)

        def copy(shard: Shard, rank: int) -> None:
            part = parts[rank]
            if buffer and rank in self._machines[0]:
                shard.to_buffer(buffer.name, *part)
            else:
                unpack(part.boxes, np.frombuffer(shard.read_ranges(part.ranges), np.uint8), _storage_of(rows))

        self.on_ranks(_with_work(parts), copy)

    def scatter(self, rows: Tensor, parts: Sequence[Part]) -> None:
        """Fill each rank's part from `rows`, which is the reverse of `gather`."""
        buffer = self._buffer_of(rows)
        if buffer and buffer.is_mirrored:
            self.on_ranks(_with_work(parts), lambda shard, rank: shard.from_buffer(buffer.name, *parts[rank]))
            return
        # On another machine, ranks that have equal parts get one copy between them. The first passes it to its twins.
        twins: dict[int, list[int]] = {rank: [] for rank in _with_work(parts)}
        for ranks in self.far if buffer else ():
            for first, second in itertools.combinations(ranks, 2):
                if first in twins and second in twins and parts[first] == parts[second]:
                    twins[first].append(second)
                    del twins[second]

        def copy(shard: Shard, rank: int) -> None:
            part = parts[rank]
            if buffer and rank in self._machines[0]:
                shard.from_buffer(buffer.name, *part)
                return
            packed = np.empty(part.size, np.uint8)
            pack(part.boxes, _storage_of(rows), packed)
            if buffer and twins[rank]:
                shard.fill_buffer(buffer.name, part.boxes, packed.data)
                self.on_ranks([rank, *twins[rank]], lambda twin, _: twin.from_buffer(buffer.name, *part))
            else:
                shard.write_ranges(part.ranges, packed.data)

        self.on_ranks(list(twins), copy)

    def _buffer_of(self, rows: Tensor) -> HostBuffer | None:
        return self._buffers.get(rows.untyped_storage().data_ptr())

    def _new_buffer(self, size: int) -> HostBuffer:
        """Make a buffer here, and one of the same name on each other machine."""
        name = uuid.uuid4().hex
        try:
            for ranks in self._machines:
                if self._share(name, size, ranks) != ranks:
                    raise OSError("a rank cannot map a shared buffer: it may have too many open files")
        except OSError:
            self.on_each_rank(lambda shard, _: shard.close_buffer(name, False))
            raise
        buffer = self.leader.buffers[name]
        self._buffers[buffer.tensor.data_ptr()] = buffer
        return buffer

    def _share(self, name: str, size: int, ranks: list[int]) -> list[int]:
        """Have the first of the ranks make a buffer. Return it and those of the others that could map the buffer."""
        first, *others = ranks
        handle = self._shards[first].make_buffer(name, size, bool(others))
        opened = self.on_ranks(others, lambda shard, _: shard.open_buffer(handle)) if handle else []
        return [first, *itertools.compress(others, opened)]

    def _find_machines(self) -> list[list[int]]:
        """Group the ranks that can share memory, by trying it. Two containers on a machine count as two machines."""
        machines = []
        left = list(range(len(self)))
        while left:
            ranks = self._share("trial", 1, left)
            self.on_ranks(ranks, lambda shard, _: shard.close_buffer("trial", False))
            machines.append(ranks)
            left = [rank for rank in left if rank not in ranks]
        return machines


class _ShardProxy:
    """Acts as another rank's `Shard`, by forwarding each method call to that rank."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


def deal(count: int, takers: Sequence[T], turn: int) -> list[tuple[T, range]]:
    """Divide `range(count)` evenly among the takers, in order. Successive turns start with successive takers."""
    ways = min(count, len(takers))
    chosen = _rotated(takers, turn)[:ways]
    return [(taker, range(count * n // ways, count * (n + 1) // ways)) for n, taker in enumerate(chosen)]


def _with_work(parts: Sequence[Part]) -> list[int]:
    return [rank for rank, part in enumerate(parts) if part.ranges]


def _rotated(items: Sequence[T], turn: int) -> list[T]:
    first = turn % len(items) if items else 0
    return [*items[first:], *items[:first]]


def _storage_of(rows: Tensor) -> Bytes:
    return rows.as_strided((rows.untyped_storage().nbytes(),), (1,), 0).numpy()
