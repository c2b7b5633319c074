"""Identifies a model by its content, because names and headers cannot tell two fine-tunes apart."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from pathlib import Path

import msgspec

from splitfire.checkpoint.config import read_stored_config
from splitfire.checkpoint.draft import draft_files
from splitfire.checkpoint.files import read_json, read_text, weight_files
from splitfire.checkpoint.manifest import SUFFIX, entry_of
from splitfire.checkpoint.vocabulary import tokenizer_file
from splitfire.errors import SplitfireError

_SHA256 = re.compile(r"[0-9a-f]{64}")


def fingerprint(folder: Path) -> str:
    """Return a digest of a model's config and weights. The first call for a local folder reads every byte."""
    digests = sorted(map(_content_digest, weight_files(folder)))
    config = msgspec.structs.replace(read_stored_config(folder), mtp_layers=0)
    encoded = msgspec.json.encode([config, digests], order="sorted")
    return hashlib.sha256(encoded).hexdigest()


def draft_fingerprint(folder: Path) -> str:
    """Return a digest of a draft head's config and weights.

    The config is first formatted as the tools that train heads write it, so that saving it again changes nothing.
    """
    config_text = json.dumps(read_json(folder / "config.json"), indent=2) + "\n"
    weight_digests = "".join(map(_content_digest, draft_files(folder)))
    return _text_digest(_text_digest(config_text) + weight_digests)


def tokenizer_fingerprint(folder: Path) -> str:
    """Return a digest of the tokenizer's file that does not depend on the file's spacing."""
    path = tokenizer_file(folder)
    text = read_text(path)
    if path.suffix != ".json":
        lines = (" ".join(line.split()) for line in text.split("\n"))
        return _text_digest("".join(f"{line}\n" for line in lines if line))
    try:
        # The file is large, so it is formatted again without being decoded.
        return _text_digest(msgspec.json.format(text, indent=2))
    except (msgspec.DecodeError, RecursionError) as error:
        raise SplitfireError(f"{path} is not a tokenizer: {error}") from None


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _content_digest(path: Path) -> str:
    """Return a weight file's SHA-256.

    For a bundle's coded file, that is the original file's SHA-256, so that a bundle has the identity of its model.
    """
    if path.suffix == SUFFIX:
        _, entry = entry_of(path)
        return entry.sha256
    return _file_digest(path.resolve())


def _file_digest(path: Path) -> str:
    """Return a file's SHA-256, and remember it on disk so that each version of the file is hashed only once."""
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # the hub's cache names a file by its SHA-256
        return path.name
    cache_file = _digest_cache_file(path)
    with contextlib.ExitStack() as stack:
        # The lock makes other workers wait while one worker hashes. If the cache cannot be written, carry on without
        # the lock, and hash again next time.
        with contextlib.suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(cache_file.open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(OSError, UnicodeDecodeError):
            digest = cache_file.read_text()
            if _SHA256.fullmatch(digest):  # a partly written digest does not match
                return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with contextlib.suppress(OSError):
            cache_file.write_text(digest)
    return digest


def _digest_cache_file(path: Path) -> Path:
    """Return where the digest of this version of the file is remembered."""
    stat = path.stat()
    # The version includes ctime because every write changes it, even if the writer then resets mtime.
    version = os.fsencode(f"{path}\0{stat.st_ino}\0{stat.st_size}\0{stat.st_mtime_ns}\0{stat.st_ctime_ns}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "splitfire" / "digests-v1" / hashlib.sha256(version).hexdigest()
