"""Turns a JSON schema into a grammar, or says why it cannot be enforced."""

import json
from typing import Any

from llguidance import LLMatcher

from splitfire.errors import RequestError
from splitfire.text.trial import GrammarTrials

MAX_SCHEMA_BYTES = 1 << 18
MAX_SCHEMA_DEPTH = 64

# Enough blanks to indent, but too few for a model to get lost in. These replace any options that the schema brings.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}


def json_grammar(schema: dict[str, Any], param: str, trials: GrammarTrials) -> str:
    if _depth(schema) > MAX_SCHEMA_DEPTH:
        raise RequestError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param)
    try:
        source = json.dumps(schema | {"x-guidance": _OPTIONS}, allow_nan=False)
        if len(source) > MAX_SCHEMA_BYTES:
            raise RequestError(f"The schema is larger than {MAX_SCHEMA_BYTES >> 10} KiB.", param=param)
        grammar = LLMatcher.grammar_from_json_schema(source)
        problem = trials.problem(grammar)
    except (TypeError, ValueError) as error:
        problem = str(error)
    if problem:
        raise RequestError(f"The schema cannot be enforced: {' '.join(problem.split())[:300]}", param=param)
    return grammar


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while depth <= MAX_SCHEMA_DEPTH and (level := [item for item in level if isinstance(item, dict | list)]):
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
