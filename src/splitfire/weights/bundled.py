"""A bundle's tensor, which decodes only the rows that are sliced from it."""

import math
from types import EllipsisType

import torch
from torch import Tensor

from splitfire.bundle.reader import CodedFile
from splitfire.errors import SplitfireError
from splitfire.weights.pieces import DTYPES


class BundledTensor:
    def __init__(self, file: CodedFile, index: int) -> None:
        self._file, self._index = file, index

    def __getitem__(self, slices: tuple[slice, ...] | EllipsisType) -> Tensor:
        segment = self._file.segments[self._index]
        (rows, *rest), (own, *others) = segment.shape, (slice(None),) if slices is ... else slices
        if not (dtype := DTYPES.get(segment.dtype)) or math.prod(segment.shape) * dtype.itemsize != segment.size:
            raise SplitfireError(
                f"the tensor {segment.name} cannot be read as {segment.dtype} of shape {segment.shape}"
            )
        first, end, _ = own.indices(rows)
        data = self._file.read(self._index, first * segment.size // rows, end * segment.size // rows)
        return torch.from_numpy(data).view(dtype).view(end - first, *rest)[(slice(None), *others)]
