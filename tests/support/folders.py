"""For tests that copy, compress and compare small folders."""

import contextlib


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def quietly(total):
    """In place of a progress bar."""
    return contextlib.nullcontext(lambda size: None)
