"""A damaged image is refused with a reason, or decodes to the size that its header gave. See `support.fuzz`."""

import base64
import re
import zlib

import pytest

from splitfire.vision.files import data_of_url, decode, inspect

from support.fuzz import damage, fuzz, splice
from support.pictures import SAMPLES, saved, shapes

_MOST_DECODED_PIXELS = 1 << 20  # a changed bit can make a picture that is allowed, but slow to decode


def resealed(png):
    """A PNG with checksums that match its damage, as a faulty writer would leave it."""
    data = bytearray(png)
    start = 8
    while (end := start + 8 + int.from_bytes(data[start : start + 4])) + 4 <= len(data):
        data[end : end + 4] = zlib.crc32(data[start + 4 : end]).to_bytes(4)
        start = end + 4
    return bytes(data)


def assert_is_reason(error):
    assert type(error) is ValueError and re.fullmatch(r"is .+: .+", str(error))
    assert not re.search("429|500", str(error))  # see `RequestError`


@pytest.mark.filterwarnings("error", "ignore::PIL.Image.DecompressionBombWarning")
def test_image_files():
    picture = shapes(24, 16)
    exif = picture.getexif()
    exif[0x0112] = 6
    turned = [saved(picture, file_format, exif=exif) for file_format in ("JPEG", "PNG", "WEBP")]
    by_format = [[data for data in [*SAMPLES.values(), *turned] if data[0] == first] for first in b"\x89\xffRG"]

    def case(rng):
        data = damage(rng, rng.choice(rng.choice(by_format)))
        if data.startswith(b"\x89PNG") and rng.random() < 0.7:
            data = resealed(data)
        outcome = "refused at once"
        try:
            file = inspect(data)
            if file.width * file.height > _MOST_DECODED_PIXELS:
                return "large"
            outcome = "refused when decoded"
            decoded = decode(data)
        except ValueError as error:
            assert_is_reason(error)
            return outcome
        assert (decoded.mode, decoded.size) == ("RGB", (file.width, file.height))
        return "read"

    fuzz(case, 1000, "read", "refused at once", "refused when decoded")


def test_data_urls():
    url = "data:image/png;base64," + base64.b64encode(SAMPLES["colour-8.png"]).decode()

    def case(rng):
        try:
            inspect(data_of_url(splice(rng, url, [*"%=,;-_ \n\0é\ud800", "%2", "%3D", "data:", "b'"])))
        except ValueError as error:
            assert_is_reason(error)
            return "refused"
        return "read"

    fuzz(case, 500, "read", "refused")
