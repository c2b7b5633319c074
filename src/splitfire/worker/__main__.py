"""Runs a worker process for `serve`. The gateway starts it, and passes the descriptor of the socket between them."""

import logging
import os
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import Future

from splitfire.engine.setup.digests import Digests
from splitfire.errors import SplitfireError
from splitfire.gc_freeze import importing
from splitfire.libc import die_with_parent
from splitfire.protocol.messages import HEARTBEAT_S, Failed, Report, Start, ToWorker, WorkerLoad
from splitfire.protocol.wire import Channel
from splitfire.sockets import bind
from splitfire.worker.link import GatewayLink
from splitfire.worker.readahead import read_ahead
from splitfire.worker.timings import StartupTimings


def main(descriptor: int) -> None:
    logging.basicConfig(format="%(message)s")
    timings = StartupTimings()
    started: Future[Start] = Future()

    def deliver(link: GatewayLink, message: ToWorker | None) -> None:
        if message is None:  # the gateway has gone: exit at once, whatever the loop is doing, to free the device
            os._exit(0)
        elif isinstance(message, Start):
            link.gateway = message.info.gateway
            started.set_result(message)
        else:
            serving.wait()
            worker.deliver(link, message)

    def beat_until_ready() -> None:
        while not ready.wait(HEARTBEAT_S):
            link.send(Report(WorkerLoad()))

    def lost(cause: str) -> None:
        """End the process because another rank has gone. During start-up, the gateway reports the cause."""
        if ready.is_set():
            logging.error("%s ends: %s", started.result().info.id, cause)
        else:
            link.send(Failed(cause))
        os._exit(1)

    ready = threading.Event()
    serving = threading.Event()
    link = GatewayLink(Channel(socket.socket(fileno=descriptor)))
    link.listen(deliver)
    digests = Digests(started)
    threading.Thread(target=beat_until_ready, name="starting", daemon=True).start()
    # Importing torch takes seconds. Meanwhile the gateway finds the model, and other threads read and hash its files.
    read_ahead_args = (started, lambda: "weights" not in timings.seconds)
    threading.Thread(target=read_ahead, args=read_ahead_args, name="read ahead", daemon=True).start()
    with importing():
        from splitfire.worker.dial import GatewayAddress
        from splitfire.worker.joiner import Joiner
        from splitfire.worker.peers import open_to_peers
        from splitfire.worker.replicas import start_replicas
        from splitfire.worker.server import Worker

    try:
        timings.end("imports")
        start = started.result()
        timings.end("finding the model")
        worker = Worker.start(start, digests, lost, timings)
        start_replicas(worker)
        has_replicas = worker.ready.layout.dp > 1
        if start.info.secret and (start.info.share[1] > 1 or has_replicas):
            host = worker.rank_group.host if worker.rank_group and has_replicas else "127.0.0.1"
            open_to_peers(worker, bind(host, 0), host, start.info.secret, start.options.transport)
    except SplitfireError as error:
        link.send(Failed(str(error)))
        return
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    ready.set()
    link.send(worker.ready)
    worker.add_link(link)
    serving.set()
    others = [GatewayAddress("127.0.0.1", port) for port in start.info.other_gateway_ports]
    Joiner(worker, others, start.info.secret or "", logging.DEBUG)
    worker.serve()


if __name__ == "__main__":
    die_with_parent()
    try:
        main(int(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # do not wait for threads, which may be stuck in a grammar or on the device
