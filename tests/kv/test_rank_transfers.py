"""Each rank moves its own bytes of a page, and only ranks on another machine send theirs through the leader."""

import errno
import itertools
import os
import random
import socket
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from splitfire.kv.copies import copy_rows, gather_runs
from splitfire.kv.memory import HostPages
from splitfire.kv.pages import WorkerPages
from splitfire.kv.shard import STORAGES
from splitfire.kv.spans import ByteRun, group_runs
from splitfire.kv.staging import HostBuffer
from splitfire.kv.storage.base import Storage, UnfinishedReadError
from splitfire.kv.storage.files import EntryFiles
from splitfire.kv.storage.store import StoreEntries
from splitfire.protocol.groups import BlockPages
from splitfire.protocol.layout import Layout
from splitfire.protocol.request import Request, Sampling, Sources

from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.hybrids import write_hybrid
from support.large import write_large
from support.mooncake import KEPT, shared_master
from support.peers import evict_all, on_network
from support.ranks import ThreadLauncher, rank_group_of
from support.servers import wait_for

REQUEST = Request("a", prompt_of(170), 2, Sampling(1), logprobs=0)
EXHAUSTIVE = pytest.mark.exhaustive
MOONCAKE = pytest.mark.mooncake


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writers = {
        "gqa": lambda folder: write_large(folder, "qwen3-moe"),
        "mla": lambda folder: write_large(folder, "deepseek-without-query-rank"),
        "state": lambda folder: write_hybrid(folder, "qwen3.5"),
        "window": lambda folder: write_hybrid(folder, "gemma4"),
    }

    class Models(dict):
        def __missing__(self, name):
            return self.setdefault(name, writers[name](tmp_path_factory.mktemp(name))[0])

    return Models()


def engine_on(folder, layout=None, rank_group=None):
    return make_engine(folder, make_kernels("torch", torch.float64), layout=layout, rank_group=rank_group)


def count_calls(monkeypatch, rank_group):
    """Return a counter of the bytes that this process sends to each rank's shard and receives from it."""
    ranks = {address: rank for rank, address in enumerate(rank_group.addresses) if rank}
    counts = Counter()

    def sendall(connection, data, send=socket.socket.sendall):
        counts[ranks.get(connection.getpeername())] += memoryview(data).nbytes
        send(connection, data)

    def recv_into(connection, buffer, receive=socket.socket.recv_into):
        rank = ranks.get(connection.getpeername())
        count = receive(connection, buffer)
        counts[rank] += count
        return count

    monkeypatch.setattr(socket.socket, "sendall", sendall)
    monkeypatch.setattr(socket.socket, "recv_into", recv_into)
    return counts


@pytest.mark.parametrize(
    ("model", "way"),
    [
        *itertools.product(["gqa", "mla", "state"], ["disk", "peer"]),
        *(pytest.param("window", way, marks=EXHAUSTIVE) for way in ("disk", "peer")),
        pytest.param("state", "store", marks=MOONCAKE),
        *(pytest.param(model, "store", marks=[MOONCAKE, EXHAUSTIVE]) for model in ("gqa", "mla", "window")),
    ],
)
def test_no_byte_of_a_rank_process_passes_through_the_leader(models, tmp_path, monkeypatch, model, way):
    """Pages go from two ranks to one, and then from that one to two ranks whose memory has never held them."""
    monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
    monkeypatch.setattr("splitfire.kv.storage.entries._BATCH_ENTRIES", 3)
    tiers = {"disk_folder": str(tmp_path), "disk_bytes": 1 << 30} if way == "disk" else {}
    if way == "store":
        monkeypatch.setattr("splitfire.kv.mooncake_loader.try_master", lambda *_: None)
        tiers = {"store": shared_master().address}
    counts = count_calls(monkeypatch, rank_group_of(2, device="cpu"))
    salted = [replace(REQUEST, salt=os.urandom(8).hex(), prompt=prompt_of(170, first)) for first in (5, 6)]
    with (
        on_network(engine_on(models[model]), **tiers) as single,
        on_network(engine_on(models[model], Layout(tp=2)), **tiers) as ranks,
    ):
        counts.clear()  # of the ranks' layouts
        for request, writer, reader in zip(salted, (ranks, single), (single, ranks), strict=True):
            expected = run(writer, [request])["a"]
            if way == "peer":
                request = replace(request, sources=Sources(writer.peer, 5))
            answer = run(reader, [request], peers=[writer])["a"]
            assert (answer.tokens, answer.hits) == (expected.tokens, {way: 160})
            values = [[one.value for one in each.logprobs] for each in (answer, expected)]
            assert values[0] == pytest.approx(values[1], abs=1e-9)
    # The follower's part of one page, of the ten and more that have moved, would be more than all of the calls.
    assert 0 < counts[1] < ranks.pages.layouts[1].page_bytes
    assert not ranks.pages.shards.leader.storages  # so the leader has read and written no entry


class Machines:
    """Four ranks that are threads, of which those with different names cannot share memory."""

    def __init__(self, engine, names, monkeypatch):
        self.rank_group = rank_group_of(4, ThreadLauncher)
        self._names = names
        self._makers = {}
        callers = self.rank_group.followers([1, 2, 3]).callers
        others = [self._caller(rank, call) for rank, call in enumerate(callers, 1)]
        self.pages = WorkerPages(engine.runner.memory, "", others)
        self.counts = count_calls(monkeypatch, self.rank_group)

    def _caller(self, rank, call):
        def across(method, *arguments):
            if method == "open_buffer" and self._names[self._makers.get(arguments[0][1], 0)] != self._names[rank]:
                return False
            result = call(method, *arguments)
            if method == "make_buffer" and result:
                self._makers[result[1]] = rank
            return result

        return across


def round_trip(pages, count=6):
    """Write random pages and read them back, through shared buffers and through a plain tensor."""
    rng = random.Random(0)
    places = rng.sample(range(count + 2), count)
    written = [rng.randbytes(pages.page_bytes) for _ in places]
    for index, row in enumerate(pages.writing(places)):
        row[:] = written[index]
    assert [bytes(row) for row in pages.reading(places)] == written
    plain = torch.empty((count, pages.page_bytes), dtype=torch.uint8)
    pages.read(places, plain)
    assert plain.numpy().tobytes() == b"".join(written)
    pages.write(plain.flip(0), places)
    assert [bytes(row) for row in pages.reading(places)] == written[::-1]


@pytest.mark.parametrize("model", ["gqa", "mla", "state"])
def test_ranks_that_cannot_share_memory_exchange_the_same_bytes(models, monkeypatch, model):
    engine = engine_on(models[model], Layout(tp=2, pp=2), rank_group_of(4, ThreadLauncher))
    groups = engine.scheduler.capacity.groups
    blocks = [BlockPages("state", list(range(10, 10 + groups.state_pages)))] if groups else []
    for names in ("aaaa", "aabb", "abcd", "abab"):
        pages = Machines(engine, names, monkeypatch).pages
        assert pages.shards.nearby == [rank for rank in (1, 2, 3) if names[rank] == "a"]
        round_trip(pages)
        slices = []
        for row in pages.slices.writing(blocks):
            slices.append(os.urandom(len(row)))
            row[:] = slices[-1]
        assert [bytes(row) for row in engine.pages.slices.reading(blocks)] == slices
        assert [bytes(row) for row in pages.slices.reading(blocks)] == slices


def test_latents_cross_to_another_machine_once_and_its_ranks_share_the_reading(models, monkeypatch):
    engine = engine_on(models["mla"], Layout(tp=2, pp=2), rank_group_of(4, ThreadLauncher))
    machines = Machines(engine, "aabb", monkeypatch)
    places = list(range(8))
    stage_bytes = len(places) * machines.pages.layouts[2].page_bytes
    for row in machines.pages.writing(places):
        row[:] = bytes(len(row))
    assert [round(machines.counts[rank] / stage_bytes, 1) for rank in (1, 2, 3)] == [0, 1, 0]
    machines.counts.clear()
    list(machines.pages.reading(places))
    assert [round(machines.counts[rank] / stage_bytes, 1) for rank in (1, 2, 3)] == [0, 0.5, 0.5]


@MOONCAKE
@pytest.mark.parametrize("fault", [None, "cannot join", "cannot read"])
def test_another_machine_reads_the_store_itself_if_it_can(models, monkeypatch, fault):
    """The ranks are threads, so they can all use the test's client of the store."""
    client = shared_master().client
    KEPT.append(opened := [])  # the buffers stay registered

    def open_store(*_):
        if fault == "cannot join" and opened:
            raise ConnectionError("no route")
        opened.append(StoreEntries(client))
        if fault == "cannot read" and len(opened) > 1:
            opened[-1]._get = mock.Mock(side_effect=UnfinishedReadError)
        return opened[-1]

    monkeypatch.setitem(STORAGES, "store", open_store)
    monkeypatch.setattr("splitfire.kv.tiers.store.join", lambda *_: client)
    monkeypatch.setattr("splitfire.kv.mooncake_loader.try_master", lambda *_: None)
    monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
    engine = engine_on(models["gqa"], Layout(tp=2, pp=2), rank_group_of(4, ThreadLauncher))
    engine.scheduler.namespace = os.urandom(8)
    machines = Machines(engine, "aabb", monkeypatch)
    engine.pages = machines.pages
    with on_network(engine, store=shared_master().address):
        expected = run(engine, [REQUEST])["a"].tokens
        for tokens in [0, 160] if fault == "cannot read" else [160]:
            spoil(engine)
            machines.counts.clear()
            answer = run(engine, [REQUEST])["a"]
            assert (answer.tokens, answer.hits.get("store", 0)) == (expected, tokens)
    assert (machines.counts[3] > engine.pages.layouts[3].page_bytes) == bool(fault)


def spoil(engine):
    """Forget all pages, and fill them with NaN on every rank."""
    evict_all(engine)
    for row in engine.pages.writing(range(engine.scheduler.pool.size)):
        row[:] = b"\xff" * len(row)


class TestCarriers:
    """Three ranks carry the entries of a batch."""

    @pytest.fixture
    def disk(self, models, tmp_path, monkeypatch):
        monkeypatch.setattr("splitfire.kv.tiers.persistent._PROBE_S", 0.01)
        monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
        engine = engine_on(models["gqa"], Layout(tp=2, pp=2), rank_group_of(4, ThreadLauncher))
        with on_network(engine, disk_folder=str(tmp_path), disk_bytes=1 << 30):
            self.engine = engine
            self.expected = run(engine, [REQUEST])["a"]
            self.keys = list(engine.scheduler.pool.keys)
            yield engine.kv_transfers._persistent[0]

    def hit_tokens(self):
        spoil(self.engine)
        answer = run(self.engine, [REQUEST])["a"]
        assert answer.tokens == self.expected.tokens
        return answer.hits.get("disk", 0)

    def test_a_damaged_or_missing_entry_ends_the_hit_whichever_rank_reads_it(self, disk, monkeypatch):
        readers = set()
        read = Storage.read
        monkeypatch.setattr(Storage, "read", lambda *given: readers.add(given[0]) or read(*given))
        for index, key in enumerate(self.keys):
            path = Path(disk._path(key))
            path.write_bytes(path.read_bytes()[:-1] + b"x")
            assert self.hit_tokens() == 32 * index
        assert self.hit_tokens() == 160
        assert len(readers) == 3

    @pytest.mark.parametrize("fault", ["hangs", "gives up"])
    def test_a_rank_whose_read_does_not_end_writes_only_to_a_retired_buffer(self, disk, monkeypatch, fault):
        proceed = threading.Event()
        late = []

        def get(files, keys, entries, get=EntryFiles._get):
            if self.keys[-1] in keys and not late:
                late.append(entries)
                if fault == "gives up":
                    raise UnfinishedReadError
                proceed.wait(60)
            elif late:
                count = get(files, keys, entries)
                late[0].buffer.array[:] = 7  # the abandoned read arrives, between the next one and its check
                return count
            return get(files, keys, entries)

        monkeypatch.setattr(EntryFiles, "_get", get)
        with monkeypatch.context() as patch:
            patch.setattr("splitfire.kv.tiers.persistent.PATIENCE_S", 0.5 if fault == "hangs" else 60)
            assert self.hit_tokens() == 0
        proceed.set()
        wait_for(lambda: disk.working)
        assert self.hit_tokens() == 160

    def test_a_disk_that_is_full_for_a_rank_makes_room(self, disk, monkeypatch):
        def put(files, keys, entries, put=EntryFiles._put):
            put(files, keys, entries)
            if len(list(disk._root.glob("??/*"))) >= 5:
                raise OSError(errno.ENOSPC, "No space left")

        monkeypatch.setattr(EntryFiles, "_put", put)
        run(self.engine, [replace(REQUEST, salt="other")])
        assert not self.engine.kv_transfers.load().tier_failures
        assert not list(disk._root.glob("draft*"))
        assert len(list(disk._root.glob("??/*"))) == 5 and not any(disk._has(self.keys))


@pytest.mark.parametrize("model", ["gqa", "state"])
def test_a_single_gpu_copies_entries_through_pinned_memory(models, tmp_path, monkeypatch, model):
    monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
    with on_network(engine_on(models[model]), disk_folder=str(tmp_path), disk_bytes=1 << 30) as engine:
        memory = engine.runner.memory
        engine.pages.shards._memory = SimpleNamespace(pages=SimpleNamespace(is_cuda=True))
        pinned, staging = [], memory.staging
        memory.staging = lambda *shape: pinned.append(staging(*shape)) or pinned[-1]
        expected = run(engine, [REQUEST])["a"]
        evict_all(engine)
        memory.pages.fill_(255)
        answer = run(engine, [REQUEST])["a"]
    assert (answer.tokens, answer.hits) == (expected.tokens, {"disk": 160})
    assert sum(row.nbytes for row in pinned) >= 10 * engine.pages.page_bytes


def test_a_buffer_is_not_confused_with_another_file_and_frees_its_memory_when_retired(tmp_path):
    buffer = HostBuffer.shared("a", 1 << 16)
    buffer.array[:] = 1
    other = HostBuffer.open(buffer.handle)
    assert other.array.all()
    with (tmp_path / "file").open("wb") as file, pytest.raises(OSError, match="another machine"):
        HostBuffer.open(buffer.handle._replace(descriptor=file.fileno()))
    buffer.retire()
    assert not other.array.any()


def test_a_run_of_pages_takes_one_copy(monkeypatch):
    source = torch.arange(10, dtype=torch.uint8)[:, None].repeat(1, 4)
    target = torch.zeros_like(source)
    copies, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *given, **options: copies.append(copy(*given, **options)))
    copy_rows(source, [1, 2, 3, 9, 8, 7, 5], target, [0, 1, 2, 6, 5, 4, 9])
    assert target[:, 0].tolist() == [1, 2, 3, 0, 7, 8, 9, 0, 0, 5]
    assert len(copies) == 3


def test_no_copy_spans_two_slabs_of_the_host_cache(models, monkeypatch):
    """Each slab is pinned by itself, and CUDA calls a copy across two such regions an invalid argument."""
    memory = engine_on(models["gqa"]).runner.memory
    monkeypatch.setattr("splitfire.kv.memory._SLAB_BYTES", 4 * memory.page_bytes)
    host = HostPages(memory, 12)
    expected = memory.pages[1:10].random_(256).clone()
    host_rows = []

    def copy(target, source, copy=torch.Tensor.copy_, **options):
        (rows,) = (one for one in (target, source) if one.untyped_storage().data_ptr() == host.rows.data_ptr())
        host_rows.append((rows.storage_offset() // memory.page_bytes, len(rows)))
        copy(target, source, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    host.save(range(1, 10), range(2, 11))
    host.load(range(2, 11), range(11, 20))
    assert torch.equal(memory.pages[11:20], expected)
    assert all(first // 4 == (first + count - 1) // 4 for first, count in host_rows)
    assert len(host_rows) <= 10


@pytest.mark.parametrize("unit", [1, 2, 8])
def test_gathered_runs_are_those_that_plain_copies_give(unit):
    rng = random.Random(unit)
    source = torch.randint(0, 256, (6, 120 * unit), dtype=torch.uint8)
    regular = [(3 + 10 * layer, 4 * layer, 4) for layer in range(8)]
    runs = [ByteRun(*(unit * value for value in run)) for run in [*regular, (90, 40, 7), (100, 50, 4), (95, 60, 4)]]
    assert [group.number for group in group_runs(runs)] == [8, 1, 1, 1]
    origins, places = rng.sample(range(6), 4), rng.sample(range(5), 4)
    target = torch.zeros((5, 64 * unit), dtype=torch.uint8)
    expected = target.clone()
    for start, offset, size in runs:
        expected[places, offset : offset + size] = source[origins, start : start + size]
    gather_runs(source, origins, target, places, runs)
    assert torch.equal(target, expected)
    with pytest.raises(IndexError):
        gather_runs(source, [-1], target, [0], runs)
