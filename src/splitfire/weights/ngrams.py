"""The weights of n-gram memory: a table that stays in host memory, and the constants of its hash."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.ngrams import compressed_ids
from splitfire.kernels.base import Kernels
from splitfire.kernels.reference.ngrams import SCALE_GROUP, NgramHash, NgramRows
from splitfire.weights.pieces import Piece, Read
from splitfire.weights.quantized.base import EXPONENT_DTYPES, stored_dtype

_SEED_STEP = 10007  # the model was trained with multipliers whose seed is this times the layer's index
_COPIED_ROWS = 1 << 17  # how many rows are read at a time


def multipliers(layer: int, longest: int, compressed_vocab_size: int) -> list[int]:
    """Return an odd factor for each token of an n-gram, latest first. No product with an id overflows 63 bits."""
    bound = max(1, (2**63 - 1) // compressed_vocab_size // 2)
    halves = np.random.default_rng(_SEED_STEP * layer).integers(bound, size=longest, dtype=np.int64)
    return [2 * half + 1 for half in halves.tolist()]


class HostTable:
    """A run of the rows of a table in FP8. It takes none of a GPU's memory."""

    def __init__(
        self, name: str, shape: tuple[int, int], rows: range, kernels: Kernels, stored: TensorTypes | None
    ) -> None:
        all_rows, size = shape
        scales_dtype = EXPONENT_DTYPES.get(stored_dtype(f"{name}.scale", stored or {}) or "", torch.uint8)
        self._planes = [
            partial(Piece, f"{name}.weight", shape, dtype=torch.float8_e4m3fn),
            partial(Piece, f"{name}.scale", (all_rows, size // SCALE_GROUP), dtype=scales_dtype),
        ]
        self._rows = rows
        self._streams = kernels.streams
        self._widths = size, size // SCALE_GROUP
        table_bytes = len(rows) * sum(self._widths)
        self.nbytes = table_bytes if kernels.device.type == "cpu" else 0
        self.host_bytes = table_bytes - self.nbytes  # what a GPU's host holds for it

    @property
    def pieces(self) -> list[Piece]:
        return [plane((run,)) for plane in self._planes for run in self._runs()]

    def load(self, read: Read) -> None:
        self.rows = NgramRows(*(self._streams.shared_bytes((len(self._rows), width)) for width in self._widths))
        for plane, target in zip(self._planes, self.rows, strict=True):
            for run, target_run in zip(self._runs(), target.split(_COPIED_ROWS), strict=True):
                target_run.copy_(read(plane((run,))).view(torch.uint8))

    def _runs(self) -> list[range]:
        return [self._rows[start : start + _COPIED_ROWS] for start in range(0, len(self._rows), _COPIED_ROWS)]


class CompressedIds:
    """Each token's id for hashing. It comes from the folder's tokenizer, and is made up if there is no folder."""

    def __init__(self, folder: Path | None, vocab_size: int, compressed_size: int, kernels: Kernels) -> None:
        self.pieces: list[Piece] = []
        self.nbytes = vocab_size * torch.int32.itemsize
        self._folder = folder
        self._sizes = vocab_size, compressed_size
        self._device = kernels.device

    def load(self, read: Read) -> None:
        vocab_size, compressed_size = self._sizes
        if self._folder:
            ids = compressed_ids(self._folder, vocab_size, compressed_size)
        else:
            ids = [token % compressed_size for token in range(vocab_size)]
        self.tensor = torch.tensor(ids, dtype=torch.int32, device=self._device)


class HashConstants:
    """One layer's hash, for heads that have these lengths of n-grams and these numbers of rows, one after another."""

    def __init__(
        self, ids: CompressedIds, multipliers: list[int], lengths: Sequence[int], row_counts: Sequence[int], pad_id: int
    ) -> None:
        self.pieces: list[Piece] = []
        self._ids = ids
        self._multipliers = multipliers
        self._heads = list(zip(lengths, row_counts, accumulate(row_counts, initial=0), strict=False))
        self._pad_id = pad_id
        self.nbytes = (len(multipliers) + 3 * len(self._heads)) * torch.int64.itemsize

    def load(self, read: Read) -> None:
        ids = self._ids.tensor
        multipliers = torch.tensor(self._multipliers, device=ids.device)
        self.hashing = NgramHash(ids, multipliers, torch.tensor(self._heads, device=ids.device), self._pad_id)
