"""Describes how each family of models writes tool calls and reasoning.

The grammar, the parser and the calls that are written into a prompt's history all follow these descriptions.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from splitfire.text.conversation import to_json

DSML = "\uff5cDSML\uff5c"  # stands inside each of DeepSeek's tags, whose other characters are ordinary text
# A marker is a single token in the models that were trained on it.
MARKER = re.compile(rf"(<(?!/?{DSML})[^<>\s]+>|\[/?[A-Z_]+\]|{DSML})")
BARE_LEADS = ("\n", ". ", ": ", "! ")  # a call without a marker opens the answer, or follows one of these
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# Harmony's answer is a run of messages. Each has a header that names its channel, then MESSAGE, and then its text.
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
ASSISTANT = "<|start|>assistant"  # comes before each header
END_MESSAGE = "<|end|>"
PREAMBLE = f"{CHANNEL}commentary{MESSAGE}"  # the header of text that comes before a call
FINAL = f"{CHANNEL}final{MESSAGE}"
CONTENT_TYPES = (" <|constrain|>json", " json", "<|constrain|>json", "")  # how a header may end
END_CALL = "<|call|>"
# In Kimi's XTML, a tag is OPEN or CLOSE, then its name and attributes as ordinary text, and then END_TAG.
OPEN = "<|open|>"
CLOSE = "<|close|>"
END_TAG = "<|sep|>"
OPEN_RESPONSE = f"{OPEN}response{END_TAG}"
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class ReasoningTags:
    """The markers around a model's reasoning."""

    start: str
    end: str
    label: str = ""  # follows `start`, and is not part of the reasoning
    keys: tuple[str, ...] = ("reasoning_content", "reasoning")  # templates differ in which of these they read

    @property
    def opening(self) -> str:
        return self.start + self.label


THINK_TAGS = ReasoningTags("<think>", "</think>")


@dataclass(frozen=True)
class Syntax:
    """How a call's arguments are written."""

    name: str
    open: str
    before_key: str
    after_key: str
    after_value: str
    between: str
    close: str
    raw_strings: bool = False  # a string is its own text, without quotes or escapes
    quote: str = ""  # a marker that stands around every string at any depth, in place of JSON's quotes and escapes
    has_tokens: bool = False  # the markers in these texts are tokens, so a raw string may contain any text
    # A syntax may label each value with its type. The label follows `after_key`, and `after_label` follows the label.
    labels: Literal["", "is_string", "type"] = ""
    after_label: str = ""
    escapes_keys: bool = False  # a key is escaped as an XML attribute is
    if_empty: str = ""  # stands in place of no arguments, though a model may leave it out

    def spell_key(self, key: str) -> str:
        if self is JSON:
            return to_json(key)[1:-1]  # escaped, without its quotes
        return key.replace("&", "&amp;").replace('"', "&quot;") if self.escapes_keys else key

    def label(self, kind: str) -> str:
        """Return the text between `after_key` and a value of this JSON Schema type."""
        if self.labels == "is_string":
            return to_json(kind == "string") + self.after_label
        return kind.replace("integer", "number") + self.after_label if self.labels else ""

    def write(self, arguments: dict[str, Any]) -> str:
        fields = []
        for key, value in arguments.items():
            head = self.before_key + self.spell_key(key) + self.after_key + self.label(_KINDS.get(type(value), "null"))
            fields.append(head + self._write_value(value) + self.after_value)
        return self.open + (self.between.join(fields) or self.if_empty) + self.close

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str) and (self.raw_strings or self.quote):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, dict):
            return self.write(value)
        if self.quote and isinstance(value, list):
            return f"[{self.between.join(map(self._write_value, value))}]"
        return to_json(value)


JSON = Syntax("json", open="{", before_key='"', after_key='": ', after_value="", between=", ", close="}")
PYTHON = Syntax("python", open="", before_key="", after_key="=", after_value="", between=", ", close="")
XML = Syntax(
    "xml",
    open="",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    between="",
    close="",
    raw_strings=True,
)
GEMMA = Syntax("gemma", open="{", before_key="", after_key=":", after_value="", between=",", close="}", quote='<|"|>')


def _tagged(name: str, before_key: str, after_key: str, after_value: str, **more: Any) -> Syntax:
    """Return a syntax that has each argument between tags, which are tokens or contain tokens."""
    return Syntax(name, "", before_key, after_key, after_value, "", "", raw_strings=True, has_tokens=True, **more)


@dataclass(frozen=True)
class Form:
    """One way to write a turn's calls: `open`, then each `call` with `between` them, then `close`.

    A form is "marked" if it begins with a marker, and "bare" if it does not.
    """

    call: str  # a pattern with the placeholders NAME, then perhaps INDEX, then ARGUMENTS
    open: str = ""
    between: str | None = ""  # None allows only one call
    close: str = ""
    syntax: Syntax = JSON
    # The model may give its call an id in one of these places. Each is a pattern that ends with or contains ID.
    id_after_name: str = ""
    id_after_arguments: str = ""

    @property
    def before_name(self) -> str:
        return self.call.partition("NAME")[0]

    @property
    def after_name(self) -> str:
        return self.call.partition("NAME")[2].partition("ARGUMENTS")[0]

    @property
    def after_arguments(self) -> str:
        return self.call.partition("ARGUMENTS")[2]

    @property
    def lead(self) -> str:
        """The text before the first call's name."""
        return self.open + self.before_name

    def may_follow(self, other: "Form") -> bool:
        """Whether a call in this form may come after one in the other form, in the same turn."""
        return self.between is not None and replace(self, call=other.call) == other

    def head(self, name: str, *, whole: bool = True) -> str:
        """Return the text before the first call's arguments. Unless `whole`, stop one character after the name."""
        return self.lead + name + (self.after_name if whole else self.after_name[0])

    def write_call(self, name: str, arguments: dict[str, Any], index: int, call_id: str = "") -> str:
        def with_id(pattern: str) -> str:
            return call_id.join(pattern.rsplit("ID", 1)) if call_id else ""

        head = self.before_name + name + with_id(self.id_after_name) + self.after_name.replace("INDEX", str(index))
        return head + self.syntax.write(arguments) + with_id(self.id_after_arguments) + self.after_arguments

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]], first_index: int = 0) -> str:
        written = (self.write_call(*call, index) for index, call in enumerate(calls, first_index))
        between = "\n" if self.between is None else self.between
        return self.open + between.join(written) + self.close

    def translate(self, change: Callable[[str], str]) -> "Form":
        """Return a copy of the form with `change` applied to each of its texts."""
        return replace(
            self,
            call=change(self.call),
            open=change(self.open),
            between=self.between and change(self.between),
            close=change(self.close),
            id_after_name=change(self.id_after_name),
            id_after_arguments=change(self.id_after_arguments),
        )


@dataclass(frozen=True)
class Format:
    """How one family of models declares and calls tools."""

    name: str
    signs: tuple[str, ...]  # a template in this format has all of these strings in its source
    forms: tuple[Form, ...]  # every form that the models are known to write, with the usual form first
    call_id: str | None = None  # the pattern that the ids of past calls must follow
    typescript: bool = False  # tools are declared in TypeScript or, failing that, as JSON with sorted keys
    markdown: bool = False  # tools that the template does not declare go under `## Tools`, as DeepSeek-V3.1 expects
    reasoning: ReasoningTags = THINK_TAGS
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that the models know, if the template takes any
    end_tokens: tuple[str, ...] = ()  # these end an answer, beside the token that ends a turn
    effort_variable: str = "reasoning_effort"  # the template's name for the level of effort
    # How an answer is divided: into Harmony's run of messages, into XTML's elements, or only by its markers.
    channels: Literal["harmony", "xtml"] | None = None
    answer_opening: str = ""  # every answer begins with this, and the template leaves it to the model
    before_calls: str = ""  # blanks that come before the calls even if no text does
    # The template refuses or garbles a call without a result, and a result without a call. It may also drop or move
    # the text before a call, which the prompter then writes itself.
    is_strict: bool = False

    @property
    def markers(self) -> set[str]:
        texts = [form.open + form.call + form.close + form.id_after_name + form.syntax.quote for form in self.forms]
        syntax = self.forms[0].syntax
        if syntax.has_tokens:
            texts += syntax.before_key, syntax.after_key, syntax.after_value
        if self.is_harmony:
            texts.append(ASSISTANT)
        return set(MARKER.findall("".join(texts)))

    @property
    def has_channels(self) -> bool:
        """Whether even an answer of plain text is wrapped in markers, and so needs a parser."""
        return self.channels is not None

    @property
    def is_harmony(self) -> bool:
        return self.channels == "harmony"

    @property
    def is_xtml(self) -> bool:
        return self.channels == "xtml"

    @property
    def needs_tokens(self) -> bool:
        """Whether an answer can be read only if every marker is a token."""
        return self.has_channels or self.forms[0].syntax.has_tokens or bool(self.forms[0].syntax.quote)

    @property
    def has_short_ids(self) -> bool:
        """Whether a past call's id has to be nine letters or digits."""
        return bool(self.forms[0].id_after_name or self.forms[0].id_after_arguments)


_NAMED = '{"name": "NAME", "arguments": ARGUMENTS}'
_LLAMA = (
    '{"name": "NAME", "parameters": ARGUMENTS}',
    '{"name":"NAME","parameters":ARGUMENTS}',
    '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}',
)
_PYTHON_START = "<|python_start|>"
_PYTHON_END = "<|python_end|>"
_PYTHONIC = Form("NAME(ARGUMENTS)", open="[", between=", ", close="]", syntax=PYTHON)
_MISTRAL_TAGS = ReasoningTags("[THINK]", "[/THINK]")
# The template puts a call's recipient before its channel, and Harmony also allows it after.
_HARMONY_HEADERS = (f" to=functions.NAME{CHANNEL}commentary", f"{CHANNEL}commentary to=functions.NAME")


def _deepseek(call: str, between: str) -> tuple[Form, ...]:
    """Wrap a call's pattern in DeepSeek's markers. SEP in the pattern stands for the separator marker."""

    def marker(words: str) -> str:
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    call = marker("tool call begin") + call.replace("SEP", marker("tool sep")) + marker("tool call end")
    return (Form(call, open=marker("tool calls begin"), between=between, close=marker("tool calls end")),)


def _glm(name: str, gap: str) -> Format:
    """Return GLM's format. `gap` begins an answer and ends each part of a call."""
    syntax = _tagged("glm", "<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    form = Form(f"<tool_call>NAME{gap}ARGUMENTS</tool_call>", between=gap, syntax=syntax)
    return Format(name, ("<arg_key>",), (form,), end_tokens=("<|observation|>",), answer_opening=gap)


def _dsml(name: str, block: str, gap: str = "") -> Format:
    """Return a format in DeepSeek's DSML. `block` names the tag around the calls, and `gap` precedes a tag's name."""
    start = f"<{DSML}{gap}"
    end = f"</{DSML}{gap}"
    syntax = _tagged(
        "dsml",
        before_key=f'{start}parameter name="',
        after_key='" string="',
        after_value=f"{end}parameter>\n",
        labels="is_string",
        after_label='">',
        if_empty="\n",
    )
    call = f'{start}invoke name="NAME">\nARGUMENTS{end}invoke>'
    form = Form(call, open=f"{start}{block}>\n", between="\n", close=f"\n{end}{block}>", syntax=syntax)
    return Format(name, (DSML, f"{gap}{block}>"), (form,), before_calls="\n\n")


_XTML = Form(
    f'{OPEN}call tool="NAME" index="INDEX"{END_TAG}ARGUMENTS{CLOSE}call{END_TAG}',
    open=f"{OPEN}tools{END_TAG}",
    close=f"{CLOSE}tools{END_TAG}",
    syntax=_tagged(
        "xtml",
        before_key=f'{OPEN}argument key="',
        after_key='" type="',
        after_value=f"{CLOSE}argument{END_TAG}",
        labels="type",
        after_label=f'"{END_TAG}',
        escapes_keys=True,
    ),
)
HERMES = Format("hermes", ("<tool_call>",), (Form(f"<tool_call>\n{_NAMED}\n</tool_call>", between="\n"),))
# A template gets the first of these formats that fits it.
FORMATS = (
    Format(
        "kimi",
        ("<|tool_call_argument_begin|>",),
        (
            Form(
                "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
                open="<|tool_calls_section_begin|>",
                close="<|tool_calls_section_end|>",
            ),
        ),
        call_id="functions.{name}:{index}",
        typescript=True,
    ),
    Format(
        "kimi-k3",
        (OPEN, CLOSE, END_TAG),
        (_XTML,),
        reasoning=ReasoningTags(OPEN, CLOSE, label=f"think{END_TAG}"),
        efforts=("low", "high", "max"),
        effort_variable="thinking_effort",
        end_tokens=("<|end_of_msg|>",),
        channels="xtml",
        is_strict=True,
    ),
    _glm("glm-4.5", gap="\n"),
    _glm("glm-4.7", gap=""),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", gap=" "),
    Format("deepseek-v3", ("tool\u2581sep", "```json"), _deepseek("functionSEPNAME\n```json\nARGUMENTS\n```", "\n")),
    Format("deepseek-v3.1", ("tool\u2581sep",), _deepseek("NAMESEPARGUMENTS", ""), markdown=True),
    Format(
        "qwen3-coder",
        ("<function=", "<parameter="),
        (Form("<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>", between="\n", syntax=XML),),
    ),
    Format(
        "granite",
        ("<|tool_call|>", "<|start_of_role|>"),
        tuple(Form(_NAMED, open=f"{marker}[", between=", ", close="]") for marker in ("<tool_call>", "<|tool_call|>")),
    ),
    Format(
        "llama4",
        ("<|header_start|>",),
        (
            *(Form(call) for call in _LLAMA),
            _PYTHONIC,
            replace(_PYTHONIC, open=_PYTHON_START + "[", close="]" + _PYTHON_END),
            Form(_LLAMA[0], open=_PYTHON_START, close=_PYTHON_END),
            Form(_LLAMA[0], open=_PYTHON_START + _PYTHON_END),
        ),
    ),
    Format(
        "llama3.1",
        ("<|start_header_id|>", "ipython"),
        tuple(Form(call, open=marker, between=None) for marker in ("", "<|python_tag|>") for call in _LLAMA),
    ),
    Format(
        "gemma4",
        ("<|tool_call>call:",),
        (Form("<|tool_call>call:NAMEARGUMENTS<tool_call|>", syntax=GEMMA),),
        reasoning=ReasoningTags("<|channel>", "<channel|>", label="thought"),
        end_tokens=("<|tool_response>",),
        is_strict=True,
    ),
    Format(
        "harmony",
        (CHANNEL, END_CALL),
        tuple(
            Form(f"{header}{content_type}{MESSAGE}ARGUMENTS", between=None)
            for header in _HARMONY_HEADERS
            for content_type in CONTENT_TYPES
        ),
        reasoning=ReasoningTags(CHANNEL, END_MESSAGE, label=f"analysis{MESSAGE}", keys=("thinking",)),
        efforts=("low", "medium", "high"),
        end_tokens=(END_CALL, "<|return|>"),
        channels="harmony",
        is_strict=True,
    ),
    Format(
        "mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        (Form("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", id_after_name="[CALL_ID]ID"),),
        reasoning=_MISTRAL_TAGS,
        is_strict=True,
    ),
    Format(
        "mistral-list",
        ("[TOOL_CALLS]",),
        (Form(_NAMED, open="[TOOL_CALLS][", between=", ", close="]", id_after_arguments=', "id": "ID"'),),
        reasoning=_MISTRAL_TAGS,
        is_strict=True,
    ),
    HERMES,
)
