"""Reads a model folder's files, however an editor saved them, or says what is wrong with them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from splitfire.checkpoint.manifest import SUFFIX, entry_of, is_bundle, read_manifest
from splitfire.errors import SplitfireError, first_line

T = TypeVar("T")
INDEX = "model.safetensors.index.json"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # a JSON escape for half of a UTF-16 surrogate pair
_HEADER_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header


class TensorType(NamedTuple):
    """What a weight file's header says about a tensor."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


TensorTypes = Mapping[str, TensorType]  # by the tensors' names


def read_text(path: Path) -> str:
    """Return the file's text, without a byte-order mark and with Unix line ends."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise SplitfireError(f"{path.absolute().parent} has no {path.name}") from None
    except OSError as error:
        raise SplitfireError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SplitfireError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text


def is_file(path: Path) -> bool:
    """Return whether a path is a file.

    Use this for a name that was read from a file: `Path.is_file` raises an error if a name is too long, for example.
    """
    return os.path.isfile(path)  # noqa: PTH113


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Return the JSON object in a file. With `optional`, a missing file counts as an empty object."""
    if optional and not path.exists():
        return {}
    try:
        text = read_text(path)
        value = json.loads(text)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # this fails if a surrogate has no partner
    except json.JSONDecodeError as error:
        raise SplitfireError(f"{path} is not valid JSON: {error.msg} (line {error.lineno})") from None
    except UnicodeEncodeError as error:
        raise SplitfireError(f"{path} has half of a character, {error.object[error.start]!a}: remove it") from None
    except (ValueError, RecursionError):
        raise SplitfireError(f"{path} is nested too deeply, or has a number with too many digits") from None
    if not isinstance(value, dict):
        raise SplitfireError(f"{path} should hold a JSON object")
    return value


def typed(values: dict[str, Any], shape: type[T], path: Path) -> T:
    """Check a file's values and convert them to the type `shape`. A null means that the value is not set."""
    given = {key: value for key, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise SplitfireError(f"{path}: {error}") from None


def read_header(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    """Return the offset at which a safetensors file's tensors begin, and the header's entry for each tensor.

    Nothing is checked here, so the safetensors library must have accepted the file already.
    """
    length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
    header = json.loads(file.read(length))
    entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
    return _HEADER_LENGTH_BYTES + length, entries


def tensor_names(files: list[Path]) -> set[str]:
    """Return the names of the tensors in safetensors files, or in a bundle's coded files."""
    names: set[str] = set()
    for path in files:
        if path.suffix == SUFFIX:
            _, entry = entry_of(path)
            names.update(segment.name for segment in entry.segments or () if segment.name)
            continue
        try:
            safe_open(path, framework="numpy")  # this checks the header
            with path.open("rb") as file:
                _, entries = read_header(file)
        except (SafetensorError, OSError) as error:
            raise SplitfireError(f"{path} is damaged or incomplete: {first_line(error)}") from None
        names.update(entries)
    return names


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def indexed_shards(folder: Path) -> list[str]:
    """Return the shard names that the folder's index lists, or an empty list if there is no index."""
    path = folder / INDEX
    if not path.exists():
        return []
    index = typed(read_json(path), _Index, path)
    return sorted(set(index.weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold a model's weights, all of which must exist. In a bundle, they are the coded files."""
    suffix = SUFFIX if is_bundle(folder) else ""
    single_file = folder / f"model.safetensors{suffix}"
    if single_file.is_file():
        return [single_file]
    paths = [folder / (name + suffix) for name in indexed_shards(folder)]
    if not paths:
        paths = sorted(folder.glob(f"*.safetensors{suffix}"))
    if not suffix and not any(map(is_file, paths)) and any(folder.glob(f"*{SUFFIX}")):
        read_manifest(folder)  # the folder is a bundle that has lost its manifest, and this call reports that
    if not paths:
        raise SplitfireError(f"{folder} has no .safetensors{suffix} weights, and other formats are not read")
    for path in paths:
        if not is_file(path):
            raise SplitfireError(f"the weight shard {path.name} is missing from {folder}")
    return paths
