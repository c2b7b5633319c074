"""Packs and unpacks integer codes. Everything works on bytes, so that loading needs little temporary memory."""

import torch
from torch import Tensor

from splitfire.kernels.quantized import as_dtype

WORD_BITS = 32


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return a byte for each code in rows of words. A word's first code has its lowest bits."""
    packed = as_dtype(words, torch.uint8)
    if bits == 8:
        return packed
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Turn rows that have a byte for each code into rows of int32 words."""
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return as_dtype(codes, torch.int32)


def select(values: Tensor, dimension: int, index: Tensor) -> Tensor:
    """Do `index_select` on any dtype. Not every device implements it for FP8."""
    if values.dtype == torch.float8_e4m3fn:
        return values.view(torch.uint8).index_select(dimension, index).view(values.dtype)
    return values.index_select(dimension, index)
