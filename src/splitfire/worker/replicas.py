"""Makes each data-parallel replica a worker of its own, with its own scheduler, caches and links to the gateways."""

import dataclasses
import logging

import msgspec
from msgspec.structs import replace

from splitfire.engine.build import engine_around
from splitfire.engine.loop import Engine
from splitfire.engine.ranks.commands import Lead
from splitfire.engine.ranks.follower import Replica
from splitfire.engine.ranks.lockstep import join_replicas
from splitfire.engine.setup.digests import Digests
from splitfire.engine.setup.machine import machine_id
from splitfire.kv.pages import WorkerPages
from splitfire.protocol.messages import Failed, Ready, Start
from splitfire.protocol.ranks import Serving
from splitfire.protocol.wire import Channel, accept
from splitfire.sockets import bind
from splitfire.worker.dial import Addresses, GatewayAddress
from splitfire.worker.joiner import Joiner
from splitfire.worker.joining import start_joining
from splitfire.worker.link import GatewayLink
from splitfire.worker.peers import open_to_peers
from splitfire.worker.server import Worker


class _Description(msgspec.Struct):
    """A replica's place as a worker."""

    ready: Ready
    addresses: Addresses | None  # None if a gateway has started the worker


class _OtherReplica(Worker):
    """A replica other than the first. Only the first ends the worker, and so only it can say why."""

    def __init__(self, replica: Replica, engine: Engine, ready: Ready) -> None:
        super().__init__(engine, ready, Digests.of(replica.start))
        self.is_first = False
        self._tell = replica.tell

    def give_up(self, problem: str) -> None:
        self._tell(Failed(problem))


def start_replicas(first: Worker, addresses: Addresses | None = None) -> None:
    """Have the other replicas, if there are any, start serving. `first` is the worker's first replica."""
    ready = first.ready
    layout = ready.layout
    rank_group = first.rank_group
    if not rank_group or layout.dp == 1:
        return
    pids = [ready.pid, *ready.other_pids]

    def ready_of(replica: int) -> Ready:
        pid, *other_pids = (pids[rank] for rank in layout.ranks_of(replica))
        return replace(
            ready,
            id=f"{ready.id}.{replica}" if replica else ready.id,
            pid=pid,
            other_pids=other_pids,
            weight_bytes=ready.weight_bytes // layout.dp,
            first_replica=ready.id,
        )

    for replica, rank in list(enumerate(layout.leaders))[1:]:
        own_addresses = None
        if addresses:
            is_here = rank_group.addresses[rank][0] == rank_group.host
            port = addresses.port and addresses.port + replica
            own_addresses = dataclasses.replace(addresses, host=addresses.host if is_here else None, port=port)
        description = msgspec.Raw(msgspec.msgpack.encode(_Description(ready_of(replica), own_addresses)))
        rank_group.send(Lead(first.engine.scheduler.capacity, first.engine.depth, description), [rank])
    leaders = [rank_group.addresses[rank] for rank in layout.leaders]
    first.keep_in_step(join_replicas(0, leaders, rank_group.secret))
    replies = rank_group.replies(Serving, layout.leaders[1:])
    waiting = [reply.gateway_address for reply in replies if reply.gateway_address]
    first.ready = replace(ready_of(0), replica_addresses=waiting)


def serve_replica(replica: Replica) -> None:
    """Serve gateways with a replica other than the first, for as long as the other replicas last."""
    start = replica.start
    command = replica.command
    description = msgspec.msgpack.decode(command.worker, type=_Description)
    pages = WorkerPages(replica.runner.memory, machine_id(), replica.runner.followers.callers)
    engine = engine_around(replica.runner, pages, start, command.capacity, command.depth)
    engine.scheduler.namespace = description.ready.identity.namespace
    worker = _OtherReplica(replica, engine, description.ready)
    worker.keep_in_step(replica.lockstep)
    worker.add_tiers(start, replica.lockstep.replica)
    if description.addresses:
        logging.getLogger("splitfire").setLevel(logging.INFO)  # say whom the replica has joined, or is waiting for
        start_joining(worker, start, description.addresses)
        replica.tell(Serving(None))
    else:
        replica.tell(Serving(_wait_for_starter(worker, start, replica.host)))
    worker.serve()


def _wait_for_starter(worker: Worker, start: Start, host: str) -> tuple[str, int]:
    """Open the replica to its peers, and return an address at which the gateway that started the worker can link."""
    secret = start.info.secret
    assert secret

    def serve_link(channel: Channel) -> None:
        channel.socket.settimeout(None)
        channel.send(worker.ready)
        link = GatewayLink(channel, start.info.gateway)
        worker.add_link(link)
        link.listen(worker.deliver)
        others = [GatewayAddress("127.0.0.1", port) for port in start.info.other_gateway_ports]
        Joiner(worker, others, secret, logging.DEBUG)
        link.closed.wait()

    open_to_peers(worker, bind(host, 0), host, secret, start.options.transport)
    listener = bind(host, 0)
    accept(listener, secret, serve_link)
    return host, listener.getsockname()[1]
