"""Splits an answer into reasoning, content and calls as it arrives. It reads the language that the grammar allows."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from splitfire.text.calls.formats import BARE_LEADS, JSON, PYTHON_CONSTANTS, Form, Syntax
from splitfire.text.calls.plan import AnswerPlan
from splitfire.text.calls.quoted import QuotedReader
from splitfire.text.calls.reader import Reader, Reading, Trimmed
from splitfire.text.calls.spellings import GAP, separator
from splitfire.text.calls.stream import CallStream
from splitfire.text.conversation import CallPiece, ToolCall
from splitfire.text.text_format import TextFormat

Part = Literal["reasoning", "content", "arguments"]

_MARKED = re.compile("[\ud800-\udfff]")  # the characters that `Markers` gives to marker tokens
# Text that stays inside a JSON string: whole characters, and then perhaps the backslash that begins another.
_INSIDE_STRING = re.compile(r'((?:[^"\\]|\\[^u])*+)(\\?)')


@dataclass(slots=True)
class Parsed:
    """The parts of an answer that some newly arrived text has added."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)  # those that have become whole
    call_pieces: list[CallPiece] = field(default_factory=list)


class AnswerParser(Reader):
    """Parses one answer, from text that arrives in pieces.

    A call to one of `streamed_tools` is given out in pieces as it is written, and any other call as one piece once it
    is whole. A call that names no tool or is not JSON, which the grammar should have prevented, ends the answer as if
    it were cut short.
    """

    def __init__(self, plan: AnswerPlan, streamed_tools: Collection[str] = ()) -> None:
        super().__init__()
        markers = plan.dialect.markers
        self._plan = plan
        self._streamed_tools = streamed_tools
        self._stream: CallStream | None = None  # of the call that is being read
        self._is_streaming = False
        self._think = markers.mark(plan.dialect.tags.start)
        self._end_think = markers.mark(plan.dialect.tags.end)
        used: Iterable[str] = ()
        if plan.forms or plan.dialect.format.has_channels:
            used = markers.id_of
        elif plan.reasoning != "off":
            used = (self._think, self._end_think)
        # For each of these tokens, the caller pushes the marker's character in place of the token's text.
        self.markers = {markers.id_of[character]: character for character in used if character in markers.id_of}
        self.in_reasoning = plan.reasoning == "open"
        self.in_call = False
        self.open_part: Part = "content"  # what `carry_on` adds to

        # The texts that open a call: the marked forms' markers, and each bare form's head with each tool's name.
        self._marked = list(dict.fromkeys(filter(None, map(markers.opener, plan.forms))))
        bare = [form for form in plan.forms if not markers.opener(form)]
        self._bare = [form.head(name, whole=plan.content != "prose") for form in bare for name in plan.names]

        self._has_called = False
        self._is_in_header = False  # whether the unread text is the start of a channel's name, and so is not text
        self._blank = True  # whether the content so far is only blanks
        self._last_characters = ""  # the content's last two characters, which matter only to a bare call
        # One of these two is set while the parser waits in a place where `carry_on` can take over.
        self._possible_start: re.Pattern[str] | None = None  # in prose, finds a character that may begin its end
        self._value_parts: list[str] | None = None  # in a string that is being streamed, the JSON value so far
        self._parsed = Parsed()
        self._text = Trimmed(0, 0 if plan.forms else None)
        self._reading = self._answer()

    def push(self, text: str) -> Parsed:
        """Parse more of the answer, and return the parts that are now certain."""
        self._unread += text
        next(self._reading, None)
        parsed = self._parsed
        self._parsed = Parsed()
        return parsed

    def carry_on(self, text: str) -> str | None:
        """Take text that only adds to `open_part`, and return what `push` would have added to that part.

        This is the cheap way for most tokens. The text must have no marker's character. If it needs real parsing, this
        does nothing and returns None.
        """
        if self._possible_start and not self._possible_start.search(text):
            if self._bare:
                self._last_characters = (self._last_characters + text)[-2:]
            return self._text.push(text)
        if self._value_parts and self._stream and (inside := _INSIDE_STRING.fullmatch(self._unread + text)):
            text, self._unread = inside.groups()
            self._value_parts.append(text)
            self._stream.count_sent(text)
            return text
        return None

    def finish(self, text: str) -> Parsed:
        """Parse the answer's last text, and release any text that was held back in case it began a marker.

        Afterwards, `in_call` is true if a call was cut short.
        """
        self._parsed = self.push(text)
        self._cut_off_call()
        if not self.in_call and not self._has_called and not self._is_in_header:
            self._emit(self._take(len(self._unread)))
            self._write(self._text.close(followed=False))
        return self._parsed

    def abandon(self) -> Parsed:
        """End an answer that has failed. This gives out only the piece that spoils a call that was being streamed."""
        self._parsed = Parsed()
        self._cut_off_call()
        return self._parsed

    def _answer(self) -> Reading[None]:
        """Read the whole answer: reasoning, then content, then calls."""
        plan = self._plan
        padding = plan.dialect.padding
        leading = 0
        ending = None  # the marker that ended the reasoning, which may be the opener of a call
        reasons = plan.reasoning == "open"
        if plan.reasoning == "possible":
            reasons = yield from self._accept(self._think)
        if reasons:
            self.in_reasoning = True
            if plan.reasoning == "possible":
                self._is_in_header = True
                yield from self._accept(plan.dialect.tags.label)
                self._is_in_header = False
            self._text = Trimmed(0 if plan.is_prefilled else padding.before_reasoning, padding.after_reasoning)
            ending = yield from self._text_until([self._end_think, *self._marked], [])
            self._write(self._text.close(followed=True))
            self.in_reasoning = False
            self._blank = True
            leading = 0 if isinstance(plan.content, TextFormat) else padding.before_content
        self._text = Trimmed(leading, padding.before_calls if plan.forms else None)
        if ending not in self._marked:
            self._take(len(ending or ""))
            if plan.content == "prose":
                yield from self._text_until(self._marked, self._bare)
            elif isinstance(plan.content, TextFormat):
                yield from self._formatted_text(padding.before_format if reasons else 0)
            elif not (yield from self._opens_with_call()):
                yield from self._text_until([], [])
            self._write(self._text.close(followed=True))
        yield from self._calls()
        yield from self._ignore_the_rest()

    def _ignore_the_rest(self) -> Reading[None]:
        while True:  # the grammar allows nothing more
            self._unread = ""
            yield

    def _formatted_text(self, padding: int) -> Reading[None]:
        """Skip exactly `padding` blanks, and pass on the rest as content unless a call comes next."""
        while len(self._unread) < padding:
            yield
        self._take(padding)
        blanks = self._plan.dialect.format.before_calls
        if (yield from self._peek_any([blanks + opener for opener in self._marked])):
            self._take(len(blanks))
        elif not (yield from self._peek_any(self._marked)):
            yield from self._text_until([], [])

    def _opens_with_call(self) -> Reading[bool]:
        """Skip leading blanks, and return whether a call comes next."""
        while not self._unread.lstrip():
            yield
        self._unread = self._unread.lstrip()
        self.in_call = self._plan.content == "none"
        return (yield from self._peek_any([*self._marked, *self._bare]))

    def _text_until(self, endings: list[str], bare: list[str]) -> Reading[str]:
        """Pass text on until one of `endings` or `bare` comes next, and return that string without consuming it.

        The head of a bare call counts only at the start of the text, or after one of `BARE_LEADS`.
        """
        first_characters = {re.escape(ending[0]) for ending in (*endings, *bare)}
        possible_start = re.compile("|".join(first_characters) or "(?!)")
        while True:
            found = possible_start.search(self._unread)
            self._emit(self._take(found.start() if found else len(self._unread)))
            if not found:
                self.open_part = "reasoning" if self.in_reasoning else "content"
                self._possible_start = None if self._blank else possible_start
                yield
                self._possible_start = None
                continue
            allows_bare = self._blank or self._last_characters.endswith(BARE_LEADS)
            candidates = [*endings, *bare] if allows_bare else endings
            for ending in candidates:
                if (yield from self._peek(ending)):
                    return ending
            self._emit(self._take(1))

    def _calls(self) -> Reading[None]:
        """Read all of the answer's calls, in the first form whose lead comes next."""
        self.in_call = True
        form = yield from self._open_call({form: form.lead for form in self._plan.forms})
        while form:
            if not self._end_call((yield from self._call(form))):
                return
            while not (self._unread if form.close else self._unread.strip()):
                yield
            self.in_call = True
            if form.close and (yield from self._accept(form.close)):
                self.in_call = False
                return
            followers = [other for other in self._plan.forms if other.may_follow(form)]
            form = yield from self._open_call({other: (other.between or "") + other.before_name for other in followers})

    def _end_call(self, call: ToolCall | None) -> bool:
        """Give out a call that has been read, or cut it off if it was not valid. Return whether it was valid."""
        if not call:
            self._cut_off_call()
            return False
        self._parsed.calls.append(call)
        self._has_called = True
        self.in_call = False
        return True

    def _open_call(self, leads: dict[Form, str]) -> Reading[Form | None]:
        """Consume the first of the leads that comes next, and return its form."""
        for form, lead in leads.items():
            if (yield from self._accept(lead)):
                return form
        return None

    def _call(self, form: Form) -> Reading[ToolCall | None]:
        """Read one call, starting at its name. Return None if the call is not valid."""
        before_index, indexed, after_name = form.after_name.rpartition("INDEX")
        name_end = after_name.partition(GAP)[0]
        ending = name_end or form.syntax.open
        name = yield from (self._until(ending) if ending else self._before_marker())
        if indexed:
            name = name.rpartition(before_index)[0]
        given_id = ""
        if form.id_after_name:
            name, _, given_id = name.partition(form.id_after_name.removesuffix("ID"))
        if name not in self._plan.names or not (yield from self._accept(after_name.removeprefix(name_end))):
            return None
        return (yield from self._arguments(form, name, lambda _: given_id))

    def _before_marker(self) -> Reading[str]:
        """Consume and return the text up to the next marker token."""
        while not (found := _MARKED.search(self._unread)):
            yield
        return self._take(found.start())

    def _arguments(self, form: Form, name: str, note: Callable[[str], str]) -> Reading[ToolCall | None]:
        """Read the rest of a call, starting at its arguments. `note` gives the note for the call's id."""
        stream = CallStream(name)
        stream.note = note
        self._stream = stream
        self._is_streaming = name in self._streamed_tools
        if form.syntax is JSON or form.syntax.quote:
            reading = self._quoted(form.syntax.quote) if form.syntax.quote else self._json(self._stream_arguments)
            arguments = yield from reading
            before_id, has_id, after_id = form.id_after_arguments.rpartition("ID")
            if has_id and (yield from self._accept(before_id)):
                given_id = yield from self._until(after_id)
                stream.note = lambda _: given_id
            if not (yield from self._accept(form.after_arguments)):
                return None
        else:
            arguments = yield from self._fields(form, name)
        if not _is_object(arguments):
            return None
        self._parsed.call_pieces.append(stream.finish(arguments))
        self._stream = None
        return ToolCall(stream.id, name, arguments)

    def _stream_arguments(self, text: str) -> None:
        """Pass on more of the current call's arguments, as JSON."""
        if _MARKED.search(text):  # the call will turn out to be invalid
            self._is_streaming = False
        if self._stream and self._is_streaming and (piece := self._stream.push(text)):
            self._parsed.call_pieces.append(piece)

    def _stream_raw_string(self, text: str) -> None:
        self._stream_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _cut_off_call(self) -> None:
        if self._stream and (piece := self._stream.cut_off()):
            self._parsed.call_pieces.append(piece)
        self._stream = None

    def _fields(self, form: Form, name: str) -> Reading[str]:
        """Read arguments in a syntax other than JSON, and return them as a JSON object."""
        syntax = form.syntax
        arguments = self._plan.arguments[name, syntax]
        fields: list[str] = []  # each key with its value, as JSON
        untyped: dict[str, str] = {}  # raw values whose types depend on the call's other values
        after_value = self._marked_tags(syntax, syntax.after_value)
        yield from self._accept(syntax.if_empty)
        while not (yield from self._accept(form.after_arguments)):
            yield from self._accept(separator(syntax, syntax.between))
            key = yield from self._key(syntax, arguments.keys)
            head = (", " if fields else "{") + json.dumps(key, ensure_ascii=False) + ": "
            value: str | None
            if syntax.labels:
                label = yield from self._until(self._marked_tags(syntax, syntax.after_label))
                is_string = label + syntax.after_label == syntax.label("string")
            else:
                is_string = syntax.raw_strings and arguments.is_always_string(key)
            if is_string:
                self._stream_arguments(head + '"')
                text = yield from self._until(after_value, self._stream_raw_string)
                self._stream_arguments('"')
                value = json.dumps(text, ensure_ascii=False)
            elif syntax.labels:
                self._stream_arguments(head)
                value = yield from self._until(after_value, self._stream_arguments)
            elif syntax.raw_strings:
                text = yield from self._until(after_value)
                value = arguments.read_one(key, text)
                if value is None:
                    untyped[key] = text
                    continue
                self._stream_arguments(head + value)
            elif (yield from self._peek_any(list(PYTHON_CONSTANTS))):
                text = yield from self._json()
                value = PYTHON_CONSTANTS.get(text.rstrip(), text)
                self._stream_arguments(head + value)
            else:
                self._stream_arguments(head)
                value = yield from self._json(self._stream_arguments)
            fields.append(head + value)
        if untyped:
            typed = arguments.read(untyped).items()
            return "{" + ", ".join(f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in typed) + "}"
        return "".join(fields) + "}" if fields else "{}"

    def _key(self, syntax: Syntax, declared: Iterable[str]) -> Reading[str]:
        """Consume an argument's key and the text around it, and return the key."""
        before = self._marked_tags(syntax, syntax.before_key)
        after = self._marked_tags(syntax, syntax.after_key)
        for key in declared:
            if (yield from self._accept(before + syntax.spell_key(key) + separator(syntax, after))):
                return key
        key = (yield from self._until(after)).removeprefix(before).rstrip()
        yield from self._accept(separator(syntax, ""))
        return key

    def _marked_tags(self, syntax: Syntax, text: str) -> str:
        """Return one of the syntax's texts as it arrives, with a character for each token."""
        return self._plan.dialect.markers.mark(text) if syntax.has_tokens else text

    def _quoted(self, quote: str) -> Reading[str]:
        """Read arguments in Gemma's syntax, from just after their opening brace, and return them as JSON."""
        reader = QuotedReader(self._plan.dialect.markers.mark(quote))
        parts = ["{"]
        self._stream_arguments("{")
        while True:
            text, self._unread = reader.push(self._unread)
            parts.append(text)
            self._stream_arguments(text)
            if reader.is_done:
                return "".join(parts)
            yield

    def _json(self, on_text: Callable[[str], None] = lambda text: None) -> Reading[str]:
        """Read one JSON value, and pass each part of it to `on_text` as it arrives.

        A string, number or constant ends at the "," or ")" with which a Python call goes on.
        """
        parts: list[str] = []
        depth = 0
        quoted = False
        escaped = False
        while True:
            end = None
            for place, character in enumerate(self._unread):
                if quoted:
                    if escaped:
                        escaped = False
                    elif character == "\\":
                        escaped = True
                    elif character == '"':
                        quoted = False
                elif character in ",)" and not depth:
                    end = place
                    break
                elif character == '"':
                    quoted = True
                elif character in "[{":
                    depth += 1
                elif character in "]}":
                    depth -= 1
                    if not depth:
                        end = place + 1
                        break
            parts.append(self._take(len(self._unread) if end is None else end))
            on_text(parts[-1])
            if end is not None:
                return "".join(parts)
            if on_text == self._stream_arguments and self._is_streaming and self._stream and self._stream.is_in_value:
                self.open_part = "arguments"
                self._value_parts = parts
            yield
            self._value_parts = None

    def _emit(self, text: str) -> None:
        """Give out text as reasoning or content, without marker characters and without the template's padding."""
        if text := _MARKED.sub("", text):
            self._blank = self._blank and not text.strip(" \n")
            self._last_characters = (self._last_characters + text)[-2:]
            self._write(self._text.push(text))

    def _write(self, text: str) -> None:
        if self.in_reasoning:
            self._parsed.reasoning += text
        else:
            self._parsed.content += text


def _is_object(text: str) -> bool:
    """Whether the text is a JSON object that has no marker token in it."""
    if _MARKED.search(text):
        return False
    try:
        # `int` refuses NaN and Infinity. Integers stay as `str`, because `int` refuses a number with too many digits.
        return isinstance(json.loads(text, parse_constant=int, parse_int=str), dict)
    except (ValueError, RecursionError):
        return False
