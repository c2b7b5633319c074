"""How the KV of one head lies in a page, and how it is rounded to FP8.

A head's part of a page is a list of planes, one after another, and a plane has a row for each of the page's tokens.
An FP8 row is E4M3 codes that share one float32 scale. The scale comes from that row alone, so it needs no calibration,
and a token is stored alike whichever step computes it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.sizes import cdiv

FP8_MAX = 448.0
FP8_MIN_SCALE = 2.0**-40  # the scale of a row of zeros, which must not be divided by zero
_ALIGNMENT = 16
FP8_CODES = torch.uint8  # kernels get codes as bytes, because Ampere has no FP8 type


class TokenPlane(NamedTuple):
    width: int
    dtype: torch.dtype


def head_planes(head_size: int, latent: int, dtype: torch.dtype, fp8: bool, index_size: int = 0) -> list[TokenPlane]:
    """Return the planes of a head's keys, or of its values. With a `latent`, the rest of the head is a rope key.

    With an `index_size`, the planes of an indexer's keys follow.
    """
    if index_size:
        return head_planes(head_size, latent, dtype, fp8) + head_planes(index_size, 0, dtype, fp8)
    if not fp8:
        return [TokenPlane(head_size, dtype)]
    planes = [TokenPlane(latent or head_size, FP8_CODES), TokenPlane(1, torch.float32)]
    if latent:  # a rope key is not normalised as the latent is, and all heads would share its error
        planes.append(TokenPlane(head_size - latent, dtype))
    return planes


def row_planes(size: int, dtype: torch.dtype, fp8: bool, index_size: int = 0) -> list[TokenPlane]:
    """Return the planes of a cache that has only keys. They are followed by those of an indexer, if there is one."""
    return head_planes(size, 0, dtype, fp8) + (head_planes(index_size, 0, dtype, fp8) if index_size else [])


def plane_bytes(plane: TokenPlane, rows: int) -> int:
    """Return the size of one of `row_planes` in a page. A plane may have very few rows, so its end is aligned."""
    return cdiv(rows * token_bytes([plane]), _ALIGNMENT) * _ALIGNMENT


def token_bytes(planes: Sequence[TokenPlane]) -> int:
    return sum(plane.width * plane.dtype.itemsize for plane in planes)


def view_planes(columns: Tensor, planes: Sequence[TokenPlane], page_size: int) -> list[Tensor]:
    """View the columns that some heads have in every page as [pages, heads, page_size, width] for each plane."""
    heads = columns.view(torch.uint8).unflatten(1, (-1, page_size * token_bytes(planes)))
    parts = heads.split([page_size * token_bytes([plane]) for plane in planes], dim=2)
    return [part.view(plane.dtype).unflatten(2, (page_size, -1)) for part, plane in zip(parts, planes, strict=True)]


def to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of float32 or float64 rows, and each row's scale. A row's largest value is kept exactly."""
    scales = (rows.abs().amax(dim=-1, keepdim=True) / FP8_MAX).float().clamp(min=FP8_MIN_SCALE)
    return (rows / scales).to(torch.float8_e4m3fn).view(FP8_CODES), scales


def from_fp8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(torch.float8_e4m3fn).to(dtype) * scales
