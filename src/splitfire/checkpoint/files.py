"""Reads a model folder's files, however an editor saved them, or says what is wrong with them."""

import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from splitfire.checkpoint.manifest import SUFFIX, is_bundle, read_manifest
from splitfire.errors import SplitfireError

T = TypeVar("T")
INDEX = "model.safetensors.index.json"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with plain line ends."""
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
    """For a name from a file, which may be one that `Path.is_file` would raise an error for."""
    return os.path.isfile(path)  # noqa: PTH113


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(text := read_text(path))
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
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
    """Check a file's values against `shape`. A null means that the value is not set."""
    try:
        return msgspec.convert({key: value for key, value in values.items() if value is not None}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise SplitfireError(f"{path}: {error}") from None


def read_header(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    """Of a safetensors file that its library has accepted: where the tensors begin, and what is said of each."""
    size = int.from_bytes(file.read(8), "little")
    return 8 + size, {name: about for name, about in json.loads(file.read(size)).items() if name != "__metadata__"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def indexed_shards(folder: Path) -> list[str]:
    """The shard names that the folder's index lists; none without an index."""
    if not (folder / INDEX).exists():
        return []
    return sorted(set(typed(read_json(folder / INDEX), _Index, folder / INDEX).weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    """In a bundle they are the coded ones."""
    suffix = SUFFIX if is_bundle(folder) else ""
    if (single := folder / f"model.safetensors{suffix}").is_file():
        return [single]
    paths = [folder / (name + suffix) for name in indexed_shards(folder)]
    paths = paths or sorted(folder.glob(f"*.safetensors{suffix}"))
    if not suffix and not any(map(is_file, paths)) and any(folder.glob(f"*{SUFFIX}")):
        read_manifest(folder)  # which says that it is missing
    if not paths:
        raise SplitfireError(f"{folder} has no .safetensors{suffix} weights, and other formats are not read")
    for path in paths:
        if not is_file(path):
            raise SplitfireError(f"the weight shard {path.name} is missing from {folder}")
    return paths
