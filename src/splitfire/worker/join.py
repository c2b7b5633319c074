"""Runs a worker that an operator starts, and that joins one or more gateways."""

import logging
import os
import signal

from msgspec.structs import replace

from splitfire.engine.setup.digests import Digests
from splitfire.errors import SplitfireError
from splitfire.protocol.messages import Start
from splitfire.worker.dial import Addresses
from splitfire.worker.joining import find_local_host, start_joining
from splitfire.worker.probes import Probes
from splitfire.worker.replicas import start_replicas
from splitfire.worker.server import Worker
from splitfire.worker.timings import StartupTimings

log = logging.getLogger(__name__)


def run_worker(start: Start, addresses: Addresses, probes: Probes, timings: StartupTimings) -> None:
    """Start a worker and serve the gateways. Return once the worker has drained."""
    secret = start.info.secret or ""
    digests = Digests.of(start)
    find_local_host(addresses.gateways, secret, announced=None)  # so that a wrong secret shows before the model loads
    worker = Worker.start(start, digests, _exit_on_lost_rank, timings)
    worker.ready = replace(worker.ready, gateways=len(addresses.gateways))
    log.info(worker.ready.describe_start())
    log.info(worker.ready.describe_backends())
    for number in (signal.SIGINT, signal.SIGTERM):  # the first signal drains the worker, and a second ends it
        signal.signal(number, lambda *_: os._exit(0) if worker.draining else worker.drain())
    probes.is_live = lambda: not worker.is_stalled
    probes.is_ready = lambda: bool(worker.gateways.links) and not worker.draining and not worker.is_stalled
    start_replicas(worker, addresses)
    start_joining(worker, start, addresses)
    worker.serve()
    if worker.problem:
        raise SplitfireError(worker.problem)


def _exit_on_lost_rank(cause: str) -> None:
    """End the process because a rank has gone. The loop may be waiting for that rank, so no exception would stop it."""
    log.error("error: %s", cause)
    os._exit(1)
