"""How much of this machine the process may use, counting a container's limits."""

import contextlib
import math
import os
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def usable_threads() -> int:
    threads = torch.get_num_threads()  # the physical cores, or OMP_NUM_THREADS
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        threads = min(threads, math.ceil(quota / period))
    return threads


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int((_CGROUP / "memory.max").read_text()))
    return free
