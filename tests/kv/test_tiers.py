"""Whatever goes wrong with a cache tier, it promptly returns either the right pages or none."""

import contextlib
import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
import xxhash
from msgspec.structs import replace

from splitfire import LLM
from splitfire.kv.staging import HostBuffer
from splitfire.kv.storage.entries import Entries
from splitfire.kv.storage.store import name_of
from splitfire.kv.tiers.read_cost import ReadCost
from splitfire.protocol.request import Request, Sampling, Sources

from support.engines import make_engine, make_kernels, run, take_turn
from support.fleets import prompt_of
from support.heads import write_head
from support.mooncake import Master, shared_master
from support.peers import evict_all, on_network
from support.servers import serve, wait_for

REQUEST = Request("a", prompt_of(170), 6, Sampling(1))
STORE = pytest.param("store", marks=pytest.mark.mooncake)
every_tier = pytest.mark.parametrize("tier", ["host", "disk", "peer", STORE], indirect=True)
persistent_tiers = pytest.mark.parametrize("tier", ["disk", STORE], indirect=True)


class Rig:
    """One tier, with an engine that writes to it and one that reads it. For the host they are the same."""

    def __init__(self, name, stack, model, folder):
        self.name, self.folder, self.namespace = name, folder, os.urandom(8)
        self._stack, self._model = stack, model
        self.options = {"host": {"host_bytes": 1 << 20}, "disk": {"disk_folder": folder, "disk_bytes": 1 << 30}}.get(
            name, {}
        )
        if name == "store":
            self.options = {"store": shared_master().address}

    def connect(self, **settings):
        self.writer = self.engine(**settings)
        self.reader = self.writer if self.name == "host" else self.engine(**settings)
        self.tier = next(tier for tier in self.reader.kv_transfers._tiers if tier.name == self.name)
        return self

    def engine(self, **settings):
        engine = make_engine(self._model, make_kernels("torch", torch.float64), **settings)
        engine.scheduler.namespace = self.namespace
        return self._stack.enter_context(on_network(engine, **self.options))

    def put(self, request=REQUEST):
        run(self.writer, [replace(request, max_tokens=1)])
        evict_all(self.reader)

    def hinted(self, request):
        return replace(request, sources=Sources(self.writer.peer, 5)) if self.name == "peer" else request

    def get(self, request=REQUEST):
        """The tokens, and how many of the prompt's came from the tier. The reader's device forgets them again."""
        self.reader.runner.memory.pages.fill_(255)
        answer = run(self.reader, [self.hinted(request)], peers={self.writer} - {self.reader})[request.id]
        evict_all(self.reader)
        return answer.tokens, answer.hits.get(self.name, 0)

    def keys(self):
        return list(self.writer.scheduler.pool.keys)

    def entry(self, key):
        return (
            Path(self.tier._path(key)).read_bytes() if self.name == "disk" else shared_master().client.get(name_of(key))
        )

    def overwrite(self, key, data):
        if self.name == "disk":
            Path(self.tier._path(key)).write_bytes(data)
        else:
            shared_master().client.remove(name_of(key), True)
            assert not data or shared_master().client.put(name_of(key), data) == 0


@pytest.fixture
def tier(request, tiny, tmp_path, monkeypatch):
    if "fault" not in request.fixturenames:  # the master is known to answer
        monkeypatch.setattr("splitfire.kv.mooncake_loader.try_master", lambda *_: None)
    with contextlib.ExitStack() as stack:
        yield Rig(request.param, stack, tiny, str(tmp_path / "cache")).connect()


@pytest.fixture(scope="module")
def answer(tiny):
    return run(make_engine(tiny, make_kernels("torch", torch.float64)), [REQUEST])["a"].tokens


@every_tier
def test_it_gives_back_the_longest_prefix_that_it_was_given(tier, answer):
    tier.put(replace(REQUEST, prompt=REQUEST.prompt[:100] + prompt_of(70)))
    assert tier.get() == (answer, 96)
    tier.put()
    assert tier.get() == (answer, 160)


@every_tier
def test_another_salt_or_other_weights_find_nothing(tier, answer):
    tier.put()
    assert tier.get(replace(REQUEST, salt="other")) == (answer, 0)
    tier.reader.scheduler.namespace = b"other weights under the same name"
    assert tier.get() == (answer, 0)


@every_tier
def test_a_read_that_fails_after_scribbling_is_a_miss(tier, answer, caplog):
    def read(reading):
        tier.reader.runner.memory.pages[reading.pages] = 7
        raise OSError("injected")

    tier.put()
    tier.tier.read = read
    assert tier.get() == (answer, 0) and "injected" in caplog.text


@every_tier
def test_a_request_that_is_aborted_keeps_its_pages_until_the_read_has_ended(tier, answer):
    tier.put()
    read, reading, proceed = tier.tier.read, threading.Event(), threading.Event()
    tier.tier.read = lambda one: (reading.set(), proceed.wait(60), read(one))
    tier.reader.add(tier.hinted(REQUEST))
    wait_for(lambda: take_turn(tier.reader) or reading.is_set())
    tier.reader.abort("a")
    take_turn(tier.reader)
    assert tier.reader.scheduler.pool.leased == 6
    proceed.set()
    run(tier.reader, [], peers={tier.writer} - {tier.reader})
    evict_all(tier.reader)
    assert tier.get() == (answer, 160)


@every_tier
def test_streams_go_on_while_it_is_read(tier, answer):
    tier.put()
    read, proceed = tier.tier.read, threading.Event()
    tier.tier.read = lambda one: (proceed.wait(60), read(one))

    def after_turn(turn, answers):
        if answers["stream"].finish and not proceed.is_set():
            assert not answers["a"].tokens
            proceed.set()

    requests = [tier.hinted(REQUEST), Request("stream", [5], 20)]
    answers = run(tier.reader, requests, after_turn, {tier.writer} - {tier.reader})
    assert (answers["a"].tokens, answers["a"].cached_tokens) == (answer, 160)


@every_tier
def test_a_last_page_that_a_draft_head_made_for_another_token_is_left_out(tier, tmp_path):
    write_head(tmp_path, "speculators")
    tier.connect(draft=tmp_path, sources=["eagle3"]).put()
    assert tier.get(replace(REQUEST, prompt=[*REQUEST.prompt[:160], 3]))[1] == 128


@pytest.mark.parametrize("tier", ["host", "disk", STORE], indirect=True)
def test_a_write_that_fails_loses_only_those_pages(tier, answer, caplog):
    def copy(source, origins, target, places, *_):
        target[list(places)] = 7
        raise RuntimeError("injected")

    memory = tier.writer.runner.memory
    memory.copy = copy
    tier.put()
    del memory.copy
    assert "injected" in caplog.text
    assert tier.get() == (answer, 0)
    assert tier.get() == (answer, 160)


@persistent_tiers
def test_a_page_that_is_evicted_while_it_is_saved_is_not_kept(tier, answer):
    memory, pool = tier.writer.runner.memory, tier.writer.scheduler.pool
    copy = memory.copy

    def late_copy(*arguments):
        wait_for(lambda: not pool.leased)
        memory.pages[pool.find(tier.keys()[3:])] = 7
        for key in tier.keys()[3:]:
            pool.forget(key)
        copy(*arguments)

    memory.copy = late_copy
    tier.put()
    assert tier.get() == (answer, 96)


DAMAGE = {
    "empty": lambda own, other: b"",
    "torn": lambda own, other: own[: len(own) // 2],
    "zeroed tail": lambda own, other: own[:-100] + bytes(100),
    "flipped bit": lambda own, other: own[:999] + bytes([own[999] ^ 1]) + own[1000:],
    "later version": lambda own, other: own[:12] + b"\2" + own[13:],
    "another's": lambda own, other: other,
}


@persistent_tiers
def test_a_damaged_entry_is_a_miss_and_is_mended(tier, answer):
    tier.put()
    *_, other, key, _ = tier.keys()
    for name, damage in DAMAGE.items():
        tier.overwrite(key, damage(tier.entry(key), tier.entry(other)))
        assert (name, tier.get(), tier.get()) == (name, (answer, 96), (answer, 160))


@persistent_tiers
def test_a_run_of_damaged_entries_is_mended_at_once(tier, answer):
    tier.put()
    for key in tier.writer.scheduler.pool.keys:
        tier.overwrite(key, b"torn")
    assert [tier.get(), tier.get()] == [(answer, 0), (answer, 160)]


@persistent_tiers
@pytest.mark.parametrize("call", ["_has", "_get"])
def test_one_that_hangs_is_left_alone_until_it_works_again(tier, answer, monkeypatch, call):
    monkeypatch.setattr("splitfire.kv.tiers.persistent._PROBE_S", 0.01)
    tier.put()
    work, proceed, calls = getattr(tier.tier, call), threading.Event(), []
    setattr(tier.tier, call, lambda *arguments: (calls.append(1), work(*arguments), proceed.wait(60))[1])
    with monkeypatch.context() as patch:
        patch.setattr("splitfire.kv.tiers.persistent.PATIENCE_S", 0.3)
        assert [tier.get(), tier.get()] == [(answer, 0)] * 2 and len(calls) <= 1
    proceed.set()
    wait_for(lambda: tier.tier.working)
    assert tier.get() == (answer, 160)


@pytest.mark.mooncake
@pytest.mark.parametrize("tier", ["store"], indirect=True)
@pytest.mark.parametrize("fault", ["frozen", "killed", "not started", "frozen from the start"])
def test_a_master_that_is_down_and_comes_back(tier, answer, fault):
    tier.options = {"store": (master := Master(segment_bytes=0)).address, "store_bytes": 32 << 20}
    if fault == "not started":
        master.kill()
    if fault == "frozen from the start":
        master.process.send_signal(signal.SIGSTOP)
    tier.connect()
    assert bool(tier.tier._client) == (fault in ("frozen", "killed"))
    master.process.send_signal(signal.SIGSTOP) if "frozen" in fault else master.kill()
    assert tier.get() == (answer, 0) and not tier.tier.working
    master.process.send_signal(signal.SIGCONT) if "frozen" in fault else master.start()
    wait_for(lambda: tier.get() == (answer, 160))


@pytest.mark.parametrize("tier", ["disk"], indirect=True)
class TestDisk:
    def files(self, tier):
        return [path for path in Path(tier.folder).glob("*/*/*")]  # noqa: C416

    def test_it_is_private_even_if_it_was_not(self, tier):
        Path(tier.folder, "kv-v1").chmod(0o755)
        tier.put()
        assert {path.stat().st_mode & 0o777 for path in [Path(tier.folder), *Path(tier.folder).rglob("*")]} == {
            0o700,
            0o600,
        }

    def test_workers_share_its_limit_and_keep_the_starts_of_recent_prompts(self, tier, answer):
        tier.options["disk_bytes"] = limit = 12 * (tier.writer.runner.memory.page_bytes + 4096)
        (stranger := Path(tier.folder, "kv-v1", "ab", "notes.txt")).parent.mkdir()
        stranger.write_text("not ours")
        engines = [tier.engine() for _ in range(3)]
        for length in range(100, 112, 3):
            for n, engine in enumerate(engines):
                engine.add(replace(REQUEST, prompt=prompt_of(length + n)))
            for engine in engines:
                engine.add(replace(REQUEST, id="shared start", prompt=REQUEST.prompt[:70]))
            wait_for(
                lambda: (
                    [list(map(take_turn, engines)) for _ in range(9)]
                    and all(one.scheduler.idle and not one.kv_transfers.saves for one in engines)
                )
            )
            assert sum(path.stat().st_size for path in self.files(tier)) <= limit
        assert tier.get() == (answer, 64) and stranger.exists()

    def test_a_full_disk_leaves_no_part_of_an_entry(self, tier, answer, monkeypatch, caplog):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
            tier.put()
        assert "No space left" in caplog.text and [
            path.name for path in Path(tier.folder).rglob("*") if path.is_file()
        ] == ["usage"]
        assert tier.writer.kv_transfers.load().tier_failures.keys() == {"disk"}
        assert tier.get() == (answer, 0)

    def test_a_full_disk_makes_room_for_new_entries(self, tier, answer, monkeypatch):
        def rename(path, target, rename=Path.rename):
            if len(self.files(tier)) >= 12:
                raise OSError(errno.ENOSPC, "No space left")
            rename(path, target)

        monkeypatch.setattr(Path, "rename", rename)
        for salt in ("a", "b", "c", ""):
            tier.put(replace(REQUEST, salt=salt))
        assert tier.get() == (answer, 160)

    def test_its_folder_may_be_deleted_at_any_time(self, tier, answer):
        tier.put()
        shutil.rmtree(tier.folder)
        assert [tier.get(), tier.get()] == [(answer, 0), (answer, 160)]


def test_the_format_of_an_entry_does_not_change():
    entries = Entries(HostBuffer.private("", 68), 4)
    entries.pages[0] = torch.tensor([1, 2, 3, 4])
    entries.seal(0, bytes(range(32)), 77)
    fields = b"SFKV\1\0\0\0" + (77).to_bytes(8, "little") + (4).to_bytes(8, "little") + bytes(range(32)) + b"\1\2\3\4"
    assert bytes(entries.view(0)) == xxhash.xxh3_64_intdigest(fields).to_bytes(8, "little") + fields


def test_a_tier_that_is_slower_than_computing_is_seldom_read():
    read_cost = ReadCost()
    for _ in range(3):
        assert read_cost.beats_recompute(100, 0.001)
        read_cost.observe(100, 1.0)
    assert [read_cost.beats_recompute(100, 0.001) for _ in range(9)] == [False] * 7 + [
        True
    ] * 2  # until one finds something to time
    read_cost.observe(100, 1.0)
    assert not read_cost.beats_recompute(100, 0.001)
    assert read_cost.beats_recompute(100, 0.02) and read_cost.beats_recompute(5, 0.001)


@pytest.mark.parametrize("tier", ["disk"], indirect=True)
def test_the_engine_computes_what_would_take_longer_to_load(tier, answer):
    tier.put()
    for _ in range(3):
        tier.reader.kv_transfers._read_cost[tier.tier].observe(1, 60)
    assert tier.get() == (answer, 160)  # it has yet to time a prefill
    run(tier.reader, [replace(REQUEST, salt="timed")])
    assert tier.get() == (answer, 0)


def test_a_conversation_goes_on_from_the_host_and_after_a_restart_from_the_disk(roomy, tmp_path):
    def turn(server, system="Be brief."):
        body = {"messages": [{"role": "system", "content": system * 60}, *messages], "max_tokens": 20, "seed": 1}
        return server.call("/v1/chat/completions", body)[1]

    messages = [{"role": "user", "content": "Wrap this text. " * 100}]
    with serve(roomy, "--kv-memory", "512KiB", "--host-cache", "1MiB", "--disk-cache", str(tmp_path)) as server:
        first = turn(server)
        server.stream(prompt_of(2000), 1)
        assert turn(server)["choices"] == first["choices"]
        assert server.metric("tier_hits", '"host"') == (first["usage"]["prompt_tokens"] - 1) // 32 * 32
        server.stream(prompt_of(2000), 1)
        edited = {"role": "user", "content": "Fill this text. " * 100}
        messages = [edited, first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        miss = turn(server)["cache_miss"]
        assert miss["tiers"] == {"host": miss["cached_tokens"]} and "from the host" in miss["message"]
        second = turn(server, "Be kind.")
        server.process.terminate()
        assert server.process.wait(60) == 0
    with LLM(roomy, disk_cache=tmp_path) as llm:
        again = llm.chat([{"role": "system", "content": "Be kind." * 60}, *messages], max_tokens=20, seed=1)
    assert again.text == second["choices"][0]["message"]["content"]
    assert again.usage.cached_tokens >= 0.95 * again.usage.prompt_tokens
