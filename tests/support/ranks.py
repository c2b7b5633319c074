"""Engines of several ranks. The leader is this process, and the others serve one engine after another."""

import atexit
import contextlib
import gc
import os
import threading
from collections import defaultdict
from functools import cache

from torch.distributed import ProcessGroupGloo

from splitfire.engine.ranks.connection import follow
from splitfire.parallel.local import LocalLauncher
from splitfire.parallel.rank_group import RankGroup
from splitfire.protocol.layout import Layout
from splitfire.protocol.ranks import RankPlacement
from splitfire.worker.rank import lead

LAYOUTS = {"tp2": Layout(tp=2), "pp2": Layout(pp=2), "ep2": Layout(ep=2), "tp2 x pp2": Layout(tp=2, pp=2)}
_shared = defaultdict(dict)  # the rank groups of each launcher


def _share_gloo_devices():
    """Give each thread one gloo device for all of its groups.

    A device has a thread that wakes every 10 ms. A worker makes its groups once, but these tests make hundreds.
    """
    create_device = cache(lambda thread, hostname, create=ProcessGroupGloo.create_device: create(hostname=hostname))
    ProcessGroupGloo.create_device = staticmethod(lambda hostname: create_device(threading.get_ident(), hostname))


_share_gloo_devices()


class ThreadLauncher(LocalLauncher):
    """Runs ranks as threads, which start at once and see what a test has patched."""

    def launch(self, all_rank_args, ended):
        for rank_args in all_rank_args:
            threading.Thread(target=follow, args=[rank_args, lambda: None, lead], daemon=True).start()


def _on_failure(cause):
    os.write(2, f"a test's rank is lost: {cause}\n".encode())
    os._exit(1)


def _start(ranks, launcher=LocalLauncher, device="cpu"):
    rank_group = RankGroup(
        launcher([RankPlacement(device, ranks, threads=1, crowded=device != "cpu")] * ranks), _on_failure
    )
    atexit.register(rank_group._failure_lock.acquire, blocking=False)  # the ranks are about to go, with this process
    return rank_group


def _end(rank_group):
    rank_group._failure_lock.acquire(blocking=False)  # so that the end of its processes is no failure
    rank_group._kill()


def rank_group_of(ranks, launcher=LocalLauncher, name="", device="cpu"):
    """Return a shared rank group. Two engines that are in use at the same time need groups of different names."""
    key = ranks, name, device
    if key not in _shared[launcher]:
        _shared[launcher][key] = _start(ranks, launcher, device)
    return _shared[launcher][key]


def end_shared_processes():
    """A rank's process keeps threads and memory from each engine that it has served. Later engines get new ones."""
    for rank_group in _shared.pop(LocalLauncher, {}).values():
        _end(rank_group)


@contextlib.contextmanager
def own_rank_group(ranks):
    """Give a rank group whose processes end with the block. A shared one would go on holding a large model."""
    rank_group = _start(ranks) if ranks > 1 else None
    try:
        yield rank_group
    finally:
        if rank_group:
            _end(rank_group)
        gc.collect()  # for the leader's share
