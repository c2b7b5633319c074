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


class Joining:
    """Waits for a gateway on a thread, because a replica has to take its steps meanwhile.

    If the worker cannot join, it is stopped, and `problem` says why.
    """

    def __init__(self, worker: Worker, start: Start, addresses: Addresses) -> None:
        self._worker = worker
        self._start = start
        self._addresses = addresses
        self._tls = peer_tls(addresses.certificate, addresses.ca_file) if addresses.certificate else None
        self._joiner: Joiner | None = None
        self._problem = ""
        threading.Thread(target=self._join_or_stop, name="joining", daemon=True).start()

    @property
    def problem(self) -> str:
        return self._joiner.refusal if self._joiner else self._problem

    def _join_or_stop(self) -> None:
        try:
            self._join()
        except SplitfireError as error:
            self._problem = str(error)
            if not self._worker.is_first:  # the first replica ends with its problem as the error
                log.error("error: %s cannot join: %s", self._worker.ready.id, error)
            self._worker.drain()

    def _join(self) -> None:
        addresses = self._addresses
        secret = self._start.info.secret or ""
        announced: set[GatewayAddress] = set()
        while not (local_host := find_local_host(addresses.gateways, secret, announced)):
            time.sleep(RETRY_S)
        listener = bind(addresses.host or local_host, addresses.port)
        bound_host = listener.getsockname()[0]
        host = local_host if ip_address(bound_host).is_unspecified else bound_host
        open_to_peers(self._worker, listener, host, secret, self._start.options.transport, self._tls)
        self._joiner = Joiner(self._worker, addresses.gateways, secret, logging.INFO)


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
