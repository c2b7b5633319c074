"""Starts ranks as processes of this machine."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from splitfire.protocol.ranks import Place, Summons
from splitfire.spawn import describe_exit, spawn

_OWN_WORDS_S = 0.2


class LocalLauncher:
    host = "127.0.0.1"

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places

    def launch(self, summonses: Sequence[Summons], ended: Callable[[str], None]) -> None:
        start_ranks(summonses, ended)


def start_ranks(summonses: Sequence[Summons], ended: Callable[[str], None]) -> None:
    def watch(process: subprocess.Popen[bytes], rank: int) -> None:
        status = process.wait()
        time.sleep(_OWN_WORDS_S)  # if it said why, that is the better cause
        ended(f"rank {rank} {describe_exit(status)}")

    for summons in summonses:
        process = spawn("splitfire.engine.rank", stdin=subprocess.PIPE)
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(msgspec.msgpack.encode(summons))
        threading.Thread(target=watch, args=[process, summons.rank], name="rank", daemon=True).start()
