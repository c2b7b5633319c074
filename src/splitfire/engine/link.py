"""A worker's end of its socket to the gateway. It needs no torch, so it is up before that slow import."""

import os
import socket
import threading
from queue import SimpleQueue

from splitfire.protocol.messages import HEADER, ToGateway, ToWorker, decode_to_worker, frame


class GatewayLink:
    """When the gateway goes, however it goes, this process ends at once and frees its device."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: SimpleQueue[ToWorker | None] = SimpleQueue()  # None only wakes the reader
        self._connection = connection
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, name="link", daemon=True).start()

    def send(self, message: ToGateway) -> None:
        try:
            with self._sending:
                self._connection.sendall(frame(message))
        except OSError:
            os._exit(0)

    def _receive(self) -> None:
        stream = self._connection.makefile("rb")
        try:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                self.inbox.put(decode_to_worker(stream.read(HEADER.unpack(header)[0])))
        finally:
            os._exit(0)
