"""Streams a checkpoint into a model's weights, one at a time, after checking that all of them are there."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitfire.checkpoint.files import weight_files
from splitfire.errors import SplitfireError, first_line
from splitfire.sizes import format_size
from splitfire.weights.formats import Piece, Weight

_FLOATS = ("BF16", "F16", "F32", "F64")
_LINE_EVERY_BYTES = 2 << 30


def load_weights(weights: Sequence[Weight], folder: Path) -> None:
    with ExitStack() as stack:
        slices: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise SplitfireError(f"{path} is damaged or incomplete: {first_line(error)}") from None
            names = file.keys()
            slices |= {name: file.get_slice(name) for name in names}
        for weight in weights:
            for piece in weight.pieces:
                _check(piece, slices.get(piece.name), folder)

        def read(piece: Piece) -> Tensor:
            tensor: Tensor = slices[piece.name][tuple(slice(part.start, part.stop) for part in piece.part) or ...]
            return tensor

        total, done = sum(weight.nbytes for weight in weights), 0
        columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("", total=total)
            for weight in weights:
                weight.load(read)
                bar.advance(task, weight.nbytes)
                before, done = done, done + weight.nbytes
                if not bar.console.is_terminal and before // _LINE_EVERY_BYTES < done // _LINE_EVERY_BYTES:
                    print(f"Loading weights: {format_size(done)} of {format_size(total)}", file=sys.stderr)


def _check(piece: Piece, stored: Any, folder: Path) -> None:
    if stored is None:
        raise SplitfireError(f"the weight {piece.name} is missing from {folder}")
    if (shape := tuple(stored.get_shape())) != piece.shape:
        raise SplitfireError(f"the weight {piece.name} has shape {shape}, but config.json implies {piece.shape}")
    if stored.get_dtype() not in _FLOATS:
        raise SplitfireError(f"the weight {piece.name} is {stored.get_dtype()}: quantized weights are not supported")
