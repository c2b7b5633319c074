"""A real tool-calling model, behind the real server and the official SDKs."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jsonschema
import pytest
import torch
import transformers

from support.checkpoints import TOOL_MODEL, download
from support.schemas import CASES, TEXT, TOOLS, record, tool
from support.servers import assert_recorded_requests_are_answered, serve

CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Perth"]
# By default the real model calls only these tools. `test_call_grammars` walks through the grammars of them all.
SAMPLED = ["read_file", "set_volume", "find_order", "draw_line", "pay"]
SHOWN = ["get_weather", "read_file", "edit", "get_time"]


@pytest.fixture(scope="module")
def server():
    with serve(download(TOOL_MODEL), "--name", "MODEL", "--context", "8192") as running:
        yield running


def in_float32(folder):
    """Load a model that converts each module to float32 only while it runs, which is quicker than converting all."""

    @cache
    def buffer_for(kind, name, shape):
        """Modules of one kind take turns with a buffer, because fresh memory costs more than the conversion does."""
        return torch.empty(shape)

    def widen(module, _):
        module._parameters = {
            name: one if one is None else buffer_for(type(module), name, one.shape).copy_(one)
            for name, one in own[module].items()
        }

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    own = {module: module._parameters for module in model.modules()}
    for module in own:
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(lambda module, *_: setattr(module, "_parameters", own[module]))
    return model


def test_greedy_calls_match_float32_transformers(server):
    messages, tools = [{"role": "user", "content": CASES["get_weather"][2]}], [TOOLS["get_weather"]]
    prompt = server.call("/tokenize", {"messages": messages, "tools": tools})[1]["tokens"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(TOOL_MODEL))
    assert prompt == tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 40, "return_token_ids": True}
    tokens = server.call("/v1/completions", body)[1]["choices"][0]["token_ids"]
    with torch.no_grad():
        logits = in_float32(download(TOOL_MODEL))(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert logits.dtype == torch.float32
    assert (logits.amax(dim=1) - logits[range(len(tokens)), tokens]).max() < (
        0.25 if torch.cuda.is_available() else 0.02
    )


def test_ten_turns_of_a_tool_loop_through_openai_are_served_from_the_cache(server, record_property):
    messages, turns = [], []

    def turn(**choice):
        asked = {"model": "MODEL", "messages": messages, "tools": [TOOLS[name] for name in SHOWN], "max_tokens": 60}
        reply = server.client.chat.completions.create(**asked, temperature=0, **choice)
        messages.append(reply.choices[0].message)
        turns.append(reply.usage)
        return reply.choices[0].message

    for degrees, city in enumerate(CITIES, 21):
        messages.append({"role": "user", "content": f"What is the weather in {city}?"})
        (call,) = turn().tool_calls
        assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("get_weather", city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": degrees})})
        assert str(degrees) in turn().content
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in turns[1:])
    seen = sum(usage.total_tokens for usage in turns[:-1])  # what was generated counts too
    record_property("cached", f"{cached} of {seen}")
    assert len(turns) == 10 and cached >= 0.95 * seen


def test_a_tool_loop_through_anthropic(server):
    functions = [TOOLS[name]["function"] for name in SHOWN]
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
    messages = []

    def turn(content):
        messages.append({"role": "user", "content": content})
        asked = {"model": "MODEL", "messages": messages, "tools": tools, "extra_body": {"temperature": 0}}
        with server.anthropic.messages.stream(**asked, max_tokens=60) as stream:
            messages.append({"role": "assistant", "content": (reply := stream.get_final_message()).content})
        return reply

    for degrees, city in enumerate(CITIES[:2], 31):
        reply = turn(f"What is the weather in {city}?")
        assert (reply.stop_reason, reply.content[0].input["city"]) == ("tool_use", city)
        reply = turn([{"type": "tool_result", "tool_use_id": reply.content[0].id, "content": f"{degrees} C"}])
        assert reply.stop_reason == "end_turn" and str(degrees) in reply.content[0].text
        assert reply.usage.cache_read_input_tokens > 5 * reply.usage.input_tokens


def test_sampled_calls_finish_and_every_one_is_valid(server, record_property, pytestconfig, exhaustive):
    def sample(name, count):
        messages = [{"role": "user", "content": CASES[name][2]}]
        asked = {"model": "MODEL", "messages": messages, "tools": [TOOLS[name]], "tool_choice": "required", "n": count}
        return server.client.chat.completions.create(**asked, temperature=1, seed=0, max_tokens=200).choices

    asked_for = pytestconfig.getoption("calls")
    names = list(CASES) if exhaustive or asked_for else SAMPLED
    total = asked_for or 3 * len(names)
    counts = [len(range(n, total, len(names))) for n in range(len(names))]
    with ThreadPoolExecutor(len(names)) as pool:
        choices = [choice for some in pool.map(sample, names, counts) for choice in some]
    finished = [choice for choice in choices if choice.finish_reason == "tool_calls"]
    calls = [call.function for choice in choices for call in choice.message.tool_calls or ()]
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), CASES[call.name][1])
    different = len({call.arguments for call in calls})
    record_property("sampled", f"{len(finished)} of {len(choices)} finished; {len(calls)} calls, {different} different")
    assert len(choices) == total and len(finished) >= 0.95 * total and different > min(0.4 * total, 2 * len(CASES))


def test_a_long_call_is_streamed_and_its_tokens_are_cached_for_the_next_turn(server):
    text = {"type": "string", "minLength": 90, "maxLength": 120}
    tools = [tool("write_note", record(title=TEXT | {"maxLength": 20}, text=text))]
    messages = [{"role": "user", "content": "Write a note about why tests matter."}]
    asked = {"model": "MODEL", "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    with server.client.chat.completions.stream(
        **asked, messages=messages, tool_choice="required", stream_options={"include_usage": True}
    ) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        reply = stream.current_completion_snapshot
    (call,) = reply.choices[0].message.tool_calls
    assert len(pieces) > 3 and len(json.loads(call.function.arguments)["text"]) >= 90
    messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Saved."}]
    usage = server.client.chat.completions.create(**asked, messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > reply.usage.total_tokens - 1 - server.worker()["page_size"]


def test_choice_none_gives_prose(server):
    messages, tools = [{"role": "user", "content": CASES["get_weather"][2]}], [TOOLS["get_weather"]]
    asked = {"model": "MODEL", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 10}
    message = server.client.chat.completions.create(**asked, tool_choice="none").choices[0].message
    assert not message.tool_calls and message.content[0].isalpha()


def test_every_recorded_client_request_is_answered(server, shared, exhaustive):
    """By default there is one request for each API. `test_agent_apis` sends them all to a scripted model."""
    limits = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), 8)
    assert_recorded_requests_are_answered(server, shared, "*.json" if exhaustive else "*-tool-history.json", **limits)
