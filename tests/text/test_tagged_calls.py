"""The grammars and parsers of GLM's format, DSML and XTML, against their templates and the `jsonschema` library."""

import json
import random

import jsonschema
import pytest

from splitfire import RequestError
from splitfire.text.calls.channels import answer_parser
from splitfire.text.template import ChatTemplate
from splitfire.text.text_format import choice_format, grammar_format

from support.schemas import CASES, TEXT, TOOLS, WHOLE, record, tool
from support.spread import exhaustive_only, spread
from support.tagged import END_THINK, EVERY_TAGGED, MOST_DISTINCT, TAGGED, answer_of
from support.turns import Turn

GLM, DSML, XTML = "glm5_3", "deepseekv4_1_flash_1017", "kimi_k3"
SYNTAXES = [GLM, DSML, XTML]
OSLO, NOW = ("get_weather", {"city": "Oslo"}), ("get_time", {})
AWKWARD = {
    "text": 'a "quote", a \\n, <b>x</b>\n</parameter>\n\t é🙂 </',
    "digits": "12",
    "empty": "",
    "numbers": [0, -1.5, 1e-07, 1e22, 2**63],
    "whole": 3,
    "yes": True,
    "nothing": None,
    "nested": {"list": [[], {}, [{"in": "</side>"}]], "two words": {"é": 1}},
    'a&"b"': 1.5,
}


def turn_of(text_folder, template, *arguments, **body):
    return Turn(text_folder(template), *arguments, **{"reasoning_effort": "high"} | body)


def calling(template, *calls):
    return answer_of(template, "", "", calls)


@pytest.mark.parametrize("template", EVERY_TAGGED)
def test_an_answer_as_the_template_writes_it_is_allowed_and_read_back(text_folder, template):
    texts = dict.fromkeys(("text", "digits", "empty"), TEXT)
    functions = [tool("f", record(**{key: {} for key in AWKWARD} | texts)), TOOLS["get_time"]]
    calls = [("f", AWKWARD), NOW]
    turn = turn_of(text_folder, template, functions)
    assert turn.model.dialect.format.name == TAGGED[template] and turn.model.dialect.past_call_style
    answer = answer_of(template, "Hm < 1.", "Ok <.", calls)
    assert turn.read(answer) == ("Hm < 1.", "Ok <.", calls)

    source = ChatTemplate(text_folder(template), turn.model.tokenizer)
    question = {"role": "user", "content": "?"}
    message = turn.model.dialect.past_call_style.message("Ok <.", [(call[0], *call) for call in calls])
    history = [question, message | {"reasoning_content": "Hm < 1."}, {"role": "tool", "content": "!"}]
    opened = source.render([question], functions, {"thinking": True}) + turn.model.dialect.format.answer_opening
    answered = source.render(history, functions, {"thinking": True})
    assert answered.startswith(opened + answer)
    assert turn.encode(answered.removeprefix(opened + answer))[0] in turn.model.eos_ids
    assert turn.model.dialect.format.forms[0].write(calls, 1) in answer


@pytest.mark.parametrize("template", ["deepseek_v32", DSML, XTML])
def test_blanks_that_the_template_would_not_restore_are_kept(text_folder, template):
    parts = ("\nHm.\n", "\nOk.\n", [NOW])
    assert turn_of(text_folder, template).read(answer_of(template, *parts)) == parts


@pytest.mark.parametrize("template", MOST_DISTINCT)
def test_a_call_cannot_go_wrong_and_one_that_is_cut_short_is_not_shown(text_folder, template):
    turn = turn_of(text_folder, template)
    answer = answer_of(template, "Hm.", "Ok.", [OSLO, NOW])
    for wrong in (answer.replace("city", "town"), answer.replace("get_weather", "get_rich"), answer.split("slo")[0]):
        assert not turn.allows(wrong)
    tokens = turn.encode(answer)
    for length in range(len(tokens)):
        reasoning, content, calls, _ = turn.parse(tokens[:length])
        assert "Hm.".startswith(reasoning) and "Ok.".startswith(content.rstrip("\n<"))
        assert calls == [OSLO, NOW][: len(calls)]


@pytest.mark.parametrize(("name", "template"), spread(CASES, MOST_DISTINCT))
def test_whatever_the_grammar_allows_is_valid_and_parses_alike_however_it_is_split(text_folder, template, name):
    rng = random.Random(name)
    turn = turn_of(text_folder, template, [TOOLS[name]], tool_choice="required", parallel_tool_calls=False)
    opening = calling(template, (name, {})).partition(name)[0]
    for _ in range(3):
        tokens = turn.walk(rng, opening)
        _, content, calls, cut_short = whole = turn.parse(tokens)
        assert calls and not cut_short and not content
        assert turn.parse(tokens, rng) == whole
        jsonschema.validate(calls[0][1], CASES[name][1])


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [*((one, "Hm.") for one in MOST_DISTINCT), *((one, None) for one in ("glm4moe", DSML, XTML))],
)
def test_tool_choice(text_folder, template, reasoning):
    def allowed(**body):
        turn = turn_of(text_folder, template, reasoning_effort="high" if reasoning else "none", **body)
        return [turn.allows(answer) and turn.parse(answer)[1:3] == part for answer, part in answers.items()]

    parts = [("Hello", []), ("", [OSLO]), ("", [NOW]), ("", [OSLO, NOW]), ("Hello", [NOW])]
    answers = {answer_of(template, reasoning, *part): part for part in parts}
    named = {"type": "function", "function": {"name": "get_time"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    assert allowed() == [True, True, True, True, True]
    assert allowed(parallel_tool_calls=False) == [True, True, True, False, True]
    assert allowed(tool_choice="required") == [False, True, True, True, False]
    assert allowed(tool_choice=named) == [False, False, True, False, False]
    assert allowed(tool_choice=subset) == [True, False, True, False, True]
    none = turn_of(text_folder, template, reasoning_effort="high" if reasoning else "none", tool_choice="none")
    assert list(map(none.allows, answers)) == [True, False, False, False, False]


@pytest.mark.parametrize("template", [GLM, DSML])
def test_a_call_may_end_the_reasoning(text_folder, template):
    answer = answer_of(template, "Hm.", "", [OSLO]).replace("</think>", "").replace("\n\n", "")
    assert turn_of(text_folder, template).read(answer) == ("Hm.", "", [OSLO])


@pytest.mark.parametrize("template", SYNTAXES)
def test_an_output_format_leaves_reasoning_and_calls_possible(text_folder, template):
    sandbox = turn_of(text_folder, template).model.sandbox
    formats = [
        (record(name=TEXT), '{"name": "a"}'),
        (choice_format(["yes", "no"], "choice"), "yes"),
        (grammar_format('start: "(" start ")" | /a+/', "grammar", sandbox), "(aa)"),
    ]
    for output_format, text in formats:
        for tools in ([], [TOOLS["get_weather"]]):
            turn = turn_of(text_folder, template, tools, output_format)
            assert turn.read(answer_of(template, "Hm.", text, [])) == ("Hm.", text, [])
            assert not turn.allows(answer_of(template, "Hm.", "Hello", []))
        assert turn.read(calling(template, OSLO)) == ("", "", [OSLO])


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_string_may_spell_any_tag_but_has_no_marker_token(text_folder, template):
    turn = turn_of(text_folder, template)
    ending = turn.model.dialect.format.forms[0].syntax.after_value
    before, after = calling(template, OSLO).split("Oslo")
    spelt = [token for character in ending for token in turn.encode(character)]
    tokens = turn.encode(before) + spelt + turn.encode(after)
    assert turn.parse(tokens)[2] == [("get_weather", {"city": ending})]
    for marker in turn.model.dialect.spellings:
        assert not turn.allows(calling(template, ("get_weather", {"city": f"a{marker}b"})))
        assert not turn.allows(answer_of(template, "", f"a{marker}b", []))


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_values_type_comes_from_its_label_or_else_from_the_schema(text_folder, template):
    schema = record([], text=TEXT, whole=WHOLE, either={"anyOf": [WHOLE | {"minimum": 5}, TEXT]})
    turn = turn_of(text_folder, template, [tool("f", schema)])

    def read(**arguments):
        answer = calling(template, ("f", arguments))
        return turn.read(answer)[2][0][1] if turn.allows(answer) else None

    assert read(text="12", whole=12, either=12) == {"text": "12", "whole": 12, "either": 12}
    assert read(either="3") == {"either": "3"} and read(whole=1.5) is None
    found = [read(either="12"), read(either=3), read(text=12), read(whole="12")]
    unlabelled = [{"either": 12}, {"either": "3"}, {"text": "12"}, {"whole": 12}]
    assert found == (unlabelled if template == GLM else [{"either": "12"}, None, None, None])


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_schema_that_only_llguidance_can_write_is_enforced(text_folder, template):
    words = {"type": "array", "items": TEXT | {"pattern": "(?x)^b c$"}}
    schema = record(list=words, step={"type": "number", "multipleOf": 0.5})
    turn = turn_of(text_folder, template, [tool("f", schema, strict=True)])
    call = ("f", {"list": ["bc"], "step": 1.5})
    assert turn.read(calling(template, call))[2] == [call]
    assert not turn.allows(calling(template, ("f", {"list": ["a"], "step": 1.5})))
    with pytest.raises(RequestError, match="cannot express format"):
        turn_of(text_folder, template, [tool("f", record(day=TEXT | {"format": "date"}), strict=True)])


@pytest.mark.parametrize("template", SYNTAXES)
@pytest.mark.parametrize("grammar", [("regex", r"\(+a\n\)+[<b]*"), ("lark", 'start: "(" start ")" /[<b]+/? | "a\\n"')])
def test_a_custom_tools_text_is_held_to_its_grammar(text_folder, template, grammar):
    form = {"type": "grammar", "syntax": grammar[0], "definition": grammar[1]}
    turn = turn_of(text_folder, template, [{"type": "custom", "name": "f", "format": form}])
    for text in ("((a\n))", "((a\n))b<b", "(a\n)<"):
        assert turn.read(calling(template, ("f", {"input": text})))[2] == [("f", {"input": text})]
    assert not turn.allows(calling(template, ("f", {"input": "((b\n))"})))


@pytest.mark.parametrize("template", [exhaustive_only(one) for one in SYNTAXES])
def test_hundreds_of_tools(text_folder, template):
    turn = turn_of(text_folder, template, [tool(f"f{n}", record()) for n in range(512)])
    assert turn.read(calling(template, ("f51", {})))[2] == [("f51", {})]


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_long_call_is_streamed_as_json_and_spoilt_if_it_is_cut_off(text_folder, template):
    edit = ("edit", {"file": "a.py", "all": True, "old": 'say "hi"\\\n' * 9, "new": "é" * 80})
    todos = ("todo_write", {"todos": [{"text": "é" * 80, "done": False}] * 2})
    turn = turn_of(text_folder, template, [TOOLS["edit"], TOOLS["todo_write"]])
    for name, arguments in [edit] if template == GLM else [edit, todos]:  # GLM's arrays are given out whole.
        text = turn.model.dialect.markers.mark(calling(template, (name, arguments)))
        for end, ending in ((len(text), "whole"), (text.rindex("é"), "cut")):
            parser = answer_parser(turn.plan, {name})
            parts = [*map(parser.push, text[:end]), parser.finish("")]
            pieces = [piece for part in parts for piece in part.call_pieces]
            assert len(pieces) > 9 and pieces[-1].ending == ending
            sent = "".join(piece.arguments for piece in pieces)
            if ending == "whole":
                assert json.loads(sent) == arguments
            else:
                assert json.loads(sent + "}") == {key: {} for key in arguments}


@pytest.mark.parametrize("template", MOST_DISTINCT)
def test_damaged_answers_give_only_valid_calls_however_they_are_split(text_folder, template):
    def read(pieces):
        parser = answer_parser(turn.plan, turn.plan.names)
        parts = [parser.push(piece) for piece in pieces] + [parser.finish("")]
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        return ["".join(getattr(part, name) for part in parts) for name in ("reasoning", "content")], calls

    rng, turn = random.Random(0), turn_of(text_folder, template)
    markers = turn.model.dialect.markers
    answer = markers.mark(answer_of(template, "Hm.", "Ok.", [("get_weather", {"city": "Oslo", "n": [1]}), NOW]))
    for _ in range(100):
        characters = list(answer)
        for place in rng.sample(range(len(answer) - 4), rng.randint(1, 2)):
            characters[place : place + rng.randint(0, 2)] = rng.choice([*markers.id_of, *'<>/"\n', ""])
        _, calls = whole = read(characters)
        assert read(["".join(characters)]) == whole
        assert {name for name, _ in calls} <= set(turn.plan.names)
        assert json.dumps(whole, ensure_ascii=False).encode()  # no marker's character is left


def test_dsml_without_arguments_may_leave_out_its_empty_line(text_folder):
    assert turn_of(text_folder, DSML).read(calling(DSML, NOW).replace('">\n\n', '">\n'))[2] == [NOW]


def test_dsml_under_choice_none_cannot_begin_with_a_misspelt_tag(text_folder):
    turn = turn_of(text_folder, DSML, tool_choice="none")
    assert not turn.model.dialect.can_forbid_calls
    assert turn.allows("</think>Use <b>.") and not turn.allows("</think>\n\n<calls>")


@pytest.mark.parametrize(
    ("answer", "reasoning", "content"),
    [
        ("Hm.<|open|>response<|sep|> a \n", "Hm.", " a \n"),
        ("Hm.<|close|>think<|sep|>a<|close|>message<|sep|>", "Hm.", "a"),
        (f"Hm.{END_THINK}a<|open|>think<|sep|>Late.{END_THINK}b<|close|>resp", "Hm.", "ab"),
    ],
)
def test_xtml_without_a_grammar_is_read_leniently(text_folder, answer, reasoning, content):
    turn = turn_of(text_folder, XTML, [])
    assert turn.parse(answer) == turn.parse(answer, random.Random(0)) == (reasoning, content, [], False)


def test_an_xtml_answer_opens_its_own_message_if_the_prompt_has_not(text_folder):
    turn = turn_of(text_folder, XTML, add_generation_prompt=False)
    header = '<|open|>message role="assistant"<|sep|><|open|>'
    assert turn.read(f"{header}think<|sep|>{answer_of(XTML, 'Hm.', 'Ok.', [NOW])}") == ("Hm.", "Ok.", [NOW])
    assert turn.read(f"{header}response<|sep|>{answer_of(XTML, None, 'Ok.', [])}") == ("", "Ok.", [])
