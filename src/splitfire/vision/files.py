"""Decodes image files, as people's devices save them."""

import io

from PIL import Image, ImageOps


def decode(data: bytes) -> Image.Image:
    """Return the upright RGB picture. Raises ValueError, with the reason, if the file cannot be decoded."""
    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "GIF"]) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from None
