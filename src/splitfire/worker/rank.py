"""The process of a rank other than the leader. It reads its `RankArgs` from standard input."""

import logging
import os
import sys
import traceback
from typing import TYPE_CHECKING

from splitfire.engine.ranks.connection import follow
from splitfire.libc import die_with_parent
from splitfire.protocol.ranks import decode_rank_args

if TYPE_CHECKING:
    from splitfire.engine.ranks.follower import Replica


def lead(replica: "Replica") -> None:
    from splitfire.worker.replicas import serve_replica  # which imports torch, and so must wait for the heartbeats

    serve_replica(replica)


if __name__ == "__main__":
    die_with_parent()
    logging.basicConfig(format="%(message)s")
    try:
        follow(decode_rank_args(sys.stdin.buffer.read()), lambda: os._exit(0), lead)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # without waiting for threads that may be stuck on the device
