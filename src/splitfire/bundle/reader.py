"""Reads any bytes of any tensor from one of a bundle's coded files, checking all that it decodes."""

import os
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from splitfire.bundle.coder import decode
from splitfire.bundle.threads import in_order
from splitfire.checkpoint.manifest import CHUNK_BYTES, File
from splitfire.errors import SplitfireError


class CodedFile:
    """Segments are named by their places in `segments`."""

    def __init__(self, folder: Path, file: File) -> None:
        self.segments = file.segments or []
        self._path = folder / file.path
        self._starts = [0, *accumulate(segment.coded_size for segment in self.segments)]
        try:
            size = self._path.stat().st_size
            if size < self._starts[-1]:
                cut = [n for n in range(len(self.segments)) if self._starts[n + 1] > size]
                named = next((n for n in cut if self.segments[n].name), cut[0])
                raise SplitfireError(f"{self._path} is truncated: it ends before the end of {self._describe(named)}")
            if size > self._starts[-1]:
                raise SplitfireError(f"{self._path} is damaged: it goes on after {self._describe(-1)}")
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise SplitfireError(f"cannot read {self._path}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, index: int, start: int, end: int) -> NDArray[np.uint8]:
        """Those bytes of a segment."""
        chunks = range(start // CHUNK_BYTES, -(-end // CHUNK_BYTES))
        first = chunks.start * CHUNK_BYTES
        out = np.empty(min(chunks.stop * CHUNK_BYTES, self.segments[index].size) - first, np.uint8)
        places = self._places(index)
        for _ in in_order(
            lambda n: self._decode(index, n, places[n], out[n * CHUNK_BYTES - first :][:CHUNK_BYTES]), chunks
        ):
            pass
        return out[start - first : end - first]

    def stream(self) -> Iterator[NDArray[np.uint8]]:
        """The original file, a chunk at a time."""
        chunks = (
            (index, n, place, np.empty(min(CHUNK_BYTES, segment.size - n * CHUNK_BYTES), np.uint8))
            for index, segment in enumerate(self.segments)
            for n, place in enumerate(self._places(index)[:-1])
        )
        return in_order(lambda chunk: self._decode(*chunk), chunks)

    def _places(self, index: int) -> list[int]:
        return list(accumulate((size for size, _ in self.segments[index].chunks), initial=self._starts[index]))

    def _decode(self, index: int, chunk: int, place: int, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
        segment = self.segments[index]
        size, checksum = segment.chunks[chunk]
        try:
            coded = os.pread(self._descriptor, size, place)
        except OSError as error:
            raise SplitfireError(f"cannot read {self._describe(index)} from {self._path}: {error.strerror}") from None
        if not decode(coded, checksum, segment.dtype, out):
            raise SplitfireError(f"{self._path} is damaged in {self._describe(index)}: copy or compress it again")
        return out

    def _describe(self, index: int) -> str:
        name = self.segments[index].name
        return f"the tensor {name}" if name else "its header" if index == 0 else "the bytes beside its tensors"
