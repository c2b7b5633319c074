"""Image files give the right size and pixels however they were saved, and a bad one is refused with its cause."""

import base64
import hashlib
import io
import struct
import zlib
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from splitfire.vision import files
from splitfire.vision.files import data_of_base64, data_of_url, decode, inspect

from support.pictures import SAMPLES, saved, shapes

pytestmark = pytest.mark.filterwarnings("error")  # a client's file must not write to the log

RED, GREEN, BLUE, YELLOW = (200, 30, 40), (20, 180, 60), (30, 60, 220), (240, 220, 10)
QUARTERS = {
    "colour": [RED, GREEN, BLUE, YELLOW],
    "hole": [RED, GREEN, BLUE, 255],
    "veil": [RED, GREEN, 153, 255],  # the third quarter is black, and 40% opaque
    "grey": [0, 85, 170, 255],
    "greyhole": [0, 85, 0, 255],
    "greyveil": [0, 85, 153, 255],
    "bilevel": [0, 255, 255, 0],
}
PICTURE = shapes(48, 32)
PNG = saved(PICTURE)
JPEG = saved(PICTURE, "JPEG")
GIF = saved(PICTURE, "GIF")
AFTER_IHDR = 33
BEFORE_IEND = -12


def chunk(kind, content=b""):
    return struct.pack(">I4s", len(content), kind) + content + zlib.crc32(kind + content).to_bytes(4)


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, 2 + len(content)) + content


def inserted(data, place, extra):
    return data[:place] + extra + data[place:]


def exif_block(orientation, order=">", code="H"):
    start = {">": b"MM\0*", "<": b"II*\0"}[order] + struct.pack(f"{order}IH", 8, 2)
    maker = struct.pack(f"{order}HHI4s", 0x010F, 2, 4, b"abc")
    value = struct.pack(order + code, orientation).ljust(4, b"\0")
    return start + maker + struct.pack(f"{order}HHI", 0x0112, {"H": 3, "I": 4}[code], 1) + value + bytes(4)


def png_of_size(width, height):
    return PNG[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + PNG[24:29]) + PNG[AFTER_IHDR:]


def pixels(data):
    """The decoded pixels, which must have the size that `inspect` gives."""
    file, picture = inspect(data), decode(data)
    assert (picture.mode, picture.size) == ("RGB", (file.width, file.height))
    assert (file.data, file.digest) == (data, hashlib.sha256(data).digest())
    return np.asarray(picture, dtype=int)


def upright_by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("name", SAMPLES)
def test_files_that_other_programs_wrote(name):
    found = pixels(SAMPLES[name])
    assert found.shape == (32, 48, 3)
    is_lossy = Path(name).suffix == ".jpg" or "lossy" in name
    for (row, column), colour in zip([(8, 12), (8, 36), (24, 12), (24, 36)], QUARTERS[name.split("-")[0]], strict=True):
        assert abs(found[row, column] - colour).max() <= (3 if is_lossy else 0)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("order", "code"), [(">", "H"), ("<", "H"), (">", "I")])
def test_every_exif_orientation(file_format, order, code):
    for orientation in range(10):
        data = saved(PICTURE, file_format, exif=b"Exif\0\0" + exif_block(orientation, order, code))
        assert np.array_equal(pixels(data), upright_by_pillow(data))
        assert inspect(data).width == (32 if 5 <= orientation <= 8 else 48)
        assert not decode(data).getexif()


def test_inspecting_decodes_nothing_even_if_exif_follows_the_pixels(monkeypatch):
    late_exif = inserted(PNG, BEFORE_IEND, chunk(b"eXIf", exif_block(6)))
    assert np.array_equal(pixels(late_exif), np.rot90(np.asarray(PICTURE), -1))
    for plugin in (Image.Image, ImageFile.ImageFile, *files._PLUGINS.values()):
        monkeypatch.setattr(plugin, "load", lambda _: pytest.fail("the pixels were decoded"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("a picture was allocated"))
    assert inspect(late_exif).width == 32
    assert {inspect(data).width for data in SAMPLES.values()} == {48}


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_exif_block_is_ignored(file_format):
    whole = exif_block(6)
    plain = pixels(saved(PICTURE, file_format))
    for block in (b"nonsense", whole[:5], whole[:20], whole[:4] + b"\xff" * 4 + whole[8:]):
        assert np.array_equal(pixels(saved(PICTURE, file_format, exif=b"Exif\0\0" + block)), plain)


def test_what_devices_add_to_a_file_changes_no_pixel():
    plain = upright_by_pillow(JPEG)
    for data in (
        JPEG + b"\0\0\0\x18ftypmp42" + b"\xff\xda\xff\xd8" * 500,  # a motion photo
        saved(PICTURE, "MPO", save_all=True, append_images=[shapes(20, 20)]),
        inserted(JPEG, 2, segment(0xE1, b"Exif\0\0" + exif_block(1) + saved(shapes(8, 8), "JPEG"))),  # a thumbnail
        inserted(JPEG, 2, segment(0xE2, b"MPF\0damaged") + b"\xff\xff" + segment(0xED, b"Photoshop 3.0\0")),
    ):
        assert np.array_equal(pixels(data), plain)
    for data in (
        PNG + b"\r\n",
        inserted(PNG, AFTER_IHDR, chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(2 << 20)))),
        inserted(PNG, AFTER_IHDR, chunk(b"iCCP", b"x\0\0")[:-4] + b"oops"),
        saved(PICTURE, save_all=True, append_images=[shapes(48, 32, seed=1)]),
        saved(PICTURE, "WEBP", lossless=True) + b"\0\0\0",
    ):
        assert np.array_equal(pixels(data), np.asarray(PICTURE))


@pytest.mark.parametrize("name", ["colour-8.png", "colour-progressive.jpg", "colour-lossy.webp", "hole-palette.gif"])
def test_a_file_that_is_cut_anywhere_is_refused_without_decoding(name):
    data = SAMPLES[name].removesuffix(b";")  # a GIF's first frame is whole without the file's last byte
    for size in range(12, len(data)):
        with pytest.raises(ValueError, match="cut short: send the whole file"):
            inspect(data[:size])


REFUSALS = {
    "is empty": b"",
    "not in a known image format": b"Hello",
    "is base64 text": base64.b64encode(PNG),
    "is a BMP image, which is not supported: send a PNG, JPEG, WebP or GIF": saved(PICTURE, "BMP"),
    "is a TIFF image": saved(PICTURE, "TIFF"),
    "is a PDF document": b"%PDF-1.7\n",
    "is an ICO icon": saved(PICTURE, "ICO"),
    "is a HEIC image": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "is an AVIF image": b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf",
    "is a video": b"\0\0\0\x14ftypqt  \0\0\0\0qt  ",
    "is an SVG drawing": b'<?xml version="1.0"?>\n<!-- a -->\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "is an HTML page": b"\n<!DOCTYPE html><svg></svg>",
    "checksum of its IDAT chunk": PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:],
    "lacks its header or its pixels": PNG[:AFTER_IHDR] + PNG[BEFORE_IEND:],
    "lacks its palette": SAMPLES["colour-palette.png"].replace(b"PLTE", b"pLTE"),
    "damaged PNG file": png_of_size(0, 5),
    "damaged JPEG file": JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc0\0\x11\x0c"),
    "damaged WebP file": b"RIFF\x14\0\0\0WEBP" + bytes(16),
    "over 100,000 blocks": inserted(PNG, AFTER_IHDR, chunk(b"IDAT") * 100_000),
    "over 100 scans": JPEG[:-2] + JPEG[JPEG.index(b"\xff\xda") : -2] * 100 + JPEG[-2:],
    "too many tables": inserted(JPEG, 2, segment(0xDB, bytes(65_000)) * 5),
    "past the limit of 67,108,864 pixels": png_of_size(8193, 8192),
    "65,000 on a side": png_of_size(1, 65_001),
    "is past the limit": GIF[:6] + struct.pack("<HH", 60_000, 60_000) + GIF[10:],
    "scale it down, or crop it": GIF.replace(b",\0\0\0\0\x30\0\x20\0", b",\0\0\0\0\xff\xff\xff\xff"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_names_its_cause(reason):
    for read in (inspect, decode):
        with pytest.raises(ValueError, match=reason):
            read(REFUSALS[reason])


def test_files_at_the_limits_are_taken():
    assert inspect(png_of_size(8192, 8192)).width == 8192
    assert inspect(png_of_size(1, 65_000)).height == 65_000
    assert inspect(PNG.ljust(20 << 20)).width == 48
    with pytest.raises(ValueError, match="larger than the limit of 20 MiB"):
        inspect(PNG.ljust((20 << 20) + 1))


def test_damage_that_only_decoding_shows():
    data = PNG[:AFTER_IHDR] + chunk(b"IDAT", b"This is not compressed.") + PNG[BEFORE_IEND:]
    assert inspect(data).width == 48
    with pytest.raises(ValueError, match=r"^is a damaged PNG file"):
        decode(data)


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_base64_and_data_urls_as_clients_write_them(padding):
    data = (bytes(range(256)) * 3)[padding:]
    text = base64.b64encode(data).decode()
    lines = base64.encodebytes(data).decode()
    spellings = [text, text.rstrip("="), f" {text}=\n", lines, lines.replace("\n", "\r\n"), quote(lines, safe="")]
    spellings += [base64.urlsafe_b64encode(data).decode(), f"data:image/png;base64,{text}"]
    headers = ["data:image/png;base64,", "data:;base64,", " DATA:Image/JPG;BASE64,", "data:base64,"]
    headers += ["data:application/octet-stream; name=a.png;charset=utf-8; base64,"]
    for spelling in spellings:
        assert data_of_base64(spelling) == data
        assert {data_of_url(header + spelling) for header in headers} == {data}
    assert data_of_url("data:image/png," + quote(data, safe="=/+")) == data


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("/home/me/a.png", "is not a data URL"),
        ("data:image/png;base64", "is not a data URL"),
        ("data:image/png;base64,iVBOR", "is not valid base64, or is cut short"),
        ("data:image/png;base64,iVBORw0K...", "is not valid base64"),
        ("data:image/png;base64,iVBORw0K…\ud800", "is not valid base64"),
        ("data:image/png;base64,YQ==YQ==", "in one piece"),
        (f"data:image/png;base64,{base64.b64encode(b'abc')}", r"call \.decode\(\)"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png,iVBORw0KGgo=", "is base64 text"),
        ("data:image/svg+xml;utf8,<svg width='100%'/>", "is an SVG drawing"),
    ],
)
def test_a_bad_data_url_is_refused_with_its_cause(url, reason):
    with pytest.raises(ValueError, match=reason):
        inspect(data_of_url(url))
