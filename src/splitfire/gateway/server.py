"""Runs the HTTP server until it is told to stop or its worker dies."""

import asyncio
import gc
import logging
import signal
import socket

from aiohttp import web

from splitfire.errors import SplitfireError
from splitfire.gateway.process import WorkerProcess
from splitfire.gateway.routes import build_app
from splitfire.gateway.service import Gateway

log = logging.getLogger(__name__)


async def run_server(gateway: Gateway, process: WorkerProcess, listener: socket.socket, api_key: str | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(build_app(gateway, api_key), handler_cancellation=True, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        host, port = listener.getsockname()[:2]
        site = web.SockSite(runner, listener, backlog=2048)
        try:
            listener.listen()
        except OSError as error:  # another server took the port while this one loaded
            raise SplitfireError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        await site.start()
        gc.freeze()
        ready = gateway.fleet[0].ready
        log.info(
            "Serving %s at %s/v1 (%s, %s, kernels: %s; context %s, KV for %s tokens)",
            *(gateway.name, site.name, ready.device, ready.dtype, ready.kernels),
            *(f"{gateway.context:,}", f"{ready.pages * ready.page_size:,}"),
        )
        endings = [asyncio.create_task(event.wait()) for event in (stop, gateway.fleet[0].closed)]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        gateway.close()
        await runner.cleanup()
    if not stop.is_set():
        raise SplitfireError(process.describe_exit())
