"""Reads a JSON body into a typed value, naming the field at fault if it does not fit."""

import json
import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from splitfire.errors import RequestError
from splitfire.text.conversation import mend_surrogates

T = TypeVar("T")

MAX_DEPTH = 128
MAX_CONTAINERS = 1 << 19  # once decoded, each takes some 30 times the memory that it takes in a body

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # signed: what each bracket adds to the depth
_BLOCK_BYTES = 1 << 16
_FILLING = bytes(set(range(256)) - set(b'"[{]}'))


def decode(body: bytes, what: str = "The body") -> dict[str, Any]:
    _check_structure(body, what)
    try:
        try:
            value = msgspec.json.decode(body)
        except ValueError:
            # The standard parser also takes a byte-order mark, NaN (so that its field can be named) and half an emoji.
            value = json.loads(body.decode("utf-8-sig", "surrogatepass"))
            value = json.loads(mend_surrogates(json.dumps(value, ensure_ascii=False)))
    except ValueError as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else "a number has too many digits"
        raise RequestError(f"{what} is not valid JSON: {getattr(error, 'msg', cause)}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} should be a JSON object.")
    return value


def _check_structure(body: bytes, what: str) -> None:
    """From the brackets outside its strings, so before anything is built."""
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _FILLING)
    quoted = opened = depth = 0
    for first in range(0, len(marks), _BLOCK_BYTES):
        runs = marks[first : first + _BLOCK_BYTES].replace(b'""', b"").split(b'"')
        steps = b"".join(runs[quoted::2])
        depths = list(accumulate(array("b", steps), initial=depth))
        quoted, opened, depth = (quoted + len(runs) - 1) % 2, opened + steps.count(1), depths[-1]
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"{what} is nested more than {MAX_DEPTH} levels deep.")
        if opened > MAX_CONTAINERS:
            raise RequestError(f"{what} should have at most {MAX_CONTAINERS} arrays and objects.")


def convert(values: dict[str, Any], shape: type[T]) -> T:
    """Unknown fields are ignored, and a null is the same as leaving a field out."""
    try:
        return msgspec.convert({key: value for key, value in values.items() if value is not None}, shape, str_keys=True)
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        missing = re.search(r"missing required field `(\w+)`", problem)
        param = ".".join(filter(None, [path.rpartition("$")[2].strip("`."), missing and missing[1]]))
        field = re.sub(r"\[\d+\]", "[]", param)  # see RequestError on numbers
        message = f"{field} is required." if missing else f"Invalid {field}: {problem[:200].replace('`', '')}."
        raise RequestError(message, param=param or None) from None
