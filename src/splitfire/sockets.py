"""Parses, checks and binds the addresses that operators give."""

import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from splitfire.errors import SplitfireError


def bind(host: str, port: int, *, shared: bool = False, port_flag: str = "--port") -> socket.socket:
    """Return a socket that is bound to the port but does not listen yet.

    Several `shared` sockets can listen on one port, and the kernel deals new connections among them.
    """
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", error)
        raise SplitfireError(f"cannot listen on {host} port {port}: {reason}; change --host or {port_flag}") from None
    return listener


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. Other names never count, since DNS can change."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def parse_address(text: str, flag: str, default_port: int) -> tuple[str, int]:
    """Return the host and port in `text`, which is HOST, HOST:PORT, or either of them as an http URL."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname and url.hostname.encode("idna") and url.port != 0:
            return url.hostname, url.port or default_port
    except ValueError:
        pass
    raise SplitfireError(f"{flag} {text!r} should be HOST:PORT, such as 10.0.0.1:{default_port}")


def base_url(url: str, flag: str = "--url") -> str:
    """Check a server's URL as clients are given it, and return it without a trailing slash or /v1."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid:
        raise SplitfireError(f"{flag} {url!r} should look like http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise SplitfireError(f"{flag} holds a user name, which would be shown with it: use --api-key")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
