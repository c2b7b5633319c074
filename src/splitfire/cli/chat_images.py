"""Reads the images that the user of `splitfire chat` names, by paths that are typed, pasted or dragged in."""

import base64
import contextlib
import os.path
import re
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from splitfire.errors import SplitfireError

Part = dict[str, Any]  # of a Chat message's content

_LONGEST_PATH = 4096
_NAMES_AN_IMAGE = re.compile(r"""(\S+|['"].+)\.(png|jpe?g|webp|gif|hei[cf])['"]?( |$)""", re.IGNORECASE)


def read_image(typed: str) -> Part:
    """Check an image file as the server will, and return it as a part of a message."""
    # Pillow is imported late, so that the other commands start without it.
    from splitfire.vision.containers import first_frame
    from splitfire.vision.files import MAX_BYTES, inspect

    if typed.lower().startswith(("http://", "https://")):
        raise SplitfireError(f"{typed} is a URL: download the image, and give the path of its file")
    path = _path_of(typed)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise SplitfireError(f"cannot read the image at {path} ({reason}): give the path of an image file") from None
    try:
        inspect(data)
    except ValueError as error:
        raise SplitfireError(f"the image at {path} {error}") from None
    url = f"data:image/{first_frame(data).file_format.lower()};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def read_image_command(text: str) -> tuple[list[Part], str]:
    """Read what follows /image: one or more paths, and perhaps a message. Return the images and the message."""
    if not text:
        raise SplitfireError("/image needs a file: type its path after the command, or drag it in")
    images: list[Part] = []
    while text:
        typed = _leading_file(text)
        if not typed and images and not _NAMES_AN_IMAGE.match(text):
            break
        images.append(read_image(typed or text))  # for a file that is not there, this says why
        text = text.removeprefix(typed or text).lstrip()
    return images, text


def _leading_file(text: str) -> str:
    """Return the most words at the start of a text that name a file. A path may have spaces and no quotes."""
    ends = [space.start() for space in re.finditer(r" |$", text[:_LONGEST_PATH])]
    candidates = (text[:end] for end in reversed(ends))
    # Unlike `Path.is_file`, this raises nothing for a name that is too long.
    return next((typed for typed in candidates if os.path.isfile(_path_of(typed))), "")  # noqa: PTH113


def _path_of(typed: str) -> Path:
    """Undo what a terminal does to a dragged file: it adds quotes or backslashes, or writes a file: URL."""
    if os.path.exists(typed):  # noqa: PTH110
        return Path(typed)
    with contextlib.suppress(ValueError):  # the quotes do not pair up, or there is more than one word
        (typed,) = shlex.split(typed)
    if scheme := re.match(r"file:(//[^/]*)?", typed):
        typed = unquote(typed[scheme.end() :], errors="surrogateescape")
    with contextlib.suppress(RuntimeError, ValueError):  # there is no such user
        return Path(typed).expanduser()
    return Path(typed)
