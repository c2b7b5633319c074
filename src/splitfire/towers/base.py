"""What every vision tower does. A tower works in small portions, so that the engine can run steps in between."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfire.layers.builder import Builder
from splitfire.vision.base import Vision

# Yields the multiply-adds of each portion that it has launched, and returns the result.
Work = Generator[int, None, Tensor]


class Tower:
    """A subclass declares its weights, sets the two sizes, and defines `encode_tile`."""

    smallest_tile: int  # the side, in pixels, of a square tile that the tower can encode
    peak_activations: int  # the most values that are alive at once while the largest tile is encoded
    pixel_dtype = torch.float32  # in which the pixels are normalised

    def __init__(self, build: Builder, vision: Vision) -> None:
        self.weights = build.weights
        self.kernels = build.kernels
        self._vision = vision

    def encode(self, tiles: Sequence[NDArray[np.uint8]]) -> Work:
        """Encode an image's [height, width, 3] tiles, and return their [tokens, text_size] embeddings."""
        embeddings = []
        for tile in tiles:
            embeddings.append((yield from self.encode_tile(self._normalise(tile))))
        return torch.cat(embeddings)

    def encode_tile(self, pixels: Tensor) -> Work:
        """Encode normalised [height, width, 3] pixels."""
        raise NotImplementedError

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Send an array to the device, without waiting for the steps that are running there."""
        streams = self.kernels.streams
        buffer = streams.host_buffer(array.shape, torch.from_numpy(array).dtype)
        buffer.numpy()[...] = array
        return streams.upload(buffer)

    def _normalise(self, tile: NDArray[np.uint8]) -> Tensor:
        vision = self._vision
        mean, deviation = self.upload(np.array([vision.image_mean, vision.image_std], np.float32)).to(self.pixel_dtype)
        pixels = self.upload(tile).to(self.pixel_dtype).mul_(vision.rescale_factor).sub_(mean).div_(deviation)
        return pixels.to(self.kernels.activation_dtype)
