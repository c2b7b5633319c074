"""A bundle's manifest: which files it holds, and where each tensor is in them. docs/compression.md has the format."""

import hashlib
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


def entry_of(path: Path) -> File:
    """For one of a bundle's coded files."""
    if not (file := read_manifest(path.parent).get(path.name.removesuffix(SUFFIX))):
        raise SplitfireError(f"{path} is not part of its bundle")
    return file


def check_copies(folder: Path, names: Collection[str]) -> None:
    """Of those files, the ones that the folder should have if it is a bundle."""
    for file in read_manifest(folder).values() if is_bundle(folder) else ():
        try:
            if file.name in names:
                check_digest(folder, file, hashlib.sha256((folder / file.name).read_bytes()).hexdigest())
        except OSError as error:
            raise SplitfireError(f"the bundle {folder} is damaged: {file.name}: {error.strerror}") from None


def check_digest(folder: Path, file: File, sha256: str) -> None:
    if sha256 != file.sha256:
        raise SplitfireError(f"the bundle {folder} is damaged: {file.name} is not as it was when it was compressed")


@lru_cache(2)
def _decode(data: bytes, path: Path) -> dict[str, File]:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version > VERSION:
            raise SplitfireError(f"{path.parent} is a bundle of version {envelope.version}: upgrade splitfire")
        files = msgspec.json.decode(envelope.files, type=list[File])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SplitfireError(f"{path} is damaged: {error}") from None
    if envelope.version < 1 or hashlib.sha256(msgspec.json.encode(files)).hexdigest() != envelope.checksum:
        raise SplitfireError(f"{path} is damaged: its checksum does not match")
    for file in files:
        name = PurePosixPath(file.name)
        if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in file.name:
            raise SplitfireError(f"{path} names a file outside its folder: {file.name!r}")
        if any(len(one.chunks) != -(-one.size // CHUNK_BYTES) for one in file.segments or ()):
            raise SplitfireError(f"{path} is damaged: the chunks of {file.name} do not add up")
    return {file.name: file for file in files}
