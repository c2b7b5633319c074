"""How a conversation holds its images.

A message's content stays a string, with a tag where each image stands. Whatever moves, joins or drops messages thus
does the same to their images. A tag consists of letters and digits, which no filter or escape in a template changes.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from splitfire.errors import RequestError

_SECRET = "Q" + secrets.token_hex(12)  # No client can write a tag.
_KEY_BYTES = 16
IMAGE_TAG = re.compile(f"({_SECRET}[0-9a-f]{{{2 * _KEY_BYTES}}})")


@dataclass(slots=True)
class ImagePart:
    """An image as the client gave it. Nothing has looked inside it yet."""

    origin: str  # its place in the request, such as "messages[3].content[1]"
    key: bytes  # a hash of what the client gave, or of the file once that has been fetched
    tag: str
    read: Callable[[], bytes] | None  # returns the file, or raises ValueError; None until `url` has been fetched
    url: str | None = None


def image_tag(key: bytes) -> str:
    """Return the tag for an image. It is the same in every turn, so an unchanged message has an unchanged hash."""
    return _SECRET + key[:_KEY_BYTES].hex()


def image_error(origin: str, reason: object) -> RequestError:
    return RequestError(f"The image at {origin} {reason}.", param=origin, code="invalid_image")
