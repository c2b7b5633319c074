"""Reads a JSON body into a typed value, naming the field at fault if it does not fit."""

import json
import re
from typing import Any, TypeVar

import msgspec

from splitfire.errors import RequestError
from splitfire.text.conversation import mend_surrogates

T = TypeVar("T")


def decode(body: bytes) -> dict[str, Any]:
    try:
        try:
            value = msgspec.json.decode(body)
        except ValueError:
            # The standard parser also takes a byte-order mark, NaN (so that its field can be named) and half an emoji.
            value = json.loads(mend_surrogates(json.dumps(json.loads(body), ensure_ascii=False)))
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {getattr(error, 'msg', 'it is not UTF-8 text')}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body should be a JSON object.")
    return value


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
