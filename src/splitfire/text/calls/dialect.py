"""Finds out how a model calls tools and reasons, by reading its chat template and trying it on sample turns."""

import json
import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from splitfire.errors import RequestError
from splitfire.text.calls.call_ids import short_id
from splitfire.text.calls.formats import FORMATS, HERMES, THINK_TAGS, Form, Format
from splitfire.text.calls.markers import Markers
from splitfire.text.conversation import EFFORTS
from splitfire.text.template import ChatTemplate, Plain
from splitfire.text.tokenizer import Tokenizer

# The parts of the sample turns. The words in capitals are searched for in what the template writes.
_CALLS = [(f"probe_{n}", {"key": f"value {n}"}) for n in range(4)]
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "DECLARED", "parameters": _PARAMETERS}}
    for name, _ in _CALLS
]
_QUESTION = {"role": "user", "content": "QUESTION"}
_RULE = {"role": "system", "content": "RULE"}
_ANY_BLANKS = 1 << 30  # as a `Padding`, this has the parser remove every blank


@dataclass(frozen=True)
class PastCallStyle:
    """How a template wants past calls to be passed to it."""

    text_arguments: bool  # the arguments are JSON text, and not a dict
    null_content: bool  # a message without text has None for its content, and not ""

    def message(self, content: str, calls: list[tuple[str, str, Plain]]) -> Plain:
        """Return an assistant's message that makes the calls. Each call is an id, a name and arguments."""
        written = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": self._arguments(arguments)}}
            for call_id, name, arguments in calls
        ]
        no_content = None if self.null_content else ""
        return {"role": "assistant", "content": content or no_content, "tool_calls": written}

    def _arguments(self, arguments: Plain) -> Any:
        return json.dumps(arguments, ensure_ascii=False) if self.text_arguments else arguments


@dataclass(frozen=True)
class Padding:
    """How many blanks the template puts around each part of an answer.

    The parser removes as many, so that the answer reads the same when the template writes it as history.
    """

    before_reasoning: int
    after_reasoning: int
    before_content: int
    before_calls: int

    @property
    def before_format(self) -> int:
        """The exact number of blanks between reasoning and text in a format, which may itself begin with blanks."""
        return 0 if self.before_content == _ANY_BLANKS else self.before_content


class Dialect:
    """A model's format for tool calls and reasoning, and what its template is able to show."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.id = secrets.token_hex()  # tells this dialect from any other in a cache's keys
        self._template = template
        readable = (one for one in FORMATS if not one.needs_tokens or one.markers <= tokenizer.added_ids.keys())
        known = next(filter(self._fits, readable), None)
        self.format = known or HERMES
        self.tags = self.format.reasoning if self.format.reasoning.end in template.source else THINK_TAGS
        self.reasons = self.tags.end in template.source
        self.efforts = self._find_efforts()
        self.declares_tools = bool(known) and "DECLARED" in self._render([_QUESTION])
        # This is None if the template would spoil past calls, and the prompter then writes them as text.
        self.past_call_style = self._find_past_call_style(known) if known else None
        self.shows_results = bool(known) and "RESULT" in self._render(self.one_call(""))
        # A template that shows none of the three system messages has refused them, or has no such role.
        shown = self._render([_RULE, _RULE, _QUESTION, _RULE, _QUESTION]).count("RULE")
        self.shows_every_system = shown not in (1, 2)
        self.spellings = self.format.markers | ({self.tags.start, self.tags.end} if self.reasons else set())
        self.markers = Markers(self.spellings, tokenizer)
        self.forms = [form.translate(self.markers.mark) for form in self.format.forms]

    @property
    def can_forbid_calls(self) -> bool:
        """Whether every call opens with a token. An opener that is text has too many near spellings to be forbidden."""
        return self.format.is_harmony or all(self.markers.opener(form) in self.markers.id_of for form in self.forms)

    @cached_property
    def misplaces_text(self) -> bool:
        """Whether the template fails to write an answer's text just before the answer's calls, where it was."""
        if not self.format.is_strict or self.format.is_xtml:
            return False
        before_calls = rf"CONTENT\s*{re.escape(self.format.forms[0].lead[:4])}"
        return not re.search(before_calls, self._render(self.one_call("CONTENT")))

    @cached_property
    def drops_reasoning(self) -> bool:
        """Whether the template has a place for reasoning in a tool loop only among the parts of a message's content."""
        return self.format.has_short_ids and self.reasons and "THOUGHT" not in self._render_reasoning()

    @cached_property
    def drops_system(self) -> bool:
        """Whether the template shows the system prompt only in a last message that is the user's."""
        in_loop = self._render([_RULE, *self.one_call("")]) if self.format.is_strict else ""
        return bool(in_loop) and "RULE" not in in_loop

    def begins_with_reasoning(self, text: str) -> bool:
        """Whether a client's text opens reasoning. Any tags but `<think>` are control tokens, which it cannot write."""
        return self.reasons and self.tags is THINK_TAGS and text.startswith(self.tags.start)

    def with_effort(self, options: Plain) -> Plain:
        """Return the template's options, with the nearest level of effort that the template knows."""
        thinks = options.get("enable_thinking", options.get("thinking"))
        if thinks is not None and self.format.is_xtml:  # Its template knows the switch by only one name.
            options = {"thinking": thinks} | options
        wanted = options.get("reasoning_effort")
        has_switch = "none" in self.efforts  # the effort is then the template's only way to switch reasoning
        if thinks is False and (has_switch or wanted is None):
            wanted = "none"
        elif thinks is True and has_switch and wanted is None:
            wanted = "high"
        if not self.efforts or wanted not in EFFORTS:
            return options
        known = [effort for effort in self.efforts if effort != "none" or wanted == "none"] or self.efforts
        nearest = min(reversed(known), key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))
        # A client that sets the template's own variable, under a name other than the API's, gets what it set.
        return {self.format.effort_variable: nearest} | options | {"reasoning_effort": nearest}

    @cached_property
    def padding(self) -> Padding:
        if self.drops_reasoning:  # the prompter then writes the reasoning itself, without blanks
            return Padding(before_reasoning=0, after_reasoning=0, before_content=0, before_calls=0)
        text = self._render_reasoning()
        thought = re.search(rf"{re.escape(self.tags.opening)}(\s*)THOUGHT(\s*){re.escape(self.tags.end)}(\s*)", text)
        before, after, before_content = map(len, thought.groups()) if thought else [_ANY_BLANKS] * 3
        calls = re.search(r"CONTENT(\s*)", text) if self.past_call_style else None
        return Padding(
            before_reasoning=before,
            after_reasoning=after,
            before_content=before_content,
            before_calls=len(calls[1]) if calls else 0,
        )

    def _render_reasoning(self) -> str:
        """Render a tool loop whose one answer has reasoning, and also text if the template puts that in its place."""
        question, answer, result = self.one_call("" if self.misplaces_text else "CONTENT")
        messages = [question, answer | dict.fromkeys(self.tags.keys, "THOUGHT"), result]
        text = self._render(messages)
        # A template whose reasoning is off by default may show past reasoning only if it is switched on.
        return text if "THOUGHT" in text else self._render(messages, thinking=True, enable_thinking=True)

    def _find_efforts(self) -> tuple[str, ...]:
        """Return the values of `reasoning_effort` that the template names and accepts, from least to most."""
        source = self._template.source
        if self.format.effort_variable not in source:
            return ()
        named = [effort for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", source)]
        return self.format.efforts or tuple(one for one in named if self._render([_QUESTION], reasoning_effort=one))

    def _fits(self, candidate: Format) -> bool:
        """Whether the template uses this format.

        A template that writes past calls has to write them in the format. A template that drops past calls is
        recognised by the format's signs alone.
        """
        if not all(sign in self._template.source for sign in candidate.signs):
            return False
        texts = [self._render(_history(candidate, style, "", calls=1)[:3]) for style in _PAST_CALL_STYLES]
        written = [text for text in texts if "value 0" in text]
        if not written:
            return not candidate.is_strict
        return any(_has_calls(text, form, 1) for text in written for form in candidate.forms)

    def _find_past_call_style(self, known: Format) -> PastCallStyle | None:
        """Return the style in which the template keeps two turns of two calls whole, both with text and without.

        A strict format's template needs to keep only a call without text, because the prompter sees to the rest.
        """

        def keeps(style: PastCallStyle, content: str) -> bool:
            if known.is_strict:
                text = self._render(_history(known, style, "", calls=1)[:3])
                return any(_has_calls(text, form, 1) for form in known.forms)
            text = self._render(_history(known, style, content))
            opened = [form for form in known.forms if text.count(form.open) >= 2]
            return text.count(content) >= 2 and any(_has_calls(text, form, len(_CALLS)) for form in opened)

        for style in _PAST_CALL_STYLES:
            if keeps(style, "") and keeps(style, "CONTENT"):
                return style
        return None

    def one_call(self, content: str) -> list[Plain]:
        """Return a question, an answer that makes one call, and the call's result."""
        return _history(self.format, self.past_call_style, content, calls=1)[:3]

    def _render(self, messages: list[Plain], **options: object) -> str:
        """Render the messages with the sample tools, or return an empty string if the template refuses them."""
        try:
            return self._template.render(messages, _TOOLS, options)
        except RequestError:
            return ""


_PAST_CALL_STYLES = [PastCallStyle(*choices) for choices in product((False, True), repeat=2)]


def _history(call_format: Format, style: PastCallStyle | None, content: str, calls: int = 2) -> list[Plain]:
    """Return a sample conversation: a question, then two turns that each have that many calls and results."""
    all_calls = [(_sample_id(n, call_format.has_short_ids), *call) for n, call in enumerate(_CALLS)]
    messages = [_QUESTION]
    for first in (0, 2):
        turn = all_calls[first : first + calls]
        if style:
            messages.append(style.message(content, turn))
        else:
            messages.append({"role": "assistant", "content": "CONTENT"})
        messages += [{"role": "tool", "content": "RESULT", "tool_call_id": call_id} for call_id, _, _ in turn]
    return messages


def _sample_id(number: int, is_short: bool) -> str:
    call_id = f"functions.{_CALLS[number][0]}:{number}"
    return short_id(call_id) if is_short else call_id


def _has_calls(text: str, form: Form, count: int) -> bool:
    """Whether the text has the first `count` sample calls, written in this form."""

    def bare(text: str) -> str:  # templates differ in their spacing, and some count calls their own way
        if form.syntax.has_tokens:  # Some of these formats differ only in their blanks.
            return re.sub(r'(?<=index=")\d+', "", text)
        return re.sub(r"\s|(?<=:)\d+", "", text)

    def has_call(number: int) -> bool:
        spellings = (form.write_call(*_CALLS[number], 0, call_id) for call_id in ("", _sample_id(number, True)))
        return any(bare(spelling) in bare(text) for spelling in spellings)

    return all(map(has_call, range(count)))
