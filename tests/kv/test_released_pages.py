"""Llama 4 and DeepSeek-V3 have release 0.1.0's page keys and other bytes, yet can share tiers and a fleet with it."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch
from msgspec.structs import replace

from splitfire.kv.peers.transports import Direct
from splitfire.models.caching import kv_spec_of, whole_parts
from splitfire.protocol.keys import short_key
from splitfire.protocol.layout import Layout
from splitfire.protocol.peers import Pages, Prefill
from splitfire.protocol.request import Peer, Request, Sampling, Sources

from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import write_head
from support.large import write_deepseek_with_mtp, write_large
from support.mooncake import one_client
from support.peers import evict_all, on_network
from support.ranks import ThreadLauncher, rank_group_of

REQUEST = Request("a", prompt_of(150), 4, Sampling(1), logprobs=0)
STORE = pytest.param("store", marks=pytest.mark.mooncake)
each_model = pytest.mark.parametrize("name", ["llama4", "deepseek"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return (write_deepseek_with_mtp(folder) if name == "deepseek" else write_large(folder, name))[0]

    return write


@pytest.fixture
def connect(folder_of, name, tmp_path, monkeypatch):
    """Connect an engine. A `released` one caches every layer's KV and no MTP layer's, as the release does."""
    monkeypatch.setattr("splitfire.kv.peers.client._REROUTE_S", 0)
    monkeypatch.setattr("splitfire.kv.tiers.read_cost._FLOOR_S", 1e9)
    monkeypatch.setattr("splitfire.kv.storage.entries._BATCH_ENTRIES", 3)

    def whole_spec(declared, *others):
        return kv_spec_of(whole_parts(declared), *others)

    def connect(tier=None, transport="tcp", *, released=False, **settings):
        sources = ["mtp"] if name == "deepseek" and not released else []
        with mock.patch("splitfire.models.decoder.kv_spec_of", whole_spec) if released else contextlib.nullcontext():
            engine = make_engine(folder_of(name), make_kernels("torch", torch.float64), sources=sources, **settings)
        assert bool(engine.pages.variant) != released
        engine.scheduler.namespace = f"{tmp_path} {engine.runner.memory.spec.layout}".encode()
        tiers = {"disk_folder": str(tmp_path), "disk_bytes": 1 << 30} if tier == "disk" else {}
        tiers |= {"store": stack.enter_context(one_client())} if tier == "store" else {}
        return stack.enter_context(on_network(engine, transport, **tiers))

    with contextlib.ExitStack() as stack:
        yield connect


def assert_same(answer, expected):
    assert answer.tokens == expected.tokens
    assert [one.value for one in answer.logprobs] == pytest.approx([one.value for one in expected.logprobs], abs=1e-9)


@each_model
@pytest.mark.parametrize(
    ("tier", "layout"),
    [("disk", Layout()), ("disk", Layout(pp=2)), pytest.param("store", Layout(), marks=pytest.mark.mooncake)],
    ids=str,
)
def test_the_releases_entries_are_read(connect, tier, layout):
    old = connect(tier, released=True)
    expected = run(old, [REQUEST])["a"]
    ranks = {"layout": layout, "rank_group": rank_group_of(2, ThreadLauncher)} if layout.ranks > 1 else {}
    answer = run(connect(tier, **ranks), [REQUEST])["a"]
    assert_same(answer, expected)
    assert answer.hits == {tier: 128}


@each_model
def test_a_prefix_may_have_entries_of_both_kinds_and_damaged_ones(connect):
    old, new = connect("disk", released=True), connect("disk")
    run(new, [replace(REQUEST, prompt=REQUEST.prompt[:70])])
    expected = run(old, [REQUEST])["a"]
    keys = list(old.scheduler.pool.keys)
    Path(old.kv_transfers._persistent[0]._path(keys[0])).unlink()
    Path(old.kv_transfers._persistent[0]._path(keys[3])).write_bytes(b"torn")
    evict_all(new)
    answer = run(new, [REQUEST])["a"]
    assert_same(answer, expected)
    assert answer.hits == {"disk": 96}


@pytest.mark.parametrize("name", ["llama4"])
def test_a_draft_heads_kv_is_taken_from_the_releases_entries_too(connect, tmp_path_factory):
    write_head(head := tmp_path_factory.mktemp("head"), "speculators", aux_layers=[0, 1, 2])
    old, new, alone = connect("disk", released=True, draft=head), connect("disk", draft=head), connect(draft=head)
    assert [run(engine, [REQUEST])["a"].hits for engine in (old, new, alone)] == [{}, {"disk": 128}, {}]
    read, computed = (one.runner.memory.kv[one.scheduler.pool.find(old.scheduler.pool.keys)] for one in (new, alone))
    assert len(read) == 4
    torch.testing.assert_close(read.view(torch.float64), computed.view(torch.float64))


@pytest.mark.parametrize("name", ["deepseek"])
def test_an_entry_without_mtp_kv_does_not_depend_on_the_following_token(connect):
    run(connect("disk", released=True), [REQUEST])
    assert run(connect("disk"), [replace(REQUEST, prompt=[*REQUEST.prompt[:128], 1])])["a"].hits == {"disk": 128}


@each_model
@pytest.mark.parametrize("tier", ["disk", STORE])
def test_the_release_never_sees_todays_entries_but_the_router_does(connect, tier, caplog):
    new, old = connect(tier), connect(tier, released=True)
    expected = run(new, [REQUEST])["a"]
    answer = run(old, [REQUEST])["a"]
    assert_same(answer, expected)
    assert answer.hits == {} and "damaged" not in caplog.text
    told = {short_key(key) for key, present in new.kv_transfers.take_changes()[tier].items() if present}
    assert told >= set(map(short_key, old.scheduler.pool.keys))


@each_model
@pytest.mark.parametrize("transport", ["tcp", "mapped"])
def test_workers_with_other_bytes_exchange_none(connect, transport):
    new, old = connect(None, transport), connect(None, transport, released=True)
    for asker, other in ((new, old), (old, new)):
        request = replace(REQUEST, salt=asker.peer.instance)
        expected = run(other, [request])["a"]
        for sources in (Sources(other.peer, 4), Sources(prefiller=other.peer)):
            evict_all(asker)
            assert_same(run(asker, [replace(request, sources=sources)], peers=[other])["a"], expected)
        assert not asker.scheduler.load().received_pages


def test_a_model_without_blocks_sends_the_releases_messages(tiny):
    def decoded(message):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message))

    assert decoded(Pages()).keys() == {"places", "cached_tokens", "last", "age_s"}
    prefill = Prefill("tcp", b"", REQUEST.as_prefill(Sources()), 0)
    assert decoded(prefill).keys() == {"type", "transport", "space", "request", "first"}
    pages = make_engine(tiny, make_kernels("torch", torch.float64)).pages
    transport = Direct(pages, "mapped", Peer("", "", 0, ""))
    ((_, spans),) = msgspec.msgpack.decode(transport.handle())
    assert (transport.wire_name, spans) == ("mapped", [[0, pages.page_bytes]])
