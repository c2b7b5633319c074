"""How much of this machine the process may use, counting a container's limits."""

import contextlib
import math
import os
import socket
from pathlib import Path

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.kernels.base import Kernels
from splitfire.kernels.choose import choose_device, choose_dtype, choose_kernels
from splitfire.kernels.cpu.kernels import CpuKernels
from splitfire.protocol.messages import Start
from splitfire.protocol.ranks import DeviceReady, RankPlacement

_CGROUP = Path("/sys/fs/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
CUDA_CONTEXT_BYTES = 700 << 20  # the GPU memory that a process takes before it allocates anything


def machine_id() -> str:
    """Return an id that is the same in all of a machine's containers, until the machine restarts."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_threads() -> int:
    return min(torch.get_num_threads(), usable_cores())  # torch counts the physical cores, or obeys OMP_NUM_THREADS


def take_cores(index: int, count: int) -> int:
    """Keep this process to its share of the physical cores, and return how many threads to run there."""
    threads = max(1, usable_threads() // count)
    if count == 1 or not hasattr(os, "sched_setaffinity"):
        return threads
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    first = len(cores) * index // count
    end = len(cores) * (index + 1) // count
    share = list(cores.values())[first : max(end, first + 1)]
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            os.sched_setaffinity(int(thread.name), [cpu for core in share for cpu in core])
    return min(threads, len(share))


def init_device(start: Start, place: RankPlacement) -> tuple[Kernels, DeviceReady]:
    """Give this process its device or its cores, and choose its kernels."""
    config = read_model_config(Path(start.folder))
    device = choose_device(place.device)
    threads = 1
    if device.type == "cpu":
        threads = place.threads or take_cores(*place.cores)
    elif device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = choose_kernels(
        device, choose_dtype(start.options.dtype, config, device), config, threads, fp8_kv=start.options.fp8_kv
    )
    # torch's idle threads spin, on cores that the kernels and the gateway need.
    torch.set_num_threads(1 if isinstance(kernels, CpuKernels) else threads)
    alone = device.type == "cuda" and place.sharers == 1
    return kernels, DeviceReady(str(device), kernels.name, free_bytes(device, place.sharers), alone)


def free_bytes(device: torch.device, sharers: int = 1) -> int:
    """Return the memory that one of `sharers` ranks on a device may take, whether or not the others have theirs yet."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free if sharers == 1 else min(free, total // sharers - CUDA_CONTEXT_BYTES)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = total
    with contextlib.suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return min(free, total // sharers)
