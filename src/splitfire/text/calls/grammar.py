"""Writes an answer's plan as a Lark grammar, in which a call that has opened can only be a valid one."""

import re
from itertools import groupby
from operator import attrgetter, itemgetter

from splitfire.fair_pool import stop_if_cancelled
from splitfire.text.calls.call_ids import SHORT_ID
from splitfire.text.calls.formats import (
    ASSISTANT,
    BARE_LEADS,
    CLOSE,
    CONTENT_TYPES,
    END_MESSAGE,
    END_TAG,
    FINAL,
    MESSAGE,
    OPEN,
    OPEN_RESPONSE,
    PREAMBLE,
    Form,
)
from splitfire.text.calls.plan import AnswerPlan
from splitfire.text.calls.spellings import GAP, gapped
from splitfire.text.grammars.rules import QUOTE
from splitfire.text.grammars.spelling import ANY, literal
from splitfire.text.text_format import TextFormat

_JSON_LEXEME = re.compile(f'"[^"]*"|{GAP}?[:,]{GAP}?|.{GAP}?', re.DOTALL)


def answer_grammar(plan: AnswerPlan) -> str | None:
    """Return the grammar for the planned answer, or None if the model may write anything."""
    if plan.content == "prose" and not plan.forms and not plan.forbids_calls and plan.reasoning != "required":
        return None
    return _Writer(plan).grammar()


class _Writer:
    """Collects the rules of one grammar. The plan's form number `n` gets the rules `call{n}` and `rest{n}`."""

    def __init__(self, plan: AnswerPlan) -> None:
        self._plan = plan
        self._markers = plan.dialect.markers
        rules = [rule for arguments in plan.arguments.values() for rule in arguments.rules.lines]
        self._rules = list(dict.fromkeys(rules + plan.content_rules))  # the parts have terminals in common
        self._marked: list[tuple[int, Form, str]] = []  # each form's number, the form, and its opening marker
        self._bare: list[tuple[int, Form]] = []
        for n, form in enumerate(plan.forms):
            if opener := self._markers.opener(form):
                self._marked.append((n, form, opener))
            else:
                self._bare.append((n, form))

    def grammar(self) -> str:
        markers: dict[str, str] = {}
        for arguments in self._plan.arguments.values():
            markers |= arguments.rules.markers
        for name, spelling in markers.items():
            self._add(name, [self._spell_markers(spelling)])
        if self._plan.dialect.format.is_harmony:
            self._add_messages()
        elif self._plan.dialect.format.is_xtml:
            self._add_elements()
        else:
            self._add_parts()
        return "\n".join(self._rules)

    def _add_parts(self) -> None:
        """Add `start`, for an answer whose reasoning, content and calls follow each other directly."""
        plan = self._plan
        tags = plan.dialect.tags
        for n, form in enumerate(plan.forms):
            self._add_form(n, form)
        for quote in {form.syntax.quote for form in plan.forms if form.syntax.quote}:
            self._add(QUOTE, [self._spell_markers(quote)])
        self._add("answer", self._prose() if plan.content == "prose" else self._without_prose())
        start = ["answer"] if plan.reasoning != "open" else []
        if plan.reasoning != "off":
            end = self._then("THOUGHT", self._markers.mark(tags.end))
            self._rules.append(f"THOUGHT: {self._text_without_calls()}")
            self._add("thought", [f"{end} {self._gap_after_reasoning()} answer", *self._marked_calls("THOUGHT")])
            opening = self._spell_markers(tags.opening) if plan.reasoning == "possible" else ""
            start.append(f"{opening} thought")
        self._add("start", start)

    def _add_messages(self) -> None:
        """Add `start`, for Harmony: a message of reasoning, a preamble, and then the final message or a call."""
        plan = self._plan
        spell = self._spell_markers
        self._rules.append(f"TEXT: {ANY}")
        next_header = spell(END_MESSAGE + ASSISTANT)
        last = []
        # Forms with one lead share their tools' names, because the parser's work grows with the names that may follow.
        for n, (lead, group) in enumerate(groupby(plan.forms, attrgetter("lead"))):
            forms = list(group)
            self._add(f"header{n}", [self._spell(form.after_name) for form in forms])
            self._add(f"call{n}", [f"{literal(name)} header{n} {self._body(forms[0], name)}" for name in plan.names])
            last.append(f"{self._spell(lead)} call{n}")
        if isinstance(plan.content, dict):
            headers = [FINAL.replace(MESSAGE, content_type + MESSAGE) for content_type in CONTENT_TYPES]
            last.append(f"({' | '.join(map(spell, headers))}) content")
        elif isinstance(plan.content, TextFormat):
            self._add("content", [plan.content.rule])
            last.append(f"{spell(FINAL)} content")
        elif plan.content == "prose":
            last.append(f"{spell(FINAL)} TEXT")
        self._add("last", last)
        preambles = [f"{spell(PREAMBLE)} TEXT ({next_header} last)?"] if plan.content == "prose" else []
        self._add("answer", ["last", *preambles])
        thought = (
            f"({spell(plan.dialect.tags.opening)} TEXT {next_header}){'' if plan.reasoning == 'required' else '?'}"
        )
        if plan.is_prefilled:  # the prompt has opened the final message, which nothing follows
            self._add("start", ["TEXT"])
        else:
            self._add("start", [f"{spell('' if plan.is_opened else ASSISTANT)} {thought} answer"])

    def _add_elements(self) -> None:
        """Add `start`, for XTML: the elements `think`, `response` and `tools`, and then the end of the message."""
        plan = self._plan
        spell = self._spell_markers
        self._rules.append(f"TEXT: {ANY}")
        end_response = spell(f"{CLOSE}response{END_TAG}")
        answers = []
        if isinstance(plan.content, TextFormat):
            self._add("content", [plan.content.rule])
        if plan.content != "none":
            answers.append(f"{'TEXT' if plan.content == 'prose' else 'content'} {end_response}")
        for n, form in enumerate(plan.forms):
            self._add_form(n, form)
            text = "TEXT" if plan.content == "prose" else ""
            answers.append(f"{text} {end_response} {self._spell(form.lead)} call{n} rest{n}")
        self._add("answer", [f"({' | '.join(answers)}) {spell(f'{CLOSE}message{END_TAG}')}"])
        thought = f"TEXT {spell(f'{CLOSE}think{END_TAG}')}"
        if plan.is_opened:
            start = f"{thought} {spell(OPEN_RESPONSE)}" if plan.reasoning == "open" else ""
        else:
            header = spell(f'{OPEN}message role="assistant"{END_TAG}')
            optional = "" if plan.reasoning == "required" else "?"
            start = f"{header} ({spell(plan.dialect.tags.opening)} {thought}){optional} {spell(OPEN_RESPONSE)}"
        self._add("start", [f"{start} answer"])

    def _gap_after_reasoning(self) -> str:
        """Return an expression for the blanks between the reasoning and the answer. Prose has its own."""
        content = self._plan.content
        if not isinstance(content, TextFormat):
            return "" if content == "prose" else r"/[ \n]{1,4}/?"
        blanks = self._plan.dialect.padding.before_format
        return rf"/[ \n]{{{blanks}}}/" if blanks else ""

    def _add_form(self, n: int, form: Form) -> None:
        """Add `call{n}`, from a tool's name to the end of that call, and `rest{n}`, from there to the answer's end."""
        after_name, *after_index = form.after_name.split("INDEX")
        index = "".join(f"/[0-9]{{1,6}}/ {self._spell(text)}" for text in after_index)
        heads = {name: f"{self._spell(name + after_name)} {index}" for name in self._plan.names}
        if form.id_after_name:
            ending = f"{self._optional_id(form.id_after_name)} {self._spell(after_name)}"
            heads = {name: f"{literal(name)} {ending}" for name in heads}
        self._add(f"call{n}", [f"{head} {self._body(form, name)}" for name, head in heads.items()])
        next_calls = []
        for m, other in enumerate(self._plan.forms):
            if self._plan.parallel and other.may_follow(form):
                next_calls.append(f"{self._spell((other.between or '') + other.before_name)} call{m}")
        more_calls = f"({' | '.join(next_calls)})*" if next_calls else ""
        # Blanks after a call must not commit the model to another call.
        close = form.close or (GAP if next_calls else "")
        self._add(f"rest{n}", [f"{more_calls} {self._spell(close)}"])

    def _body(self, form: Form, name: str) -> str:
        """Return the expression for a tool's arguments and the text after them."""
        stop_if_cancelled()
        arguments = self._plan.arguments[name, form.syntax].expression
        return f"{arguments} {self._optional_id(form.id_after_arguments)} {self._spell(form.after_arguments)}"

    def _optional_id(self, pattern: str) -> str:
        """Return an expression for the id that the model may give its call. It is empty if the pattern is."""
        before, has_id, after = pattern.rpartition("ID")
        return f"({self._spell(before)} /{SHORT_ID}/ {self._spell(after)})?" if has_id else ""

    def _prose(self) -> list[str]:
        """Return the alternatives for an answer that is free text, which calls may follow."""
        # At the very start, a bare form that opens like JSON, in its usual spelling, is a call whatever name follows,
        # so the name must be a tool's.
        usual_leads = [form.lead for form in self._plan.dialect.forms if self._bare]
        openings = [lead for lead in usual_leads if lead.startswith("{")]
        limits = [self._text_without_calls()]
        limits += [f"~(BLANKS {literal(opening)} {ANY})" for opening in openings]
        think = self._plan.dialect.tags.start
        if self._plan.reasoning == "possible" and self._markers.mark(think) == think:
            limits.append(f"~({literal(think)} {ANY})")
        self._rules += [r"BLANKS: /[ \n]*/", f"PROSE: {' & '.join(limits)}"]
        options = ["PROSE", *self._marked_calls("PROSE")]
        if self._bare:
            self._rules += [
                "START: BLANKS | LEAD",
                rf"LEAD: (PROSE & ~BLANKS) ({' | '.join(map(literal, BARE_LEADS))})",
                f"NAMES: {' | '.join(map(literal, self._plan.names))}",
                r'WORD: /[^"(\s]*/',
            ]
        for n, form in self._bare:  # what follows is a call if it names a tool, and otherwise more prose
            self._rules.append(rf'other{n}[lazy]: (WORD /["(\s]/) & ~(NAMES {literal(form.after_name[0])})')
            not_opening = "".join(f" & ~(BLANKS {literal(opening)})" for opening in openings)
            self._rules.append(f"lead{n}[lazy]: (START {gapped(form.lead)}){not_opening}")
            options.append(f"lead{n} (call{n} rest{n} | other{n} answer | WORD)")
            if form.lead.startswith("{"):
                options.append(f"{self._then('BLANKS', form.lead)} call{n} rest{n}")
        return options

    def _without_prose(self) -> list[str]:
        """Return the alternatives for an answer that is either calls or content in a format."""
        options = []
        for blanks in dict.fromkeys(["", self._plan.dialect.format.before_calls]):
            options += [f"{self._spell(blanks + form.lead)} call{n} rest{n}" for n, form, _ in self._marked]
        for n, form in self._bare:
            for name in self._plan.names:
                # Split the head into JSON's lexemes. The lexer takes the longest match, so a head that was a single
                # lexeme would never let JSON content begin.
                head = " ".join(map(gapped, _JSON_LEXEME.findall(form.head(name))))
                options.append(f"{head} {self._body(form, name)} rest{n}")
        content = self._plan.content
        if isinstance(content, dict):
            options.append("content")
        elif isinstance(content, TextFormat):
            options.append(content.rule)
        return options

    def _marked_calls(self, text: str) -> list[str]:
        """Return an alternative for each opening marker: the terminal `text`, the marker, and then the calls."""
        options = []
        opener_of = itemgetter(2)
        for opener, group in groupby(sorted(self._marked, key=opener_of), opener_of):
            forms = [f"{self._spell(form.lead[len(opener) :])} call{n} rest{n}" for n, form, _ in group]
            options.append(f"{self._then(text, opener)} ({' | '.join(forms)})")
        return options

    def _text_without_calls(self) -> str:
        """Return a terminal for free text.

        Text never contains a marker token. If no call may follow, the text may not spell an opening marker either.
        If tools are declared, it may not name one as a call does, nor begin as a misspelt marker would.
        """
        forms = [] if self._plan.forms else self._plan.dialect.forms
        openers = {
            opener for opener in map(self._markers.opener, forms) if opener and opener not in self._markers.id_of
        }
        spelt = sorted(opener for opener in openers if opener[-1] not in self._markers.id_of)
        starts = [f"{ANY} {literal(opener)}" for opener in spelt]  # how the text may not begin
        if names := " | ".join(map(literal, self._plan.forbidden_names)):
            starts += [rf"/\s*/ {literal(opener[0])}" for opener in sorted(openers)]
            for form in forms:
                if (opener := self._markers.opener(form) or "")[-1:] not in self._markers.id_of:
                    lead = literal(form.lead.removeprefix(opener).lstrip())
                    starts.append(f"{ANY} {lead} ({names}) {literal(form.after_name[0])}")
        # Each tail is any bytes, written as "not nothing". With ANY there, llguidance runs out of fuel at a match.
        return " & ".join([ANY, *(rf"~({start} (~/[^\s\S]/))" for start in starts)])

    def _then(self, text: str, end: str) -> str:
        """Return an expression for the terminal `text`, up to and including the first `end`."""
        if end in self._markers.id_of:
            return f"{text} {self._spell(end)}"
        if end[-1] in self._markers.id_of:  # The text would swallow what precedes the token, so they are one terminal.
            name = f"UNTIL{len(self._rules)}"
            self._rules.append(f"{name}: {text} {literal(end[:-1])}")
            return f"{name} {self._spell(end[-1])}"
        name = f"until{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {text} {gapped(end)}")
        return name

    def _spell_markers(self, text: str) -> str:
        """Like `_spell`, for a text that has not been through `mark`."""
        return self._spell(self._markers.mark(text))

    def _spell(self, text: str) -> str:
        """Return an expression for exactly this text, with each marker's character written as its token."""
        ids = self._markers.id_of
        parts = []
        for is_marker, run in groupby(text, ids.__contains__):
            if is_marker:
                parts += [f"<[{ids[character]}]>" for character in run]
            else:
                parts.append(gapped("".join(run)))
        return " ".join(parts) or '""'

    def _add(self, name: str, options: list[str]) -> None:
        self._rules.append(f"{name}: {' | '.join(options)}")
