"""A constraint never changes an answer that fits it, and allows no other answer. `jsonschema` is the judge."""

import json
import random
import re
from decimal import Decimal
from functools import cache

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from splitfire import RequestError
from splitfire.api.turn import freeform_tool, function_tool
from splitfire.engine.grammar import LIMITS
from splitfire.text.calls.arguments import Arguments
from splitfire.text.calls.formats import JSON, PYTHON
from splitfire.text.calls.grammar import answer_grammar
from splitfire.text.calls.parser import AnswerParser
from splitfire.text.calls.plan import plan_answer
from splitfire.text.conversation import Conversation, InputGrammar, Message, ToolChoice
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.grammar_sandbox import GrammarSandbox
from splitfire.text.grammars.rules import accepts
from splitfire.text.model import TextModel
from splitfire.text.schema import json_grammar
from splitfire.text.text_format import regex_format

from support.checkpoints import EOS
from support.schemas import TEXT, WHOLE, record
from support.scripted import grammar_tokenizer
from support.spread import exhaustive_only

SANDBOX = GrammarSandbox()
BYTES = LLTokenizer("byte")
SYNTAXES = ["qwen3", "llama4", "qwen3_coder"]  # between them, they have JSON, Python and raw strings
TEMPLATES = [*SYNTAXES, "kimi", "llama3_1", "granite", "deepseekv3", "plain"]
KEYS = ["start", "end", "a", "ab", "name", "é", "x/y", "k_1"]
TEXTS = ["", "José", "a/b", "🙂", 'say "hi"\\', "two\nlines\t", "<a&b>", "\x7f\x01", "ab-12", "中文", "x@y.z"]
PATTERNS = [r"^[a-z]+-\d+$", "/", "^J|z$", r"^[^@\s]+@", "é$", r"^.{1,4}$", r"^(a|say).*", "[🙂-🙏中]"]
NUMBERS = [0, 1, -1, 7, 10, 1000, 1500, -250, 0.5, -0.025, 2.75, 1e-7, 12345678, 1e21]
loaded = cache(lambda folder: (TextModel(folder), grammar_tokenizer(folder)))


def random_schema(rng, depth):
    """A schema, with a function that draws values of which many fit it."""
    kind = rng.choice(["string", "number", "listed", "any"] + ["object", "object", "array", "either", "both"] * depth)

    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.3}

    if kind == "string":
        limits = some(minLength=rng.randint(1, 3), maxLength=rng.randint(4, 9), pattern=rng.choice(PATTERNS))
        return TEXT | limits, lambda: rng.choice(TEXTS)
    if kind == "number":
        low, high = sorted(rng.sample(NUMBERS, 2))
        limits = rng.choice([some(minimum=low, exclusiveMaximum=high), some(exclusiveMinimum=low, maximum=high)])
        return {"type": rng.choice(["number", "integer"])} | limits, lambda: rng.choice(NUMBERS)
    if kind in ("listed", "any"):
        values = [*rng.sample(TEXTS, 2), rng.choice(NUMBERS), None, True, {"b": [1, "é"], "a": {}}]
        return {"enum": rng.sample(values, 4)} if kind == "listed" else {}, lambda: rng.choice(values)
    if kind == "object":
        return random_object(rng, depth)
    (first, draw_first), (second, draw_second) = random_schema(rng, depth - 1), random_schema(rng, depth - 1)
    if kind == "array":
        schema = {"type": "array", "items": first} | some(minItems=2, maxItems=2, prefixItems=[second])
        return schema, lambda: [draw_second()] * ("prefixItems" in schema) + [draw_first()] * rng.randint(0, 2)
    return {"anyOf" if kind == "either" else "allOf": [first, second]}, lambda: rng.choice([draw_first, draw_second])()


def random_object(rng, depth, is_closed=False):
    fields = {key: random_schema(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 4))}
    others = False if is_closed else rng.choice([False, True, WHOLE])
    schema = record([key for key in fields if rng.random() < 0.4], **{key: fields[key][0] for key in fields})

    def draw():
        value = {key: fields[key][1]() for key in fields if rng.random() < 0.8}
        return value | ({"üp": 3} if rng.random() < 0.2 else {})

    return schema | {"additionalProperties": others}, draw


class Speller:
    """Writes values as JSON, in one style of spacing, with keys, escapes and numbers chosen at random."""

    def __init__(self, rng):
        self.rng = rng
        self.comma, self.colon, self.inside = rng.choice(
            [(",", ":", ""), (", ", ": ", ""), (",\n    ", ": ", "\n    "), (" ,\r\n\t", " : ", " ")]
        )

    def join(self, opener, parts, closer):
        return opener + self.inside + self.comma.join(parts) + self.inside * bool(parts) + closer

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def __call__(self, value):
        if isinstance(value, dict):
            return self.join("{", [self(key) + self.colon + self(value[key]) for key in self.shuffled(value)], "}")
        if isinstance(value, list):
            return self.join("[", list(map(self, value)), "]")
        if isinstance(value, str):
            text = json.dumps(value, ensure_ascii=self.rng.random() < 0.5)
            if self.rng.random() < 0.5:
                text = re.sub("[<>&@]", lambda found: f"\\u{ord(found[0]):04x}", text.replace("/", "\\/"))
            if self.rng.random() < 0.5:
                text = re.sub(r"(?<=\\u)....", lambda found: found[0].upper(), text)
            return text
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        number = Decimal(str(value)).normalize()
        spellings = [json.dumps(value), f"{number:E}", f"{number:e}".replace("+", ""), f"{value:.9e}", f"{number:.9f}"]
        return self.rng.choice(spellings if value else ["0", "-0", "0.0", "-0.0", "0e0"])

    def call(self, form, name, arguments):
        """A turn with one call."""
        if form.syntax.raw_strings:
            texts = {key: value if isinstance(value, str) else self(value) for key, value in arguments.items()}
            return form.write([(name, {key: texts[key] for key in self.shuffled(texts)})])
        if form.syntax is PYTHON:
            equals = self.colon.replace(":", "=")
            fields = [key + equals + self(arguments[key]) for key in self.shuffled(arguments)]
            return form.open + name + self.join("(", fields, ")") + form.close
        pattern = form.call
        if found := re.search(r"\{(.*)\}", pattern):
            fields = found[1].replace(": ", self.colon).split(", ")
            pattern = pattern.replace(found[0], self.join("{", fields, "}"))
        call = pattern.replace("NAME", name).replace("INDEX", "0").replace("ARGUMENTS", self(arguments))
        return form.open + call + form.close


class Turn:
    def __init__(self, folder, tool, mode="required"):
        self.model, tokenizer = loaded(folder)
        conversation = Conversation([Message("user", "?")], tools=(tool,), choice=ToolChoice(mode))
        self.plan = plan_answer(conversation, "</think>", None, self.model.dialect, SANDBOX)
        self.forms = self.model.dialect.format.forms
        self.matcher = LLMatcher(tokenizer, answer_grammar(self.plan), log_level=0, limits=LIMITS)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def read(self, text):
        """The arguments of the answer's calls, or None if the grammar forbids the answer."""
        tokens = self.model.tokenizer.encode(text, add_bos=False)
        if not self.matcher.deep_copy().consume_tokens([*tokens, EOS]):
            return None
        parser, detokenizer = (
            AnswerParser(self.plan, self.plan.names),
            Detokenizer(self.model.tokenizer, opens_text=True),
        )
        parts = [parser.push(parser.markers.get(token) or detokenizer.push(token)) for token in tokens]
        parts.append(parser.finish(""))
        calls = [call.arguments for part in parts for call in part.calls]
        assert "".join(piece.arguments for part in parts for piece in part.call_pieces) == "".join(calls)
        assert not parser.in_call and not any(part.content for part in parts)
        return list(map(json.loads, calls))


def output(schema):
    return json_grammar(schema, "response_format", SANDBOX)


def random_answer(grammar, rng):
    """Random bytes that the grammar allows, or None if they go on for too long."""
    matcher, answer = LLMatcher(BYTES, grammar, log_level=0), []
    for _ in range(200):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        likely = [token for token in allowed if token in b'"]},:\\.e-01'] if allowed[-1] < 256 else allowed
        token = rng.choice(likely if likely and rng.random() < 0.7 else allowed)
        assert matcher.consume_token(token), (bytes(answer), matcher.get_error())
        answer += [token] * (token < 256)
        if matcher.is_stopped():
            return bytes(answer)
    return None


def test_an_output_schema_allows_every_spelling_of_what_fits_and_nothing_else():
    verdicts = []
    for seed in range(60):
        rng = random.Random(seed)
        schema, draw = random_schema(rng, 2)
        validator = jsonschema.Draft202012Validator(schema)
        values = [draw() for _ in range(12)]
        if not any(map(validator.is_valid, values)):
            continue
        grammar = output(schema)
        for value in values:
            text = Speller(rng)(value)
            verdicts.append(validator.is_valid(value))
            assert accepts(grammar, text) == verdicts[-1], (seed, schema, text)
        for answer in filter(None, (random_answer(grammar, rng) for _ in range(2))):
            assert validator.is_valid(json.loads(answer)), (seed, schema, answer)
    assert verdicts.count(True) > 200 and verdicts.count(False) > 100


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_may_have_every_spelling_of_arguments_that_fit_and_nothing_else(text_folder, template):
    verdicts = []
    for seed in range(10 if template in SYNTAXES else 3):
        rng = random.Random(seed)
        schema, draw = random_object(rng, 2, is_closed=True)
        validator = jsonschema.Draft202012Validator(schema)
        values = [draw() for _ in range(12)]
        if not any(map(validator.is_valid, values)):
            continue
        tool = function_tool({"name": "f", "parameters": schema}, strict=True)
        turn = Turn(text_folder(template), tool, rng.choice(["auto", "required"]))
        for value in values:
            form = rng.choice(turn.forms)
            text = Speller(rng).call(form, "f", value)
            found = turn.read(text)
            verdicts.append(validator.is_valid(value))
            if verdicts[-1]:
                assert found == [value], (seed, schema, text)
            else:  # a raw value that does not fit as one type may fit as another
                assert not found or (form.syntax.raw_strings and validator.is_valid(found[0])), (seed, schema, text)
    assert True in verdicts and False in verdicts


def test_bounds_hold_in_every_spelling():
    rng = random.Random(0)
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        for bound in (0, -250, 9.99, 0.025, 1000, 2**53 - 1):
            schema = {"type": "number", keyword: bound}
            grammar = output(schema)
            for value in (*NUMBERS[::2], *(one for one in (bound, bound + 1, bound - 1) if abs(one) < 1e9), 999, 10):
                text = Speller(rng)(value)
                fits = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
                assert accepts(grammar, text) == fits, (schema, text)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (TEXT | {"maxLength": 1}, [r'"\ud83d\uDE42"', r'"\u0041"', r'"\/"'], [r'"\ud83d"', r'"\u0041b"']),
        (TEXT | {"pattern": r"^\p{Lu}\P{L}$"}, [r'"\u00c9\n"', r'"\ud835\udc00 "'], [r'"\u00e9\n"']),
        (TEXT | {"format": "date"}, ['"2024-02-29"'], ['"soon"']),
        (WHOLE, ["1.0", "1e3", "1E+3", "-0", "1.5e1"], ["1.5", "1.25e1", "1e-1", "01"]),
        ({"type": "number", "multipleOf": 0.25}, ["1.5", "-1.750", "2.0", "2", "1e3"], ["1.2", "0.251"]),
        ({"type": "number", "multipleOf": 0.01, "minimum": 0}, ["1.5", "0.05", "3"], ["0.005", "-1.5"]),
        ({"type": "number", "multipleOf": 3}, ["6", "6.0"], ["6.3", "7"]),
        (record([], a={"const": 1, "multipleOf": 0}), ["{}"], ['{"a": 1}']),
        (WHOLE | {"multipleOf": 5}, ["15", "15.0"], ["16"]),
        (record([], a=WHOLE), ['{"b": 1, "a": 2}'], ['{"a": 1, "a": 2}', r'{"\u0061": "x"}']),
        (record(a=WHOLE), ["{" + " " * 24 + '"a":1}'], ["{" + " " * 25 + '"a":1}', '{"a":1' + " " * 25 + "}"]),
        (record([], a={"minimum": 2, "maximum": 1, "type": "number"}), ["{}"], ['{"a": 1}']),
        (record(a=WHOLE) | {"minProperties": 2, "maxProperties": 2}, ['{"b":1,"a":1}'], ['{"a":1}', '{"b":1,"c":1']),
        (
            record([], xa={"minimum": 1}) | {"patternProperties": {"^x": WHOLE}, "additionalProperties": TEXT},
            ['{"b": "", "xb": 0, "xa": 1}'],
            ['{"xa": 1.5}', '{"xa": 0}', '{"xb": ""}', '{"b": 1}'],
        ),
        (
            record([], a=WHOLE, b=WHOLE) | {"minProperties": 1, "maxProperties": 1, "additionalProperties": False},
            ['{"a": 1.0}', '{"b": 1}'],
            ["{}", '{"b": 1, "a": 1}'],
        ),
        (record(["b"], a={"$ref": "#"}, b=WHOLE), ['{"b": 1, "a": {"b": 2, "a": {"b": 3}}}'], ['{"b": 1, "a": {}}']),
        (record(a={"$ref": "#n"}) | {"$defs": {"n": WHOLE | {"$anchor": "n"}}}, ['{ "a": 1 }'], ['{"a": ""}']),
    ],
)
def test_particular_schemas(schema, allowed, forbidden):
    grammar = output(schema)
    assert [text for text in allowed + forbidden if accepts(grammar, text)] == allowed


def test_keys_past_the_bits_of_a_rule_keep_their_order_and_do_not_repeat():
    grammar = output(record(["k3", "k70"], **{f"k{n}": WHOLE for n in range(80)}) | {"additionalProperties": False})

    def allows(*numbers):
        return accepts(grammar, "{" + ",".join(f'"k{n}":0' for n in numbers) + "}")

    assert allows(*range(80)) and allows(60, 9, 70, 3, 79, 0)
    assert not any([allows(3), allows(3, 79), allows(3, 70, 70), allows(3, 70, 60), allows(3, 3, 70)])


@pytest.mark.parametrize("template", ["qwen3", "llama4", "qwen3_coder"])
def test_blanks_after_a_call_do_not_force_another(text_folder, template):
    turn = Turn(text_folder(template), function_tool({"name": "f"}))
    assert turn.read(turn.forms[0].write([("f", {})]) + "\n") == [{}]


@pytest.mark.parametrize("strict", [False, exhaustive_only(True)])
@pytest.mark.parametrize(
    "template", ["qwen3_coder", *map(exhaustive_only, ["qwen3", "llama4", "gemma4", "glm5_3", "deepseek_v4"])]
)
def test_a_reference_to_an_anchor_is_enforced_in_every_syntax(text_folder, template, strict):
    few = {"anyOf": [WHOLE | {"$anchor": "few", "maximum": 5}]}
    anchored = {"a/b c": few, "d": TEXT | {"$anchor": "short", "maxLength": 2}}
    schema = record(count={"$ref": "#few"}, name={"$ref": "#short"}) | {"$defs": anchored}
    turn = Turn(text_folder(template), function_tool({"name": "f", "parameters": schema, "strict": strict}))
    calls = [{"count": 5, "name": "ab"}, {"count": 6, "name": "ab"}, {"count": 5, "name": "abc"}]
    assert [turn.read(turn.forms[0].write([("f", call)])) for call in calls] == [calls[:1], None, None]


def test_json_that_only_resembles_a_bare_call_stays_text(text_folder):
    turn = Turn(text_folder("llama3_1"), function_tool({"name": "f"}), "auto")
    for text in ('{\n  "name": "Bob"\n}', "{" + " " * 25 + '"name": "f", "parameters": {"a": 1}}'):
        assert turn.matcher.deep_copy().consume_tokens([*turn.model.tokenizer.encode(text, add_bos=False), EOS])
        assert AnswerParser(turn.plan).finish(text).content == text


def test_a_calls_name_comes_first_so_that_it_can_be_streamed(text_folder):
    turn = Turn(text_folder("granite"), function_tool({"name": "f", "parameters": record(a=WHOLE)}))
    assert turn.read('<tool_call>[\n {"name":"f","arguments":{"a":2}}\n]') == [{"a": 2}]
    assert turn.read('<tool_call>[{"arguments":{"a":1},"name":"f"}]') is None


INERT = {
    "propertyNames": TEXT | {"description": "Any."},
    "uniqueItems": False,
    "not": False,
    "format": "path",
    "if": {"required": ["a"]},
    "dependentRequired": {"a": []},
    "unevaluatedProperties": True,
    "minContains": 2,
    "contentMediaType": "text/plain",
    "deprecated": True,
}


def test_keywords_that_restrict_nothing_are_accepted(text_folder):
    schema = record(a=INERT, b=TEXT | {"uniqueItems": True}) | INERT
    assert [accepts(output(schema), text) for text in ('{"b": "", "a": [1, 1]}', '{"a": 1}')] == [True, False]
    turn = Turn(text_folder("qwen3_coder"), function_tool({"name": "f", "parameters": schema}, strict=True))
    assert turn.read(turn.forms[0].write([("f", {"a": 1, "b": "x"})])) == [{"a": 1, "b": "x"}]


@pytest.mark.parametrize(
    "keywords", [{"propertyNames": {"maxLength": 3}}, {"uniqueItems": True}, {"not": {}}, {"if": TEXT, "then": False}]
)
def test_keywords_that_restrict_are_refused_by_name(keywords):
    with pytest.raises(RequestError, match=next(iter(keywords))):
        output(record(a=keywords))


def test_a_pattern_that_would_exhaust_a_worker_is_refused_or_dropped(text_folder):
    schema = record(a=TEXT | {"pattern": "[a-z].{12}@", "maxLength": 500})
    with pytest.raises(RequestError, match="pattern"):
        output(schema)
    with pytest.raises(RequestError, match="too much work"):
        regex_format("(.*[a-z].{40}){3}@", "guided_regex").grammar(SANDBOX)
    with pytest.raises(RequestError, match="pattern"):
        Turn(text_folder("qwen3"), function_tool({"name": "f", "parameters": schema}, strict=True))
    turn = Turn(text_folder("qwen3"), function_tool({"name": "f", "parameters": schema}))
    assert [bool(turn.read(turn.forms[0].write([("f", {"a": "x" * n})]))) for n in (500, 501)] == [True, False]


def test_a_costly_pattern_that_is_accepted_can_be_followed_with_a_real_vocabulary(real):
    tokenizer = LLTokenizer((real / "tokenizer.json").read_text())
    grammar = output(TEXT | {"pattern": "[a-z].{7}@", "maxLength": 60})
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    for token in tokenizer.tokenize_str('"' + "Write to me, José, at 12 High St. " + 'somebody@example.com"'):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert matcher.is_stopped() and not matcher.is_error()


# This has the constructs of the grammar that Codex sends for its patches.
PATCH = r"""
start: "*** Begin Patch" LF section+ "*** End Patch" LF?
section: "*** Add File: " path LF ("+" /(.*)/ LF)+ -> added
       | "*** Update File: " path LF (place | edit)+  // a comment
path: /(.+)/
place: ("@@" | "@@ " /(.+)/) LF
edit: ("+" | "-" | " ") /(.*)/ LF
%import common.LF
"""
NESTED = r"""
start: item+
?item: "(" item* ")" | ESCAPED_STRING | NUMBER | "nil"i | "<" "a".."c"~2 ">" | COMMENT LF
COMMENT: ";" /.*/
%import common (ESCAPED_STRING, NUMBER, LF)
%import common.WS -> BLANK
%ignore BLANK
"""
GOOD_PATCH = '*** Begin Patch\n*** Update File: a/é.py\n@@\n-print("a\\n")\n+\t🙂\n+\n*** End Patch'
FREEFORM = [
    ("lark", PATCH, [GOOD_PATCH, GOOD_PATCH + "\n"], [GOOD_PATCH[:-1], GOOD_PATCH.replace("+\t", "\t"), ""]),
    (
        "lark",
        NESTED,
        ['(1.5 ; "é"\\\n(NIL\t"a\\"b"\n"")\n<ab>)\n', "1\n<cc>", "(;a\n 2)"],
        ["(1", '("a\nb")', "<ad>", "n il"],
    ),
    ("lark", 'start: "PUT " /.+/', ['PUT "x"/\\'], ["PUT ", "PUT a\nb"]),
    ("regex", r'^\d+\n"[^a]"|é', ['12\n"\\"', "é"], ['12\n"a"', "éé"]),
]


@pytest.mark.parametrize("template", SYNTAXES)
@pytest.mark.parametrize(("syntax", "definition", "allowed", "forbidden"), FREEFORM, ids=range(len(FREEFORM)))
def test_a_custom_tools_grammar_is_enforced(text_folder, template, syntax, definition, allowed, forbidden):
    turn = Turn(text_folder(template), freeform_tool("f", None, {"syntax": syntax, "definition": definition}))
    rng = random.Random(0)
    for form in {form.syntax: form for form in turn.forms}.values():
        for text in (allowed + forbidden) * (4 if form.syntax is JSON else 1):
            expected = [{"input": text}] if text in allowed else None
            assert turn.read(Speller(rng).call(form, "f", {"input": text})) == expected, text


@pytest.mark.parametrize("definition", [r'a[^a]{2}\n|"\\+', r"(?i)[é-ü/][\t-\r]?[🙂-🙏]+"])
def test_whatever_a_custom_tools_regex_allows_in_json_matches_it(definition):
    arguments = Arguments("f", {}, JSON, input_grammar=InputGrammar("regex", definition))
    rng = random.Random(0)
    answers = list(filter(None, (random_answer(arguments.rules.grammar(arguments.expression), rng) for _ in range(30))))
    assert answers and all(re.fullmatch(definition, json.loads(answer)["input"]) for answer in answers)


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("regex", "(?=a)a", "look-around"),
        ("regex", r"(a)\1", "back-reference"),
        ("lark", "start: other", "other, which is not defined"),
        ("lark", 'start: A\nA: "a" A', "A contains itself"),
        ("lark", "start: %json {}", "%json"),
        ("lark", 'start[lazy]: "a"', "attributes"),
        ("lark", 'start: ("a"', "ends too early"),
        ("lark", "start: " + "(" * 2000, "nested too deeply"),
        ("lark", 'start: a0\na40: "x"\n' + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(40)), "too large"),
    ],
    ids=range(9),
)
def test_a_grammar_that_cannot_be_enforced_is_refused(text_folder, syntax, definition, cause):
    with pytest.raises(RequestError, match=f"custom tool f cannot be enforced: .*{cause}"):
        Turn(text_folder("qwen3"), freeform_tool("f", None, {"syntax": syntax, "definition": definition}))
