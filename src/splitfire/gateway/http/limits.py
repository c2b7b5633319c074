"""The limits on what clients may hold of the HTTP server: its connections, its time and its memory."""

import contextlib
import resource
from dataclasses import dataclass, field

from aiohttp import web

_MOST_FILES = 1 << 20  # The hard limit may be infinite, which a soft limit cannot be.
_LEAST_SPARE_FILES = 128  # for workers' links, child processes and files


def connection_limit() -> int:
    """Raise this process's limit on open files as far as is allowed, and return how many may be connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than the hard limit that it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    spare = max(_LEAST_SPARE_FILES, soft // 16)
    return max(soft - spare, soft // 2)


@dataclass(frozen=True)
class HttpLimits:
    connections: int = field(default_factory=connection_limit)
    headers_s: float = 30  # from the first byte of a request to the end of its headers
    body_pause_s: float = 30  # how far a body may fall behind `body_bytes_per_s`
    body_bytes_per_s: float = 4096
    unread_s: float = 60  # how long a client may take nothing of a reply that has filled its connection's buffers
    # The bytes of the bodies that are being read and prepared. Medium and large bodies each have this much.
    intake_bytes: int = 512 << 20
    intake_bytes_per_key: int = 128 << 20
    intake_wait_s: float = 120  # how long a body may wait for room among those bytes
    image_bytes: int = 8 << 30  # of the files of open requests, which both the gateway and a worker hold


LIMITS = web.AppKey("limits", HttpLimits)
