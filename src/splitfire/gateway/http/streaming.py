"""Sends a generation to its client as server-sent events."""

import asyncio

from aiohttp import hdrs, web

from splitfire.api.exchange import Exchange
from splitfire.api.job import Choice
from splitfire.errors import RequestError
from splitfire.gateway.http.request_log import TRACE
from splitfire.gateway.requests.generation import Generation
from splitfire.text.calls.parser import Part

_IDLE_S = 10.0  # A stream sends a keep-alive before it has been silent for longer than this.
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def stream(request: web.Request, exchange: Exchange, generation: Generation) -> web.StreamResponse:
    """Send a generation as server-sent events.

    The stream always ends with a final event or an error. If it just closed, clients would take a cut-off answer for a
    complete answer.
    """
    if generation.image_bytes:  # Only a worker finds damage among an image's pixels, and that too should give a 400.
        await generation.wait_for_start(_IDLE_S)
    trace = request[TRACE]
    response = web.StreamResponse(headers=_HEADERS | trace.headers)
    try:
        await response.prepare(request)
        await response.write(exchange.stream_start())
        try:
            await _Sender(request, response, exchange, generation).run()
            ending = exchange.stream_end()
        except RequestError as error:
            trace.fail(error)
            ending = exchange.stream_error(error)
        await response.write_eof(ending)
    except ConnectionError:
        trace.leave()
    return response


class _Sender:
    """Sends a generation's deltas, and a keep-alive whenever the stream has been quiet for two ticks of a timer.

    While the client keeps up, the output goes straight to the connection from the task that received its token. That
    spares each token a switch to the request's task, and the layers of aiohttp's `write`.
    """

    def __init__(
        self, request: web.Request, response: web.StreamResponse, exchange: Exchange, generation: Generation
    ) -> None:
        self.takes_text = exchange.takes_text
        self._protocol = request.protocol
        self._writer = request.writer
        self._is_chunked = hdrs.TRANSFER_ENCODING in response.headers  # It is not for an HTTP/1.0 client.
        self._exchange = exchange
        self._generation = generation
        self._quiet_ticks = -1  # The first call to `_tick` makes it 0.

    async def run(self) -> None:
        """Send all of the output. Raises RequestError if the job fails, and ConnectionError if the client goes."""
        self._tick()
        try:
            while not self._generation.done:
                for delta in await self._generation.read(self):
                    self.send_delta(delta)
                # Some tokens inside a tool call give no events, so a stream can be quiet while tokens arrive.
                if self._quiet_ticks > 1:
                    self._send(self._exchange.stream_idle())
                await self._writer.drain()
        finally:
            self._timer.cancel()

    def send_delta(self, delta: Choice) -> None:
        if events := self._exchange.stream_delta(delta):
            self._send(events)

    def send_text(self, index: int, part: Part, text: str) -> None:
        if events := self._exchange.stream_text(index, part, text):
            self._send(events)

    def _send(self, events: bytes) -> None:
        transport = self._protocol.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has gone")
        transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._is_chunked else events)
        self._quiet_ticks = 0
        if self._protocol.writing_paused:
            # The client has fallen behind. While `run` waits for it, the generation merges the deltas.
            self._generation.wake()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_IDLE_S / 2, self._tick)
        self._quiet_ticks += 1
        if self._quiet_ticks > 1:
            self._generation.wake()
