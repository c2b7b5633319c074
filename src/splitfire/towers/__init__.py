"""The vision towers, which turn an image's tiles into embeddings. They run in torch, around the device's matmuls."""

import importlib

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower
from splitfire.vision.base import Vision


def build_tower(build: Builder, vision: Vision, text_size: int) -> Tower:
    """Declare the weights of a tower whose embeddings have `text_size` values. They are not yet loaded."""
    tower: Tower = importlib.import_module(f"{__name__}.{vision.tower}").build_tower(build, vision, text_size)
    return tower
