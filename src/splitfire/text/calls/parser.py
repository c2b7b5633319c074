"""Splits an answer into reasoning, content and calls as it arrives. It reads the language that the grammar allows."""

import json
import re
import uuid
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

from splitfire.text.calls.formats import BARE_LEADS, END_THINK, JSON, PYTHON_CONSTANTS, THINK, Form
from splitfire.text.calls.plan import AnswerPlan
from splitfire.text.conversation import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text

_MARKED = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Trimmed:
    """Text without the blanks that a template puts around it. Blanks at its end wait until something follows."""

    def __init__(self, leading: int, trailing: int | None) -> None:
        self._leading = leading
        self._trailing = trailing  # None if nothing will follow it
        self._held = ""
        self._begun = False

    def push(self, text: str) -> str:
        if self._leading:
            cut = min(self._leading, len(text) - len(text.lstrip()))
            text = text[cut:]
            self._leading = 0 if text else self._leading - cut
        if self._trailing is None:
            return text
        if not (solid := text.rstrip()):
            self._held += text
            return ""
        text, self._held, self._begun = self._held + solid, text[len(solid) :], True
        return text

    def close(self, *, followed: bool) -> str:
        held, self._held = self._held, ""
        return held[: max(0, len(held) - (self._trailing or 0)) * self._begun] if followed else held


class AnswerParser:
    """A call is given out only once it is whole, since some clients would complete a part of one and run it.

    One that names no tool or is not JSON, which the grammar should have prevented, ends the answer as if cut short.
    """

    def __init__(self, plan: AnswerPlan) -> None:
        markers = plan.dialect.markers
        self._plan = plan
        self._think, self._end_think = markers.mark(THINK), markers.mark(END_THINK)
        used = markers.id_of if plan.forms else (self._think, self._end_think) if plan.reasoning != "off" else ()
        self.markers = {markers.id_of[one]: one for one in used if one in markers.id_of}  # push these for their tokens
        self.in_reasoning = plan.reasoning == "open"
        self.in_call = False
        self._marked = list(dict.fromkeys(filter(None, map(markers.opener, plan.forms))))
        bare = [form for form in plan.forms if not markers.opener(form)]
        self._bare = [form.head(name, whole=plan.content != "prose") for form in bare for name in plan.names]
        self._rest = ""
        self._blank = True  # whether the content so far is
        self._before = ""  # its last two characters
        self._parsed = Parsed()
        self._text = _Trimmed(0, 0 if plan.forms else None)
        self._reading = self._answer()

    def push(self, text: str) -> Parsed:
        self._rest += text
        next(self._reading, None)
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def finish(self, text: str) -> Parsed:
        """Release what was held in case it began a marker. Afterwards `in_call` says that a call was cut short."""
        self._parsed = self.push(text)
        if not self.in_call:
            self._say(self._take(len(self._rest)))
            self._write(self._text.close(followed=False))
        return self._parsed

    def _answer(self) -> Reading[None]:
        plan, leading, ending = self._plan, 0, None
        padding = plan.dialect.padding
        if plan.reasoning == "open" or (plan.reasoning == "possible" and (yield from self._accept(self._think))):
            self.in_reasoning, self._text = True, _Trimmed(padding.before_reasoning, padding.after_reasoning)
            ending = yield from self._text_until([self._end_think, *self._marked], [])
            self._write(self._text.close(followed=True))
            self.in_reasoning, self._blank, leading = False, True, padding.before_content
        self._text = _Trimmed(leading, padding.before_calls if plan.forms else None)
        if ending not in self._marked:
            self._take(len(ending or ""))
            if plan.content == "prose":
                yield from self._text_until(self._marked, self._bare)
            elif not (yield from self._opens_with_call()):
                yield from self._text_until([], [])
            self._write(self._text.close(followed=True))
        yield from self._calls()
        while True:  # the grammar allows nothing more
            self._rest = ""
            yield

    def _opens_with_call(self) -> Reading[bool]:
        while not (text := self._rest.lstrip()):
            yield
        self._rest, self.in_call = text, self._plan.content == "none"
        for opening in (*self._marked, *self._bare):
            if (yield from self._peek(opening)):
                return True
        return False

    def _text_until(self, endings: list[str], bare: list[str]) -> Reading[str]:
        """Pass text on until one of these is next, and return which."""
        firsts = re.compile("|".join({re.escape(one[0]) for one in (*endings, *bare)}) or "(?!)")
        while True:
            found = firsts.search(self._rest)
            self._say(self._take(found.start() if found else len(self._rest)))
            if not found:
                yield
                continue
            for ending in [*endings, *bare] if self._blank or self._before.endswith(BARE_LEADS) else endings:
                if (yield from self._peek(ending)):
                    return ending
            self._say(self._take(1))

    def _calls(self) -> Reading[None]:
        self.in_call = True
        for form in self._plan.forms:
            if (yield from self._accept(form.lead)):
                break
        else:
            return
        while True:
            if not (call := (yield from self._call(form))):
                return
            self._parsed.calls.append(call)
            self.in_call = False
            while not self._rest:
                yield
            self.in_call = True
            if form.close and (yield from self._accept(form.close)):
                self.in_call = False
                return
            if form.between is None or not (yield from self._accept(form.between + form.before_name)):
                return

    def _call(self, form: Form) -> Reading[ToolCall | None]:
        before_index, indexed, name_end = form.after_name.rpartition("INDEX")
        name = yield from self._until(name_end)
        name = name.rpartition(before_index)[0] if indexed else name
        if name not in self._plan.names:
            return None
        if form.syntax is JSON:
            arguments = yield from self._json()
            yield from self._until(form.after_arguments)
        else:
            arguments = yield from self._fields(form, name)
        return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, arguments) if _is_object(arguments) else None

    def _fields(self, form: Form, name: str) -> Reading[str]:
        syntax, arguments = form.syntax, self._plan.arguments[name, form.syntax]
        values: dict[str, str] = {}
        while not (yield from self._accept(form.after_arguments)):
            yield from self._accept(syntax.between)
            for key in arguments.keys:
                if (yield from self._accept(syntax.key(key))):
                    break
            else:
                key = (yield from self._until(syntax.after_key)).removeprefix(syntax.before_key)
            if syntax.raw_strings:
                values[key] = yield from self._until(syntax.after_value)
            else:
                values[key] = PYTHON_CONSTANTS.get(text := (yield from self._json()), text)
        values = arguments.read(values) if syntax.raw_strings else values
        return "{" + ", ".join(f"{json.dumps(key, ensure_ascii=False)}: {text}" for key, text in values.items()) + "}"

    def _json(self) -> Reading[str]:
        """One value. A number or a constant ends where a Python call goes on."""
        parts: list[str] = []
        depth, quoted, escaped = 0, False, False
        while True:
            for place, character in enumerate(self._rest):
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character in ",)" and not depth:
                    return "".join([*parts, self._take(place)])
                else:
                    quoted, depth = character == '"', depth + (character in "[{") - (character in "]}")
                    if character in "]}" and not depth:
                        return "".join([*parts, self._take(place + 1)])
            parts.append(self._take(len(self._rest)))
            yield

    def _until(self, ending: str) -> Reading[str]:
        """The text before `ending`. Both are consumed."""
        parts = []
        while (place := self._rest.find(ending)) < 0:
            parts.append(self._take(max(0, len(self._rest) - len(ending))))
            yield
        return "".join([*parts, self._take(place + len(ending))[:place]])

    def _peek(self, text: str) -> Reading[bool]:
        while len(self._rest) < len(text) and text.startswith(self._rest):
            yield
        return self._rest.startswith(text)

    def _accept(self, text: str) -> Reading[bool]:
        if found := (yield from self._peek(text)):
            self._take(len(text))
        return found

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _say(self, text: str) -> None:
        if text := _MARKED.sub("", text):
            self._blank = self._blank and not text.strip(" \n")
            self._before = (self._before + text)[-2:]
            self._write(self._text.push(text))

    def _write(self, text: str) -> None:
        if self.in_reasoning:
            self._parsed.reasoning += text
        else:
            self._parsed.content += text


def _is_object(text: str) -> bool:
    try:  # `int` refuses NaN and Infinity, and `str` spares a number that has too many digits for it
        return not _MARKED.search(text) and isinstance(json.loads(text, parse_constant=int, parse_int=str), dict)
    except (ValueError, RecursionError):
        return False
