"""Runs one of a gateway's other processes. Its arguments are the descriptors of its control socket and its two ports.

It is a whole gateway, which every worker joins. Only its totals and its monitoring routes belong to the main process.
"""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import time
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from splitfire.errors import RequestError, SplitfireError
from splitfire.gateway.front import Ports
from splitfire.gateway.http.auth import METRICS_PATH
from splitfire.gateway.http.dashboard import DATA_PATH
from splitfire.gateway.http.logs import background_log
from splitfire.gateway.http.server import HttpServer
from splitfire.gateway.keys.api_keys import ApiKeys
from splitfire.gateway.processes.assembly import assemble
from splitfire.gateway.processes.messages import Begin, Reload, Tally, read_command
from splitfire.gateway.service import Gateway
from splitfire.libc import die_with_parent
from splitfire.protocol.messages import JOIN_PATH
from splitfire.protocol.wire import frame

_MONITORING_PATHS = (METRICS_PATH, "/status", DATA_PATH)
_TALLY_S = 0.2
_POLL_S = 0.02
_JOINING_S = 5.0  # how long a replacement gives the workers to join it


async def _run(control: socket.socket, ports: Ports) -> None:
    reader, writer = await asyncio.open_connection(sock=control)
    begin = await read_command(reader)
    assert isinstance(begin, Begin) and ports.private
    server = assemble(begin.settings, Path(begin.folder), ApiKeys.of(begin.keys), is_main=False)
    gateway = server.gateway
    gateway.metrics.outbox = []
    gateway.usage_by_key.outbox = []
    async with aiohttp.ClientSession(f"http://127.0.0.1:{begin.main_port}") as main_process:
        server.app.middlewares.append(_forward_monitoring(main_process))
        if begin.is_replacement:
            server.app.middlewares.append(_wait_for_workers(gateway))
        with background_log(gateway.metrics.log_line_dropped):
            async with server:
                server.listen_privately(ports.private)
                serving = asyncio.create_task(_serve(server, ports.public, writer, begin.settings.starts_workers))
                while isinstance(command := await read_command(reader), Reload):
                    gateway.replace_keys(ApiKeys.of(command.keys))
                    with contextlib.suppress(SplitfireError):  # The main process has logged it.
                        server.reload_certificate()
                await server.drain()
                serving.cancel()


async def _serve(server: HttpServer, public: socket.socket, writer: asyncio.StreamWriter, awaits_worker: bool) -> None:
    """Start to take connections, and then send the main process a tally at intervals."""
    gateway = server.gateway
    writer.write(frame(_take_tally(gateway)))
    while awaits_worker and not gateway.fleet.healthy:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    server.listen(public)
    while True:
        writer.write(frame(_take_tally(gateway)))
        await asyncio.sleep(_TALLY_S)


def _take_tally(gateway: Gateway) -> Tally:
    fleet = gateway.fleet
    metrics = gateway.metrics
    tally = Tally(
        counters=metrics.counters.take(),
        observations=metrics.outbox or [],
        records=gateway.usage_by_key.outbox or [],
        moves=dict(fleet.moves),
        open_requests=len(fleet.requests),
        workers=sum(worker.accepting for worker in fleet.workers.values()),
    )
    metrics.outbox = []
    gateway.usage_by_key.outbox = []
    fleet.moves.clear()
    return tally


def _wait_for_workers(gateway: Gateway) -> Middleware:
    """Return the middleware that holds back a replacement's first requests, which would find no worker yet."""
    deadline_s = time.monotonic() + _JOINING_S

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        while time.monotonic() < deadline_s and request.path != JOIN_PATH and not gateway.fleet.healthy:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return await handler(request)

    return middleware


def _forward_monitoring(main_process: aiohttp.ClientSession) -> Middleware:
    """Return the middleware that has the main process answer the routes that report on the whole gateway."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _MONITORING_PATHS or request.method != "GET":
            return await handler(request)
        keys = {name: request.headers[name] for name in ("Authorization", "x-api-key") if name in request.headers}
        try:
            async with main_process.get(request.path, headers=keys) as reply:
                headers = {
                    name: reply.headers[name] for name in ("Content-Type", "Cache-Control") if name in reply.headers
                }
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
        except aiohttp.ClientError:
            raise RequestError("The server is starting or shutting down.", code="unavailable", status=503) from None

    return middleware


if __name__ == "__main__":
    die_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the main process passes on what they mean
        signal.signal(number, lambda *_: None)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("splitfire").setLevel(logging.INFO)
    # The main process logs the same events.
    for name in ("splitfire.gateway.fleet", "splitfire.gateway.http.join", "splitfire.text.model"):
        logging.getLogger(name).setLevel(logging.ERROR)
    control_socket, public_socket, private_socket = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    try:
        uvloop.run(_run(control_socket, Ports(public_socket, private_socket)))
    except SplitfireError as error:
        sys.exit(f"error: {error}")
    except ConnectionError:  # the main process has gone
        sys.exit(0)
