"""Holds what `serve` and `gateway` settle before their slow imports: the settings, the keys and the bound ports."""

import os
import signal
import socket
import sys
from dataclasses import dataclass

from msgspec import Struct

from splitfire.errors import SplitfireError
from splitfire.gateway.fleet.fleet import Limits
from splitfire.gateway.keys.api_keys import ApiKeys
from splitfire.gateway.keys.key_file import read_keys
from splitfire.sockets import bind
from splitfire.tls import Certificate


class GatewaySettings(Struct, frozen=True):
    """What each of a gateway's processes needs to know, apart from the keys."""

    names: list[str]  # of the model, the main one first
    limits: Limits
    token_reuse: bool
    processes: int
    certificate: Certificate | None
    traces_endpoint: str | None
    secret: str | None  # that workers join with; None if they cannot join
    starts_workers: bool  # true for `serve`
    images: bool = True  # whether a model that has a vision tower is shown images
    media_hosts: list[str] = []  # those from which an image's URL may be fetched


@dataclass(frozen=True)
class Ports:
    """The sockets of one gateway process."""

    public: socket.socket
    # A port on loopback that reaches this very process. Only a gateway with several processes has it.
    private: socket.socket | None = None


class Front:
    """Reads the keys and binds the ports, so that a mistake in either is reported before the model loads."""

    def __init__(
        self, settings: GatewaySettings, host: str, port: int, api_key: str | None, key_file: str | None
    ) -> None:
        self.settings = settings
        self.key_file = key_file
        self._api_key = api_key
        self.keys = self.read_keys()
        self.ports = _bind_ports(host, port, settings.processes)  # the first are this process's
        if settings.processes > 1:
            self._claim = _claim_port(*self.ports[0].public.getsockname()[:2])
        self.reload_is_due = False
        self._has_terminal = os.isatty(0)
        self._terminal_was_closed = False  # at the last check
        signal.signal(signal.SIGHUP, self._on_early_hangup)

    def read_keys(self) -> ApiKeys:
        return read_keys(self._api_key, self.key_file)

    def is_hangup(self) -> bool:
        """Tell whether a SIGHUP has come because the terminal has just closed, and so asks the server to stop."""
        has_closed = self._has_terminal and not os.isatty(0)
        self._has_terminal = os.isatty(0)
        return has_closed

    def check_terminal(self) -> None:
        """Call this every few seconds. If the server has outlived its terminal, a later SIGHUP then means a reload."""
        if self._terminal_was_closed:
            self._has_terminal = False
        self._terminal_was_closed = not os.isatty(0)

    def _on_early_hangup(self, *_: object) -> None:
        if self.is_hangup():
            signal.raise_signal(signal.SIGTERM)
        self.reload_is_due = True


def _claim_port(host: str, port: int) -> socket.socket:
    """Return a socket whose name keeps a second gateway off a shared port, which the kernel would let it use too."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0splitfire {host} {port}")
    except OSError:
        claim.close()
        raise SplitfireError(f"cannot listen on {host} port {port}: another gateway has it; change --port") from None
    return claim


def _bind_ports(host: str, port: int, processes: int) -> list[Ports]:
    listener = bind(host, port)
    if processes == 1:
        return [Ports(listener)]
    if sys.platform != "linux":
        raise SplitfireError("--gateway-processes needs Linux, which deals a port's connections among processes")
    # The first socket was not shared, so binding it has shown that no other server listens on this port.
    with listener:
        port = listener.getsockname()[1]
    return [Ports(bind(host, port, shared=True), bind("127.0.0.1", 0)) for _ in range(processes)]
