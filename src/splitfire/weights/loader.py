"""Streams a checkpoint into a model's weights, one at a time, after checking that all of them are there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splitfire.checkpoint.files import read_header
from splitfire.checkpoint.manifest import SUFFIX, entry_of
from splitfire.errors import SplitfireError, first_line
from splitfire.kernels.streams import Streams
from splitfire.progress import byte_progress
from splitfire.weights.extents import DecodedSource, FileSource, MemorySource
from splitfire.weights.formats import Weight
from splitfire.weights.pieces import DTYPES, Piece
from splitfire.weights.prefetch import Location, WeightPrefetcher

# The stored dtypes that are accepted for each `Piece.dtype`, as safetensors and torch name them.
_ACCEPTED_DTYPES = {
    None: ("BF16", "F16", "F32", "F64", "bfloat16", "float16", "float32", "float64"),
    torch.int64: ("I64", "I32"),
    torch.int32: ("I32",),
    torch.int8: ("I8",),
    torch.uint8: ("U8",),
    torch.float8_e8m0fnu: ("F8_E8M0",),
    torch.float8_e4m3fn: ("F8_E4M3",),
}


class Stored(NamedTuple):
    """A tensor in a checkpoint's file, whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: str
    values: Any  # slicing this object reads the values
    location: Location | None = None  # None if the tensor's dtype is not one that can be loaded


@contextmanager
def open_tensors(files: list[Path]) -> Iterator[dict[str, Stored]]:
    """Open the files and yield their tensors by name. The tensors can be read until the block ends."""
    with ExitStack() as stack:
        stored: dict[str, Stored] = {}
        for path in files:
            if path.suffix == ".bin":
                stored |= _torch_tensors(path)
            elif path.suffix == SUFFIX:
                stored |= _bundled_tensors(path, stack)
            else:
                stored |= _safetensors_tensors(path, stack)
        yield stored


def load_weights(weights: Sequence[Weight], files: list[Path], streams: Streams, *, quiet: bool = False) -> None:
    """Check that the files hold every piece with the right shape and dtype, and then load each weight."""
    with open_tensors(files) as stored, ExitStack() as stack:
        pieces = [piece for weight in weights for piece in weight.pieces]
        for piece in pieces:
            _check_format(piece, stored)
            _check(piece, stored.get(piece.name), files[0].parent)

        prefetcher = None
        if uses_prefetcher(streams.device):
            prefetcher = WeightPrefetcher(pieces, lambda piece: stored[piece.name].location, streams)
            stack.enter_context(closing(prefetcher))

        def read(piece: Piece) -> Tensor:
            values = prefetcher.take(piece) if prefetcher else None
            if values is not None:
                return values
            return piece.cut_from(stored[piece.name].values)

        total_bytes = sum(weight.nbytes for weight in weights)
        with byte_progress("Loading weights", total_bytes, quiet=quiet) as advance:
            for weight in weights:
                planned_bytes = weight.nbytes  # loading changes the size of a lossless matrix
                weight.load(read)
                advance(planned_bytes)


def uses_prefetcher(device: torch.device) -> bool:
    """Return whether to prefetch weights. A CPU does not, because its kernels pack straight from the mapped files."""
    return device.type == "cuda"


@dataclass(slots=True)
class _MappedTensor:
    """A tensor of a safetensors file, which is read on being sliced."""

    file: Any
    name: str

    def __getitem__(self, slices: Any) -> Any:
        return self.file.get_slice(self.name)[slices]


def _safetensors_tensors(path: Path, stack: ExitStack) -> dict[str, Stored]:
    try:
        mapped = stack.enter_context(safe_open(path, framework="pt"))  # this checks the header
        file = stack.enter_context(path.open("rb"))
    except (SafetensorError, OSError) as error:
        raise SplitfireError(f"{path} is damaged or incomplete: {first_line(error)}") from None
    source = FileSource(file.fileno(), path)
    data_start, entries = read_header(file)
    stored = {}
    for name, entry in entries.items():
        dtype = DTYPES.get(entry["dtype"])
        location = Location(source, data_start + entry["data_offsets"][0], dtype) if dtype else None
        stored[name] = Stored(tuple(entry["shape"]), entry["dtype"], _MappedTensor(mapped, name), location)
    return stored


def _bundled_tensors(path: Path, stack: ExitStack) -> dict[str, Stored]:
    from splitfire.bundle.reader import CodedFile  # only bundles need zstd
    from splitfire.weights.bundled import BundledTensor

    file = stack.enter_context(CodedFile(*entry_of(path)))
    stored = {}
    for index, segment in enumerate(file.segments):
        if not segment.name:
            # Loading never reads a segment that is not a tensor, so read it here to notice any damage.
            file.read(index, 0, segment.size)
        dtype = DTYPES.get(segment.dtype)
        location = None  # slicing a tensor that has no location explains what is wrong with it
        if dtype and math.prod(segment.shape) * dtype.itemsize == segment.size:
            location = Location(DecodedSource(partial(file.read, index)), 0, dtype)
        stored[segment.name] = Stored(segment.shape, segment.dtype, BundledTensor(file, index), location)
    return stored


def _torch_tensors(path: Path) -> dict[str, Stored]:
    """Map a file that `torch.save` wrote. Some draft heads are published only in this form."""
    try:
        # With `weights_only`, torch runs no code from the file.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {
            name: Stored(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor, _in_memory(tensor))
            for name, tensor in tensors.items()
        }
    except Exception:
        # torch raises many kinds of error. Their text is hidden because it advises turning `weights_only` off.
        raise SplitfireError(f"{path} is damaged, or holds more than plain tensors") from None


def _in_memory(tensor: Tensor) -> Location:
    return Location(MemorySource(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()), 0, tensor.dtype)


def _check_format(piece: Piece, stored: dict[str, Stored]) -> None:
    """Raise an error if the piece's weight is stored in another format than the config implies."""
    if piece.name not in stored and f"{piece.name}_packed" in stored:
        raise SplitfireError(f"the weight {piece.name} is packed, which is not supported for that one")
    if piece.name not in stored and f"{piece.name}_blocks" in stored:
        raise SplitfireError(f"the weight {piece.name} is in MXFP4, but config.json does not declare that")


def _check(piece: Piece, stored: Stored | None, folder: Path) -> None:
    """Raise an error unless the piece's tensor exists, with the shape and dtype that the config implies."""
    if stored is None:
        raise SplitfireError(f"the weight {piece.name} is missing from {folder}")
    shape = piece.stored_shape
    if stored.shape != shape:
        raise SplitfireError(f"the weight {piece.name} has shape {stored.shape}, but config.json implies {shape}")
    accepted = _ACCEPTED_DTYPES[piece.dtype]
    if stored.dtype not in accepted:
        implied = accepted[0] if piece.dtype else "that it is not quantized"
        raise SplitfireError(f"the weight {piece.name} is {stored.dtype}, but config.json implies {implied}")
