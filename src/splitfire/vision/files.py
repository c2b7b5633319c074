"""Measures and decodes image files, as people's devices save them.

Each ValueError has a reason that completes the sentence "the image at ...".
"""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from splitfire.vision.containers import Frame, damaged, exif_orientation, first_frame
from splitfire.vision.data_urls import data_of_base64, data_of_url

__all__ = ["MAX_BYTES", "TOO_MANY_BYTES", "ImageFile", "data_of_base64", "data_of_url", "decode", "inspect"]

MAX_BYTES = 20 << 20  # in base64, such a file still fits in a request's body
MAX_PIXELS = 1 << 26  # enough for the photographs of a 64-megapixel camera
MAX_SIDE = 65_000  # libjpeg decodes little more
TOO_MANY_BYTES = f"is larger than the limit of {MAX_BYTES >> 20} MiB: scale it down, or save it as a JPEG"
_TOO_MANY_PIXELS = f"is past the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side: scale it down, or crop it"

# `Image.open` is not used, so that no other plugin of Pillow's can ever be given a client's bytes.
_PLUGINS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,
    "WebP": WebPImageFile,
    "GIF": GifImageFile,
}
# What makes a picture upright, for each EXIF orientation. From 5 on, they exchange its width and height.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageFile:
    """A file that has passed every check that needs no decoding. The width and height are the upright picture's."""

    data: bytes = field(repr=False)
    digest: bytes  # the SHA-256 of `data`
    width: int
    height: int


def inspect(data: bytes) -> ImageFile:
    """Check, measure and hash a file, without decoding its pixels."""
    _, picture, orientation = _open(data)
    width, height = reversed(picture.size) if 5 <= orientation <= 8 else picture.size
    return ImageFile(data, hashlib.sha256(data).digest(), width, height)


def decode(data: bytes) -> Image.Image:
    """Return the first frame as an upright RGB picture, of the size that `inspect` gives. Transparency shows white."""
    frame, picture, orientation = _open(data)
    with _as_damage(frame):
        picture.load()
        picture = _to_rgb(picture, frame)
    picture.info.clear()  # so that nobody turns the picture a second time
    return picture.transpose(_TURNS[orientation]) if orientation in _TURNS else picture


def _open(data: bytes) -> tuple[Frame, Image.Image, int]:
    """Return a file's first frame, its picture, which is not yet decoded, and its EXIF orientation."""
    if len(data) > MAX_BYTES:
        raise ValueError(TOO_MANY_BYTES)
    frame = first_frame(data)
    with _as_damage(frame):
        picture = _PLUGINS[frame.file_format](io.BytesIO(frame.data))
    width, height = picture.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(_TOO_MANY_PIXELS)
    return frame, picture, exif_orientation(picture.info.get("exif", frame.exif))  # libwebp finds a WebP's block


@contextlib.contextmanager
def _as_damage(frame: Frame) -> Iterator[None]:
    """Turn the errors that Pillow raises for a bad file into a reason."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(_TOO_MANY_PIXELS) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = str(error).partition(" (")[0]  # A count of bytes may follow, which `RequestError` says to leave out.
        raise damaged(frame.file_format, cause) from None


def _to_rgb(picture: Image.Image, frame: Frame) -> Image.Image:
    if picture.mode == "I;16":  # Pillow scales 16-bit colour down to 8 bits, but would clip 16-bit grey
        levels = [255 if level == frame.colour_key else level >> 8 for level in range(1 << 16)]
        return picture.convert("I").point(levels, "L").convert("RGB")
    if frame.colour_key is not None:
        picture.info["transparency"] = frame.colour_key
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    # `alpha_composite` gives the same pixels, but holds the interpreter's lock, and so would stall the engine's steps.
    on_white = Image.new("RGB", picture.size, "white")
    on_white.paste(picture, mask=picture)
    return on_white
