"""A bundle's manifest: which files it holds, and where each tensor is in them. docs/compression.md has the format."""

import hashlib
import json
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from splitfire.errors import SplitfireError

MANIFEST = "splitfire-bundle.json"
SUFFIX = ".sfz"  # follows the name of each file that is coded
VERSION = 1
CHUNK_BYTES = 1 << 20

Size = Annotated[int, Meta(ge=0)]


class Segment(Struct, omit_defaults=True):
    """A tensor or, without a name, the bytes before or after one."""

    size: Size
    chunks: list[tuple[Size, str]]  # each one's coded size, and the XXH3-64 of its original bytes
    name: str = ""
    dtype: str = ""
    shape: tuple[Size, ...] = ()

    @property
    def coded_size(self) -> int:
        return sum(size for size, _ in self.chunks)


class File(Struct, omit_defaults=True):
    name: str
    size: Size
    sha256: str
    segments: list[Segment] | None = None  # None for a file that is copied as it is
    kept_as: str = ""  # its name in the bundle, if that is another

    @property
    def path(self) -> str:
        return self.kept_as or self.name + SUFFIX * bool(self.segments)


class _Envelope(Struct):
    version: int
    checksum: str = ""
    files: msgspec.Raw = msgspec.Raw()


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def encode_manifest(files: list[File]) -> bytes:
    body = msgspec.json.encode(files)
    return msgspec.json.encode(_Envelope(VERSION, hashlib.sha256(body).hexdigest(), msgspec.Raw(body))) + b"\n"


def read_manifest(folder: Path) -> dict[str, File]:
    try:
        return _decode((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    except FileNotFoundError:
        raise SplitfireError(f"{folder} is not a whole bundle: it has no {MANIFEST}") from None
    except OSError as error:
        raise SplitfireError(f"cannot read {folder / MANIFEST}: {error.strerror}") from None


def entry_of(path: Path) -> tuple[Path, File]:
    """For one of a bundle's coded files: the bundle's folder, and what its manifest says of the file."""
    folder = next(filter(is_bundle, path.parents), path.parent)
    if not (file := read_manifest(folder).get(path.relative_to(folder).as_posix().removesuffix(SUFFIX))):
        raise SplitfireError(f"{path} is not part of its bundle")
    return folder, file


def check_copies(folder: Path, names: Collection[str]) -> None:
    """If the folder is a bundle, it should have just those of the files that it was made with."""
    if not (files := read_manifest(folder) if is_bundle(folder) else None):
        return
    for name in sorted(set(names) - {MANIFEST}):
        try:
            if name in files:
                check_digest(folder, files[name], hashlib.sha256((folder / name).read_bytes()).hexdigest())
            elif (folder / name).exists():
                raise SplitfireError(f"{folder / name} is not part of its bundle: decompress it to change a model")
        except OSError as error:
            raise SplitfireError(f"the bundle {folder} is damaged: {name}: {error.strerror}") from None


def check_digest(folder: Path, file: File, sha256: str) -> None:
    if sha256 != file.sha256:
        raise SplitfireError(
            f"the bundle {folder} is damaged: {file.name} is not as it was when it was compressed; "
            "copy it again, byte for byte (git may change line ends)"
        )


@lru_cache(2)
def _decode(data: bytes, path: Path) -> dict[str, File]:
    try:
        envelope = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=_Envelope)
        if envelope.version > VERSION:
            raise SplitfireError(f"{path.parent} is a bundle of version {envelope.version}: upgrade splitfire")
        files = msgspec.json.decode(envelope.files, type=list[File])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SplitfireError(f"{path} is damaged: {error}") from None
    if envelope.version < 1 or hashlib.sha256(msgspec.json.encode(files)).hexdigest() != envelope.checksum:
        raise SplitfireError(f"{path} is damaged: its checksum does not match")
    for file in files:
        for name in map(PurePosixPath, (file.name, file.path)):
            if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in str(name):
                raise SplitfireError(f"{path} names a file outside its folder: {str(name)!r}")
        if any(len(one.chunks) != -(-one.size // CHUNK_BYTES) for one in file.segments or ()):
            raise SplitfireError(f"{path} is damaged: the chunks of {file.name} do not add up")
    return {file.name: file for file in files}
