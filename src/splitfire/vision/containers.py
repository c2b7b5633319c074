"""Checks the structure of an image file, and parts its first frame from its metadata, without decoding a pixel.

Pillow is given only the frame. It would refuse a good picture for a damaged comment, it reads metadata that follows a
PNG's pixels only by decoding them, and a small file's metadata can cost it seconds and gigabytes.

Each ValueError has a reason that completes the sentence "the image at ...".
"""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

SUPPORTED = "PNG, JPEG, WebP or GIF"
_MOST_BLOCKS = 100_000  # chunks, segments or sub-blocks; the largest GIF has fewer, at 255 bytes each
_MOST_JPEG_SCANS = 100  # each scan is a pass over the whole picture, and encoders write about ten
_MOST_JPEG_TABLE_BYTES = 256 << 10

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # not restart markers, which belong to a scan
_JPEG_END = 0xD9
_JPEG_SCAN = 0xDA
_JPEG_EXIF = 0xE1
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 are needed, since they name the colour space
_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112

_OTHER_FORMATS = {
    "an AVIF image": rb"....ftypavi[fs]",
    "a HEIC image": rb"....ftyp(hei|hev|m[is]f1)",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "a PDF document": rb"%PDF",
    "a BMP image": rb"BM....\0\0\0\0",
    "a TIFF image": rb"II[*+]\0|MM\0[*+]",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 image": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a Photoshop document": rb"8BPS",
    "an ICO icon": rb"\0\0\x01\0",
    "an HTML page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<.*)?<svg",
}
_BASE64_IMAGE = (b"iVBORw0K", b"/9j/", b"UklGR", b"R0lGOD", b"data:")


class Frame(NamedTuple):
    """The first frame of an image file."""

    file_format: str
    data: bytes  # a file of that format
    exif: bytes = b""
    # A PNG's transparent colour, at the depth to which Pillow decodes the pixels. Pillow leaves it at the file's depth.
    colour_key: int | tuple[int, ...] | None = None


def first_frame(data: bytes) -> Frame:
    """Tell the format from the file's first bytes, and check what can be checked without decoding."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return _png_frame(data)
    if data.startswith(b"\xff\xd8\xff"):
        return _jpeg_frame(data)
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        size = int.from_bytes(_take(data, 4, 4, "WebP"), "little")
        return Frame("WebP", bytes(_take(data, 0, 8 + size, "WebP")))
    if data.startswith((b"GIF87a", b"GIF89a")):
        return _gif_frame(data)
    raise ValueError(_describe_unsupported(data))


def damaged(file_format: str, cause: str) -> ValueError:
    return ValueError(f"is a damaged {file_format} file ({cause}): save it again, and send the new file")


def exif_orientation(exif: bytes) -> int:
    """Return the orientation that an EXIF block states. It is 1, for upright, if the block is silent or damaged."""
    exif = exif.removeprefix(_EXIF_PREFIX)
    order = {b"II": "<", b"MM": ">"}.get(exif[:2])
    if not order:
        return 1
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, value_type = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                code = "H" if value_type == 3 else "I"  # the standard asks for 16 bits, but some phones write 32
                return int(struct.unpack_from(order + code, exif, entry + 8)[0])
    except struct.error:
        pass
    return 1


def _describe_unsupported(data: bytes) -> str:
    if not data:
        return f"is empty: send a {SUPPORTED} file"
    if data.startswith(_BASE64_IMAGE):
        return "is base64 text and not an image file: encode the file only once, as in data:image/png;base64,..."
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return f"is {name}, which is not supported: send a {SUPPORTED} file"
    return f"is not in a known image format, or its first bytes are damaged: send a {SUPPORTED} file"


def _cut_short(file_format: str) -> ValueError:
    return ValueError(f"is a {file_format} file that is cut short: send the whole file")


def _take(data: bytes, start: int, size: int, file_format: str) -> memoryview:
    if start + size > len(data):
        raise _cut_short(file_format)
    return memoryview(data)[start : start + size]


def _blocks(file_format: str) -> Iterator[int]:
    """Count the turns of a loop over a file's blocks, and refuse a file that has too many to check quickly."""
    yield from range(_MOST_BLOCKS)
    raise damaged(file_format, f"it has over {_MOST_BLOCKS:,} blocks")


def _png_frame(data: bytes) -> Frame:
    chunks: dict[bytes, memoryview] = {}  # the first of each kind, with its length, kind and checksum
    pixels: list[memoryview] = []
    start = 8
    for _ in _blocks("PNG"):
        size, kind = struct.unpack(">I4s", _take(data, start, 8, "PNG"))
        if not kind.isalpha():
            raise damaged("PNG", "a chunk has a wrong length or name")
        chunk = _take(data, start, 12 + size, "PNG")
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT") and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise damaged("PNG", f"the checksum of its {kind.decode()} chunk is wrong")
        chunks.setdefault(kind, chunk)
        if kind == b"IDAT":
            pixels.append(chunk)
        if kind == b"IEND":
            break
        start += len(chunk)

    contents = {kind: chunks[kind][8:-4] for kind in (b"IHDR", b"tRNS", b"eXIf") if kind in chunks}
    if len(contents.get(b"IHDR", b"")) != 13 or not pixels:
        raise damaged("PNG", "it lacks its header or its pixels")
    depth, colour_type = contents[b"IHDR"][8:10]
    if colour_type == 3 and b"PLTE" not in chunks:
        raise damaged("PNG", "it lacks its palette")
    header = [chunks[kind] for kind in (b"IHDR", b"PLTE", b"tRNS") if kind in chunks]
    return Frame(
        file_format="PNG",
        data=b"".join([data[:8], *header, *pixels, chunks[b"IEND"]]),
        exif=bytes(contents.get(b"eXIf", b"")),
        colour_key=_png_colour_key(bytes(contents.get(b"tRNS", b"")), depth, colour_type),
    )


def _png_colour_key(transparency: bytes, depth: int, colour_type: int) -> int | tuple[int, ...] | None:
    if colour_type == 0 and len(transparency) == 2:
        return int.from_bytes(transparency) * {1: 255, 2: 85, 4: 17}.get(depth, 1)
    if colour_type == 2 and len(transparency) == 6:
        return tuple(transparency[0::2] if depth == 16 else transparency[1::2])
    return None


def _jpeg_frame(data: bytes) -> Frame:
    """Stop at the first end marker, after which phones put further pictures, depth maps and videos."""
    parts = [memoryview(data)[:2]]
    exif = b""
    scans = table_bytes = 0
    in_scan = False
    end = 2
    for _ in _blocks("JPEG"):
        found = _JPEG_MARKER.search(data, end)
        if not found:
            raise _cut_short("JPEG")
        start = found.start()
        marker = data[start + 1]
        if in_scan:
            parts.append(memoryview(data)[end:start])
        if marker == _JPEG_END:
            break
        size = int.from_bytes(_take(data, start + 2, 2, "JPEG"))
        if size < 2:
            raise damaged("JPEG", "a segment has no length")
        segment = _take(data, start, 2 + size, "JPEG")
        if marker == _JPEG_EXIF and not exif and segment[4:10] == _EXIF_PREFIX:
            exif = bytes(segment[4:])
        if marker not in _JPEG_METADATA:
            parts.append(segment)
            table_bytes += len(segment)
        in_scan = marker == _JPEG_SCAN
        scans += in_scan
        end = start + len(segment)

    if not scans:
        raise damaged("JPEG", "it lacks its pixels")
    if scans > _MOST_JPEG_SCANS or table_bytes > _MOST_JPEG_TABLE_BYTES:
        raise damaged("JPEG", f"it has over {_MOST_JPEG_SCANS} scans, or far too many tables")
    return Frame("JPEG", b"".join([*parts, b"\xff\xd9"]), exif)


def _gif_frame(data: bytes) -> Frame:
    blocks = _blocks("GIF")

    def after_palette(start: int, flags: int) -> int:
        return start + (6 << (flags & 7) if flags & 0x80 else 0)

    def after_sub_blocks(start: int) -> int:
        while size := _take(data, start, 1, "GIF")[0]:
            next(blocks)
            start += 1 + size
        return start + 1

    start = after_palette(13, _take(data, 0, 13, "GIF")[10])
    header = data[:start]
    control = b""
    while (introducer := _take(data, start, 1, "GIF")[0]) == ord("!"):  # an extension
        next(blocks)
        if data.startswith(b"!\xf9\x04", start):
            # Only transparency is kept. For a way of disposing of the frame, Pillow would allocate a whole picture.
            flags, _, _, transparent_index = _take(data, start + 3, 4, "GIF")
            control = b"!\xf9\x04" + bytes([flags & 1, 0, 0, transparent_index, 0])
        start = after_sub_blocks(start + 2)
    if introducer != ord(","):
        raise damaged("GIF", "it lacks its pixels")
    code_size_at = after_palette(start + 10, _take(data, start, 10, "GIF")[9])
    end = after_sub_blocks(code_size_at + 1)
    return Frame("GIF", b"".join([header, control, memoryview(data)[start:end], b";"]))
