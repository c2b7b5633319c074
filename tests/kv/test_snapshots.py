"""Snapshots go through every tier and transport, and whatever goes wrong, the answer is that of an empty cache."""

import contextlib
import os
import random
import threading
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from splitfire.kv.blocks import Placement
from splitfire.kv.placements import cut, match_placements
from splitfire.kv.remote.cuda_ipc import MappedRegion
from splitfire.kv.storage.store import name_of
from splitfire.kv.tier import StillWritingError
from splitfire.protocol.keys import extend_keys, root_key, short_key
from splitfire.protocol.layout import Layout
from splitfire.protocol.peers import Pages, SnapshotPages
from splitfire.protocol.request import Request, Sampling, Sources
from splitfire.protocol.wire import CHALLENGE_BYTES, PROOF_BYTES, frame

from support.engines import make_engine, make_kernels, run, take_turn
from support.fleets import Proxy, prompt_of
from support.hybrids import write_hybrid
from support.mooncake import one_client, shared_master
from support.peers import evict_all, on_network
from support.ranks import ThreadLauncher, rank_group_of
from support.servers import wait_for

# Its prompt leaves snapshots after 64 and after 160 tokens.
REQUEST = Request("a", prompt_of(170), 2, Sampling(1), logprobs=0, resume_points=[70])
STORE = pytest.param("store", marks=pytest.mark.mooncake)
MOONCAKE = pytest.param("mooncake", marks=pytest.mark.mooncake)


class Fleet:
    """Engines of one model, which all check their answers against those of an engine with an empty cache."""

    def __init__(self, stack, model, folder):
        self._stack, (self._model, self._expected), self._folder = stack, model, folder
        self._namespace = os.urandom(8)

    def engine(self, *tiers, transport="tcp", **settings):
        options = {}
        if "host" in tiers:
            options |= {"host_bytes": 8 << 20}
        if "disk" in tiers:
            options |= {"disk_folder": str(self._folder), "disk_bytes": 1 << 30}
        if "store" in tiers:
            options |= {"store": self._stack.enter_context(one_client())}
        engine = make_engine(self._model, make_kernels("torch", torch.float64), kv_tokens=512, **settings)
        engine.scheduler.namespace = self._namespace
        return self._stack.enter_context(on_network(engine, transport, **options))

    def hits(self, engine, request=REQUEST, peers=(), **sources):
        answer = run(engine, [replace(request, sources=Sources(**sources))], peers=peers)["a"]
        self.check(answer.tokens, answer.logprobs, request)
        return answer.hits

    def check(self, tokens, logprobs, request=REQUEST):
        prompt = tuple(request.prompt)
        if prompt not in self._expected:
            plain = make_engine(self._model, make_kernels("torch", torch.float64))
            self._expected[prompt] = run(plain, [request])["a"]
        expected = self._expected[prompt]
        assert tokens == expected.tokens
        assert [one.value for one in logprobs] == pytest.approx([one.value for one in expected.logprobs], abs=1e-9)

    def proxy(self, engine, back):
        """Return the engine's address, by way of a proxy that passes its answers through `back`."""
        proxy = self._stack.enter_context(contextlib.closing(Proxy(engine.peer.port, back=back)))
        return replace(engine.peer, port=proxy.port)

    def keys(self):
        extend_keys(keys := [], root_key(self._namespace, ""), REQUEST.prompt, 32)
        return keys


@pytest.fixture(scope="module", params=["qwen3.5", "gemma4"])
def model(request, tmp_path_factory):
    """A head's state is larger than Qwen's KV page here, so the pool's pages have room to spare."""
    sizes = {"head_dim": 16, "linear_key_head_dim": 32, "linear_value_head_dim": 72} if "qwen" in request.param else {}
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), request.param, **sizes)[0], {}


@pytest.fixture
def fleet(model, tmp_path, monkeypatch):
    monkeypatch.setattr("splitfire.kv.peers.client._REROUTE_S", 0)
    monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
    # A snapshot takes several batches, as that of a real model does.
    monkeypatch.setattr("splitfire.kv.storage.entries._BATCH_ENTRIES", 2)
    monkeypatch.setattr("splitfire.kv.shards._STAGING_BYTES", 1)
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, model, tmp_path / "cache")


def wipe(engine):
    evict_all(engine)
    engine.runner.memory.pages.fill_(255)


def first_turn(length):
    return replace(REQUEST, prompt=REQUEST.prompt[:length])


def cut_after(limit):
    def back(sender, asker, left=limit):
        while left and (data := sender.socket.recv(left)):
            asker.socket.sendall(data)
            left -= len(data)

    return back


def snapshot_bytes(engine, at, after=0):
    blocks = engine.scheduler.capacity.groups.snapshot([bytes(32)] * at, at, after)
    return sum(engine.runner.memory.spec.block_layout(block.kind).whole_bytes for block in blocks)


class Stored:
    """The entries of an engine's only tier, which is the disk or the store."""

    def __init__(self, engine):
        (self._tier,) = engine.kv_transfers._persistent
        self._groups = engine.scheduler.capacity.groups

    def of_last_block(self, keys, at):
        return self._tier._slice_keys(self._groups.snapshot(keys, at)[-1:])

    def change(self, key, damage):
        if self._tier.name == "disk":
            path = Path(self._tier._path(key))
            data = damage(path.read_bytes())
            path.write_bytes(data) if data else path.unlink()
        else:
            client = shared_master().client
            data = damage(client.get(name_of(key)))
            client.remove(name_of(key), True)
            assert not data or client.put(name_of(key), data) == 0


@pytest.mark.parametrize("tier", ["host", "disk", "peer", STORE])
def test_a_request_resumes_at_the_furthest_snapshot_that_its_kv_reaches(fleet, tier):
    writer = fleet.engine(tier)
    reader = writer if tier == "host" else fleet.engine(tier)
    hints = {"peers": [writer], "holder": writer.peer, "held_pages": 5} if tier == "peer" else {}
    fleet.hits(writer)
    wipe(reader)
    assert fleet.hits(reader, **hints) == {tier: 160}

    wipe(reader)
    ended, fetched = [], reader.scheduler.allocator.fetched

    def record(fetch, progress):
        sequence = fetched(fetch, progress)
        ended.append((progress.pages, sequence.matched_tokens))
        return sequence

    reader.scheduler.allocator.fetched = record
    edited = replace(REQUEST, prompt=REQUEST.prompt[:100] + prompt_of(70))
    assert fleet.hits(reader, edited, **hints) == {tier: 64}
    assert ended == [(2, 96)]  # the third page is of no use, so it was not read


@pytest.mark.parametrize("tier", ["disk", "peer"])
def test_the_tier_that_has_the_snapshot_gets_the_hit_for_kv_on_the_device(fleet, tier):
    reader, holder = fleet.engine(tier), fleet.engine()
    fleet.hits(reader)
    hints = {"peers": [holder], "holder": holder.peer, "held_pages": 5} if tier == "peer" else {}
    fleet.hits(holder)
    pool, snapshots = reader.scheduler.pool, reader.scheduler.allocator.blocks.snapshots
    for key in snapshots.page_keys(fleet.keys(), 5):
        pool.forget(key)
    assert fleet.hits(reader, **hints) == {"device": 64, tier: 160}


DAMAGE = {
    "missing": lambda entry: b"",
    "torn": lambda entry: entry[: len(entry) // 2],
    "flipped bit": lambda entry: entry[:99] + bytes([entry[99] ^ 1]) + entry[100:],
}


@pytest.mark.parametrize("tier", ["disk", STORE])
def test_a_damaged_snapshot_gives_way_to_the_next_and_is_mended(fleet, tier):
    engine = fleet.engine(tier)
    fleet.hits(engine)
    stored = Stored(engine)
    first, *_, last = stored.of_last_block(fleet.keys(), 5)
    cases = [(first, "missing"), (last, "missing"), (first, "torn"), (last, "flipped bit")]
    for key, damage in [*cases, (fleet.keys()[3], "torn")]:
        stored.change(key, DAMAGE[damage])
        wipe(engine)
        assert fleet.hits(engine) == {tier: 64}, damage
        wipe(engine)
        assert fleet.hits(engine) == {tier: 160}, damage


def test_a_snapshot_that_is_evicted_while_it_is_saved_is_not_kept(fleet):
    writer, reader = fleet.engine("disk"), fleet.engine("disk")
    pool, read = writer.scheduler.pool, writer.pages.slices.read
    doomed = writer.scheduler.allocator.blocks.snapshots.page_keys(fleet.keys(), 5)

    def late_read(slices, rows):
        wait_for(lambda: not pool.leased)
        writer.runner.memory.pages[pool.find_each(doomed)] = 7
        for key in doomed:
            pool.forget(key)
        read(slices, rows)

    writer.pages.slices.read = late_read
    fleet.hits(writer)
    assert fleet.hits(reader) == {"disk": 64}


def test_a_snapshot_that_is_hit_on_the_device_stays_fresh_on_the_disk(fleet):
    engine = fleet.engine("disk")
    fleet.hits(engine)
    paths = [
        Path(engine.kv_transfers._persistent[0]._path(key)) for key in Stored(engine).of_last_block(fleet.keys(), 5)
    ]
    for path in paths:
        os.utime(path, (1, 1))
    assert fleet.hits(engine) == {"device": 160}
    assert all(path.stat().st_mtime > 1 for path in paths)


def test_the_router_hears_of_pages_and_of_whole_blocks_only(fleet):
    engine = fleet.engine("disk")
    fleet.hits(engine)
    groups, keys = engine.scheduler.capacity.groups, fleet.keys()
    expected = {short_key(key) for key in keys}
    expected |= {short_key(block.key) for at in (2, 5) for block in groups.snapshot(keys, at)}
    engine.kv_transfers._persistent[0].list_entries()
    changes = engine.kv_transfers.take_changes()
    for listed in (changes["device"], changes["disk"], engine.kv_transfers.list_contents()["device"]):
        assert sorted(short_key(key) for key, present in listed.items() if present) == sorted(expected)


def test_a_holder_that_dies_within_its_snapshot_gives_way_to_the_disk(fleet):
    fleet.hits(fleet.engine("disk"), first_turn(70))
    reader, holder = fleet.engine("disk"), fleet.engine()
    fleet.hits(holder)
    dying = fleet.proxy(holder, cut_after(snapshot_bytes(holder, 5) - 1))
    assert fleet.hits(reader, peers=[holder], holder=dying, held_pages=5) == {"disk": 64}
    assert reader.kv_transfers.load().tier_failures == {"peer": 1}


def test_a_holder_with_less_than_the_router_thought_does_not_beat_the_disk(fleet):
    fleet.hits(fleet.engine("disk"), first_turn(140))
    reader, holder = fleet.engine("disk"), fleet.engine()
    fleet.hits(holder, first_turn(70))
    assert fleet.hits(reader, peers=[holder], holder=holder.peer, held_pages=5) == {"disk": 128}


@pytest.mark.parametrize("tier", ["device", "host", "disk", "peer"])
def test_a_prefiller_goes_on_from_the_snapshot_that_the_decoder_or_the_holder_has(fleet, tier):
    decoder, prefiller = fleet.engine(tier), fleet.engine()
    holder = fleet.engine() if tier == "peer" else decoder
    fleet.hits(holder, first_turn(70))
    if tier != "device":
        wipe(decoder)
    before = decoder.scheduler.load().prefilled_tokens
    hints = {"holder": holder.peer, "held_pages": 2} if tier == "peer" else {}
    assert fleet.hits(decoder, peers={prefiller, holder} - {decoder}, prefiller=prefiller.peer, **hints) == {tier: 64}
    assert [one.scheduler.load().prefilled_tokens for one in (decoder, prefiller)] == [before + 10, 160 - 64]


def test_a_prefiller_is_asked_for_a_snapshot_when_no_kv_is_missing(fleet):
    decoder, prefiller = fleet.engine(), fleet.engine()
    fleet.hits(decoder)
    for key in set(decoder.scheduler.pool.keys) - set(fleet.keys()):
        decoder.scheduler.pool.forget(key)
    assert fleet.hits(decoder, peers=[prefiller], prefiller=prefiller.peer) == {}
    assert decoder.scheduler.load().prefilled_tokens == 170 + 10


def test_a_handoff_that_is_cut_anywhere_leaves_the_decoders_own_snapshot(fleet):
    decoder, prefiller = fleet.engine("host"), fleet.engine()
    kv_bytes, last_bytes = 3 * decoder.pages.page_bytes, snapshot_bytes(decoder, 5, after=2)
    for limit in (90, kv_bytes // 2, kv_bytes + last_bytes // 2, kv_bytes + last_bytes):
        request = replace(REQUEST, salt=str(limit))
        fleet.hits(decoder, replace(request, prompt=request.prompt[:70]))
        wipe(decoder)
        before = decoder.scheduler.load().prefilled_tokens
        dying = fleet.proxy(prefiller, cut_after(limit))
        assert fleet.hits(decoder, request, peers=[prefiller], prefiller=dying) == {"host": 64}
        assert decoder.scheduler.load().prefilled_tokens - before == 170 - 64


def test_a_snapshot_that_was_not_asked_for_is_refused(fleet):
    """The first case is a prefiller that sends a snapshot, but none of the KV that has to go with it."""
    decoder, peer = fleet.engine(), fleet.engine()
    blocks = [[0]] * len(decoder.scheduler.capacity.groups.snapshot(fleet.keys(), 5))
    cases = [
        ("prefiller", Pages(last=True, snapshot=SnapshotPages(5, blocks))),
        ("holder", Pages(last=True, snapshot=SnapshotPages(6, blocks))),
        ("holder", Pages(last=True, snapshot=SnapshotPages(5, [*blocks, [0]]))),
        ("holder", Pages(snapshot=SnapshotPages(5, blocks))),
        ("holder", Pages([0], last=True)),
    ]
    for count, (role, answer) in enumerate(cases, 1):

        def back(sender, asker, answer=answer):
            for size in (CHALLENGE_BYTES, PROOF_BYTES):
                asker.socket.sendall(sender.read(size))
            asker.socket.sendall(frame(answer) + bytes(snapshot_bytes(decoder, 5)))

        wipe(decoder)
        sources = {role: fleet.proxy(peer, back), "held_pages": 5 * (role == "holder")}
        assert fleet.hits(decoder, peers=[peer], **sources) == {}
        assert decoder.kv_transfers._failures.total() == count and not decoder.scheduler.load().received_pages


def test_pages_that_a_stalled_snapshot_may_still_reach_are_kept_out_of_use(fleet):
    decoder, holder = fleet.engine(transport="mapped"), fleet.engine(transport="mapped")
    fleet.hits(holder)
    finished, stalled, events = Future(), set(), []

    def stall(region, runs):
        stalled.update(run.target_page for run in runs)
        raise StillWritingError(sorted(stalled), finished)

    def has_answered():
        take_turn(holder)
        decoder.runner.memory.pages[sorted(stalled.copy())] = 255  # the late bytes keep landing
        events.extend(take_turn(decoder))
        return events and events[-1].finish

    with mock.patch.object(MappedRegion, "copy_page_runs", stall):
        decoder.add(replace(REQUEST, sources=Sources(holder.peer, 5)))
        wait_for(has_answered)
    fleet.check([token for one in events for token in one.tokens], [each for one in events for each in one.logprobs])
    assert decoder.scheduler.pool.leased == len(stalled) > 0
    finished.set_result(None)
    assert fleet.hits(decoder, peers=[holder]) == {"device": 160}


def test_a_snapshot_is_not_overwritten_while_another_worker_reads_it(fleet, monkeypatch):
    """A third worker borrows what the decoder has loaded, and is still reading when the prefiller has finished."""
    monkeypatch.setattr("splitfire.kv.snapshot_task._LOAN_S", 0)
    decoder, prefiller = fleet.engine("host"), fleet.engine()
    fleet.hits(decoder, first_turn(70))
    wipe(decoder)
    read = decoder.kv_transfers._prefill.read
    borrowed = threading.Event()

    def borrow_and_read(task):
        if task.snapshot.lend(task.snapshot.loan):
            borrowed.set()
        read(task)

    decoder.kv_transfers._prefill.read = borrow_and_read
    assert fleet.hits(decoder, peers=[prefiller], prefiller=prefiller.peer) == {"host": 64}
    assert borrowed.is_set() and decoder.kv_transfers.load().tier_failures == {"prefill": 1}


@pytest.mark.parametrize("way", ["tcp", "mapped", "disk", MOONCAKE])
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        (Layout(tp=2), Layout(pp=2)),
        pytest.param(Layout(tp=2, pp=2), Layout(), marks=pytest.mark.exhaustive),
        pytest.param(Layout(pp=4), Layout(tp=2), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_differently_sharded_workers_exchange_snapshots(fleet, sender, receiver, way):
    def engine(layout, name):
        ranks = {"layout": layout, "rank_group": rank_group_of(layout.ranks, ThreadLauncher, name)}
        ranks = ranks if layout.ranks > 1 else {}
        return fleet.engine("disk", **ranks) if way == "disk" else fleet.engine(transport=way, **ranks)

    first, second = engine(sender, "sender"), engine(receiver, "")
    tier = "disk" if way == "disk" else "peer"
    fleet.hits(first, first_turn(70))
    hints = {} if way == "disk" else {"peers": [first], "holder": first.peer, "held_pages": 2}
    assert fleet.hits(second, **hints) == {tier: 64}
    hints = {} if way == "disk" else {"peers": [second], "prefiller": second.peer}
    assert fleet.hits(first, **hints) == {"device": 64, tier: 160}
    assert bool(first.pages.shards.leader._attached) == (way in ("mapped", "mooncake"))


@pytest.mark.parametrize("seed", range(20))
def test_matched_placements_rebuild_a_block_from_any_cover(seed):
    rng = random.Random(seed)
    whole = rng.randbytes(60)
    owners = [rng.sample(range(3), rng.randint(1, 2)) for _ in range(12)]
    sources = [[Placement(5 * n, n, 2, 5) for n in range(12) if rank in owners[n]] for rank in range(3)]
    target = [one for one in cut(60, 7) if rng.random() < 0.7]
    built = {one.page: bytearray(one.size) for one in target}
    matched = match_placements(target, sources)
    for rank, runs in enumerate(matched):
        for page, offset, target_page, start, size in runs:
            assert rank in owners[page]
            built[target_page][start : start + size] = (b"--" + whole[5 * page : 5 * page + 5])[offset : offset + size]
    assert built == {one.page: whole[one.whole : one.whole + one.size] for one in target}
    assert sum(one.size for runs in matched for one in runs) == sum(one.size for one in target)
    with pytest.raises(RuntimeError, match="do not hold"):
        match_placements(cut(61, 7), sources)
