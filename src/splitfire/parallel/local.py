"""Starts ranks as processes of this machine."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from splitfire.protocol.ranks import RankArgs, RankPlacement
from splitfire.spawn import describe_exit, spawn

_REPORT_DELAY_S = 0.2  # the time allowed for an ended rank's own error message to arrive


class LocalLauncher:
    """A `Launcher` that starts every rank as a child of this process."""

    host = "127.0.0.1"

    def __init__(self, places: Sequence[RankPlacement]) -> None:
        self.places = places
        self._processes: list[subprocess.Popen[bytes]] = []

    def launch(self, all_rank_args: Sequence[RankArgs], ended: Callable[[str], None]) -> None:
        self._processes = start_ranks(all_rank_args, ended)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()


def start_ranks(all_rank_args: Sequence[RankArgs], ended: Callable[[str], None]) -> list[subprocess.Popen[bytes]]:
    """Start a process for each rank. When a rank ends, another thread calls `ended` with a description of how."""

    def watch(process: subprocess.Popen[bytes], rank: int) -> None:
        status = process.wait()
        time.sleep(_REPORT_DELAY_S)  # if the rank sent an error message, that explains more than its exit status
        ended(f"rank {rank} {describe_exit(status)}")

    processes = []
    for rank_args in all_rank_args:
        process = spawn("splitfire.worker.rank", stdin=subprocess.PIPE)
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(msgspec.msgpack.encode(rank_args))
        threading.Thread(target=watch, args=[process, rank_args.rank], name="rank", daemon=True).start()
        processes.append(process)
    return processes
