"""Times how a worker with several ranks saves and loads KV pages, and sends and receives them by TCP, on a CPU.

The ranks are processes that have only the pages of the model in CONFIG, a config.json. The best of the runs counts.

Usage: python benchmarks/rank_transfers.py CONFIG [--tp N] [--megabytes N] [--runs N]
"""

import argparse
import multiprocessing
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kv.memory import PageMemory
from splitfire.kv.pages import WorkerPages
from splitfire.kv.peers.transports import Tcp
from splitfire.kv.shard import Shard
from splitfire.kv.spec import KvSpec
from splitfire.kv.tier import FetchTask
from splitfire.kv.tiers.disk import DiskTier
from splitfire.parallel.calls import Caller, answer
from splitfire.parallel.mesh import Mesh
from splitfire.protocol.request import Peer, Request, Sources
from splitfire.protocol.wire import Channel, accept
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.transfers import Fetch, Save
from splitfire.sockets import bind

HOST = "127.0.0.1"
SECRET = secrets.token_hex()
KERNELS = Kernels(torch.device("cpu"), torch.bfloat16)


class TimedShard(Shard):
    def cpu_s(self) -> float:
        return time.process_time()


def new_memory(spec: KvSpec, count: int) -> PageMemory:
    memory = PageMemory(spec, count, KERNELS)
    memory.pages.fill_(1)
    return memory


def run_rank(listener: socket.socket, spec: KvSpec, count: int) -> None:
    shard = TimedShard(new_memory(spec, count), "")
    accept(listener, SECRET, lambda channel: answer(channel, lambda: shard))
    threading.Event().wait()


def run_peer(connection: socket.socket, page_bytes: int, count: int) -> None:
    """Take the pages and send them back, again and again."""
    page = memoryview(bytearray(page_bytes))
    while True:
        for _ in range(count):
            Channel(connection).fill(page)
        connection.recv(1)
        for _ in range(count):
            connection.sendall(page)


def in_child(work: Callable[..., None], *arguments: object) -> None:
    multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True).start()


def transfers(pages: WorkerPages, count: int, channel: Channel, folder: Path) -> dict[str, Callable[[], None]]:
    """Return one run's transfers, in the order in which they have to be made."""
    places = list(range(count))
    keys = [os.urandom(32) for _ in places]
    zeros = [0] * count
    disk = DiskTier(pages, zeros, folder, 1 << 40, "")
    tcp = Tcp(pages)

    def load() -> None:
        fetch = Fetch(Request("", [0], 1), Sources(), b"", 0, places, keys, zeros, [])
        task = FetchTask(fetch, Capacity(count, 1, 1, 1, 1), lambda _: None)
        disk.read(task)
        assert not task.pages, "the disk took too long"

    def receive() -> None:
        channel.socket.sendall(b"\0")
        tcp.receive(channel, Peer("", HOST, 0, ""), places, places)

    return {
        "save to disk": partial(disk.write, Save(keys, zeros, places, zeros, [])),
        "load from disk": load,
        "send by TCP": partial(tcp.send, channel, places),
        "receive by TCP": receive,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_bytes(options.config.read_bytes())
        blueprint = Blueprint(read_model_config(folder), KERNELS)
        specs = [blueprint.build(Mesh(rank, options.tp)).kv_spec for rank in range(options.tp)]
        page_bytes = blueprint.whole.kv_spec.kv_bytes
        count = max(1, options.megabytes * 10**6 // page_bytes)
        callers = []
        for spec in specs[1:]:
            with bind(HOST, 0) as listener:
                listener.listen()
                in_child(run_rank, listener, spec, count)
                callers.append(Caller(listener.getsockname(), SECRET))
        with socket.create_server((HOST, 0)) as listener:
            channel = Channel(socket.create_connection(listener.getsockname()))
            in_child(run_peer, listener.accept()[0], page_bytes, count)
        pages = WorkerPages(new_memory(specs[0], count), "", callers)

        def clocks() -> torch.Tensor:
            others_s = sum(call("cpu_s") for call in callers)
            return torch.tensor([time.perf_counter(), time.process_time(), others_s], dtype=torch.float64)

        best: dict[str, torch.Tensor] = {}
        for _ in range(options.runs):
            for name, transfer in transfers(pages, count, channel, folder).items():
                before = clocks()
                transfer()
                elapsed = clocks() - before
                best[name] = torch.minimum(best.get(name, elapsed), elapsed)
    print(f"--tp {options.tp}, {count} pages of {page_bytes / 1e6:.1f} MB; seconds for each GB:")
    for name, seconds in best.items():
        wall_s, leader_s, others_s = (seconds * 1e9 / (count * page_bytes)).tolist()
        print(f"{name}: {wall_s:.2f} in all; CPU time {leader_s:.2f} in the leader, {others_s:.2f} in the other ranks")


if __name__ == "__main__":
    main()
