"""On damaged input, each parser returns the right value or raises its own kind of error. See `support.fuzz`."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import socket
import struct
import tracemalloc
from functools import cache, partial
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save

from splitfire import RequestError, SplitfireError
from splitfire.api.body import decode
from splitfire.api.chat import ChatExchange, read_conversation
from splitfire.api.completions import CompletionsExchange
from splitfire.api.messages.exchange import MessagesExchange
from splitfire.api.responses.exchange import ResponsesExchange
from splitfire.bundle.convert import compress, decompress
from splitfire.checkpoint.config import read_eos_ids, read_generation_config, read_model_config
from splitfire.checkpoint.draft import read_draft_config
from splitfire.checkpoint.files import INDEX, weight_files
from splitfire.checkpoint.identity import draft_fingerprint, tokenizer_fingerprint
from splitfire.checkpoint.manifest import MANIFEST, File, encode_manifest
from splitfire.engine.transfers.exports import KvExports
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.prepare import prepare
from splitfire.kv.peers.client import PeerCacheTier, PeerClient, PrefillTier
from splitfire.kv.peers.transports import Tcp
from splitfire.kv.shards import Shards
from splitfire.kv.storage.entries import Entries, batch_bytes
from splitfire.kv.tier import FetchTask
from splitfire.kv.tiers.disk import DiskTier
from splitfire.protocol import messages, peers
from splitfire.protocol.keys import extend_keys, root_key
from splitfire.protocol.request import Event, Logprob, Peer, Request, Sampling, Sources
from splitfire.protocol.wire import HEADER, Channel, frame, unpack
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.step import Outcome
from splitfire.scheduler.transfers import Fetch, FetchProgress
from splitfire.text.calls.parser import AnswerParser
from splitfire.text.calls.plan import plan_answer
from splitfire.text.grammar_sandbox import GrammarSandbox
from splitfire.text.model import TextModel
from splitfire.weights.loader import open_tensors

from support.folders import contents, quietly
from support.fuzz import damage, fuzz, mutate, splice
from support.schemas import TOOLS, record
from support.scripted import make_ready

USER = {"role": "user", "content": "?"}
CALLS = [
    ("edit", {"file": "a.py", "old": 'print("}")\\', "new": "</parameter> é🙂\n)]", "all": True}),
    ("draw_line", {"start": {"x": 0, "y": -1.5}, "end": {"x": 3, "y": 4}}),
    ("wait", {"time": 7, "why": None}),
    ("get_time", {}),
]
SANDBOX = GrammarSandbox()


def damaged_json(rng, value):
    return damage(rng, json.dumps(value).encode()) if rng.random() < 0.3 else json.dumps(mutate(rng, value)).encode()


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail, parse_int=float)


def read_answer(plan, pieces):
    parser = AnswerParser(plan)
    parts = [*map(parser.push, pieces), parser.finish("")]
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls, parser.in_call


@pytest.mark.parametrize("template", ["kimi", "llama3_1", "llama4", "qwen3", "qwen3_coder", "deepseekv3", "plain"])
def test_answers_that_no_grammar_allowed(text_folder, template):
    dialect, tools = TextModel(text_folder(template)).dialect, [TOOLS[name] for name, _ in CALLS]
    parts = [*map(dialect.markers.mark, sorted(dialect.spellings)), *'"\\{}[](),=:\n <', "NaN", "True", "[" * 2000]
    parts += ["get_rich", "edit", "9" * 5000, "<parameter=", "\n</parameter>\n", *(one.lead for one in dialect.forms)]

    @cache
    def plan_for(choice, prompt, has_schema):
        conversation = read_conversation({"messages": [USER], "tools": tools, "tool_choice": choice})
        return plan_answer(conversation, prompt, {"type": "object"} if has_schema else None, dialect, SANDBOX)

    def case(rng):
        plan = plan_for(
            rng.choice(["auto", "auto", "required", "none"]), rng.choice(["", "<think>"]), rng.random() < 0.2
        )
        thought = dialect.markers.mark(rng.choice(["", "Hm.", "<think>\nHm.\n</think>\n\n", "Hm.</think>"]))
        calls = rng.choice(dialect.forms).write(rng.choices(CALLS, k=rng.randint(1, 3)))
        text = splice(rng, thought + rng.choice(["", "Ok.\n"]) + calls, parts)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 20, 200])))
        reasoning, content, found, cut_short = whole = read_answer(plan, [text])
        assert read_answer(plan, map(text.__getitem__, map(slice, [0, *cuts], [*cuts, None]))) == whole
        source = iter(text)
        assert all(character in source for character in (reasoning + content).encode().decode())
        for name, arguments in found:
            assert name in plan.names and isinstance(strict_json(arguments.encode()), dict)
        return "calls" if found else "withheld" if cut_short else "text"

    fuzz(case, 150, "calls", "withheld", "text")


@pytest.mark.parametrize(
    ("template", "right", "wrong"),
    [
        ("qwen3", "wait", "get_rich"),
        ("qwen3", "7", "NaN"),
        ("qwen3", "7", '"<tool_call>"'),
        ("qwen3", '{"time"', '["time"'),
        ("qwen3_coder", "wait", "get_rich"),
        ("qwen3_coder", "7", "<think><tool_call>"),
    ],
)
def test_a_malformed_call_ends_the_answer_as_if_cut_short(text_folder, template, right, wrong):
    dialect = TextModel(text_folder(template)).dialect
    conversation = read_conversation({"messages": [USER], "tools": [TOOLS["get_time"], TOOLS["wait"]]})
    text = dialect.format.forms[0].write([CALLS[3], CALLS[2], CALLS[3]]).replace(right, wrong)
    plan = plan_answer(conversation, "", None, dialect, SANDBOX)
    assert read_answer(plan, dialect.markers.mark(text)) == ("", "", [("get_time", "{}")], True)


def requests_of_each_api():
    schema, function = record(a={"type": "string", "pattern": "^a"}), TOOLS["draw_line"]["function"]
    text, called = {"type": "text", "text": "a"}, {"name": "draw_line", "arguments": '{"a": [1]}'}
    options = {"temperature": 1, "top_k": 5, "seed": 1, "logit_bias": {"5": 1}, "stop_token_ids": [5], "stop": ["x"]}
    options |= {"cache_salt": "s", "chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 5, "n": 2}
    form = {"type": "json_schema", "schema": schema}
    history = [{"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": called}]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": [text]}]
    items = [{"type": "reasoning", "summary": [text]}, {"type": "function_call", "call_id": "1", **called}]
    items += [{"type": "function_call_output", "call_id": "1", "output": "a"}]
    custom = {"type": "custom", "name": "put", "format": {"syntax": "regex", "definition": "a+"}}
    blocks = [{"role": "assistant", "content": [text, {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]}]
    blocks += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [text]}]}]
    bodies = {
        ChatExchange: {"messages": [USER, *history], "tools": [TOOLS["wait"], TOOLS["move"]], "tool_choice": "auto"},
        CompletionsExchange: {"prompt": ["a", [5]], "echo": True, "response_format": form | {"json_schema": form}},
        ResponsesExchange: {
            "input": [USER, *items],
            "tools": [{"type": "namespace", "name": "g", "tools": [{"type": "function", **function}]}, custom],
            "text": {"format": form},
        },
        MessagesExchange: {
            "system": [text],
            "messages": [USER, *blocks],
            "tools": [{"name": "f", "input_schema": TOOLS["find_order"]["function"]["parameters"], "strict": True}],
            "tool_choice": {"type": "tool", "name": "f"},
        },
    }
    return [(api, body | options) for api, body in bodies.items()]


@pytest.mark.parametrize("template", ["kimi", "llama4", "qwen3_coder"])
def test_request_bodies(text_folder, template):
    model, requests = TextModel(text_folder(template)), requests_of_each_api()
    model.sandbox = SANDBOX

    def case(rng):
        api, body = rng.choice(requests)
        try:
            exchange = api(decode(damaged_json(rng, body)), "MODEL")
            prepared = prepare(exchange.job, model, TurnHistory(), 8192)
        except RequestError as error:
            assert error.status == 400 and str(error).encode()
            return "refused"
        for request in prepared.requests:
            assert messages.decode_to_worker(frame(messages.Submit(request))[HEADER.size :]).request == request
            assert not request.grammar or "<[" in request.grammar or not SANDBOX.problem(request.grammar)
        assert isinstance(exchange.stream_idle(), bytes)
        return "served"

    fuzz(case, 40, "served", "refused")


def damaged_message(rng, message):
    body = msgspec.msgpack.encode(message)
    return (
        damage(rng, body) if rng.random() < 0.4 else msgspec.msgpack.encode(mutate(rng, msgspec.msgpack.decode(body)))
    )


@contextlib.contextmanager
def channel_with(data):
    """One whose other end has said that, and nothing more."""
    ours, theirs = socket.socketpair()
    with Channel(ours) as channel, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield channel


def test_frames():
    request = Request("a", [5, 6], 9, Sampling(1, logit_bias=((5, 1.0),)), [7], frozenset([1]), "start: A", logprobs=1)
    event = Event("a", [5], [Logprob(-1.0, [(5, -1.0)])], hits=[("device", 16)], finish="stop")
    samples = [
        (messages.Submit(request), messages.decode_to_worker),
        (messages.Start("a", 9, [1], messages.WorkerOptions()), messages.decode_to_worker),
        (make_ready(), messages.decode_to_gateway),
        (
            messages.Report(messages.WorkerLoad(), [event], {"disk": messages.Changes([1], [2])}),
            messages.decode_to_gateway,
        ),
        (peers.ReadCached("tcp", [bytes(32)], [5]), peers.decode_question),
        (peers.Pages([1, 2], 32, True, 0.5), peers.decode_pages),
        (peers.Handle(b"a"), peers.decode_handle),
    ]

    def case(rng):
        message, decoder = rng.choice(samples)
        body = damaged_message(rng, message)
        data = damage(rng, frame(message)) if rng.random() < 0.2 else HEADER.pack(len(body)) + body
        with channel_with(frame(message) + data) as channel:
            assert channel.receive(decoder) == message
            tracemalloc.reset_peak()
            try:
                read = channel.receive(decoder)
            except ConnectionError:
                return "refused"
            finally:
                assert tracemalloc.get_traced_memory()[1] < 8 << 20
        assert frame(decoder(frame(read)[HEADER.size :])) == frame(read) or isinstance(read, messages.Submit)
        return "read"

    tracemalloc.start()
    try:
        fuzz(case, 600, "read", "refused")
    finally:
        tracemalloc.stop()


CAPACITY = Capacity(pages=8, page_size=4, slots=2, step_tokens=8, context=32, looks_ahead=True)
PROMPT = list(range(5, 19))
extend_keys(KEYS := [], root_key(b"space", ""), PROMPT, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"type": "Want", "keys": [b"a"], "following": []},
        {"first": -1},
        *({"request": {"id": "a", "prompt": prompt, "max_tokens": 1}} for prompt in ([5], [5, -1], [5, 2**32])),
        {"request": {"id": "", "prompt": [5, 6], "max_tokens": 1}},
        {"request": {"id": "a", "prompt": [5, 6], "max_tokens": 1, "score_prompt": True}},
    ],
)
def test_a_question_that_would_stop_the_engines_loop_never_reaches_it(change):
    question = msgspec.to_builtins(peers.Prefill("tcp", b"", Request("a", [5, 6], 1), 0), builtin_types=[bytes])
    assert unpack(msgspec.msgpack.encode(question), peers.decode_question).request.prompt == [5, 6]
    with pytest.raises(ConnectionError, match="malformed"):
        unpack(msgspec.msgpack.encode(question | change), peers.decode_question)


def test_a_peers_questions():
    """The scheduler is real, but has nothing to fetch with, so no address in a question is ever dialled."""
    questions = [
        peers.ReadCached("tcp", KEYS, PROMPT[4::4]),
        peers.Prefill("tcp", b"space", Request("a", PROMPT, 1), 1),
    ]

    def export_pages(scheduler, question):
        def dispatch():
            for transfer in scheduler.take_transfers():
                if isinstance(transfer, Fetch):
                    scheduler.fetched(transfer, FetchProgress(ended=True))
                else:
                    offered.extend(transfer.pages)
                    exports.deliver(transfer, None)

        exports, offered = KvExports(scheduler, lambda work, *arguments: work(*arguments), dispatch), []
        with exports.export_pages(question):
            for _ in range(6):
                if step := scheduler.plan():
                    assert not any(row.samples or row.scores for row in step.rows)
                    scheduler.commit(step, [Outcome([]) for _ in step.rows])
                dispatch()
        return offered

    def case(rng):
        export_pages(scheduler := Scheduler(CAPACITY, b"space"), questions[1])
        try:
            question = unpack(damaged_message(rng, rng.choice(questions)), peers.decode_question)
        except ConnectionError:
            return "refused"
        offered = export_pages(scheduler, question)
        scheduler.check()
        assert scheduler.idle and not scheduler.pool.leased and not scheduler.cache.withheld
        if isinstance(question, peers.ReadCached):
            assert offered == scheduler.pool.find(question.keys)[: len(offered)]
        elif offered:
            assert len(offered) == math.ceil((len(question.request.prompt) - 1) / 4) - question.first
        return "offered" if offered else "nothing"

    fuzz(case, 600, "offered", "nothing", "refused")


@pytest.mark.parametrize("tier", [PeerCacheTier, PrefillTier])
def test_a_peers_answers(tier, monkeypatch):
    monkeypatch.setattr("splitfire.kv.peers.client._REROUTE_S", 0)
    own, other = Peer("own", "", 0, ""), Peer("other", "", 0, "")
    sources, asked = (Sources(other, 2), 2) if tier is PeerCacheTier else (Sources(prefiller=other), 4)
    answers = [peers.Pages([7], 4), peers.Pages(list(range(asked - 1)), 4, True, 0.5)]

    def case(rng):
        bodies, sent = [damaged_message(rng, one) if rng.random() < 0.6 else frame(one)[4:] for one in answers], b""
        for body in bodies:
            sent += HEADER.pack(len(body)) + body
            with contextlib.suppress(ConnectionError):  # a page holds its own place in the sender's memory
                sent += b"".join(struct.pack("<d", place) for place in unpack(body, peers.decode_pages).places)
        memory = [memoryview(bytearray(b"\xff" * 8)) for _ in range(4)]
        asker = PeerClient(own, "", [Tcp(SimpleNamespace(writing=partial(map, memory.__getitem__), variant=""))])
        fetch = Fetch(Request("a", PROMPT, 1), sources, b"space", 0, [0, 1, 2, 3], KEYS, PROMPT[4::4], [])
        reading, outcome = FetchTask(fetch, CAPACITY, lambda progress: None), "read"
        with channel_with(sent[: rng.choice([None, None, rng.randrange(len(sent))])]) as channel:
            asker._dial = lambda *_: channel
            try:
                tier(asker).read(reading)
            except ConnectionError:
                outcome = "refused"
        progress = reading.progress
        assert progress.pages <= asked and all(page.cast("d")[0] >= 0 for page in memory[: progress.pages])
        assert all(tokens >= 0 for _, tokens in progress.hits) and math.isfinite(progress.prefilled_s or 0)
        return outcome

    fuzz(case, 300, "read", "refused")


def test_cache_entries(tmp_path):
    """The store's entries are the same, and pass the same check."""
    shards = Shards(None, "")
    disk = DiskTier(SimpleNamespace(page_bytes=24, variant="", shards=shards), [], tmp_path, 1 << 20, "")
    entries = Entries(shards._new_buffer(batch_bytes(24, 1)), 24)
    files = [tmp_path / disk._path(key) for key in KEYS]

    def case(rng):
        pages = torch.tensor([list(rng.randbytes(24)) for _ in KEYS], dtype=torch.uint8)
        entries.pages[:3] = pages
        disk._remove(KEYS)
        disk._put(KEYS, range(3), entries)
        victim = rng.choice([*files, tmp_path / "kv-v1/usage"])
        before = victim.read_bytes()
        victim.write_bytes(after := rng.choice([damage(rng, before)] * 5 + [rng.choice(files).read_bytes()]))
        if rng.random() < 0.5:  # otherwise the right entries are still in the buffer
            entries.pages[:] = 0
        count = disk._get_intact(KEYS, entries)
        assert count == (files.index(victim) if victim in files and not after.startswith(before) else 3)
        assert torch.equal(entries.pages[:count], pages[:count])
        assert list(map(entries.token, range(count))) == list(range(count))
        assert disk._has(KEYS) == [index < count for index in range(3)]
        return "whole" if count == 3 else "missed"

    fuzz(case, 150, "whole", "missed")


TENSORS = {"a": torch.arange(12).bfloat16().view(3, 4), "b": torch.arange(5.0), "c": torch.ones(2, 2).int()}


def tensors_in(folder):
    """Those that a model could ask for."""
    with open_tensors(weight_files(folder)) as stored:
        wanted = {name: one for name, one in stored.items() if name in TENSORS and one.shape == TENSORS[name].shape}
        return {name: one.values[...].clone() for name, one in wanted.items()}


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Gives a folder with just the given files. It is two deep, so that a name with `..` would stay in the test's."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def fresh(files):
        shutil.rmtree(tmp_path / "case", ignore_errors=True)
        (folder := tmp_path / "case/in").mkdir(parents=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return folder

    return fresh


def test_bundles(fresh):
    original = {"model.safetensors": save(TENSORS), "config.json": b"{}"}
    compress(folder := fresh(original), folder.with_name("out"), quietly)
    bundle = contents(folder.with_name("out"))

    def case(rng):
        name = rng.choice(sorted(bundle))
        files = bundle | {name: damage(rng, bundle[name])}
        if resealed := rng.random() < 0.6:  # as a faulty writer would leave it, with a checksum that matches
            listed = mutate(rng, json.loads(bundle[MANIFEST])["files"])
            try:
                files = bundle | {MANIFEST: encode_manifest(msgspec.convert(listed, list[File]))}
            except msgspec.ValidationError:
                files = bundle | {MANIFEST: encode_manifest(listed)}
        out = (folder := fresh(files)).with_name("out")
        with contextlib.suppress(SplitfireError):
            assert all(torch.equal(one, TENSORS[name]) for name, one in tensors_in(folder).items())
        try:
            written = decompress(folder, out, quietly)
        except SplitfireError:
            assert os.listdir(folder.parent) == ["in"]  # noqa: PTH208
            return "refused"
        found = contents(out)
        assert {one.name: (one.size, one.sha256) for one in written} == {
            name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in found.items()
        }
        assert set(found.values()) <= set(original.values()) if resealed else found == original
        return "read"

    fuzz(case, 120, "read", "refused")


def test_safetensors_headers(fresh):
    whole = save(TENSORS, {"format": "pt"})
    start = 8 + int.from_bytes(whole[:8], "little")

    def case(rng):
        header = damaged_json(rng, json.loads(whole[8:start]))
        data = damage(rng, whole) if rng.random() < 0.3 else len(header).to_bytes(8, "little") + header + whole[start:]
        folder = fresh({"model.safetensors": data})
        try:
            compress(folder, bundle := folder.with_name("bundle"), quietly)
        except SplitfireError:
            with pytest.raises(SplitfireError):
                tensors_in(folder)
            return "refused"
        decompress(bundle, folder.with_name("out"), quietly)
        assert contents(folder.with_name("out")) == contents(folder)
        with contextlib.suppress(SplitfireError):
            found, expected = tensors_in(bundle), load_file(folder / "model.safetensors")
            assert save(found) == save({name: expected[name] for name in found})
        return "read"

    fuzz(case, 80, "read", "refused")


def test_configs(fresh, text_folder):
    files = contents(text_folder("plain"))
    config = json.loads(files["config.json"]) | {"num_hidden_layers": 1, "eos_token_id": [1], "hidden_act": "silu"}
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    weights = {"weights": {"num_bits": 4, "group_size": 32}}
    packed = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": weights}}
    added = {"added_tokens_decoder": {"400": {"content": "<a>", "special": True}}}
    templates = [{"name": "default", "template": "{{ messages }}"}]
    samples = [
        ("config.json", config | {"quantization_config": packed | {"ignore": ["re:.*gate"]}}),
        ("config.json", {"model_type": "kimi_k25", "text_config": config | {"n_routed_experts": 16, "n_group": 2}}),
        ("config.json", config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0]}, "draft_vocab_size": 9}),
        ("generation_config.json", {"temperature": 0.6, "top_k": 20, "eos_token_id": [1, 2], "max_new_tokens": 9}),
        ("tokenizer_config.json", json.loads(files["tokenizer_config.json"]) | added | {"chat_template": templates}),
        (INDEX, {"weight_map": {"a": "a.safetensors"}}),
    ]
    target = read_model_config(text_folder("plain"))

    def case(rng):
        name, values = rng.choice(samples)
        folder, outcomes = fresh(files | {"a.safetensors": b"", name: damaged_json(rng, values)}), set()
        readers = [read_generation_config, read_eos_ids, weight_files, TextModel, tokenizer_fingerprint]
        for read in [*readers, draft_fingerprint, lambda folder: read_draft_config(folder, target)]:
            try:
                read(folder)
            except SplitfireError as error:
                assert str(folder) in str(error) and "\n" not in str(error)
                outcomes.add(read)
        return "refused" if outcomes.intersection(readers) else "read"

    fuzz(case, 80, "read", "refused")
