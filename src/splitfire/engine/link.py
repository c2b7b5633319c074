"""A worker's end of its socket to the gateway. It needs no torch, so it is up before that slow import."""

import contextlib
import threading
from collections.abc import Callable

from splitfire.protocol.messages import ToGateway, ToWorker, decode_to_worker
from splitfire.protocol.wire import Channel


class GatewayLink:
    """`deliver` gets each message on the link's own thread, and then None, however the gateway went."""

    def __init__(self, channel: Channel, deliver: Callable[[ToWorker | None], None]) -> None:
        self._channel = channel
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, args=[deliver], name="link", daemon=True).start()

    def send(self, message: ToGateway) -> None:
        try:
            with self._sending:
                self._channel.send(message)
        except OSError:
            self._channel.interrupt()

    def _receive(self, deliver: Callable[[ToWorker | None], None]) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    deliver(self._channel.receive(decode_to_worker))
        finally:
            deliver(None)
