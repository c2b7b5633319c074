"""Opens a worker to its peers: it serves its pages to them, and may read theirs."""

import socket
import uuid
from pathlib import Path

from msgspec.structs import replace

from splitfire.engine.worker import Worker
from splitfire.kv.ipc import CudaIpc
from splitfire.kv.lender import Lender
from splitfire.kv.memory import PageMemory
from splitfire.kv.peers import Holder, Peers, Prefiller
from splitfire.kv.transports import Tcp, Transport
from splitfire.protocol.request import Peer

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def open_to_peers(worker: Worker, listener: socket.socket, host: str, secret: str, transport: str) -> None:
    """`host` is the address under which peers find the listener."""
    machine = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
    own = Peer(uuid.uuid4().hex, host, listener.getsockname()[1], machine)
    transports = choose_transports(transport, worker.engine.runner.memory, own)
    Lender(listener, secret, worker.pager, transports)
    peers = Peers(own, secret, transports)
    worker.pager.tiers += [Prefiller(peers), Holder(peers)]
    worker.ready = replace(worker.ready, peer=own)


def choose_transports(name: str, memory: PageMemory, own: Peer) -> list[Transport]:
    """The best first. TCP reaches every peer."""
    direct = [CudaIpc(memory, own.machine)] if name == "auto" and memory.pages.is_cuda else []
    return [*direct, Tcp(memory)]
