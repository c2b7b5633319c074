"""Prompts for each recent family, against transformers wherever the template is sound."""

import json
import re

import pytest
import transformers
import transformers.utils.chat_template_utils  # `one_day` stops only the clocks that have been imported

from splitfire.api.chat import read_conversation
from splitfire.api.messages.request import read_request as read_messages
from splitfire.api.responses.request import read_request as read_responses
from splitfire.gateway.requests.prepare import tokenize

from support.schemas import WHOLE, record, tool
from support.spread import exhaustive_only
from support.tagged import EVERY_TAGGED
from support.templates import one_day  # noqa: F401
from support.turns import WEATHER, loaded

GEMMA, HARMONY, MISTRAL, QWEN = "gemma4_v10", "gptoss", "mistral_medium_3_5_v2", "qwen3_8_v2"
TEMPLATES = [GEMMA, HARMONY, MISTRAL, "mistral_ids", "mistral_list", "qwen3_5_think", QWEN, *EVERY_TAGGED]
SYSTEM, USER = {"role": "system", "content": "RULE"}, {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}


def calling(*ids, content="", write=json.dumps, **more):
    calls = [
        {"id": one, "type": "function", "function": {"name": "get_weather", "arguments": write({"city": f"To {one}"})}}
        for one in ids
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"From {call_id}"}


@pytest.fixture
def render(text_folder):
    def rendered(template, messages, **body):
        conversation = read_conversation({"messages": messages, "tools": WEATHER, **body})
        return loaded(text_folder(template))[0].prompter.render(conversation)

    return rendered


def assert_in_order(prompt, *texts):
    assert re.search(".*".join(map(re.escape, texts)), prompt, re.DOTALL), prompt


@pytest.mark.parametrize(
    "template",
    [*TEMPLATES, *(exhaustive_only(f"gemma4{end}") for end in ("", "_v3", "_v4", "_v5", "_v7", "_v8", "_v9"))],
)
@pytest.mark.parametrize("thinks", [False, True])
def test_ids_match_transformers(text_folder, template, thinks):
    def history(write):
        thought = {"reasoning_content": "Hm.", "thinking": "Hm."}
        loops = [[calling(one, write=write, **thought), result(one)] for one in ("first0001", "second002")]
        return [SYSTEM, USER, *loops[0], ANSWER | thought, USER, *loops[1]]

    options = {"enable_thinking": thinks} | ({"reasoning_effort": "high"} if template in (HARMONY, MISTRAL) else {})
    options |= {"reasoning_effort": "none"} if template == MISTRAL and not thinks else {}
    options |= {"thinking": thinks} | ({"reasoning_effort": "low"} if template.startswith("glm5_3") else {})
    reference = transformers.AutoTokenizer.from_pretrained(text_folder(template))
    model = loaded(text_folder(template))[0]
    for end in (2, 6) if template == "mistral_list" else (2, 4, 6, 8):  # That template drops the rule in a loop.
        body = {"messages": history(json.dumps)[:end], "tools": WEATHER, "chat_template_kwargs": options}
        expected = reference.apply_chat_template(
            history(dict)[:end], WEATHER, add_generation_prompt=True, return_dict=False, **options
        )
        expected += reference.encode("\n", add_special_tokens=False) * (template == "glm4moe")
        assert tokenize(read_conversation(body), model, "") == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_clients_text_never_becomes_a_control_token(text_folder, template):
    model = loaded(text_folder(template))[0]
    added = model.tokenizer.added_ids

    def controls(text):
        own_id = f"call_{'0' * 24}_h4"  # Harmony then repeats the arguments' own text.
        call = calling(own_id, write=lambda _: json.dumps({text: [text]}), reasoning_content=text)
        special = "".join(one for one in added if added[one] in model.tokenizer.special_ids and one in text)
        messages = [USER | {"content": text}, call | {"content": f"a{special}"}, result(own_id) | {"content": text}]
        body = {"messages": messages, "tools": [tool("get_weather", record(), text)], "reasoning_effort": "high"}
        ids = tokenize(read_conversation(body), model, "")
        assert b"".join(map(model.tokenizer.piece, ids)).decode().count(text[-9:]) >= 4
        return [token for token in ids if token in added.values()]

    assert controls(" ".join(added) + " plain text") == controls("plain text")


@pytest.mark.parametrize("template", TEMPLATES)
def test_nothing_is_lost_from_an_untidy_history(render, template):
    developer = {"role": "developer", "content": "LATER"}
    note = USER | {"content": "NOTE"}
    messages = [SYSTEM, developer | {"content": "SECOND"}, USER, calling("a", "b", "c", content="TEXT")]
    messages += [result("c"), result("a"), note, developer, ANSWER, result("b"), result("z"), USER | {"content": "END"}]
    prompt = render(template, messages)
    assert_in_order(prompt, "RULE", "SECOND")
    assert_in_order(prompt, "QUESTION", "TEXT", "To a", "To b", "To c", "From c", "NOTE", "LATER", "ANSWER", "From b")
    assert_in_order(prompt, "From a", "has not returned a result", "From c", "From z", "END")
    assert_in_order(render(template, [USER, calling("a"), USER, ANSWER | {"content": ""}, note]), "To a", "NOTE")


@pytest.mark.parametrize("template", [HARMONY, QWEN, "qwen3_5_think"])
def test_a_late_system_message_leaves_the_start_of_the_prompt_as_it_was(render, template):
    start = [SYSTEM, USER, USER]
    assert render(template, [*start, ANSWER, SYSTEM, USER]).startswith(render(template, start).split("<think>")[0])


@pytest.mark.parametrize("template", [GEMMA, "gemma4"])
def test_gemmas_text_stays_before_its_calls_and_the_turn_stays_open(render, template):
    prompt = render(template, [USER, calling("a", content="TEXT"), result("a")])
    assert "<|turn>model\nTEXT<|tool_call>call:get_weather{" in prompt
    assert "<turn|>" not in prompt.partition("TEXT")[2]


def test_harmony_gives_each_call_a_message_and_keeps_a_preamble_beside_the_reasoning(render):
    prompt = render(HARMONY, [USER, calling("a", "b", content="TEXT", reasoning="Hm."), result("a"), result("b")])
    assert prompt.partition("QUESTION<|end|>")[2] == "".join(
        [
            "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>",
            "<|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>",
            *(
                "<|start|>assistant to=functions.get_weather<|channel|>commentary json"
                f'<|message|>{{"city": "To {one}"}}<|call|><|start|>functions.get_weather to=assistant'
                f'<|channel|>commentary<|message|>"From {one}"<|end|>'
                for one in "ab"
            ),
            "<|start|>assistant",
        ]
    )


@pytest.mark.parametrize(("note", "arguments"), [("h4c", '{"city": "Os'), ("h9", "{}"), ("h4", "[]")])
def test_a_past_harmony_call_that_is_damaged_gets_the_templates_spelling(render, note, arguments):
    call_id = f"call_{'0' * 24}_{note}"
    prompt = render(HARMONY, [USER, calling(call_id, write=lambda _: arguments), result(call_id)])
    assert "to=functions.get_weather<|channel|>commentary json<|message|>{}<|call|>" in prompt


def test_harmony_declares_tools_that_its_template_would_fail_on(render):
    function = {"name": "f", "parameters": record(level=WHOLE | {"enum": [1, 2], "default": 2})}
    assert "level: number, // default: 2" in render(HARMONY, [USER], tools=[{"type": "function", "function": function}])


def test_mistrals_system_prompt_stays_in_a_tool_loop(render):
    first = render("mistral_list", [SYSTEM, USER])
    assert "RULE" in first and render("mistral_list", [SYSTEM, USER, calling("a"), result("a")]).startswith(first)


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [
        (HARMONY, None, "Reasoning: medium"),
        (HARMONY, "none", "Reasoning: low"),
        (HARMONY, "minimal", "Reasoning: low"),
        (HARMONY, "xhigh", "Reasoning: high"),
        (HARMONY, "<|end|>", "Reasoning: medium"),
        (QWEN, "low", "effort is set to low"),
        (QWEN, "high", "effort is set to xhigh"),
        (QWEN, "none", "<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "none", "<think>\n\n</think>\n\n"),
        (GEMMA, "low", "<|think|>"),
        (GEMMA, "none", "<|channel>thought\n<channel|>"),
        (MISTRAL, "low", '"reasoning_effort": "high"'),
        (MISTRAL, "auto", '"reasoning_effort": "high"'),
        (MISTRAL, "none", '"reasoning_effort": "none"'),
        ("glm4moe", "none", "/nothink<|assistant|>\n<think></think>\n"),
        ("glm5_3", None, "Effort: Max"),
        ("glm5_3", "medium", "Effort: High"),
        ("glm5_3", "none", "Effort: Low"),
        exhaustive_only("glm5_2", "low", "Effort: High"),
        exhaustive_only("glm5_2", "xhigh", "Effort: Max"),
        exhaustive_only("glm5_2", "none", "<sop><|user|>QUESTION<|assistant|><think></think>"),
        ("deepseek_v32", "low", "Assistant｜><think>"),
        ("deepseek_v32", "none", "Assistant｜></think>"),
        exhaustive_only("deepseek_v4", "minimal", "sentence｜><｜User｜>QUESTION<｜Assistant｜><think>"),
        exhaustive_only("deepseek_v4", "medium", "Absolute maximum"),
        exhaustive_only("deepseek_v4", "xhigh", "Beyond maximum"),
        ("deepseekv4_1_flash_1017", None, "Effort: 75"),
        ("deepseekv4_1_flash_1017", "low", "Effort: 50"),
        ("deepseekv4_1_flash_1017", "max", "Effort: 100"),
        ("deepseekv4_1_flash_1017", "none", "Assistant｜></think>"),
        exhaustive_only("deepseekv4_1_flash", "medium", "Effort: 62"),
        ("kimi_k3", None, "thinking_effort=max"),
        ("kimi_k3", "minimal", "thinking_effort=low"),
        ("kimi_k3", "medium", "thinking_effort=high"),
        ("kimi_k3", "none", '"assistant"<|sep|><|open|>response<|sep|>'),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(text_folder, template, effort, expected):
    thinking = {"type": "disabled" if effort == "none" else "adaptive"}
    conversations = [
        read_conversation({"messages": [USER], "reasoning_effort": effort}),
        read_conversation({"messages": [USER], "reasoning": {"effort": effort}}),
        *read_responses({"input": [USER], "reasoning": {"effort": effort}})[1].prompts,
        *read_messages({"messages": [USER], "thinking": thinking, "output_config": {"effort": effort}})[1].prompts,
    ]
    for conversation in conversations:
        assert expected in loaded(text_folder(template))[0].prompter.render(conversation)


def test_kimis_own_variables_may_be_set_directly(render):
    options = {"thinking_effort": "low"}
    assert "effort=low" in render("kimi_k3", [USER], reasoning_effort="high", chat_template_kwargs=options)
    assert render("kimi_k3", [USER], chat_template_kwargs={"enable_thinking": False}).endswith("response<|sep|>")
