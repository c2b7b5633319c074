"""Reads the bytes of a file from a data URL or from base64, as clients write them.

Each ValueError has a reason that completes the sentence "the image at ...".
"""

import binascii
import re

_HEADER = re.compile(r"\s{0,64}data:([^,]{0,1024}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_EXAMPLE = "data:image/png;base64,..."


def data_of_url(url: str) -> bytes:
    """Return the file in a data URL. The media type is ignored, since clients often state a wrong one."""
    header = _HEADER.match(url)
    if not header:
        raise ValueError(f"is not a data URL: write it as {_EXAMPLE}")
    payload = url[header.end() :]
    if "base64" in map(str.strip, header[1].lower().split(";")):
        return data_of_base64(payload)
    return _unescape(payload.encode(errors="replace"))


def data_of_base64(text: str) -> bytes:
    """Decode either alphabet, with or without padding and line breaks, and even after the header of a data URL."""
    try:
        return binascii.a2b_base64(text, strict_mode=True)  # nearly every client writes this form
    except ValueError:
        pass
    if header := _HEADER.match(text):
        text = text[header.end() :]
    if text.startswith("b'"):
        raise ValueError("is not base64, but Python's spelling of a bytes object, b'...': call .decode() on it")
    encoded = text.encode(errors="replace")
    if b"%" in encoded:
        encoded = _unescape(encoded)
    encoded = encoded.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        raise ValueError(
            "is not valid base64, or is cut short: encode the whole file in base64, in one piece"
        ) from None


def _unescape(escaped: bytes) -> bytes:
    """Undo percent-encoding. It is quoted-printable with another sign, and urllib takes seconds for a large file."""
    return binascii.a2b_qp(escaped.replace(b"=", b"%3D").replace(b"%", b"="))
