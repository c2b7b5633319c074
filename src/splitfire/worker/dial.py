"""Connects to a gateway's HTTP port, and upgrades the connection to a worker's link."""

import contextlib
import email
import socket
from dataclasses import dataclass

from splitfire.protocol.messages import GATEWAY_HEADER, GIVE_UP_S, JOIN_PATH, JOIN_UPGRADE, PROCESSES_HEADER
from splitfire.protocol.tls_tunnel import through_tls
from splitfire.protocol.wire import Channel, HandshakeError
from splitfire.tls import Certificate

_CONNECT_S = 3.0
_MAX_HEADER_BYTES = 1 << 14


@dataclass(frozen=True)
class GatewayAddress:
    host: str
    port: int
    tls: bool = False
    ca_file: str | None = None  # what the gateway's certificate is checked against; None means the system's authorities

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Addresses:
    """Where the worker finds its gateways, and where it serves pages to its peers."""

    gateways: list[GatewayAddress]
    host: str | None  # None means the local address from which a gateway is reached
    port: int
    certificate: Certificate | None  # if given, the links to peers are encrypted
    ca_file: str | None


@dataclass(frozen=True)
class Dialled:
    """An authenticated connection to one of a gateway's processes."""

    channel: Channel
    local_host: str  # this machine's address, as the gateway was reached from
    gateway: str  # the process's id; empty for a release that has none
    processes: int  # how many processes share the gateway's port


def dial(address: GatewayAddress, secret: str) -> Dialled:
    """Connect and authenticate. Raises OSError if trying again may help, and otherwise HandshakeError."""
    with contextlib.ExitStack() as close_on_error:
        connection = socket.create_connection((address.host, address.port), _CONNECT_S)
        channel = close_on_error.enter_context(Channel(connection))
        channel.end_if_unacknowledged(GIVE_UP_S)
        local_host = connection.getsockname()[0]
        if address.tls:
            channel = close_on_error.enter_context(through_tls(connection, address.host, address.ca_file))
        lines = [f"GET {JOIN_PATH} HTTP/1.1", "Host: gateway", "Connection: Upgrade", f"Upgrade: {JOIN_UPGRADE}"]
        channel.socket.sendall("\r\n".join([*lines, "", ""]).encode())
        head = _read_head(channel, address)
        status = head[9:12]  # the three digits after "HTTP/1.1 "
        if status.startswith(b"5"):
            raise ConnectionError("it is identifying its weights, or shutting down")
        if status != b"101":
            raise HandshakeError("it takes no workers: --join needs the address of a `splitfire gateway`")
        channel.handshake_as_caller(secret)
        headers = email.message_from_bytes(head.partition(b"\r\n")[2])
        close_on_error.pop_all()
        return Dialled(channel, local_host, headers.get(GATEWAY_HEADER, ""), int(headers.get(PROCESSES_HEADER, 1)))


def _read_head(channel: Channel, address: GatewayAddress) -> bytes:
    head = b""
    try:
        while not head.endswith(b"\r\n\r\n") and len(head) < _MAX_HEADER_BYTES:
            head += channel.read(1)
    except ConnectionError:
        if address.tls:
            raise
        raise ConnectionError(f"it closed the connection; if it uses TLS, give --join https://{address}") from None
    return head
