"""Runs a gateway's main process, which takes the signals and, for `serve`, keeps the workers."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import uvloop

from splitfire.errors import SplitfireError
from splitfire.gateway.front import Front
from splitfire.gateway.http.dashboard import PAGE_PATH
from splitfire.gateway.http.logs import background_log
from splitfire.gateway.http.server import HttpServer
from splitfire.gateway.processes.assembly import assemble
from splitfire.gateway.processes.children import Children
from splitfire.gateway.service import Gateway
from splitfire.protocol.messages import Ready

log = logging.getLogger(__name__)

_TERMINAL_CHECK_S = 2.0

# Starts the workers, and returns an event that is set if they are lost for good.
StartWorkers = Callable[[Gateway], Awaitable[asyncio.Event]]


def run_gateway(front: Front, folder: Path, start_workers: StartWorkers | None = None) -> None:
    """Serve until a signal arrives, and then drain. A second signal stops the server at once."""
    server = assemble(front.settings, folder, front.keys, is_main=True)
    uvloop.run(_run(front, server, start_workers))


async def _run(front: Front, server: HttpServer, start_workers: StartWorkers | None) -> None:
    gateway = server.gateway
    children = Children(gateway, front)
    supervising = asyncio.create_task(children.run())
    # This task ends only by raising, when a child cannot start. Children that have drained are no failure.
    child_failed = asyncio.create_task(_until_it_raises(supervising))
    workers_lost = await start_workers(gateway) if start_workers else asyncio.Event()
    signals = _take_signals(front, server, children)
    with background_log(gateway.metrics.log_line_dropped):
        async with server:
            ports = front.ports[0]
            if ports.private:
                server.listen_privately(ports.private)
            interruptions = [signals.acquire, workers_lost.wait, lambda: asyncio.shield(child_failed)]
            if await _finishes_first(children.wait_for_workers(len(gateway.fleet.workers)), interruptions):
                _announce(gateway, server.listen(ports.public))
                await _finishes_first(asyncio.Event().wait(), interruptions)
            if not workers_lost.is_set() and not child_failed.done():
                children.drain()
                if open_requests := gateway.fleet.answering + gateway.fleet.open_in_other_processes:
                    log.info("Letting %d open requests finish; signal again to stop now", open_requests)
                await _finishes_first(_drain(server, supervising), interruptions)
    if child_failed.done() and not child_failed.cancelled():
        child_failed.result()


def _take_signals(front: Front, server: HttpServer, children: Children) -> asyncio.Semaphore:
    """Reload on SIGHUP from now on, and return a semaphore that is released for each signal to stop."""
    signals = asyncio.Semaphore(0)

    def on_hangup() -> None:
        if front.is_hangup():
            log.info("Stopping, because the terminal has closed")
            signals.release()
        else:
            _reload(front, server)
            children.reload()

    def watch_terminal() -> None:
        front.check_terminal()
        loop.call_later(_TERMINAL_CHECK_S, watch_terminal)

    loop = asyncio.get_running_loop()
    watch_terminal()
    loop.add_signal_handler(signal.SIGINT, signals.release)
    loop.add_signal_handler(signal.SIGTERM, signals.release)
    loop.add_signal_handler(signal.SIGHUP, on_hangup)
    if front.reload_is_due:
        on_hangup()
    return signals


def _reload(front: Front, server: HttpServer) -> None:
    """Read the key file and the certificate again. Whichever is bad stays as it was."""
    gateway = server.gateway
    if front.key_file:
        try:
            gateway.replace_keys(front.read_keys())
            log.info("Reloaded the API keys: there are now %d", len(gateway.keys.all))
        except SplitfireError as error:
            gateway.metrics.reload_failed()
            log.error("Keeping the old API keys: %s", error)
    if front.settings.certificate:
        try:
            server.reload_certificate()
            log.info("Reloaded the certificate")
        except SplitfireError as error:
            gateway.metrics.reload_failed()
            log.error("Keeping the old certificate: %s", error)
    if not front.key_file and not front.settings.certificate:
        log.info("SIGHUP has nothing to reload, since there is no --key-file and no --ssl-certfile")


async def _drain(server: HttpServer, supervising: asyncio.Task[None]) -> None:
    """Wait for this process's requests, and then for the children, which drain at the same time."""
    await server.drain()
    await asyncio.shield(supervising)


async def _until_it_raises(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)
    await asyncio.Event().wait()


async def _finishes_first(work: Awaitable[object], interruptions: Sequence[Callable[[], Awaitable[object]]]) -> bool:
    """Wait for the work or for any of the interruptions, cancel the rest, and return whether the work has ended."""
    waits = [asyncio.ensure_future(wait) for wait in (work, *(interruption() for interruption in interruptions))]
    done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in pending:
        wait.cancel()
    for wait in done:
        wait.exception()  # A child's failure is raised by the caller, once the server has closed.
    return done == {waits[0]}


def _announce(gateway: Gateway, url: str) -> None:
    for worker in gateway.fleet.workers.values():
        if worker is worker.replicas[0]:  # replicas start together
            log.info(worker.ready.describe_start())
            log.info(worker.ready.describe_backends())
    log.info(
        "Serving %s at %s/v1 (%s), with a dashboard at %s%s", gateway.name, url, _describe(gateway), url, PAGE_PATH
    )


def _kv_tokens(worker: Ready) -> int:
    """Return the tokens that a worker's pool holds, after the windows and states of one request."""
    return worker.groups.longest_request(worker.pages) if worker.groups else worker.pages * worker.page_size


def _describe(gateway: Gateway) -> str:
    """Summarise the fleet for the log line that announces the server."""
    workers = [worker.ready for worker in gateway.fleet.workers.values()]
    if not workers:
        return "waiting for workers to join"
    first = workers[0]
    devices = " ".join(dict.fromkeys(device for ready in workers for device in ready.device.split()))
    if first.layout.ranks > 1:
        devices += f" with {first.layout}"
    kv_tokens = min(map(_kv_tokens, workers))
    summary = (
        f"{devices}, {first.identity.dtype}, kernels: {first.kernels}; "
        f"context {gateway.context:,}, KV for {kv_tokens:,} tokens"
    )
    if len(workers) > 1:
        return f"{len(workers)} workers on {summary} each"
    return summary
