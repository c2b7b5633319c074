"""Reads the images that only a caller in Python can give: a Pillow image, a file's bytes, or a path."""

import hashlib
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import ExifTags, ImageOps
from PIL.Image import Image as Picture

from splitfire.vision.files import MAX_BYTES

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")


def source_of(given: "Picture | bytes | bytearray | os.PathLike[str]") -> tuple[bytes, Callable[[], bytes]]:
    """Return a hash of an image, and a function that returns its file. Raises ValueError, with the reason."""
    try:
        if isinstance(given, Picture):
            return _hash_picture(given), partial(_as_file, given)
        if isinstance(given, os.PathLike):
            with Path(given).open("rb") as file:
                given = file.read(MAX_BYTES + 1)  # That is enough to find out that the file is too large.
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot be read: {error}") from None
    return file_source(bytes(given))


def file_source(data: bytes) -> tuple[bytes, Callable[[], bytes]]:
    """Like `source_of`, for the bytes of a file."""
    hashed = hashlib.sha256(b"file")
    hashed.update(data)
    return hashed.digest(), lambda: data


def _hash_picture(picture: Picture) -> bytes:
    """Hash all that `_as_file` reads. That is far quicker than writing the file again in every turn."""
    pixels = picture.tobytes()
    orientation = picture.getexif().get(ExifTags.Base.Orientation)
    colours = [picture.getpalette(None), picture.info.get("transparency"), picture.info.get("icc_profile")]
    hashed = hashlib.sha256(repr([picture.mode, picture.size, orientation, colours]).encode())
    hashed.update(pixels)
    return hashed.digest()


def _as_file(picture: Picture) -> bytes:
    """Write a PNG file, or a JPEG file for a photograph that would be too large without loss."""
    file = io.BytesIO()
    try:
        picture = ImageOps.exif_transpose(picture)
        if picture.mode not in _PNG_MODES:
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
            picture.info.clear()  # A colour profile would describe the mode that the picture had before.
        picture.save(file, "PNG", compress_level=1)
        if file.tell() > MAX_BYTES and picture.mode == "RGB":
            file = io.BytesIO()
            picture.save(file, "JPEG", quality=95)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot be written as a file: {error}") from None
    return file.getvalue()
