"""Opens a worker that an operator has started to its peers and its gateways, as soon as a gateway answers."""

import logging
import threading
import time
from ipaddress import ip_address

from splitfire.errors import SplitfireError
from splitfire.protocol.messages import Start
from splitfire.protocol.wire import HandshakeError
from splitfire.sockets import bind
from splitfire.tls import peer_tls
from splitfire.worker.dial import Addresses, GatewayAddress, dial
from splitfire.worker.joiner import RETRY_S, Joiner
from splitfire.worker.peers import open_to_peers
from splitfire.worker.server import Worker

log = logging.getLogger(__name__)


def start_joining(worker: Worker, start: Start, addresses: Addresses) -> None:
    """Wait for a gateway on a thread, because a replica has to take its steps meanwhile."""
    tls = peer_tls(addresses.certificate, addresses.ca_file) if addresses.certificate else None
    secret = start.info.secret or ""

    def join() -> None:
        announced: set[GatewayAddress] = set()
        while not (local_host := find_local_host(addresses.gateways, secret, announced)):
            time.sleep(RETRY_S)
        listener = bind(addresses.host or local_host, addresses.port)
        bound_host = listener.getsockname()[0]
        host = local_host if ip_address(bound_host).is_unspecified else bound_host
        open_to_peers(worker, listener, host, secret, start.options.transport, tls)
        Joiner(worker, addresses.gateways, secret, logging.INFO)

    def join_or_give_up() -> None:
        try:
            join()
        except SplitfireError as error:
            worker.give_up(str(error))

    threading.Thread(target=join_or_give_up, name="joining", daemon=True).start()


def find_local_host(gateways: list[GatewayAddress], secret: str, announced: set[GatewayAddress] | None) -> str | None:
    """Return the local address from which the first gateway that answers is reached, or None if none answers.

    Raises SplitfireError if every gateway refuses the connection for good. Unless `announced` is None, a gateway that
    does not answer is logged once, and added to it.
    """
    refusals = []
    for address in gateways:
        try:
            dialled = dial(address, secret)
        except HandshakeError as error:
            refusals.append(f"cannot join {address}: {error}")
        except OSError as error:
            if announced is not None and address not in announced:
                announced.add(address)
                log.info("Waiting for the gateway at %s (%s)", address, error.strerror or error)
        else:
            dialled.channel.socket.close()
            return dialled.local_host
    if len(refusals) == len(gateways):
        raise SplitfireError(refusals[0])
    return None
