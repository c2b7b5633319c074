"""Tells a tower's layers where each patch lies: by rope over rows and columns, and by a learnt table."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from splitfire.towers.base import Tower
from splitfire.towers.encoder import Rotate


def grid_places(rows: int, columns: int) -> NDArray[np.float32]:
    """Return each patch's column and row, as [patches, 2]."""
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=2).reshape(-1, 2).astype(np.float32)


def rope_angles(tower: Tower, places: NDArray[np.float32], head_size: int, theta: float) -> Tensor:
    """Return [patches, 2, head_size / 4] angles in float32: those of each patch's column, and those of its row."""
    pairs = head_size // 4
    frequencies = 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / pairs)
    return tower.upload(places)[:, :, None] * tower.upload(frequencies)


def rotation(angles: Tensor, run: int) -> Rotate:
    """Return the function that turns each patch's pairs by its angles.

    A head is divided into runs of `run` values, and each run's first half is paired with its second half.
    """
    angles = angles.reshape(len(angles), 1, -1, run // 2)
    cosines = angles.cos()
    sines = angles.sin()

    def rotate(heads: Tensor, portion: slice) -> Tensor:
        first, second = heads.unflatten(2, (-1, run)).chunk(2, dim=3)
        cos = cosines[portion]
        sin = sines[portion]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=3).flatten(2)

    return rotate


def stretched(table: Tensor, rows: int, columns: int, mode: str, *, align_corners: bool) -> Tensor:
    """Interpolate a [height, width, size] table in float32, and return [rows, columns, size] values."""
    planes = table.float()[None].permute(0, 3, 1, 2)
    return functional.interpolate(planes, (rows, columns), mode=mode, align_corners=align_corners)[0].permute(1, 2, 0)
