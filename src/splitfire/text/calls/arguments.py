"""Writes the Lark rules that hold a tool's arguments to its schema, and turns raw argument values into JSON."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from splitfire.errors import RequestError
from splitfire.text.calls.formats import JSON, PYTHON_CONSTANTS, Syntax
from splitfire.text.calls.freeform import input_value, raw_value
from splitfire.text.calls.relax import relaxations
from splitfire.text.calls.spellings import gapped, separator
from splitfire.text.calls.tags import between_tags, tagged
from splitfire.text.conversation import InputGrammar, Tool
from splitfire.text.grammar_sandbox import GrammarSandbox
from splitfire.text.grammars.json_values import (
    JsonValues,
    OrderedValues,
    fields_of,
    named_keys,
    ordered_json,
    string_limits,
)
from splitfire.text.grammars.quoted_values import QuotedValues
from splitfire.text.grammars.rules import Rules, accepts
from splitfire.text.grammars.shapes import field_of
from splitfire.text.grammars.spelling import BLANKS, literal
from splitfire.text.grammars.subschemas import Schema

_DEADLINE_S = 20  # of CPU time, for compiling all of a request's tools
# A grammar can be far larger than its tools, because it spells out patterns and merges the parts of a schema.
MAX_TOOL_GRAMMAR = 4 << 20  # characters, for one tool
MAX_GRAMMAR = 16 << 20  # characters, for all of a request's tools
_BEYOND_FIELDS = {"allOf", "enum", "patternProperties"}  # about a whole object
_UNDECLARED_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_FREEFORM: Schema = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Arguments:
    """The grammar for one tool's arguments in one syntax: an `expression`, and the `rules` that it uses.

    The rules' names start with `name`. If `is_ordered`, values are left to llguidance, which fixes their keys' order.
    Requests with the same tools share these objects, so they hold nothing about any one answer.
    """

    def __init__(
        self,
        name: str,
        schema: Schema,
        syntax: Syntax,
        *,
        is_ordered: bool = False,
        input_grammar: InputGrammar | None = None,
    ) -> None:
        self.rules = Rules(name, MAX_TOOL_GRAMMAR)
        self.unenforced: set[str] = set()  # the schema's keywords that this syntax has no way to enforce
        self.keys: dict[str, None] = {}  # the declared keys, as an ordered set
        self._schema = schema
        self._syntax = syntax
        self._input_grammar = input_grammar
        self._values_class = OrderedValues if is_ordered else JsonValues
        self._values = QuotedValues(schema, self.rules) if syntax.quote else self._values_class(schema, self.rules)
        self._shapes = self._values.shapes
        if syntax is not JSON and not syntax.quote:
            options = [self._object(_closed(shape)) for shape in self._shapes.of(schema)]
        elif input_grammar:
            value = input_value(input_grammar, syntax, self.rules)
            key = "input" if syntax.quote else '"input"'
            options = [rf"/\{{{BLANKS}{key}{BLANKS}:{BLANKS}/ {value} /{BLANKS}\}}/"]
        elif is_ordered:
            options = [self._values.value(schema)]
        else:
            options = [self._values.value({"anyOf": list(map(_closed, self._shapes.of(schema)))})]
        if not any(options):
            raise ValueError("no arguments fit it")
        if isinstance(self._values, QuotedValues):
            self.unenforced = self._values.unenforced
        self.expression = self.rules.rule(" | ".join(filter(None, options)))

    def read(self, raw: dict[str, str]) -> dict[str, str]:
        """Turn values that were written raw into JSON, typed by the first of the schema's shapes that they fit."""
        shapes = self._shapes.of(self._schema)
        readings = []
        for shape in shapes:
            readings.append({key: self._typed(field_of(shape, key), text) for key, text in raw.items()})
        if len(shapes) > 1:
            for shape, values in zip(shapes, readings, strict=True):
                has_required = raw.keys() >= set(shape.get("required", []))
                if has_required and all(self._accepts(field_of(shape, key), value) for key, value in values.items()):
                    return values
        return readings[0]

    def read_one(self, key: str, text: str) -> str | None:
        """Return the JSON for one raw value, or None if its type may depend on the call's other values."""
        shapes = self._shapes.of(self._schema)
        return self._typed(field_of(shapes[0], key), text) if len(shapes) == 1 else None

    def is_always_string(self, key: str) -> bool:
        """Whether a raw value of that key is a string whatever it says."""
        shapes = self._shapes.of(self._schema)
        return len(shapes) == 1 and all(
            shape["type"] == "string" for shape in self._shapes.of(field_of(shapes[0], key))
        )

    def _typed(self, field: Any, text: str) -> str:
        """Return the JSON for a raw value. Text that could be a string or another type is taken as the other type."""
        shapes = self._shapes.of(field)
        if others := [shape for shape in shapes if shape["type"] != "string"]:
            with contextlib.suppress(ValueError, RecursionError):
                value = PYTHON_CONSTANTS.get(text, text)
                json.loads(value)
                if len(others) == len(shapes) or self._accepts({"anyOf": others}, value):
                    return value
        return json.dumps(text, ensure_ascii=False)

    def _accepts(self, field: Any, value: str) -> bool:
        """Whether the JSON text `value` fits the field's schema."""
        rules = Rules("field", MAX_TOOL_GRAMMAR)
        try:
            start = self._values_class(self._schema, rules).value(field)
        except (ValueError, RecursionError):  # a raw string can have a pattern that has no JSON spelling
            return False
        return start is not None and accepts(rules.grammar(start), value.strip())

    def _object(self, shape: Schema) -> str | None:
        """Return an expression for arguments of this shape in any order, or None if there can be none."""
        syntax = self._syntax
        required = set(shape.get("required", []))
        self.unenforced |= shape.keys() & _BEYOND_FIELDS
        keys = named_keys(shape)
        declared = []
        for key in keys:
            if value := self._value(field_of(shape, key)):
                self.keys[key] = None
                declared.append((f"{self._declared_key(key)} {value}", key in required))
            elif key in required:
                return None

        others = []
        if value := self._value(shape.get("additionalProperties", True)):
            others.append(f"{self._undeclared_key(keys)} {value}")
        between = gapped(separator(syntax, syntax.between))
        if_empty = self.rules.rule(f"{literal(syntax.if_empty)}?") if syntax.if_empty else '""'
        return self.rules.any_order(fields_of(shape, declared, others), between, if_empty, '""')

    def _declared_key(self, key: str) -> str:
        """Return an expression for the key and the text around it."""
        syntax = self._syntax
        if syntax.has_tokens:
            return between_tags(syntax.before_key, literal(syntax.spell_key(key)), syntax.after_key, self.rules)
        return gapped(syntax.before_key + key + separator(syntax, syntax.after_key))

    def _undeclared_key(self, declared: Iterable[str]) -> str:
        """Return an expression for any other key than these, and the text around it."""
        syntax = self._syntax
        names = _UNDECLARED_KEY + "".join(f" & ~{literal(key)}" for key in declared if key)
        if syntax.has_tokens:
            return between_tags(syntax.before_key, names, syntax.after_key, self.rules)
        after_key = gapped(separator(syntax, syntax.after_key))
        return self.rules.terminal(f"{literal(syntax.before_key)} ({names}) {after_key}")

    def _value(self, field: Any) -> str | None:
        """Return an expression for a field's label, its value and the text after it, or None if no value fits."""
        syntax = self._syntax
        if self._input_grammar and field:
            label = tagged(syntax.label("string"), self.rules)
            return f"{label} {input_value(self._input_grammar, syntax, self.rules)}"
        if not syntax.labels:
            return self._bare_value(field)
        by_label: dict[str, list[Schema]] = {}
        for shape in self._shapes.of(field):
            by_label.setdefault(syntax.label(shape["type"]), []).append(shape)
        options = []
        for label, shapes in by_label.items():
            if value := self._bare_value({"anyOf": shapes} if len(by_label) > 1 else field):
                options.append(f"{tagged(label, self.rules)} {value}")
        return f"({' | '.join(options)})" if options else None

    def _bare_value(self, field: Any) -> str | None:
        """Like `_value`, without the label."""
        syntax = self._syntax
        after = tagged(syntax.after_value, self.rules) if syntax.has_tokens else literal(syntax.after_value)
        shapes = self._shapes.of(field)
        strings = [shape for shape in shapes if syntax.raw_strings and shape["type"] == "string"]
        others = [shape for shape in shapes if not syntax.raw_strings or shape["type"] != "string"]
        options = []
        if others and (value := self._values.value({"anyOf": others} if strings else field)):
            options.append(f"{value} {after}")
        for spelling, constant in () if syntax.labels else PYTHON_CONSTANTS.items():
            meaning = json.loads(constant)
            kind = "null" if meaning is None else "boolean"
            if any(shape["type"] == kind and meaning in shape.get("enum", [meaning]) for shape in others):
                options.append(f"{literal(spelling)} {after}")
        texts = []
        for shape in strings:
            if any("format" in part for part in (shape, *shape.get("allOf", []))):
                self.unenforced.add("format")
            if limits := string_limits(shape, in_json=False):
                texts.append(f"({' & '.join(limits)})")
        if texts:
            has_pattern = any("pattern" in shape for shape in strings)
            options.append(raw_value(" | ".join(texts), syntax, self.rules, needs_walk=has_pattern))
        return f"({' | '.join(options)})" if options else None


def constrain(
    tools: Sequence[Tool], syntaxes: set[Syntax], sandbox: GrammarSandbox
) -> dict[tuple[str, Syntax], Arguments]:
    """Return each tool's arguments in each syntax, held as closely to the tool's schema as a grammar can."""
    fitter = _Fitter(sandbox)
    fitted = {}
    size = 0
    ordered_syntaxes = sorted(syntaxes, key=lambda syntax: syntax.name)
    for (number, tool), syntax in product(enumerate(tools), ordered_syntaxes):
        arguments = fitter.fit(f"{syntax.name}{number}", tool, syntax)
        fitted[tool.name, syntax] = arguments
        size += sum(map(len, arguments.rules.lines))
        if size > MAX_GRAMMAR:
            message = f"The tools' grammar is larger than {MAX_GRAMMAR >> 20} MiB: send fewer or smaller tools."
            raise RequestError(message, param="tools")
    return fitted


class _Fitter:
    """Finds the grammars of one request's tools, within a deadline."""

    def __init__(self, sandbox: GrammarSandbox) -> None:
        self._sandbox = sandbox
        self._deadline_s = sandbox.work_s() + _DEADLINE_S

    def fit(self, name: str, tool: Tool, syntax: Syntax) -> Arguments:
        """Use the strictest form of the schema that compiles. A strict tool's schema is never relaxed."""
        if tool.input_grammar:
            try:
                return self._checked(Arguments(name, _FREEFORM, syntax, input_grammar=tool.input_grammar))
            except (ValueError, RecursionError) as error:
                message = f"The grammar of the custom tool {tool.name} cannot be enforced: {_reason(error)}"
                raise RequestError(message, param="tools") from None
        for schema in relaxations(tool.parameters, lambda part: self._enforces(part, syntax)):
            # Compiling also shows that the schema is well formed, which `Arguments` relies on.
            reason = self._compile_problem(f"start: {ordered_json(schema)}")
            for is_ordered in () if reason else _orderings(syntax):
                try:
                    arguments = self._checked(Arguments(name, schema, syntax, is_ordered=is_ordered))
                except (ValueError, RecursionError) as error:
                    reason = _reason(error)
                    continue
                if not tool.strict or not arguments.unenforced:
                    return arguments
                reason = f"this model's call format cannot express {min(arguments.unenforced)}"
            if tool.strict:
                break
        raise RequestError(f"The schema of the strict tool {tool.name} cannot be enforced: {reason}", param="tools")

    def _enforces(self, part: Schema, syntax: Syntax) -> bool:
        """Whether a small schema compiles, and its own pattern is affordable."""
        if self._compile_problem(f"start: {ordered_json(part)}"):
            return False
        if part.get("type") != "string" or "pattern" not in part:
            return True
        for is_ordered in _orderings(syntax):
            with contextlib.suppress(ValueError, RecursionError):
                schema = _FREEFORM | {"properties": {"input": part}}
                self._checked(Arguments("part", schema, syntax, is_ordered=is_ordered))
                return True
        return False

    def _checked(self, arguments: Arguments) -> Arguments:
        """Return the arguments if a worker can follow their grammar, or raise ValueError with the reason."""
        if reason := self._compile_problem(arguments.rules.grammar(arguments.expression)):
            raise ValueError(reason)
        for walked in arguments.rules.to_walk:
            self._check_time()
            if reason := self._sandbox.problem(walked):
                raise ValueError(f"in a pattern, {reason}")
        return arguments

    def _compile_problem(self, grammar: str) -> str:
        self._check_time()
        return self._sandbox.compile_problem(grammar)

    def _check_time(self) -> None:
        if self._sandbox.work_s() > self._deadline_s:
            raise RequestError("The tools' schemas take too long to compile.", param="tools")


def _orderings(syntax: Syntax) -> tuple[bool, ...]:
    """Return the values of `is_ordered` to try. llguidance's own rules know no quotes but JSON's."""
    return (False,) if syntax.quote else (False, True)


def _closed(shape: Schema) -> Schema:
    """Forbid undeclared arguments, if the shape declares some and is silent on others."""
    if not shape.get("properties") and not shape.get("required"):
        return shape
    if shape.keys() & {"additionalProperties", "patternProperties", "minProperties", "enum"}:
        return shape
    properties = {key: field_of(shape, key) for key in named_keys(shape)}
    return shape | {"properties": properties, "additionalProperties": False}


def _reason(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
