"""Turns a model's folder into a bundle, and back. Both ways stream, whatever the size of a file or a tensor."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from splitfire.bundle.coder import encode
from splitfire.bundle.reader import CodedFile
from splitfire.bundle.staging import PARTIAL, new_file, staged
from splitfire.bundle.threads import in_order
from splitfire.checkpoint.files import is_file, read_header, weight_files
from splitfire.checkpoint.manifest import (
    CHUNK_BYTES,
    MANIFEST,
    File,
    Segment,
    check_digest,
    encode_manifest,
    is_bundle,
    read_manifest,
)
from splitfire.errors import SplitfireError, first_line

Advance = Callable[[int], None]  # is told how many more of the original bytes are done
Progress = Callable[[int], contextlib.AbstractContextManager[Advance]]  # is given their total


def compress(source: Path, out: Path, progress: Progress) -> list[File]:
    if is_bundle(source):
        raise SplitfireError(f"{source} is a bundle already")
    shards, files = set(weight_files(source)), []
    with staged(out, MANIFEST) as stage:
        paths = sorted(_files_in(source, frozenset()))
        layouts = {path: _segments(path, needed=path in shards) for path in paths if path.suffix == ".safetensors"}
        with progress(sum(path.stat().st_size for path in paths)) as advance:
            for path in paths:
                files.append(file := File(path.relative_to(source).as_posix(), 0, "", layouts.get(path)))
                if file.name == "README.md" or "/." in f"/{file.name}":  # the hub and its client change or drop these
                    file.kept_as = f"splitfire-kept/{len(files)}"
                with path.open("rb") as original, new_file(stage / file.path) as target:
                    if file.segments:
                        file.sha256 = _code(original, target, file.segments, advance)
                    else:
                        file.sha256 = _write(iter(partial(original.read, CHUNK_BYTES), b""), target, advance)
                    file.size = original.tell()
        if (source / "README.md").is_file():  # as the bundle's own card, which may be edited
            shutil.copyfile(source / "README.md", stage / "README.md")
        with new_file(stage / MANIFEST) as target:
            target.write(encode_manifest(files))
    return files


def decompress(bundle: Path, out: Path, progress: Progress) -> list[File]:
    files = list(read_manifest(bundle).values())
    for file in files:  # whatever shows at once, before hours are spent on the rest
        with _original(bundle, file):
            pass
    with staged(out, "config.json") as stage, progress(sum(file.size for file in files)) as advance:
        for file in files:
            with _original(bundle, file) as chunks, new_file(stage / file.name) as target:
                check_digest(bundle, file, _write(chunks, target, advance))
                if target.tell() != file.size:
                    raise SplitfireError(f"{bundle / MANIFEST} is damaged: it has the wrong size for {file.name}")
    return files


def _files_in(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, since the hub's cache is made of them. A git repository's history is left out."""
    if folder.resolve() in above:
        raise SplitfireError(f"{folder} is a link to a folder that it is in")
    for path in folder.iterdir():
        if path.name.encode(errors="replace") != os.fsencode(path.name):
            raise SplitfireError(f"the name of {path.name!a} in {folder} is not UTF-8: rename it")
        if path.name == ".git" or path.name.endswith(PARTIAL):
            continue
        if path.is_dir():
            yield from _files_in(path, above | {folder.resolve()})
        elif path.is_file():
            yield path
        else:
            raise SplitfireError(f"{path} is a broken link, or not a plain file")


def _segments(path: Path, *, needed: bool) -> list[Segment] | None:
    """The header, then the tensors as they lie. None for a file that only looks like safetensors, and is no shard."""
    try:
        safe_open(path, framework="numpy")  # which checks that the tensors tile the rest of the file
    except SafetensorError as error:
        if not needed:
            return None
        raise SplitfireError(f"{path} is damaged or incomplete: {first_line(error)}") from None
    with path.open("rb") as file:
        start, tensors = read_header(file)
    return [Segment(start, [])] + [
        Segment(about["data_offsets"][1] - about["data_offsets"][0], [], name, about["dtype"], tuple(about["shape"]))
        for name, about in sorted(tensors.items(), key=lambda tensor: tensor[1]["data_offsets"])
    ]


def _code(original: BinaryIO, target: BinaryIO, segments: list[Segment], advance: Advance) -> str:
    """Fills in the segments' chunks, and returns the original's digest."""
    digest = hashlib.sha256()

    def chunks() -> Iterator[tuple[Segment, bytes]]:
        for segment in segments:
            for first in range(0, segment.size, CHUNK_BYTES):
                digest.update(data := original.read(min(CHUNK_BYTES, segment.size - first)))
                yield segment, data

    for (segment, data), (coded, checksum) in in_order(lambda one: (one, encode(one[1], one[0].dtype)), chunks()):
        target.write(coded)
        segment.chunks.append((len(coded), checksum))
        advance(len(data))
    if original.tell() != sum(segment.size for segment in segments) or original.read(1):
        raise SplitfireError(f"{original.name} changed while it was being compressed")
    return digest.hexdigest()


def _write(chunks: Iterable[bytes | memoryview], target: BinaryIO, advance: Advance) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        advance(target.write(chunk))
    return digest.hexdigest()


@contextlib.contextmanager
def _original(bundle: Path, file: File) -> Iterator[Iterable[bytes | memoryview]]:
    if file.segments:
        with CodedFile(bundle, file) as coded:
            yield (chunk.data for chunk in coded.stream())
    elif not is_file(bundle / file.path):
        raise SplitfireError(f"the bundle {bundle} is damaged: {file.path} is missing")
    else:
        with (bundle / file.path).open("rb") as copy:
            yield iter(partial(copy.read, CHUNK_BYTES), b"")
