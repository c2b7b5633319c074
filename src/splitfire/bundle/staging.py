"""Writes a folder so that it appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from splitfire.errors import SplitfireError

PARTIAL = ".splitfire-partial"


@contextlib.contextmanager
def staged(out: Path, last: str) -> Iterator[Path]:
    """Gives a hidden folder to fill. What a killed run left of one is cleared away.

    An `out` that exists may be a mount, so it is filled from inside instead, and the file `last` arrives last.
    """
    try:
        if (exists := out.exists()) and (not out.is_dir() or any(one.name != PARTIAL for one in out.iterdir())):
            raise SplitfireError(f"{out} exists, and nothing is overwritten: give a new or an empty folder")
        stage = out / PARTIAL if exists else out.with_name(f".{out.name}{PARTIAL}")
        stage.mkdir(parents=True, exist_ok=True)
        with _locked(stage, out):
            try:
                for left in stage.iterdir():
                    shutil.rmtree(left) if left.is_dir() and not left.is_symlink() else left.unlink()
                yield stage
                for entry in sorted(stage.iterdir(), key=lambda one: one.name == last) if exists else ():
                    entry.rename(out / entry.name)
                stage.rmdir() if exists else stage.rename(out)
            except BaseException:
                shutil.rmtree(stage, ignore_errors=True)
                raise
    except OSError as error:
        raise SplitfireError(
            f"{out} was not written: {error.strerror}" + f" ({error.filename})" * bool(error.filename)
        ) from None


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """It is on the disk once the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(stage: Path, out: Path) -> Iterator[None]:
    descriptor = os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SplitfireError(f"another run is writing {out}") from None
        except OSError:  # a network file system that has no locks
            pass
        yield
    finally:
        os.close(descriptor)
