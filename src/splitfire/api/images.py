"""Takes the images out of a request's body, in the spelling of any API, before the body is translated.

This is done only for a model that reads images. An image that is left in a body becomes a note, in `parts.py`.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from PIL.Image import Image as Picture

from splitfire.api import pictures, unsupported
from splitfire.api.exchange import Json
from splitfire.api.job import Job
from splitfire.api.parts import TAKEN_IMAGE
from splitfire.fair_pool import stop_if_cancelled
from splitfire.text.conversation import Conversation
from splitfire.text.image_parts import ImagePart, image_error, image_tag
from splitfire.vision.files import data_of_base64, data_of_url

MAX_IMAGES = 512

_IMAGE_TYPES = frozenset(
    ("image", "image_url", "image_pil", "image_file", "image_embeds", "input_image", "computer_screenshot")
)
_TEXT_TYPES = ("text", "input_text", "output_text", "tool_use", "thinking", "function_call", "reasoning")
_FILE_TYPES = frozenset(("file", "input_file"))
_IMAGE_FILES = tuple(f"data:image/{name}" for name in ("png", "jpeg", "jpg", "webp", "gif"))
_HOLDERS = ("content", "output", "source")  # the fields of a message or a part that may lead to more parts
_URL_FIELDS = ("image_url", "image_pil", "image", "url", "path", "file_data")
_BASE64_FIELDS = ("data", "base64")

_Tagger = Callable[[Json, str, list[ImagePart]], Json | None]


def take_images(body: Json) -> tuple[Json, tuple[ImagePart, ...]]:
    """Return the body with a tag in place of each image, and those images. The body that was given is not changed."""
    images: list[ImagePart] = []
    for field, tag in (("system", _tag_part), ("messages", _tag_inside), ("input", _tag_inside)):
        given = body.get(field)
        if isinstance(given, list | tuple) and (tagged := _tag_each(given, field, images, tag)):
            body = body | {field: tagged}
    if images:
        unsupported.refuse(body, unsupported.IMAGE_FIELDS)
    return body, tuple(images)


def with_images(job: Job, images: tuple[ImagePart, ...]) -> Job:
    """Give a job the images that were taken out of its body."""
    if not images:
        return job
    assert isinstance(job.prompts[0], Conversation)
    return replace(job, prompts=[replace(job.prompts[0], images=images)])


def _tag_each(
    items: list[Any] | tuple[Any, ...], origin: str, images: list[ImagePart], tag: _Tagger
) -> list[Any] | None:
    """Return a list of messages or parts with its images tagged, or None if it has none."""
    stop_if_cancelled()
    tagged = None
    for index, item in enumerate(items):
        if _is_only_text(item):
            continue
        if changed := tag(item, f"{origin}[{index}]", images):
            tagged = tagged or list(items)
            tagged[index] = changed
    return tagged


def _is_only_text(item: Any, levels: int = 2) -> bool:
    """Whether a message or a part has one of the usual forms that hold no image. This spares them a search."""
    if not isinstance(item, dict) or item.get("type") in _TEXT_TYPES:
        return True
    content = item.get("content") or item.get("output")
    if type(content) is list and levels:
        return all(_is_only_text(part, levels - 1) for part in content)
    return type(content) is str


def _tag_part(part: Json, origin: str, images: list[ImagePart]) -> Json | None:
    """Return the tag's part for a part that is an image, and otherwise do as `_tag_inside` does."""
    kind = part.get("type")
    if isinstance(kind, str) and (kind in _IMAGE_TYPES or (kind in _FILE_TYPES and _is_image_file(part))):
        if len(images) == MAX_IMAGES:
            raise image_error(origin, f"is one too many: a request may have {MAX_IMAGES}, so leave out older images")
        images.append(_read_part(part, origin))
        return {"type": TAKEN_IMAGE, "text": images[-1].tag}
    return _tag_inside(part, origin, images)


def _tag_inside(item: Json, origin: str, images: list[ImagePart]) -> Json | None:
    """Return a message or a part with the images inside it tagged, or None if it has none."""
    for field in _HOLDERS:
        inner = item.get(field)
        if isinstance(inner, list | tuple):
            if parts := _tag_each(inner, f"{origin}.{field}", images, _tag_part):
                return item | {field: parts}
        elif isinstance(inner, dict) and (part := _tag_part(inner, f"{origin}.{field}", images)):
            # The model is never offered OpenAI's computer tool, so it sees no call that the screenshot could answer.
            if item.get("type") == "computer_call_output":
                return {"role": "user", "content": [part]}
            return item | {field: part}
    return None


def _is_image_file(part: Json) -> bool:
    data = _fields(part).get("file_data")
    return isinstance(data, str) and data.startswith(_IMAGE_FILES)


def _fields(part: Json) -> Json:
    """Return the object that says where a part's image is. Some APIs nest it, and others give its fields flat."""
    nested = (part.get(field) for field in ("image_url", "source", "file"))
    return next((fields for fields in nested if isinstance(fields, dict)), part)


def _read_part(part: Json, origin: str) -> ImagePart:
    fields = _fields(part)
    for field in (*_URL_FIELDS, *_BASE64_FIELDS):
        given = fields.get(field)
        if isinstance(given, str) and given:
            return _from_text(given, origin, is_base64=field in _BASE64_FIELDS)
        # JSON has none of these types, so only a caller in Python can name a local file.
        if isinstance(given, Picture | bytes | bytearray | os.PathLike):
            try:
                key, read = pictures.source_of(given)
            except ValueError as error:
                raise image_error(origin, error) from None
            return ImagePart(origin, key, image_tag(key), read)
    if part["type"] == "image_embeds":
        raise image_error(origin, "is given as embeddings, which are not supported: send its file")
    if fields.get("file_id") or part["type"] == "image_file":
        raise image_error(origin, "is given as a file's id, but nothing is stored here: send the file's data")
    raise image_error(origin, "has neither a URL nor data")


def _from_text(text: str, origin: str, *, is_base64: bool) -> ImagePart:
    hashed = hashlib.sha256(b"base64" if is_base64 else b"url")
    hashed.update(text.encode(errors="replace"))
    key = hashed.digest()
    scheme = text[:16].lstrip().partition(":")[0].lower()
    if scheme == "data":
        return ImagePart(origin, key, image_tag(key), partial(data_of_url, text))
    if is_base64:
        return ImagePart(origin, key, image_tag(key), partial(data_of_base64, text))
    if scheme not in ("http", "https"):
        cure = "send a URL that begins with data:image/png;base64, or in Python a pathlib.Path"
        raise image_error(origin, f"is neither a data URL nor a web address, and cannot be a file's name: {cure}")
    return ImagePart(origin, key, image_tag(key), read=None, url=text)
