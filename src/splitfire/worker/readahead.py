"""Reads a model's files into the system's cache while torch is being imported, so that a cold disk is not idle."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from splitfire.checkpoint.files import weight_files
from splitfire.errors import SplitfireError
from splitfire.protocol.messages import Start

_STEP_BYTES = 64 << 20
_CGROUP = Path("/sys/fs/cgroup")


def read_ahead(started: Future[Start], is_loading: Callable[[], bool]) -> None:
    """Read the weight files until `is_loading` returns false, or half of the free memory is filled.

    Errors are ignored here, because the loader reports any trouble with the files.
    """
    start = started.result()
    # With Ray, parts of the files are for other machines. Of several workers on a machine, only the first reads ahead.
    if start.options.ray or start.info.share[0]:
        return
    with contextlib.suppress(OSError, ValueError, SplitfireError), Path(os.devnull).open("wb") as sink:
        budget_bytes = _free_bytes() // 2
        for path in weight_files(Path(start.folder)):
            with path.open("rb") as file:
                while is_loading() and budget_bytes > 0:
                    read_bytes = os.sendfile(sink.fileno(), file.fileno(), None, _STEP_BYTES)
                    if not read_bytes:
                        break
                    budget_bytes -= read_bytes


def _free_bytes() -> int:
    """Return how much the system's cache can grow. Beyond that, reading ahead would evict what was read first."""
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # there is no cgroup, or its limit is "max"
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        return min(free, limit - used)  # the cache counts toward a container's limit
    return free
