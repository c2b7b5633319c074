"""Identifies a model by content. Names and headers cannot tell two fine-tunes apart."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from pathlib import Path

import msgspec

from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.draft import draft_files
from splitfire.checkpoint.files import read_json, read_text, weight_files
from splitfire.checkpoint.manifest import SUFFIX, entry_of
from splitfire.checkpoint.vocabulary import tokenizer_file
from splitfire.errors import SplitfireError

_SHA256 = re.compile(r"[0-9a-f]{64}")


def fingerprint(folder: Path) -> str:
    """A digest of the config and the weights. It reads every byte the first time that it meets a local folder."""
    digests = sorted(map(_content_digest, weight_files(folder)))
    return hashlib.sha256(msgspec.json.encode([read_model_config(folder), digests], order="sorted")).hexdigest()


def draft_fingerprint(folder: Path) -> str:
    """Its config counts as its writers lay it out, however it has been saved since."""
    config = _text_digest(json.dumps(read_json(folder / "config.json"), indent=2) + "\n")
    return _text_digest(config + "".join(map(_content_digest, draft_files(folder))))


def tokenizer_fingerprint(folder: Path) -> str:
    """Likewise. The file is large, so it is laid out again without being decoded."""
    text = read_text(path := tokenizer_file(folder))
    if path.suffix != ".json":
        return _text_digest("".join(f"{' '.join(words)}\n" for words in map(str.split, text.split("\n")) if words))
    try:
        return _text_digest(msgspec.json.format(text, indent=2))
    except (msgspec.DecodeError, RecursionError) as error:
        raise SplitfireError(f"{path} is not a tokenizer: {error}") from None


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _content_digest(path: Path) -> str:
    """A bundle has the identity of the model that it was made from."""
    return entry_of(path)[1].sha256 if path.suffix == SUFFIX else _file_digest(path.resolve())


def _file_digest(path: Path) -> str:
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # the hub's cache names a file by its SHA-256
        return path.name
    note = _note_path(path)
    with contextlib.ExitStack() as locked:
        with contextlib.suppress(OSError):  # with nowhere to write, hash again next time
            note.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(locked.enter_context(note.open("ab")), fcntl.LOCK_EX)  # one worker hashes for them all
        with contextlib.suppress(OSError, UnicodeDecodeError):
            if _SHA256.fullmatch(digest := note.read_text()):  # a torn note does not match
                return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with contextlib.suppress(OSError):
            note.write_text(digest)
    return digest


def _note_path(path: Path) -> Path:
    """Where this version of the file has its digest remembered. Any write changes ctime, even one that resets mtime."""
    stat = path.stat()
    version = os.fsencode(f"{path}\0{stat.st_ino}\0{stat.st_size}\0{stat.st_mtime_ns}\0{stat.st_ctime_ns}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "splitfire" / "digests-v1" / hashlib.sha256(version).hexdigest()
