"""Declares tools in the TypeScript that Kimi K2.5 was trained on."""

import json
from typing import Any

Schema = dict[str, Any]

_BOUNDS = ("maximum", "minimum")
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": ("maxItems", "minItems"),
}
_PLAIN_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_ROOT = "parameters"  # what a schema that refers to itself is called


def declare(functions: list[Schema]) -> str | None:
    """None if a schema has no TypeScript form, in which case the template shows JSON."""
    try:
        return "# Tools\n\n## functions\nnamespace functions {\n" + "".join(map(_function, functions)) + "}\n"
    except (AttributeError, LookupError, TypeError):
        return None


def _function(function: Schema) -> str:
    schema = function.get("parameters") or {}
    text, arguments = "", _object(schema, "")
    if '"$ref": "#"' in json.dumps(schema):
        text = f"interface {_ROOT} {_object(schema | {'additionalProperties': None}, '')}\n"
        arguments = _ROOT
    for name, definition in schema.get("$defs", {}).items():
        text += f"{_comment(definition.get('description'), '')}interface {name} {_type(definition, '')}\n"
    return f"{text}{_comment(function.get('description'), '')}type {function['name']} = (_: {arguments}) => any;\n"


def _type(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or schema == {}:
        return "null" if schema is False else "any"
    if (reference := schema.get("$ref")) is not None:
        if reference != "#" and not reference.startswith("#/$defs/"):
            raise KeyError(reference)
        return _ROOT if reference == "#" else str(reference.rpartition("/")[2])
    if "anyOf" in schema:
        return " | ".join(_type(option, indent) for option in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
    kind = schema["type"]
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        item, deeper = schema.get("items") or {}, indent + "  "
        notes = _notes(item, deeper)
        return f"Array<\n{notes}{deeper}{_type(item, deeper)}\n{indent}>" if notes else f"Array<{_type(item, indent)}>"
    return " | ".join(_PLAIN_TYPES.get(one) or str(one) for one in (kind if isinstance(kind, list) else [kind]))


def _object(schema: Schema, indent: str) -> str:
    properties, required, deeper = schema.get("properties", {}), schema.get("required", []), indent + "  "
    lines = []
    for optional, name in sorted((name not in required, name) for name in properties):
        field = properties[name]
        notes = _notes(field, deeper)
        if isinstance(field, dict) and (default := field.get("default")) is not None:
            shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += _comment(f"Default: {shown}", deeper)
        lines.append(f"{notes}{deeper}{name}{'?' * optional}: {_type(field, deeper)}")
    if (others := schema.get("additionalProperties")) is not None:
        lines.append(f"{deeper}[k: string]: {'never' if others is False else _type(others, deeper)}")
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The comments above a type: its description, then its constraints."""
    if isinstance(schema, bool):
        return ""
    plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    limits = [
        f"{key}: {schema[key]}" for key in (_CONSTRAINTS.get(schema["type"], ()) if plain else ()) if key in schema
    ]
    return _comment(schema.get("description"), indent) + _comment(", ".join(limits), indent)


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
