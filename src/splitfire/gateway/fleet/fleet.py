"""Tracks a gateway's workers and open requests, and decides whether a worker may join."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from splitfire.errors import RequestError, SplitfireError
from splitfire.gateway.fleet.link import WorkerLink
from splitfire.gateway.routing.affinity import AffinityTable, KeyChain
from splitfire.gateway.routing.worker_state import WorkerState, new_index
from splitfire.protocol.messages import Identity, Ready, Role, Welcome
from splitfire.protocol.notes import Note
from splitfire.protocol.request import Image
from splitfire.sockets import is_loopback

log = logging.getLogger(__name__)

_REQUESTS_PER_WORKER = 4096  # the default limit on open requests
_DEPARTURES_KEPT = 64
_POLL_S = 0.02


@dataclass(frozen=True)
class Limits:
    requests: int | None = None  # the most that may be running or queued in the whole fleet
    drain_s: float = 30.0  # the longest that the server, or one worker, may take to drain
    drain_delay_s: float = 0.0  # for how long before it drains the server takes requests while it reports not ready


@dataclass(frozen=True)
class Departure:
    """A worker's link has closed."""

    id: str
    role: Role
    time_s: float  # on the monotonic clock
    reason: str  # why the gateway closed the link; empty if the connection ended by itself
    drained: bool  # the worker was asked to leave, and did not just die or freeze


class FleetObserver(Protocol):
    """An open request, as the fleet sees it."""

    def review(self) -> None:
        """React to a change in the fleet."""

    def fail(self, reason: str) -> None: ...


class Fleet:
    """The gateway's workers, and the open requests that are told whenever a worker's state changes."""

    def __init__(self, limits: Limits) -> None:
        self.gateway_id = secrets.token_hex(8)  # what the other gateways of these workers know this one as
        self.noted: Callable[[Note], None] = lambda _: None  # called with each note from another gateway
        self.workers: dict[str, WorkerLink] = {}
        self.requests: dict[FleetObserver, None] = {}  # oldest first
        self.open_in_other_processes = 0  # the requests of this gateway's other processes, if it is the main one
        self.answering = 0  # jobs whose answers are still being made or sent
        self.affinity = AffinityTable()
        self.moves: Counter[str] = Counter()  # how many requests have moved to another worker, by cause
        self.departures = 0  # how many workers have died, frozen or left
        self.departed: deque[Departure] = deque(maxlen=_DEPARTURES_KEPT)  # the latest of them, the oldest first
        self.context: int | None = None  # the shortest context of any worker
        self.needs_snapshots = False  # whether any worker's cache hits need a snapshot as well as KV pages
        # Whether any worker has read images. It stays set, or losing that worker would turn images into notes.
        self.has_had_vision = False
        self.leaving = False  # the gateway is about to close, and asks load balancers to send no more requests
        self.closing = False
        self.limits = limits
        self.weights: str | None = None  # the digests that every worker must have, once they are known
        self.tokenizer: str | None = None
        self.permanent: set[str] = set()  # the ids of workers that are listed even while they are being restarted
        # The index of each tier that workers share, by its name and scope.
        self.shared: defaultdict[tuple[str, str], MutableMapping[int, None]] = defaultdict(new_index)
        # The namespace and the page size for page keys. It is None unless there are several workers to choose from.
        self._key_settings: tuple[bytes, int] | None = None

    @property
    def healthy(self) -> bool:
        return not self.closing and any(worker.accepting for worker in self.workers.values())

    @property
    def open_requests(self) -> int:
        return len(self.requests) + self.open_in_other_processes

    def check_health(self) -> None:
        if not self.healthy:
            message = "The server is shutting down." if self.closing else "No worker is healthy."
            raise RequestError(message, code="unavailable", status=503)

    def check_ready(self) -> None:
        """Raise RequestError unless a load balancer should send requests here."""
        if self.leaving:
            raise RequestError("The server is shutting down.", code="unavailable", status=503)
        self.check_health()

    def check_room(self, count: int) -> None:
        """Raise RequestError unless the fleet would take `count` more requests. An idle fleet takes any number."""
        self.check_health()
        workers = sum(worker.accepting for worker in self.workers.values())
        limit = self.limits.requests or _REQUESTS_PER_WORKER * workers
        if self.requests and len(self.requests) + count > limit:
            raise RequestError("The queue is full: try again shortly.", code="overloaded", status=429)

    def check_vision(self, vision: str) -> None:
        """Raise RequestError unless a worker takes requests whose images were laid out for that `Ready.vision`."""
        self.check_health()
        offered = {worker.ready.vision for worker in self.workers.values() if worker.accepting}
        if vision in offered:
            return
        message = "No worker that reads images is healthy: start one, or give the gateway --language-model-only."
        if any(offered):
            message = "The workers prepare images otherwise than the gateway: give them the same release and MODEL."
        raise RequestError(message, code="unavailable", status=503)

    def chain(
        self, tokens: list[int], salt: str, images: Sequence[Image] = (), earlier: KeyChain | None = None
    ) -> KeyChain:
        """Return the page keys of `tokens`, extending the `earlier` chain if there is one. Any thread may call this.

        The chain is empty if there is no choice of worker, since only the router needs keys.
        """
        settings = self._key_settings  # Read it once, because the event loop's thread may change it.
        if not settings:
            return KeyChain()
        namespace, page_size = settings
        return (earlier or KeyChain()).extended(tokens, salt, namespace, page_size, images)

    def admit(self, ready: Ready, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> WorkerLink:
        """Add a worker. Raises SplitfireError, with the reason, if the worker does not match the fleet."""
        if reason := self._refusal_reason(ready):
            raise SplitfireError(reason)
        if earlier := self.workers.get(ready.id):
            earlier.close("it has connected again")
        indexes = {}
        for tier, scope in ready.tiers.items():
            indexes[tier] = self.shared[tier, scope] if scope else new_index()
        state = WorkerState(indexes, ready.groups)
        link = WorkerLink(ready, state, reader, writer, self._on_change, self.gateway_id, self._on_note)
        for other in self._connected():
            if ready.first_replica and other.ready.first_replica == ready.first_replica:
                link.replicas = other.replicas  # they share the list
                link.replicas.append(link)
                break
        self.workers[ready.id] = link
        self.has_had_vision |= bool(ready.vision)
        link.send(Welcome())
        peers = [worker.ready.peer for worker in self._connected() if worker.ready.peer]
        if len({is_loopback(peer.host) for peer in peers}) > 1:
            log.warning(
                "Some workers serve KV on loopback, where those on other machines cannot fetch it: "
                "have every worker --join the gateway's network address"
            )
        self._on_change(link)
        return link

    async def drain(self) -> None:
        """Take no more requests, and wait up to `drain_s` for open requests to end and their pages to be saved."""
        self.closing = True
        await self._wait_until(lambda: not self.answering and not self._saving())

    async def saved(self) -> None:
        """Wait up to `drain_s` for the workers to finish saving pages to the disk or the store."""
        await self._wait_until(lambda: not self._saving())

    def close(self) -> None:
        """Fail every open request and close every link."""
        self.closing = True
        for routed in list(self.requests):
            routed.fail("the server is shutting down")
        for worker in list(self.workers.values()):
            worker.close("the server is shutting down")

    def _saving(self) -> bool:
        return any(worker.healthy and worker.load.saves for worker in self.workers.values())

    async def _wait_until(self, done: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.limits.drain_s):
                while not done():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)

    def _refusal_reason(self, ready: Ready) -> str | None:
        """Return why a worker may not join, or None if it may."""
        identity = ready.identity
        if not identity.known:  # Only the workers that `serve` starts together do not know their digests yet.
            return None
        if self.weights not in (None, identity.weights):
            return "it has other weights, or another config, than the fleet: give it the same MODEL"
        if self.tokenizer not in (None, identity.tokenizer):
            return "it has another tokenizer than the fleet: give it the same MODEL"
        for other in self._connected():
            if other.id != ready.id and other.ready.identity.known:
                return _difference(identity, other.ready.identity)
        return None

    def _connected(self) -> list[WorkerLink]:
        return [worker for worker in self.workers.values() if not worker.closed.is_set()]

    def _forget_disk(self, departed: Ready) -> None:
        """Drop the index of a disk that no remaining worker has, so that indexes do not pile up as machines leave.

        A store's index is kept. Unlike a store, a disk is listed again by the next worker that has it.
        """
        scope = departed.tiers.get("disk")
        if scope and all(worker.ready.tiers.get("disk") != scope for worker in self.workers.values()):
            self.shared.pop(("disk", scope), None)

    def _on_note(self, note: Note) -> None:
        self.noted(note)

    def _on_change(self, link: WorkerLink) -> None:
        """Update the fleet after a worker has joined or changed state, and let every open request react."""
        if link.closed.is_set():
            self.departures += 1
            departure = Departure(link.id, link.ready.role, time.monotonic(), link.close_reason, link.draining)
            self.departed.append(departure)
            if link.id not in self.permanent:
                del self.workers[link.id]
                self._forget_disk(link.ready)
        elif link.ready.identity.known:
            self.weights = self.weights or link.ready.identity.weights
            self.tokenizer = self.tokenizer or link.ready.identity.tokenizer
        if link.draining and link.healthy:
            log.info("%s is draining", link.id)
            loop = asyncio.get_running_loop()
            loop.call_later(self.limits.drain_s, link.close, "it took too long to drain")
        elif not link.healthy and not link.closed.is_set():
            log.warning("%s is not responding", link.id)
        connected = [worker.ready for worker in self._connected()]
        if connected:
            self.context = min(ready.context for ready in connected)
            self.needs_snapshots = any(ready.groups for ready in connected)
            if len(self.workers) > 1:
                self._key_settings = (connected[0].identity.namespace, connected[0].page_size)
            else:
                self._key_settings = None
        for routed in list(self.requests):
            routed.review()


def _difference(worker: Identity, fleet: Identity) -> str | None:
    """Describe how a new worker differs from the fleet's workers, or return None if they match."""
    if worker.dtype != fleet.dtype:
        return f"it runs in {worker.dtype} and the other workers in {fleet.dtype}: give them the same --dtype"
    if worker.draft != fleet.draft:
        return "its draft head is not the other workers': give them all the same --draft, or none"
    if worker.has_fp8_kv != fleet.has_fp8_kv:
        who = "it keeps" if worker.has_fp8_kv else "the other workers keep"
        return f"only {who} KV in FP8: give them all the same --kv-dtype"
    if worker.kv_layout != fleet.kv_layout:
        return f"its pages ({worker.kv_layout}) are not the other workers' ({fleet.kv_layout}): use one kind of device"
    return None
