"""The worker process. A gateway starts it, and passes the file descriptor of the socket between them."""

import logging
import os
import socket
import sys
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

from splitfire.checkpoint.identity import draft_fingerprint, fingerprint
from splitfire.engine.link import GatewayLink
from splitfire.errors import SplitfireError
from splitfire.protocol.messages import Failed, Start


def main(descriptor: int) -> None:
    logging.basicConfig(format="%(message)s")
    link = GatewayLink(socket.socket(fileno=descriptor))
    received: Future[Start] = Future()
    digests: Future[tuple[str, str]] = Future()

    def identify() -> None:
        message = link.inbox.get()
        assert isinstance(message, Start)
        received.set_result(message)
        try:
            draft = draft_fingerprint(Path(message.options.draft)) if message.options.draft else ""
            digests.set_result((fingerprint(Path(message.folder)), draft))
        except (OSError, SplitfireError):
            return  # the loader says what is wrong with the files

    threading.Thread(target=identify, name="identify", daemon=True).start()
    # Importing torch takes seconds, in which the gateway finds the model and the thread above hashes it.
    from splitfire.engine.startup import start_engine
    from splitfire.engine.worker import Worker

    try:
        engine, ready = start_engine(received.result(), digests)
    except SplitfireError as error:
        link.send(Failed(str(error)))
        return
    link.send(ready)
    Worker(engine, link).serve()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # without waiting for threads that may be stuck in a grammar or on the device
