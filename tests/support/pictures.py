"""Draws the pictures that tests show to models."""

import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

# Files that programs other than Pillow wrote, by name. See `make.py` beside them.
SAMPLES = {path.name: path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("data/images/*-*"))}


def shapes(width, height, seed=0):
    """Coloured rectangles and ellipses, so that every patch differs from the others."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (width, height), tuple(rng.choices(range(256), k=3)))
    draw = ImageDraw.Draw(picture)
    for _ in range(40):
        left, right = sorted(rng.choices(range(width), k=2))
        top, bottom = sorted(rng.choices(range(height), k=2))
        rng.choice([draw.rectangle, draw.ellipse])((left, top, right, bottom), tuple(rng.choices(range(256), k=3)))
    return picture


def circle(colour, width=400, height=300):
    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).circle((width // 2, height // 2), min(width, height) // 3, colour)
    return picture


def saved(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()
