"""Reads an answer that has channels, in Harmony or XTML, and writes a past Harmony call as the model wrote it."""

import json
import re
from collections.abc import Collection
from functools import partial

from splitfire.text.calls.call_ids import note_of
from splitfire.text.calls.formats import ASSISTANT, CHANNEL, CLOSE, END_MESSAGE, END_TAG, MESSAGE, OPEN, Form, Format
from splitfire.text.calls.parser import AnswerParser
from splitfire.text.calls.plan import AnswerPlan
from splitfire.text.calls.reader import Reading, Trimmed
from splitfire.text.calls.spellings import GAP
from splitfire.text.conversation import ToolCall, to_json

_RECIPIENT = " to="
_COMPACT_START = re.compile(r'\{"[^"]*":\S')
_NOTE = re.compile(r"h(\d)(c?)")  # the number of the call's form, and whether its JSON is compact


def answer_parser(plan: AnswerPlan, streamed_tools: Collection[str] = ()) -> AnswerParser:
    """Return a parser for the planned answer, in the model's format."""
    parsers = {"harmony": HarmonyParser, "xtml": XtmlParser, None: AnswerParser}
    return parsers[plan.dialect.format.channels](plan, streamed_tools)


class XtmlParser(AnswerParser):
    """The element `think` is reasoning, `tools` has the calls, and any other text is content.

    An answer without tools or a format has no grammar, so this also takes tags that are missing or out of order.
    """

    def _answer(self) -> Reading[None]:
        dialect = self._plan.dialect
        mark = dialect.markers.mark
        self._text = Trimmed(0, None)
        has_content = False
        while True:
            self._blank = True
            yield from self._text_until([mark(OPEN), mark(CLOSE)], [])
            has_content = has_content or not (self.in_reasoning or self._blank)
            self._is_in_header = True
            if (yield from self._peek_any([form.open for form in self._plan.forms])):
                self.in_reasoning = False
                yield from self._calls()
                yield from self._ignore_the_rest()
            tag = yield from self._until(mark(END_TAG))
            opens_reasoning = tag + mark(END_TAG) == mark(dialect.tags.opening)
            if opens_reasoning and has_content:  # The APIs have no place for reasoning that follows text.
                yield from self._until(mark(END_TAG))
            self.in_reasoning = opens_reasoning and not has_content
            self._is_in_header = False


class HarmonyParser(AnswerParser):
    """The channel `analysis` is reasoning, a message with a recipient is a call, and any other message is content.

    An answer without tools or a format has no grammar, so this also takes messages in any order, and bare text.
    """

    def _answer(self) -> Reading[None]:
        mark = self._plan.dialect.markers.mark
        has_content = False
        is_first = True
        while True:
            header = "" if is_first and self._plan.is_prefilled else (yield from self._header())
            is_first = False
            if _RECIPIENT in header and self._plan.forms:
                self.in_call = True
                self._end_call((yield from self._addressed_call(header)))
                yield from self._ignore_the_rest()
            is_reasoning = _RECIPIENT in header or mark(CHANNEL) + "analysis" in header
            if is_reasoning and has_content:  # The APIs have no place for reasoning that follows text.
                yield from self._until(mark(END_MESSAGE))
                continue
            if has_content:
                self._emit("\n\n")
            self.in_reasoning = is_reasoning
            self._blank = True
            yield from self._text_until([mark(END_MESSAGE)], [])
            self._write(self._text.close(followed=False))
            self._take(1)
            has_content = has_content or not (is_reasoning or self._blank)
            self.in_reasoning = False

    def _header(self) -> Reading[str]:
        """Consume a message's header and return it. A header that is cut short is never given out as text."""
        mark = self._plan.dialect.markers.mark
        self._is_in_header = True
        has_header = yield from self._peek_any([mark(ASSISTANT)[0], mark(CHANNEL), _RECIPIENT])
        header = (yield from self._until(mark(MESSAGE))) if has_header else ""
        self._is_in_header = False
        return header.removeprefix(mark(ASSISTANT))

    def _addressed_call(self, header: str) -> Reading[ToolCall | None]:
        """Read the call that has this header. Return None if the call is not valid."""
        for number, form in enumerate(self._plan.forms):
            ending = form.after_name.removesuffix(self._plan.dialect.markers.mark(MESSAGE) + GAP)
            name = header.removeprefix(form.lead).removesuffix(ending)
            if name in self._plan.names and header == form.lead + name + ending:
                yield from self._accept(GAP)
                return (yield from self._arguments(form, name, partial(_note, number)))
        return None


def _note(form_number: int, arguments: str) -> str:
    return f"h{form_number}{'c' if _COMPACT_START.match(arguments) else ''}"


def as_written(call_id: str, arguments: str, call_format: Format) -> tuple[Form, str] | None:
    """Return the form and the arguments' text that the model chose for a past call, or None if its id does not tell.

    `arguments` must be JSON.
    """
    note = _NOTE.fullmatch(note_of(call_id))
    if not note or int(note[1]) >= len(call_format.forms):
        return None
    # Messages takes arguments as an object, which has been written out again with blanks.
    if note[2] and arguments == to_json(value := json.loads(arguments)):
        arguments = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return call_format.forms[int(note[1])], arguments
