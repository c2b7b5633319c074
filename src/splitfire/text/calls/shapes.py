"""Flattens a schema into plain alternatives, for the syntaxes that write arguments as something other than JSON."""

from typing import Any

from splitfire.text.calls.relax import resolve
from splitfire.text.schema import Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_SHAPES = 64  # leaving some out allows less, never more


class Shapes:
    """A shape is a schema with one type and no reference. Keywords that two parts disagree on go in its `allOf`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, tuple[Schema, list[Schema]]] = {}

    def of(self, schema: Any) -> list[Schema]:
        if not isinstance(schema, dict):
            return [{"type": kind} for kind in _TYPES] if schema else []
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, []  # what a schema that contains itself finds
            self._known[id(schema)] = schema, self._flatten(schema)
        return self._known[id(schema)][1]

    def _flatten(self, schema: Schema) -> list[Schema]:
        own, types = {key: schema[key] for key in schema if key not in _COMBINATORS}, schema.get("type", _TYPES)
        if "const" in own:
            own["enum"] = [own.pop("const")]
        shapes = [own | {"type": kind} for kind in ([types] if isinstance(types, str) else types)]
        groups = [[part] for part in schema.get("allOf", [])] + [schema[k] for k in ("anyOf", "oneOf") if k in schema]
        for group in groups + ([[resolve(schema["$ref"], self._root)]] if "$ref" in schema else []):
            options = [shape for part in group for shape in self.of(part)][:_MOST_SHAPES]
            shapes = [both for a in shapes for b in options if (both := _merge(a, b))][:_MOST_SHAPES]
        return [shape for shape in map(_with_own_values, shapes) if shape.get("enum", True)]


def _merge(a: Schema, b: Schema) -> Schema | None:
    types = {a["type"], b["type"]}
    if len(types) > 1 and types != {"number", "integer"}:
        return None
    both = b | a | {"type": min(types)}
    if "enum" in a and "enum" in b:
        both["enum"] = [value for value in a["enum"] if value in b["enum"]]
    if both["type"] == "object":
        both["required"] = list(dict.fromkeys([*a.get("required", []), *b.get("required", [])]))
        names = {**a.get("properties", {}), **b.get("properties", {})}
        both["properties"] = {name: _all_of(field_of(a, name), field_of(b, name)) for name in names}
        if "additionalProperties" in both:
            both["additionalProperties"] = _all_of(*(one.get("additionalProperties", True) for one in (a, b)))
    settled = ("type", "enum", "required", "properties", "additionalProperties")
    if clashes := [{key: b[key]} for key in b if key not in settled and key in a and a[key] != b[key]]:
        both["allOf"] = [*both.get("allOf", []), *clashes]
    return both


def field_of(shape: Schema, name: str) -> Any:
    return shape.get("properties", {}).get(name, shape.get("additionalProperties", True))


def _all_of(a: Any, b: Any) -> Any:
    return False if a is False or b is False else b if a is True else a if b is True else {"allOf": [a, b]}


def _with_own_values(shape: Schema) -> Schema:
    """Keep the listed values that have the shape's type."""
    if "enum" not in shape:
        return shape
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    wanted = "number" if shape["type"] == "integer" else shape["type"]
    return shape | {"enum": [value for value in shape["enum"] if kinds.get(type(value), "number") == wanted]}
