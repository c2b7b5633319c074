"""Mistakes that other inference servers have made, where two of our parts meet and neither's tests would notice."""

import gc
import json
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from splitfire.api.chat import read_conversation
from splitfire.gateway import service
from splitfire.gateway.fleet import Limits
from splitfire.gateway.routes import build_app
from splitfire.protocol import messages, peers
from splitfire.protocol.request import Event, Request, Sampling
from splitfire.protocol.wire import unpack
from splitfire.text.calls.grammar import answer_grammar
from splitfire.text.calls.parser import AnswerParser
from splitfire.text.calls.plan import plan_answer
from splitfire.text.model import TextModel

from support.checkpoints import EOS, TURN
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import write_head
from support.peers import evict_all, on_network
from support.schemas import TOOLS
from support.scripted import grammar_tokenizer, scripted
from support.servers import wait_for

USER = [{"role": "user", "content": "?"}]
BODY = {"messages": USER, "input": USER, "prompt": None}
GENERATING = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def server(text_folder):
    with scripted(text_folder("plain"), keys={"operator": "secret"}) as running:
        yield running


def body_for(route, **fields):
    return BODY | {"prompt": "?" if route == "/v1/completions" else None} | fields


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_load_counts_from_dispatch_through_health_checks_until_the_client_leaves(server, monkeypatch, route, stream):
    def prepare(*given, prepare=service.prepare):
        held.append(weakref.ref(prepared := prepare(*given)))
        return prepared

    monkeypatch.setattr(server, "tamper", lambda events: [])
    monkeypatch.setattr(service, "prepare", prepare)
    held, ledger, before = [], server.gateway.fleet.workers["worker"].ledger, len(server.requests)
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", route, json.dumps(body_for(route, stream=stream)), {"x-api-key": server.key})
    wait_for(lambda: len(server.requests) > before)
    assert (work := ledger.work) > 0 and len(ledger.claims) == 1
    assert [server.call(path)[0] for path in ("/health", "/status", "/metrics")] == [200] * 3 and ledger.work == work
    connection.close()
    wait_for(lambda: not server.gateway.fleet.answering)
    assert (ledger.work, ledger.claims, server.gateway.fleet.flights) == (0, {}, {})
    wait_for(lambda: not held[0]() or (gc.collect() and False))


def test_a_worker_that_refuses_requests_or_is_full_stays_in_the_fleet(server, monkeypatch):
    fleet, route = server.gateway.fleet, GENERATING[0]
    with monkeypatch.context() as patch:
        patch.setattr(server, "tamper", lambda events: [Event(events[0].id, finish="refused", error="no")])
        assert {server.call(route, BODY)[0] for _ in range(10)} == {400}
        patch.setattr(fleet, "limits", Limits(requests=1))
        patch.setattr(fleet, "flights", {None: None})
        patch.setattr(service, "prepare", None)  # a full queue is refused before the expensive work
        assert {server.call(route, body_for(route))[0] for route in GENERATING} == {429}
    assert server.call("/health")[0] == server.call(route, BODY)[0] == 200 and list(fleet.workers) == ["worker"]


@pytest.mark.parametrize("route", [GENERATING[0], "/v1/messages/count_tokens", "/tokenize"])
def test_health_answers_while_a_prompt_is_tokenised(server, monkeypatch, route):
    encode, begun, proceed = server.text_model.encoder.encode, threading.Event(), threading.Event()
    monkeypatch.setattr(
        server.text_model.encoder, "encode", lambda *given: (begun.set(), proceed.wait(60), encode(*given))[2]
    )
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.call, route, BODY)
        assert begun.wait(60) and server.call("/health")[0] == 200 and not reply.done()
        proceed.set()
        assert reply.result()[0] == 200


def test_every_route_but_a_short_list_needs_the_key(server):
    routes = [route for route in build_app(server.gateway).router.routes() if route.method != "HEAD"]
    paths = {route.resource.canonical.format(name="MODEL"): route.method for route in routes}
    statuses = {path: server.call(path, {} if method == "POST" else None, {})[0] for path, method in paths.items()}
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/dashboard"}


@pytest.mark.parametrize("route", GENERATING)
def test_a_request_supplies_neither_a_template_nor_a_peer(server, route):
    peer = {"instance": "a", "host": "127.0.0.1", "port": 1, "machine": "a"}
    foreign = {"chat_template": "OTHER", "sources": {"prefiller": peer}, "kv_transfer_params": peer}
    assert server.call(route, body_for(route, **foreign))[0] == 200
    assert "OTHER" not in server.prompt and not server.requests[-1].sources.prefiller


def test_no_message_is_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for decode in (messages.decode_to_worker, messages.decode_to_gateway, peers.decode_question, peers.decode_pages):
        with pytest.raises(ConnectionError, match="malformed"):
            unpack(pickle.dumps(Payload()), decode)
    assert not any(tmp_path.iterdir())


def test_kimi_may_misnumber_a_call_and_nothing_between_its_markers_becomes_text(text_folder):
    model, tokenizer = TextModel(text_folder("kimi")), grammar_tokenizer(text_folder("kimi"))
    conversation = read_conversation({"messages": USER, "tools": [TOOLS["get_time"]]})
    plan = plan_answer(conversation, "<think>", None, model.dialect, model.trials)

    def read(call_id="functions.get_time:0", filler=""):
        parts = ["<|tool_calls_section_begin|>", f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>{{}}"]
        text = "Hm." + filler.join([*parts, "<|tool_call_end|>", "<|tool_calls_section_end|>", ""])
        matcher = LLMatcher(tokenizer, answer_grammar(plan), log_level=0)
        parsed = AnswerParser(plan).finish(model.dialect.markers.mark(text))
        assert (parsed.reasoning, parsed.content) == ("Hm.", "")
        return matcher.consume_tokens(model.tokenizer.encode(text, add_bos=False)), [one.name for one in parsed.calls]

    assert read() == read("functions.get_time:731") == (True, ["get_time"])
    # The grammar steers the model away from these, so they cost it no call.
    for call_id in ("functions_get_time_0", "get_time:0", "functions.get_time", "call_abc"):
        assert read(call_id) == (False, [])
    assert read(filler=" and\n") == (False, [])


def exact(folder, **settings):
    return make_engine(folder, make_kernels("torch", torch.float64), **settings)


@pytest.mark.parametrize("thought", range(4, 9))
def test_drafts_cross_the_end_of_reasoning_at_every_place(tiny, thought):
    """Every other run of drafts goes wrong at its end, so the grammar is rolled back across the marker too."""
    grammar = f'start: {"<[50-150]> " * thought} <[{TURN}]> "[" /[0-9]{{4}}/ "]"'
    request = Request("a", [5], 40, Sampling(1), stop_ids=frozenset([EOS]), grammar=grammar)
    plain = run(exact(tiny), [request])["a"]
    assert (plain.tokens[thought], plain.finish) == (TURN, "stop")
    for wrong in ([], [60]):
        engine = exact(tiny, guess=lambda _, place, wrong=wrong: plain.tokens[place - 1 :][: 4 - len(wrong)] + wrong)
        answer = run(engine, [request])["a"]
        assert (answer.tokens, answer.finish) == (plain.tokens, "stop") and answer.longest_event > 3


def test_drafting_runs_past_the_heads_context_and_up_to_the_models(tiny, tmp_path):
    write_head(tmp_path, "speculators", layer={"max_position_embeddings": 500})
    request = Request("a", prompt_of(490), 22, Sampling(1))
    plain = run(exact(tiny), [request])["a"]
    known = {"guess": lambda _, place: [*plain.tokens[place - 490 :], 5, 5, 5]}
    for settings in (known, {"draft": tmp_path, "sources": ["eagle3"]}):
        answer = run(engine := exact(tiny, **settings), [request])["a"]
        assert (answer.tokens, answer.finish) == (plain.tokens, "length")
        assert engine.scheduler.capacity.context == 512 and engine.scheduler.load().drafts


def test_a_request_that_is_aborted_while_pre_empted_frees_device_and_host(tiny):
    def after_turn(turn, answers):
        if turn == 3:
            engine.scheduler.preempt("a")
            engine.scheduler.cache.vacate(engine.scheduler.pool.size, needed=True)
            engine.abort("a")

    with on_network(exact(tiny), host_bytes=1 << 20) as engine:
        answer = run(engine, [Request("a", prompt_of(100), 99)], after_turn)["a"]
        load = engine.scheduler.load()
        assert (len(answer.tokens), answer.finish, load.preemptions, load.host_pages_cached) == (4, None, 1, 3)
        assert load.pages_leased == engine.scheduler.cache.host.leased == 0


def test_an_entry_that_vanishes_after_it_was_seen_is_a_miss(tiny, tmp_path):
    request = Request("a", prompt_of(170), 3, Sampling(1))
    with on_network(exact(tiny), disk_folder=str(tmp_path), disk_bytes=1 << 30) as engine:
        first = run(engine, [request])["a"]
        evict_all(engine)
        disk = next(tier for tier in engine.pager._tiers if tier.name == "disk")
        get = disk._get
        disk._get = lambda keys, entries: disk._remove(keys[2:3]) or get(keys, entries)
        again = run(engine, [replace(request, id="b")])["b"]
        assert (again.tokens, again.cached_tokens, disk.working) == (first.tokens, 64, True)
