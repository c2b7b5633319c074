"""Each recent family's format on the three APIs, with a scripted worker behind the real gateway."""

import contextlib
import json
from functools import cache

import numpy as np
import pytest
from llguidance import LLMatcher

from splitfire import LLM
from splitfire.engine.grammar import LIMITS
from splitfire.engine.token_rules import RuleMatcher, mask_of

from support.agents import CALLS, ENDINGS, chat, messages, responses
from support.checkpoints import write_checkpoint
from support.schemas import TOOLS
from support.scripted import scripted
from support.servers import assert_recorded_requests_are_answered
from support.spread import exhaustive_only, spread
from support.tagged import END_THINK, MOST_DISTINCT, TAGGED, answer_of
from support.templates import one_day, template_source, write_text_model  # noqa: F401
from support.turns import loaded

GEMMA, HARMONY, MISTRAL = "gemma4_v10", "gptoss", "mistral_medium_3_5_v2"
USER = [{"role": "user", "content": "Weather and time?"}]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
QWEN = [
    "Hm.\n</think>\n\nWait 🙂\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "</function>\n</tool_call>",
    "Hm.\n</think>\n\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    "Hm.\n</think>\n\nCold.",
]
# Each model's answers in a loop: text and a call, then only a call, then only text.
LOOPS = {
    GEMMA: [
        '<|channel>thought\nHm.\n<channel|>Wait 🙂<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|>',
        "Hm.\n<channel|><|tool_call>call:get_time{}<tool_call|>",
        "Hm.\n<channel|>Cold.",
    ],
    HARMONY: [
        f"{THOUGHT}<|channel|>commentary<|message|>Wait 🙂{NEXT}"
        '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}',
        f"{THOUGHT} to=functions.get_time<|channel|>commentary<|message|>{{}}",
        f"{THOUGHT}{FINAL}Cold.",
    ],
    MISTRAL: [
        '[THINK]Hm.[/THINK]Wait 🙂[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}',
        "[THINK]Hm.[/THINK][TOOL_CALLS]get_time[ARGS]{}",
        "[THINK]Hm.[/THINK]Cold.",
    ],
    "mistral_ids": [
        'Wait 🙂[TOOL_CALLS]get_weather[CALL_ID]abcDEF123[ARGS]{"city": "Oslo"}',
        "[TOOL_CALLS]get_time[CALL_ID]abcDEF123[ARGS]{}",
        "Cold.",
    ],
    "mistral_list": [
        'Wait 🙂[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}, "id": "abcDEF123"}]',
        '[TOOL_CALLS][{"name": "get_time", "arguments": {}, "id": "abcDEF123"}]',
        "Cold.",
    ],
    "qwen3_5_think": QWEN,
    "qwen3_8_v2": QWEN,
}
STEPS = [("Wait 🙂", CALLS[:1]), ("", CALLS[1:]), ("Cold.", [])]
TAGGED_LOOPS = {template: [answer_of(template, "Hm.", *step) for step in STEPS] for template in TAGGED}
THINKING = {chat: {"reasoning_effort": "high"}, responses: {"reasoning": {"effort": "high"}}, messages: {}}


@pytest.fixture(scope="module")
def server_of(text_folder):
    with contextlib.ExitStack() as stack:
        yield cache(lambda template: stack.enter_context(scripted(text_folder(template), context=1 << 17)))


def ask(server, history=USER, **body):
    status, reply = server.call("/v1/chat/completions", {"messages": history, **body})
    assert status == 200, reply
    message = reply["choices"][0]["message"]
    return message.get("reasoning_content") or "", message["content"]


@pytest.mark.parametrize(
    ("template", "api", "stream"),
    [
        *spread(LOOPS, ENDINGS, [True, False], rounds=3),
        *spread(MOST_DISTINCT, ENDINGS, [True, False], rounds=2),
        *(exhaustive_only(one, api, True) for one in TAGGED if one not in MOST_DISTINCT for api in ENDINGS),
    ],
)
def test_each_prompt_of_a_tool_loop_extends_the_last_prompt_and_its_answer(server_of, template, api, stream):
    server, history, seen = server_of(template), USER, []
    expected = [("Wait 🙂", CALLS[:1], 0), ("", CALLS[1:], 0), ("Cold.", [], 1)]
    for script, (text, calls, ending) in zip((LOOPS | TAGGED_LOOPS)[template], expected, strict=True):
        server.script = server.text_model.tokenizer.encode(script, add_bos=False)
        *answer, _, history = api(server, history, stream, **THINKING[api])
        assert answer == ["Hm." * ("Hm." in script), text, calls, ENDINGS[api][ending]]
        prompt = server.requests[-1].prompt
        assert server.prompt.startswith(server.decode(seen)) and prompt[: len(seen)] == seen
        seen = prompt + server.script


@pytest.mark.parametrize(
    "template", [HARMONY, GEMMA, *map(exhaustive_only, sorted({*LOOPS, *MOST_DISTINCT} - {HARMONY, GEMMA}))]
)
def test_real_clients_requests_are_answered(server_of, text_folder, shared, template):
    def an_allowed_token(_):
        grammar = server.requests[-1].grammar or 'start: "a"'
        bias = LLMatcher(loaded(text_folder(template))[1], grammar, log_level=0, limits=LIMITS).compute_logit_bias()
        return [max(set(np.flatnonzero(np.frombuffer(bias, np.uint8)).tolist()) - server.text_model.eos_ids)]

    server = server_of(template)
    server.script = an_allowed_token
    assert_recorded_requests_are_answered(server, shared, max_tokens=1, max_output_tokens=1, max_completion_tokens=1)


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_8_v2"])
def test_qwens_loop_also_extends_its_prompt_without_reasoning(server_of, template):
    server, history, seen = server_of(template), USER, ""
    for script in QWEN:
        server.script = script.partition("</think>\n\n")[2]
        reasoning, *_, history = chat(server, history, stream=False, reasoning_effort="none")
        assert not reasoning and server.prompt.startswith(seen)
        seen = server.prompt + server.script


@pytest.mark.parametrize(
    "template",
    [one if one in MOST_DISTINCT else exhaustive_only(one) for one in TAGGED if not one.startswith("glm5_3")],
)
def test_a_tagged_formats_loop_also_extends_its_prompt_without_reasoning(server_of, template):
    server, history, seen = server_of(template), USER, []
    for text, calls in [("Wait.", CALLS), *STEPS[1:]]:
        server.script = server.text_model.tokenizer.encode(answer_of(template, None, text, calls), add_bos=False)
        *answer, _, _, history = chat(server, history, stream=False, reasoning_effort="none")
        prompt = server.requests[-1].prompt
        assert [answer[0] or "", *answer[1:]] == ["", text, calls] and prompt[: len(seen)] == seen
        seen = prompt + server.script


def test_xtml_needs_no_grammar_for_plain_text_and_stops_only_in_the_text(server_of):
    server = server_of("kimi_k3")
    server.script = answer_of("kimi_k3", "Hm.", "Cold.", [])
    assert ask(server, stop=["Hm", "think", "response", "message"]) == ("Hm.", "Cold.")
    server.script = answer_of("kimi_k3", None, "Cold.", [])
    assert ask(server, reasoning_effort="none") == ("", "Cold.")
    assert server.requests[-1].grammar is None


def test_harmony_needs_no_grammar_for_plain_text_and_stops_only_in_the_text(server_of):
    server = server_of(HARMONY)
    server.script = f"{THOUGHT}{FINAL}Cold. Hm. More"
    assert ask(server, stop=["Hm", "final"]) == ("Hm.", "Cold. ")
    assert server.requests[-1].grammar is None


def test_a_harmony_answer_in_a_format_has_it_in_the_final_channel(server_of):
    server = server_of(HARMONY)
    server.script = f"{THOUGHT}{FINAL}yes"
    assert ask(server, structured_outputs={"choice": ["yes", "no"]}) == ("Hm.", "yes")
    server.script = f"<|start|>assistant{THOUGHT}{FINAL}{{}}"
    assert ask(server, response_format={"type": "json_object"}, add_generation_prompt=False) == ("Hm.", "{}")


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (HARMONY, FINAL),
        (GEMMA, "<|turn>model\n"),
        (MISTRAL, "[/INST]"),
        ("glm4moe", "<|assistant|>\n<think></think>\n"),
        ("deepseek_v32", "<think></think>"),
        ("kimi_k3", END_THINK),
    ],
)
def test_a_prefill_is_continued_as_text(server_of, template, opening):
    server = server_of(template)
    server.script = answer_of(template, None, " cold.", []) if template == "kimi_k3" else " cold."
    history = [*USER, {"role": "assistant", "content": "It is", "prefix": True}]
    assert ask(server, history, tools=[TOOLS["get_time"]], reasoning_effort="high") == ("", " cold.")
    assert server.prompt.endswith(opening + "It is")


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        (HARMONY, "<|channel|>analysis<|message|>", NEXT + FINAL),
        (GEMMA, "<|channel>thought\n", "<channel|>"),
        (MISTRAL, "[THINK]", "[/THINK]"),
        ("glm4moe", "<think>", "</think>\n"),
        ("deepseek_v32", "", "</think>"),
        ("kimi_k3", "", END_THINK),
    ],
)
def test_a_budget_counts_only_the_reasoning(server_of, text_folder, template, opening, closing, budget):
    server = server_of(template)
    encode = lambda text: server.text_model.tokenizer.encode(text, add_bos=False)  # noqa: E731
    thought = [*encode(opening), *encode("x") * budget]
    server.script = thought + encode(closing + "Cold.")
    assert ask(server, reasoning_effort="high", thinking_token_budget=budget) == ("x" * budget, "Cold.")

    request, size = server.requests[-1], server.text_model.vocab_size
    rules, forced = RuleMatcher(request, size), []
    for token in server.script:
        mask = mask_of(range(size), size)
        rules.narrow(mask, [])
        forced.append(np.unpackbits(mask.view(np.uint8)).sum() == 1)
        rules.consume(token)
    assert np.flatnonzero(forced).tolist() == [len(thought)]
    if template == HARMONY:  # The model cannot go on reasoning in a second message.
        matcher = LLMatcher(loaded(text_folder(template))[1], request.grammar, log_level=0)
        assert not matcher.consume_tokens(encode(THOUGHT + opening))


@pytest.mark.exhaustive
@pytest.mark.parametrize("template", [HARMONY, GEMMA, MISTRAL, *MOST_DISTINCT])
def test_a_real_worker_holds_a_random_model_to_the_format(tmp_path, template):
    write_checkpoint(tmp_path, vocab_size=1024, max_position_embeddings=4096)
    config = (tmp_path / "config.json").read_text()
    (write_text_model(tmp_path, template_source(template)) / "config.json").write_text(config)
    parameters = {"type": "object", "properties": {"unit": {"enum": ["a b", 'c"']}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "high"}
    with LLM(tmp_path) as llm:
        for choice in llm.chat(USER, **asked, thinking_token_budget=5, n=8, seed=0, max_tokens=400).choices:
            (call,) = choice.tool_calls
            assert choice.finish_reason == "tool_calls" and json.loads(call.arguments)["unit"] in ("a b", 'c"')
