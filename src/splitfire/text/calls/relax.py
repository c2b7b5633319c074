"""A tool's schema, and ever looser forms of it for when a grammar cannot enforce the whole."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from splitfire.text.schema import Schema

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "x-guidance"}
_SKELETON = {"type", "properties", "required", "items", "enum", "const", "anyOf"}


def relaxations(schema: Schema, enforces: Callable[[Schema], bool]) -> Iterator[Schema]:
    """The first allows nothing that the schema forbids. `enforces` tries out a small schema."""
    exact = _rewrite(schema | {"type": "object"}, lambda node: {k: v for k, v in node.items() if k not in _ANNOTATIONS})
    if {"required": []} | exact == {"type": "object", "properties": {}, "required": []}:
        exact["additionalProperties"] = False  # a tool without arguments
    yield _closed(exact)

    def loosen(node: Schema) -> Schema:
        if isinstance(fields := node.get("properties"), dict):  # one that is no schema, or a required `false`
            needed = node["required"] if isinstance(node.get("required"), list) else []
            sound = {k: v for k, v in fields.items() if isinstance(v, dict) or (v is False and k not in needed)}
            node = node | {"properties": {name: sound.get(name, {}) for name in fields}}
        kept = {key: value for key, value in node.items() if _is_enforceable(key, value, exact, enforces)}
        if "oneOf" in kept:
            kept.setdefault("anyOf", kept.pop("oneOf"))
        if "patternProperties" in node and "patternProperties" not in kept:  # or their keys would be forbidden
            kept.pop("additionalProperties", None)
        return kept

    loose = _rewrite(exact, loosen)
    yield _closed(loose)
    # What is left to fail is a contradiction or sheer size, so confine the loss to the arguments that have one.
    if isinstance(properties := loose.get("properties"), dict):
        fields: Schema = {
            name: next((one for one in (field, _skeleton(field)) if enforces(with_root(one, loose))), {})
            for name, field in properties.items()
        }
        kept = {key: loose[key] for key in ("type", "required", "$defs", "definitions") if key in loose}
        yield _closed(kept | {"properties": fields})
    yield {"type": "object"}


def resolve(reference: Any, root: Schema) -> Any:
    """What a reference within the schema points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict | bool) else None


def with_root(part: Any, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, in which its references still hold."""
    if not isinstance(part, dict):
        return {}
    if not any("$ref" in node for node in _nodes(part)):
        return part
    return {**_rewrite(part, _point_to_root), "$defs": {"root": _rewrite(root, _point_to_root)}}


def _point_to_root(node: Schema) -> Schema:
    return node | {"$ref": "#/$defs/root" + str(node["$ref"])[1:]} if "$ref" in node else node


def _is_enforceable(key: str, value: Any, root: Schema, enforces: Callable[[Schema], bool]) -> bool:
    if key == "$ref":
        return resolve(value, root) is not None
    if key in _MAPS:
        if not isinstance(value, dict) or not all(isinstance(child, dict | bool) for child in value.values()):
            return False
        return key != "patternProperties" or enforces({key: dict.fromkeys(value, True)})
    if key in _CHILDREN:  # the children have been seen to, so only the shape is in question
        shape = {} if isinstance(value, dict) else [{}] if value and isinstance(value, list) else value
        return enforces({key: shape})
    return enforces({key: value})


def _skeleton(schema: Any) -> Any:
    return _rewrite(schema, lambda node: {key: node[key] for key in node if key in _SKELETON})


def _closed(schema: Schema) -> Schema:
    """Forbid undeclared keys wherever the schema is silent on them, unless it builds objects from several parts."""
    for keys in map(dict.keys, _nodes(schema)):
        if keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & {"properties", "required"}):
            return schema

    def close(node: Schema) -> Schema:
        declared, required = node.get("properties"), node.get("required", [])
        if node.keys() & {"patternProperties", "minProperties"} or not declared or not isinstance(declared, dict):
            return node
        all_declared = isinstance(required, list) and set(map(str, required)) <= declared.keys()
        return {"additionalProperties": False} | node if all_declared else node

    closed: Schema = _rewrite(schema, close)
    return closed


def _nodes(schema: Schema) -> list[Schema]:
    nodes: list[Schema] = []

    def note(node: Schema) -> Schema:
        nodes.append(node)
        return node

    _rewrite(schema, note)
    return nodes


def _rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to every subschema, the innermost first."""
    if isinstance(schema, list):
        return [_rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            node[key] = {name: _rewrite(child, change) for name, child in value.items()}
        elif key in _CHILDREN:
            node[key] = _rewrite(value, change)
    return change(node)
