"""The file in which `splitfire check --tune` keeps the best tiles for one kind of card and one release of Triton."""

import logging
import os
import re
from pathlib import Path

import msgspec
import torch
from msgspec import Struct

from splitfire.errors import SplitfireError
from splitfire.kernels.gpu.matmul_tiles import MatmulTiles
from splitfire.kernels.gpu.tiles import AttentionTiles, next_power_of_2, tuning_key
from splitfire.kernels.specs import AttentionSpec

log = logging.getLogger(__name__)

FORMAT = 1  # raise it when a field of `Tile` changes its meaning


class _Entry(Struct):
    group: int  # query heads for each KV head
    tiles: AttentionTiles

    def __post_init__(self) -> None:
        """A memory plan uses the tiles before any kernel has tried them, so they have to make sense."""
        for tile in msgspec.structs.astuple(self.tiles):
            if tile.rows < self.group or tile.rows != next_power_of_2(tile.rows):
                raise ValueError("a tile's rows must be a power of two that holds a group of heads")


class _Versioned(Struct):
    format: int


class _File(_Versioned):
    card: str
    triton: str
    attention: dict[str, _Entry]  # by `tuning_key`
    matmuls: dict[str, MatmulTiles] = msgspec.field(default_factory=dict)  # by `MatmulKind.key`


def tiles_path(card: str, triton: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "splitfire" / "tiles" / re.sub(r"[^\w.]+", "-", f"{card} triton {triton}.json")


def load_tiles(card: str, triton: str) -> dict[str, AttentionTiles]:
    """Return the tuned tiles by `tuning_key`. There are none if the file is missing or cannot be used."""
    return {key: entry.tiles for key, entry in _read(card, triton).attention.items()}


def load_matmul_tiles(card: str, triton: str) -> dict[str, MatmulTiles]:
    return _read(card, triton).matmuls


def save_tiles(card: str, triton: str, spec: AttentionSpec, dtype: torch.dtype, tiles: AttentionTiles) -> Path:
    """Add the tiles to those of other shapes. A worker that starts meanwhile reads the old file or the new one."""
    file = _read(card, triton)
    file.attention[tuning_key(spec, dtype)] = _Entry(spec.group, tiles)
    return _write(card, triton, file)


def save_matmul_tiles(card: str, triton: str, tiles: dict[str, MatmulTiles]) -> Path:
    file = _read(card, triton)
    file.matmuls.update(tiles)
    return _write(card, triton, file)


def _write(card: str, triton: str, file: _File) -> Path:
    path = tiles_path(card, triton)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(file)))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SplitfireError(f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME to another folder") from None
    return path


def _read(card: str, triton: str) -> _File:
    path = tiles_path(card, triton)
    empty = _File(FORMAT, card, triton, {})
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).format
        if version == FORMAT:
            return msgspec.json.decode(data, type=_File)
        problem = f"it has format {version}, and this release reads format {FORMAT}"
    except (FileNotFoundError, NotADirectoryError):
        return empty
    except OSError as error:
        problem = str(error.strerror)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        problem = str(error)
    log.warning("Ignoring the tuned tiles in %s (%s): `splitfire check --tune` replaces them", path, problem)
    return empty
