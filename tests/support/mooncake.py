"""A real `mooncake_master`, for tests that run in a network namespace of their own."""

import contextlib
import itertools
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

from splitfire.kv import mooncake_loader
from splitfire.kv.storage.store import StoreEntries
from splitfire.kv.tiers.store import StoreTier

from support.hosts import is_isolated
from support.servers import wait_for

# Below the ports that the system deals out. There, one could be taken already, or a probe could be dealt the very port
# that it dials and connect to itself, which would both pass for the master and keep the master from binding.
_PORTS = itertools.count(20100, 2)
KEPT = []  # whatever holds buffers that are registered with the shared client


class Master:
    """With a client that gives the store some memory."""

    def __init__(self, *flags, segment_bytes=64 << 20):
        assert is_isolated()
        self.address, self._flags = ("127.0.0.1", next(_PORTS)), flags
        self.name = "{}:{}".format(*self.address)
        self.start()
        self.client = mooncake_loader.load("store", "").MooncakeDistributedStore()
        assert self.client.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 4 << 20, "tcp", "", self.name) == 0

    def start(self):
        host, port = self.address
        flags = f"--rpc_address={host} --rpc_port={port} --metrics_host={host} --metrics_port={port + 1}".split()
        command = [Path(sys.executable).with_name("mooncake_master"), *flags, *self._flags]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_for(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.address) == 0


shared_master = cache(Master)  # it ends with the namespace


@contextlib.contextmanager
def one_client():
    """Gives the shared master's address. Engines made meanwhile use its client: each new one would cost a second."""

    def probe(tier):
        tier._client = master.client
        if not tier._carriers.ranks:
            tier._carriers.use_leader(StoreEntries(master.client))
        KEPT.append(tier)  # its buffers stay registered

    master = shared_master()
    with mock.patch.object(StoreTier, "_probe", probe):
        yield master.address
