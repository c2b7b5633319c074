"""How pages' bytes get from one worker's memory to another's, once the two have agreed on which."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from splitfire.errors import first_line
from splitfire.kv.memory import PageMemory
from splitfire.protocol.peers import Attach, decode_handle
from splitfire.protocol.request import Peer
from splitfire.protocol.wire import Channel

log = logging.getLogger(__name__)

Dial = Callable[[Peer], Channel]


class Transport(ABC):
    name: str

    def __init__(self, memory: PageMemory) -> None:
        self._memory = memory

    def reaches(self, peer: Peer, dial: Dial) -> bool:
        return True

    @abstractmethod
    def send(self, channel: Channel, pages: list[int]) -> None:
        """The pages may be reused once this has returned or raised."""

    @abstractmethod
    def receive(self, channel: Channel, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        """Only if this returns do our pages hold theirs."""


class Tcp(Transport):
    """Host pages go straight to and from the socket. A GPU's pass through a small pinned buffer."""

    name = "tcp"

    def send(self, channel: Channel, pages: list[int]) -> None:
        for page in self._memory.reading(pages):
            channel.socket.sendall(page)

    def receive(self, channel: Channel, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        for page in self._memory.writing(ours):
            channel.fill(page)


class Attachment(ABC):
    """A hold on a peer's memory."""

    @property
    def usable(self) -> bool:
        return True

    @abstractmethod
    def copy(self, theirs: list[int], ours: list[int]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """The peer has ended."""


class Direct(Transport):
    """The receiver reads the sender's memory by itself."""

    def __init__(self, memory: PageMemory) -> None:
        super().__init__(memory)
        self._attached: dict[Peer, Attachment | None] = {}  # None for a peer whose memory is out of reach
        self._attaching: dict[Peer, threading.Lock] = {}

    @abstractmethod
    def handle(self) -> bytes:
        """What a peer needs to read our memory. Raises RuntimeError if it cannot be shared."""

    @abstractmethod
    def _attach(self, handle: bytes) -> Attachment:
        """Raises RuntimeError if the memory cannot be reached."""

    def reaches(self, peer: Peer, dial: Dial) -> bool:
        with self._attaching.setdefault(peer, threading.Lock()):
            if peer not in self._attached:
                self._hold(peer, dial(peer))
            attachment = self._attached.get(peer)
            return bool(attachment and attachment.usable)

    def send(self, channel: Channel, pages: list[int]) -> None:
        channel.socket.sendall(channel.read(1))

    def receive(self, channel: Channel, peer: Peer, theirs: list[int], ours: list[int]) -> None:
        if not (attachment := self._attached.get(peer)):
            raise ConnectionError("the peer has gone")
        attachment.copy(theirs, ours)
        # A sender that gave up on us may have reused the pages meanwhile. Its echo shows that it still held them.
        channel.socket.sendall(b"\0")
        channel.read(1)

    def _hold(self, peer: Peer, channel: Channel) -> None:
        try:
            channel.send(Attach(self.name))
            handle = channel.receive(decode_handle).data
            self._attached[peer] = self._attach(handle) if handle else None
        except RuntimeError as error:
            log.warning("%s cannot reach the worker at port %d: %s", self.name, peer.port, first_line(error))
            self._attached[peer] = None
        except OSError:
            channel.socket.close()
            raise
        threading.Thread(target=self._let_go, args=[peer, channel], name="attached", daemon=True).start()

    def _let_go(self, peer: Peer, channel: Channel) -> None:
        """A dead worker's memory is not freed, for its successor, while anyone holds it."""
        channel.wait_for_close()
        if attachment := self._attached.pop(peer):
            attachment.close()
        self._attaching.pop(peer, None)
