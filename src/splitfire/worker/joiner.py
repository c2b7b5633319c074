"""Keeps a worker joined to every process of every gateway that it was given, and rejoins when a link is lost."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence

from splitfire.protocol.messages import GIVE_UP_S, Failed, decode_to_worker
from splitfire.protocol.wire import HandshakeError
from splitfire.worker.dial import Dialled, GatewayAddress, dial
from splitfire.worker.link import GatewayLink
from splitfire.worker.server import Worker

log = logging.getLogger(__name__)

RETRY_S = 0.5
_REFUSED_RETRY_S = 5.0
_DIALS_PER_PROCESS = 4  # in one round; the kernel gives each connection to any of a gateway's processes


class Joiner:
    """Runs a thread for each address. If every gateway refuses the worker, the worker gives up.

    A refusal by only some of them is logged, so that one misconfigured gateway cannot take the fleet down.
    """

    def __init__(self, worker: Worker, addresses: Sequence[GatewayAddress], secret: str, log_level: int) -> None:
        """`log_level` is that of the lines that say whom the worker has joined or is waiting for."""
        self._worker = worker
        self._secret = secret
        self._log_level = log_level
        self._refusals = dict.fromkeys(addresses, "")
        self._links: dict[str, GatewayLink] = {}  # by gateway id, since two addresses may lead to one gateway
        self._joining = threading.Lock()
        for address in addresses:
            threading.Thread(target=self._stay_joined, args=[address], name="join", daemon=True).start()

    def _stay_joined(self, address: GatewayAddress) -> None:
        links: list[GatewayLink] = []
        processes = 1
        is_waiting = False
        while not self._worker.draining:
            links = [link for link in links if not link.closed.is_set()]
            try:
                for _ in range(_DIALS_PER_PROCESS * processes):
                    if len(links) < processes:
                        dialled = dial(address, self._secret)
                        processes = dialled.processes
                        if link := self._join(dialled, address):
                            links.append(link)
                is_waiting = False
                self._refusals[address] = ""
            except OSError as error:
                if not is_waiting:
                    log.log(self._log_level, "Waiting for the gateway at %s (%s)", address, error.strerror or error)
                is_waiting = True
                self._refusals[address] = ""
            except HandshakeError as error:
                self._refused(address, f"cannot join {address}: {error}")
            except _RefusedError as error:
                self._refused(address, f"the gateway at {address} refused this worker: {error}")
            time.sleep(RETRY_S)

    def _join(self, dialled: Dialled, address: GatewayAddress) -> GatewayLink | None:
        """Introduce the worker on a new connection, unless it has a link to that process already."""
        worker = self._worker
        channel = dialled.channel
        with self._joining, contextlib.ExitStack() as close_unless_joined:
            close_unless_joined.enter_context(channel)
            self._links = {gateway: link for gateway, link in self._links.items() if not link.closed.is_set()}
            if dialled.gateway and dialled.gateway in self._links:
                return None
            channel.socket.settimeout(GIVE_UP_S)
            channel.send(worker.ready)
            answer = channel.receive(decode_to_worker)
            channel.socket.settimeout(None)
            if isinstance(answer, Failed):
                raise _RefusedError(answer.message)
            # Send the first report directly, because the relay that sends the later reports takes a moment to start.
            channel.send(worker.gateways.state)
            link = GatewayLink(channel, dialled.gateway)
            self._links[dialled.gateway] = link
            close_unless_joined.pop_all()
        worker.add_link(link)
        link.listen(worker.deliver)
        log.log(self._log_level, "Joined %s as %s, with the role %s", address, worker.ready.id, worker.ready.role)
        return link

    def _refused(self, address: GatewayAddress, reason: str) -> None:
        is_news = self._refusals[address] != reason
        self._refusals[address] = reason
        if all(self._refusals.values()) and not self._worker.gateways.links:
            self._worker.give_up(reason)
        elif is_news:
            log.warning("Going on without one gateway: %s", reason)
        time.sleep(_REFUSED_RETRY_S)


class _RefusedError(Exception):
    """The gateway does not take this worker, for the reason given."""
