"""Admits requests and reads their bodies, within the limits on open requests, on time and on memory."""

import asyncio
import gc
import io
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial

from aiohttp import web

from splitfire.errors import RequestError
from splitfire.gateway.http.allowance import Allowance
from splitfire.gateway.http.auth import MAX_BODY_BYTES
from splitfire.gateway.http.encoding import content_encoding, decompress
from splitfire.gateway.http.limits import HttpLimits
from splitfire.gateway.http.request_log import KEY
from splitfire.gateway.pools import MEDIUM_BYTES, SHORT_BYTES, Pools
from splitfire.libc import trim_memory
from splitfire.protocol.request import Tenant

_KEY_SHARE = 0.8  # of the connections, or the room for images, that other keys' requests have left
_SIZE_CLASSES = (SHORT_BYTES, MEDIUM_BYTES, MAX_BODY_BYTES)
_TRIM_AFTER_BYTES = 1 << 18  # Tokenising this much text takes some 40 MB.
_TRIM_DELAY_S = 2.0


class Body:
    """A request's body, and the room that it holds in an allowance."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.buffer = io.BytesIO()  # Unlike a bytearray, it gives its bytes without copying them.
        self.size = 0
        self.room = SHORT_BYTES  # A short body needs no allowance.
        self._allowance: Allowance | None = None

    def take(self) -> bytes:
        """Return the bytes and forget them, so that they are freed as soon as they have been parsed."""
        buffer = self.buffer
        self.buffer = io.BytesIO()
        return buffer.getvalue()

    async def hold(self, allowance: Allowance, size: int) -> None:
        """Exchange the body's room for `size` bytes of `allowance`, which must be that of a larger class of bodies."""
        await allowance.take(self.tenant, size)
        self.release()
        self._allowance = allowance
        self.room = size

    def release_spare_room(self) -> None:
        if self._allowance and 0 < self.size < self.room:
            self._allowance.give_back(self.tenant, self.room - self.size)
            self.room = self.size

    def release(self) -> None:
        if self._allowance:
            self._allowance.give_back(self.tenant, self.room)
            self._allowance = None


class _SharedLimit:
    """A limit on what open requests hold together. No key can take all of it."""

    def __init__(self, total: int, key_refusal: str, server_refusal: str) -> None:
        self._total = total
        self._key_refusal = key_refusal
        self._server_refusal = server_refusal
        self._held_by_key: Counter[str] = Counter()
        self._held = 0

    @contextmanager
    def hold(self, name: str, amount: int) -> Iterator[None]:
        """Count `amount` against that key for the length of the block. Raises RequestError if there is no room."""
        own = self._held_by_key[name]
        left_by_others = self._total - (self._held - own)
        if amount and own + amount > _KEY_SHARE * left_by_others:
            if own:
                raise RequestError(self._key_refusal, code="rate_limit_exceeded", status=429)
            raise RequestError(self._server_refusal, code="overloaded", status=503)
        self._held_by_key[name] += amount
        self._held += amount
        try:
            yield
        finally:
            self._held_by_key[name] -= amount
            self._held -= amount


class Intake:
    """Counts each key's open requests, and gives room to the bodies that are being read and prepared."""

    def __init__(self, pools: Pools, limits: HttpLimits) -> None:
        self._pools = pools
        self._limits = limits
        self._requests = _SharedLimit(
            limits.connections,
            "This API key is using its whole share of the server's connections: wait for a request to end.",
            "The server has too many open requests: try again shortly.",
        )
        self._image_bytes = _SharedLimit(
            limits.image_bytes,
            "This API key's open requests have its whole share of the room for images: wait for a request to end.",
            "The server's open requests have too many images: try again shortly.",
        )
        allowance = partial(Allowance, limits.intake_bytes, limits.intake_bytes_per_key, limits.intake_wait_s)
        self._medium = allowance()
        self._large = allowance()
        self._untrimmed_bytes = 0

    @contextmanager
    def open(self, request: web.Request) -> Iterator[None]:
        """Count a request as open for the length of the block. Raises RequestError if its key has too many."""
        with self._requests.hold(request[KEY].name, 1):
            try:
                yield
            finally:
                self._trim_later(request.content.total_bytes)  # Its prompt's memory is free only now.

    def hold_images(self, request: web.Request, size: int) -> AbstractContextManager[None]:
        """Count the bytes of a request's images for the length of the block. Raises RequestError if they do not fit."""
        return self._image_bytes.hold(request[KEY].name, size)

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[Body]:
        """Read and decompress the body. It holds its room for the length of the block."""
        encoding = content_encoding(request)
        body = Body(request[KEY].tenant)
        try:
            if request.content_length and request.content_length > body.room:
                # A compressed body takes all of its class's room at once. If it asked the same allowance again, bodies
                # that each held a part could wait for each other.
                size = _size_class(request.content_length) if encoding else request.content_length
                await self._hold(body, size)
            await self._receive(request, body)
            if encoding:
                await self._decompress(body, encoding)
            body.release_spare_room()
            yield body
        finally:
            body.take()
            body.release()
            self._trim_later(body.size)

    async def _hold(self, body: Body, size: int) -> None:
        await body.hold(self._medium if size <= MEDIUM_BYTES else self._large, size)

    async def _receive(self, request: web.Request, body: Body) -> None:
        content = request.content
        limits = self._limits
        clock = asyncio.get_running_loop().time
        patience_s = limits.body_pause_s
        while not content.at_eof():
            chunk = content.read_nowait()
            if not chunk:
                started_s = clock()
                try:
                    async with asyncio.timeout(patience_s):
                        chunk = await content.readany()
                except TimeoutError:
                    message = "The body arrived too slowly: send it again, without pauses."
                    raise RequestError(message, code="request_timeout", status=408) from None
                patience_s -= clock() - started_s
            patience_s = min(patience_s + len(chunk) / limits.body_bytes_per_s, limits.body_pause_s)
            body.size += body.buffer.write(chunk)
            if body.size > body.room:  # The body is chunked, so it did not declare its length.
                await self._hold(body, _size_class(body.size))

    async def _decompress(self, body: Body, encoding: str) -> None:
        """Decompress the body within its room, and move it up a class for as long as it does not fit."""
        while True:
            call = partial(decompress, body.buffer.getvalue(), encoding, body.room)
            if body.room <= SHORT_BYTES:
                plain = call()  # This takes less time than handing it to a thread.
            else:
                plain = await self._pools.for_body(body.room).run(body.tenant.name, body.tenant.weight, call)
            if plain is not None:
                body.buffer = io.BytesIO(plain)
                body.size = len(plain)
                return
            body.size = body.room + 1
            await self._hold(body, _size_class(body.size))

    def _trim_later(self, size: int) -> None:
        """Count bytes whose memory has been freed, and have malloc give it back once there are enough."""
        if self._untrimmed_bytes < _TRIM_AFTER_BYTES <= self._untrimmed_bytes + size:
            asyncio.get_running_loop().call_later(_TRIM_DELAY_S, self._trim)
        self._untrimmed_bytes += size

    def _trim(self) -> None:
        self._untrimmed_bytes = 0
        self._pools.large.submit(self, 1, _give_back_memory)


def _give_back_memory() -> None:
    gc.collect()  # This also empties Python's free lists, where each small object can pin a megabyte.
    trim_memory()


def _size_class(size: int) -> int:
    """Return the greatest size in the class of a body of `size` bytes."""
    if size > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES)
    return next(most for most in _SIZE_CLASSES if size <= most)
