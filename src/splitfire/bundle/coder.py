"""Codes a chunk of a tensor: its bytes are sorted into planes by their place in a number, and zstd codes each."""

import struct

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}  # all else is one plane
_ROTATED = ("BF16", "F32")  # left by one bit, which makes the top byte exactly the exponent
_LENGTH = struct.Struct("<I")
# Repeats in weights are chance, and cost more as matches than as Huffman-coded literals. So zstd hardly looks for any.
_PARAMETERS = {"strategy": zstandard.STRATEGY_FAST, "min_match": 7, "hash_log": 6, "window_log": 17, "target_length": 0}


def encode(data: bytes, dtype: str) -> tuple[bytes, str]:
    """The coded chunk, and its checksum."""
    width = _width(dtype, len(data))
    numbers = np.frombuffer(data, f"<u{width}")
    if dtype in _ROTATED:
        numbers = numbers << 1 | numbers >> 8 * width - 1
    coder = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(**_PARAMETERS))
    frames = (coder.compress(plane.tobytes()) for plane in numbers.view(np.uint8).reshape(-1, width).T)
    return b"".join(_LENGTH.pack(len(frame)) + frame for frame in frames), xxh3_64_hexdigest(data)


def decode(coded: bytes, checksum: str, dtype: str, out: NDArray[np.uint8]) -> bool:
    """Fill `out`, which has the chunk's size. False if the chunk is damaged."""
    width, place = _width(dtype, len(out)), 0
    numbers = out.view(f"<u{width}")
    try:
        for index in range(width):
            (size,), place = _LENGTH.unpack_from(coded, place), place + _LENGTH.size
            frame, place = memoryview(coded)[place : place + size], place + size
            if zstandard.frame_content_size(frame) != len(numbers):
                return False
            out[index::width] = np.frombuffer(zstandard.decompress(frame), np.uint8)
    except (struct.error, zstandard.ZstdError):
        return False
    if dtype in _ROTATED:
        np.bitwise_or(numbers >> 1, numbers << 8 * width - 1, out=numbers)
    return place == len(coded) and xxh3_64_hexdigest(out.data) == checksum


def _width(dtype: str, size: int) -> int:
    return 1 if size % (width := _WIDTHS.get(dtype, 1)) else width
