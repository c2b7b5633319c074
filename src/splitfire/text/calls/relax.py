"""Makes ever looser forms of a tool's schema, for when a grammar cannot enforce all of it."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from splitfire.text.grammars.inert import without_inert
from splitfire.text.grammars.subschemas import CHILDREN, MAPS, Schema, resolve, rewrite, subschemas, with_root

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "x-guidance"}
_SKELETON = {"type", "properties", "required", "items", "enum", "const", "anyOf"}


def relaxations(schema: Schema, enforces: Callable[[Schema], bool]) -> Iterator[Schema]:
    """Yield forms of the schema, from the strictest to the loosest. The first allows nothing that the schema forbids.

    `enforces` says whether a grammar can enforce a small schema.
    """
    exact = rewrite(without_inert(_without_anchors(schema) | {"type": "object"}), _without_annotations)
    if {"required": []} | exact == {"type": "object", "properties": {}, "required": []}:
        exact["additionalProperties"] = False  # a tool without arguments
    yield _closed(exact)

    loose = rewrite(exact, lambda node: _loosen(node, exact, enforces))
    yield _closed(loose)

    # Only a contradiction or sheer size can fail now, so relax just the arguments that fail by themselves.
    properties = loose.get("properties")
    if isinstance(properties, dict):
        fields = {name: _enforceable_field(field, loose, enforces) for name, field in properties.items()}
        kept = {key: loose[key] for key in ("type", "required", "$defs", "definitions") if key in loose}
        yield _closed(kept | {"properties": fields})

    yield {"type": "object"}


def _without_anchors(schema: Schema) -> Schema:
    """Turn each reference to an `$anchor` into a path, which is the only kind that every call format can follow."""
    paths = dict(_anchors(schema, "#"))

    def by_path(node: Schema) -> Schema:
        reference = node.get("$ref")
        return node | {"$ref": paths.get(reference, reference)} if isinstance(reference, str) else node

    rewritten: Schema = rewrite(schema, by_path)
    return rewritten


def _anchors(part: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the reference to each anchor within the part of a schema that has this path, and the anchor's own path."""
    if isinstance(part, list):
        for index, item in enumerate(part):
            yield from _anchors(item, f"{path}/{index}")
    if not isinstance(part, dict):
        return
    if "$anchor" in part:
        yield f"#{part['$anchor']}", path
    for key, value in part.items():
        if key in MAPS and isinstance(value, dict):
            for name, child in value.items():
                step = quote(name.replace("~", "~0").replace("/", "~1"), errors="surrogatepass")
                yield from _anchors(child, f"{path}/{key}/{step}")
        elif key in CHILDREN:
            yield from _anchors(value, f"{path}/{key}")


def _without_annotations(node: Schema) -> Schema:
    return {key: value for key, value in node.items() if key not in _ANNOTATIONS}


def _loosen(node: Schema, root: Schema, enforces: Callable[[Schema], bool]) -> Schema:
    """Drop the node's keywords that a grammar cannot enforce, and turn `oneOf` into `anyOf`."""
    fields = node.get("properties")
    if isinstance(fields, dict):
        # A field that is not a schema, or that is both forbidden and required, may have any value.
        required = node["required"] if isinstance(node.get("required"), list) else []
        mended = {}
        for name, field in fields.items():
            is_sound = isinstance(field, dict) or (field is False and name not in required)
            mended[name] = field if is_sound else {}
        node = node | {"properties": mended}
    kept = {key: value for key, value in node.items() if _is_enforceable(key, value, root, enforces)}
    together = {key: kept[key] for key in ("pattern", "minLength", "maxLength") if key in kept}
    if "pattern" in kept and not enforces(together | {"type": "string"}):
        del kept["pattern"]
    if "oneOf" in kept:
        kept.setdefault("anyOf", kept.pop("oneOf"))
    if "patternProperties" in node and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # or the keys that match the patterns would be forbidden
    return kept


def _enforceable_field(field: Any, root: Schema, enforces: Callable[[Schema], bool]) -> Any:
    """Return the field's schema if it can be enforced, or else its skeleton, or else a schema for any value."""
    for candidate in (field, _skeleton(field)):
        if enforces(with_root(candidate, root)):
            return candidate
    return {}


def _is_enforceable(key: str, value: Any, root: Schema, enforces: Callable[[Schema], bool]) -> bool:
    """Whether a grammar can enforce one keyword with this value."""
    if key == "$ref":
        return resolve(value, root) is not None
    if key in MAPS:
        if not isinstance(value, dict) or not all(isinstance(child, dict | bool) for child in value.values()):
            return False
        return key != "patternProperties" or enforces({key: dict.fromkeys(value, True)})
    if key in CHILDREN:  # the children have been loosened already, so try the keyword with empty children
        if isinstance(value, dict):
            value = {}
        elif isinstance(value, list) and value:
            value = [{}]
    return enforces({key: value})


def _skeleton(schema: Any) -> Any:
    """Keep only the keywords that give the schema its structure."""
    return rewrite(schema, lambda node: {key: node[key] for key in node if key in _SKELETON})


def _closed(schema: Schema) -> Schema:
    """Forbid undeclared keys wherever the schema is silent on them.

    A schema that builds objects from several parts is left alone.
    """
    for keys in map(dict.keys, subschemas(schema)):
        adds_to_other_parts = keys & {"anyOf", "$ref"} and keys & {"properties", "required"}
        if keys & {"allOf", "oneOf"} or adds_to_other_parts:
            return schema

    def close(node: Schema) -> Schema:
        declared = node.get("properties")
        required = node.get("required", [])
        if node.keys() & {"patternProperties", "minProperties"} or not declared or not isinstance(declared, dict):
            return node
        all_declared = isinstance(required, list) and set(map(str, required)) <= declared.keys()
        return {"additionalProperties": False} | node if all_declared else node

    closed: Schema = rewrite(schema, close)
    return closed
