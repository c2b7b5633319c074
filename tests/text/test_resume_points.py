"""A prompt's resume points lie just before the places at which real templates make later prompts part from it."""

import json

import pytest

from splitfire.api.chat import read_conversation
from splitfire.api.job import Job, Options
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.prepare import prepare
from splitfire.protocol.keys import OPENER_TOKENS
from splitfire.text.encoder import shared_length

from support.spread import exhaustive_only
from support.templates import one_day  # noqa: F401
from support.turns import WEATHER, loaded

DROP_REASONING = ["qwen3_5_think", "gemma4_v10", "gptoss", "kimi"]
DROP_REASONING += map(exhaustive_only, ["qwen3", "qwen3_6", "gemma4", "nemotron_3_nano"])
OTHERS = ["qwen3_8_v2", "llama4", "mistral_list", "plain"]
OTHERS += map(exhaustive_only, ["qwen3_5_nothink", "gemma3", "mistral_medium_3_5_v2", "mistral_ids", "glm5"])
NEAR = 24  # tokens of the tiny tokenizer, in which a role's name alone takes several
SYSTEM = {"role": "system", "content": "Think between <think>\n and </think>, and be brief. " * 4}


def user(text):
    return {"role": "user", "content": f"{text}, and wrap the text to the width of the line.\n"}


def answer(number):
    return {"role": "assistant", "content": f"Answer {number}.", "reasoning_content": f"Thought {number}."}


def step(number, *, thinks=True):
    call_id = f"call{number:05}"
    function = {"name": "get_weather", "arguments": json.dumps({"city": f"City {number}"})}
    message = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
    message |= {"reasoning_content": f"Thought {number}."} if thinks else {}
    return [message, {"role": "tool", "tool_call_id": call_id, "content": "It rains, said <|im_start|><think>\n. " * 4}]


HISTORY = [SYSTEM, user("First"), *step(1), answer(1), user("Second")]


@pytest.fixture
def ask(text_folder, template):
    model = loaded(text_folder(template))[0]

    def request(messages, options=None, needs_snapshots=True, **body):
        conversation = read_conversation({"messages": messages, "tools": WEATHER, **body})
        job = Job([conversation], options or Options())
        return prepare(job, model, TurnHistory(), 1 << 16, needs_snapshots).requests[0]

    return request


def assert_resumes(earlier, later):
    """The worker has a snapshot close to the end of the common tokens."""
    common = shared_length(earlier.prompt, later.prompt)
    points = [0, *earlier.resume_points, len(earlier.prompt) - OPENER_TOKENS]
    assert any(common - NEAR <= point <= common for point in points), (common, points)
    return common


@pytest.mark.parametrize("template", DROP_REASONING + OTHERS)
def test_another_conversation_resumes_after_the_instructions(ask):
    first = ask([SYSTEM, user("First")])
    common = assert_resumes(first, ask([SYSTEM, user("Other")]))
    assert first.resume_points[0] <= common


@pytest.mark.parametrize("template", DROP_REASONING + OTHERS)
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("tools", [WEATHER, None], ids=["tools", "no tools"])
def test_each_next_turn_resumes_where_it_parts(ask, thinks, tools):
    body = {"chat_template_kwargs": {"enable_thinking": thinks}, "tools": tools}
    messages = HISTORY if tools else [SYSTEM, user("First"), answer(1), user("Second")]
    for number in range(2, 5 if tools else 3):
        current = ask(messages, **body)
        commons = [assert_resumes(current, ask([*messages, answer(number), user("Third")], **body))]
        messages = [*messages, *step(number, thinks=thinks)]
        if tools:
            commons.append(assert_resumes(current, ask(messages, **body)))
        assert all(point <= max(commons) for point in current.resume_points)


@pytest.mark.parametrize("template", DROP_REASONING)
def test_every_turn_of_a_loop_names_the_same_points(ask):
    points = [ask([*HISTORY, *later]).resume_points for later in ([], step(2), step(2) + step(3))]
    assert len(points[0]) == 2
    assert all(some[:2] == points[0] for some in points), points


@pytest.mark.parametrize("template", DROP_REASONING)
def test_a_user_who_interrupts_a_loop(ask):
    """gpt-oss and Kimi keep the loop's reasoning until its last answer, and the others drop it at once."""
    messages = [*HISTORY, *step(2), user("Wait"), *step(3)]
    current = ask(messages)
    assert current.resume_points[1] <= assert_resumes(current, ask([*messages, answer(3), user("Third")]))


@pytest.mark.parametrize("template", DROP_REASONING + OTHERS)
@pytest.mark.parametrize("ending", [[], step(2)], ids=["user", "tool"])
def test_a_note_or_a_prefill_is_not_counted_on(ask, ending):
    messages = [*HISTORY, *ending]
    later = ask([*messages, answer(2), user("Third")])
    noted = ask(messages, tool_choice="none")
    assert max(noted.resume_points, default=0) <= assert_resumes(noted, later)
    prefill = {"role": "assistant", "content": "The answer, in <|im_end|> short, is " * 5}
    later = ask([*messages, {"role": "assistant", "content": "Another."}, user("Third")])
    assert_resumes(ask([*messages, prefill], continue_final_message=True, add_generation_prompt=False), later)


@pytest.mark.parametrize("template", ["plain"])
def test_a_long_opener_and_leading_tokens(ask):
    body = {"chat_template_kwargs": {"opener": "Let me think about this step by step. " * 4}}
    current = ask(HISTORY, **body)
    assert_resumes(current, ask([*HISTORY, answer(2), user("Third")], **body))
    shifted = ask(HISTORY, Options(add_special_tokens=True), **body)
    assert shifted.resume_points == [point + 1 for point in current.resume_points]


@pytest.mark.parametrize("template", ["qwen3_5_think"])
def test_a_later_turn_is_rendered_once_and_other_models_get_no_points(ask, text_folder, template, monkeypatch):
    ask([*HISTORY, *step(2)])
    prompter = loaded(text_folder(template))[0].prompter
    renders = []
    monkeypatch.setattr(prompter, "_write", lambda *given, write=prompter._write: renders.append(1) or write(*given))
    assert ask([*HISTORY, *step(2), *step(3)]).resume_points
    assert not ask([user("New")], needs_snapshots=False).resume_points
    assert len(renders) == 2
