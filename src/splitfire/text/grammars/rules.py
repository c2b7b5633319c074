"""Collects Lark rules, and writes those that take an object's fields in any order."""

import hashlib
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from splitfire.fair_pool import stop_if_cancelled

# A rule's parameter has 64 bits. Each of the low ones records that a key has been written. An object that has too
# many keys for that, or that limits their number, keeps a number in the high ones.
_PARAMETER_BITS = 64
_KEY_BITS = 48
_NUMBER = f"[{_KEY_BITS}:{_PARAMETER_BITS}]"
_MOST_COUNTED = (1 << (_PARAMETER_BITS - _KEY_BITS)) - 1
# llguidance inlines a rule that has one alternative and no condition, and then loses its change to the parameter.
_ALWAYS = f" %if ge({_NUMBER}, 0)"
# The rule for the token around Gemma's strings. Only an answer's whole grammar knows which token that is.
QUOTE = "quote"


@dataclass(frozen=True)
class Fields:
    """The fields of an object, each as an expression for a key with its value."""

    declared: list[tuple[str, bool]]  # in the schema's order, each with whether it is required
    others: list[str]  # for the keys that the schema does not name
    least: int
    most: int | None


class Rules:
    """A part of a grammar. A terminal is named after its body, so parts can be joined by leaving out repeated lines."""

    def __init__(self, prefix: str, most_characters: int) -> None:
        self.lines: dict[str, None] = {}  # an ordered set
        # The grammars that have to be tried with a vocabulary, because a client wrote their regular expressions.
        self.to_walk: dict[str, None] = {}
        self.markers: dict[str, str] = {}  # the spelling of the token that each of these rules stands for
        self._prefix = prefix
        self._names = 0
        self._characters_left = most_characters

    def new_name(self) -> str:
        self._names += 1
        return f"{self._prefix}_{self._names}"

    def define(self, name: str, body: str) -> str:
        line = f"{name}: {body}"
        if line not in self.lines:
            self.spend(len(line))
            self.lines[line] = None
        return name

    def rule(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def terminal(self, body: str, *, needs_walk: bool = False) -> str:
        if needs_walk:
            self.to_walk[f"start: TEXT\nTEXT: {body}"] = None
        digest = hashlib.sha256(body.encode(errors="replace")).hexdigest()
        return self.define(f"T{digest[:16].upper()}", body)

    def marker(self, spelling: str) -> str:
        """Return the name of a rule for a marker token. Only an answer's whole grammar knows the token's id."""
        name = f"marker_{spelling.encode().hex()}"
        self.markers[name] = spelling
        return name

    def spend(self, characters: int) -> None:
        stop_if_cancelled()
        self._characters_left -= characters
        if self._characters_left < 0:
            raise ValueError("its grammar is too large")

    def grammar(self, start: str) -> str:
        """Return this part as a grammar of its own, which is good for checks with any vocabulary."""
        return "\n".join([f"start: {start}", *(f"{name}: <[0]>" for name in (QUOTE, *self.markers)), *self.lines])

    def any_order(self, fields: Fields, between: str, if_empty: str, otherwise: str) -> str | None:
        """Return an expression for the fields, each at most once, and then an ending. None means that none can fit.

        The ending is `if_empty` after no field, and `otherwise` after a field.
        """
        required = sum(is_required for _, is_required in fields.declared)
        optional = len(fields.declared) - required
        # Only the fields that are not required are counted, so that there is always room for the required ones.
        least = max(0, fields.least - required)
        most = None if fields.most is None else fields.most - required
        if (most is not None and most < least) or (not fields.others and optional < least):
            return None
        if not fields.others and most is not None and most >= optional:
            most = None
        if not fields.declared:
            return self._repeated(fields.others, between, least, most, if_empty, otherwise)

        name = self.new_name()
        steps, endings = self._steps(name, fields, least, most)
        for state, lead, ending in (("first", "", if_empty), ("more", between, otherwise)):
            options = [ending + _condition(endings)]
            options += [f"{lead} {step}{_condition(conditions)}" for step, conditions in steps]
            self.define(f"{name}_{state}::_ ", " | ".join(options))
        return f"{name}_first::0"

    def _repeated(
        self, others: list[str], between: str, least: int, most: int | None, if_empty: str, otherwise: str
    ) -> str:
        options = [] if least else [if_empty]
        if others and most != 0:
            field = self.rule(" | ".join(others))
            options.append(f"{field} {repeated(f'{between} {field}', least - 1, most and most - 1)} {otherwise}")
        return f"({' | '.join(options)})"

    def _steps(
        self, name: str, fields: Fields, least: int, most: int | None
    ) -> tuple[list[tuple[str, list[str]]], list[str]]:
        """Return each way to go on with its conditions, and the conditions for ending."""
        is_counted = least > 0 or most is not None
        bits = _PARAMETER_BITS if len(fields.declared) <= _PARAMETER_BITS and not is_counted else _KEY_BITS
        if (is_counted and len(fields.declared) > bits) or max(least, most or 0, len(fields.declared)) > _MOST_COUNTED:
            raise ValueError("an object has too many keys")
        more = f"{name}_more"
        room = [] if most is None else [f"lt({_NUMBER}, {most})"]
        endings = [f"ge({_NUMBER}, {least})"] if least else []

        def step(field: str, change: str, second_change: str | None) -> str:
            """A reference to a rule can change the parameter in only one way, so a second change takes another rule."""
            if not second_change:
                return f"{self.rule(field)} {more}::{change}"
            inner = self.new_name()
            self.define(f"{inner}::_ ", f"{field} {more}::{second_change}{_ALWAYS}")
            return f"{inner}::{change}"

        count = f"incr({_NUMBER})" if is_counted else None
        steps = [(step(field, "_", count), room) for field in fields.others]
        unordered = sorted(fields.declared[:bits], key=lambda field: not field[1])  # the required get the lowest bits
        for bit, (field, is_required) in enumerate(unordered):
            conditions = [f"bit_clear({bit})", *([] if is_required else room)]
            steps.append((step(field, f"set_bit({bit})", None if is_required else count), conditions))
        if required := sum(is_required for _, is_required in unordered):
            endings.append(f"is_ones([0:{required}])")

        # The keys that have no bit keep their order among themselves. The number is the place of the last one written.
        last_required = 0
        for place, (field, is_required) in enumerate(fields.declared[bits:], 1):
            marked = step(field, f"bit_and({(1 << _KEY_BITS) - 1:#x})", f"bit_or({place << _KEY_BITS:#x})")
            steps.append((marked, [f"lt({_NUMBER}, {place})", f"ge({_NUMBER}, {last_required})"]))
            if is_required:
                last_required = place
        if last_required:
            endings.append(f"ge({_NUMBER}, {last_required})")
        return steps, endings


def repeated(expression: str, least: int, most: int | None) -> str:
    """Return an expression for that many repeats. A negative `least` is zero."""
    if most == 0:
        return ""
    return f"({expression}){{{max(least, 0)},{'' if most is None else most}}}"


def accepts(grammar: str, text: str) -> bool:
    """Whether the text fits a grammar that is known to be safe to compile."""
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    data = list(text.encode(errors="replace"))
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def _condition(conditions: list[str]) -> str:
    if not conditions:
        return ""
    whole = conditions[0]
    for condition in conditions[1:]:
        whole = f"and({whole}, {condition})"
    return f" %if {whole}"


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
