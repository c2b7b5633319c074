"""The real gateway in front of a worker that says what a script tells it to, if the request's grammar allows."""

import asyncio
import contextlib
import socket
import threading
import time

from aiohttp import web
from llguidance import LLMatcher, LLTokenizer

from splitfire.gateway.fleet.fleet import Fleet, Limits
from splitfire.gateway.http.connections import Connections
from splitfire.gateway.http.limits import LIMITS
from splitfire.gateway.http.routes import build_app
from splitfire.gateway.keys.api_keys import ApiKeys
from splitfire.gateway.service import Gateway
from splitfire.protocol.messages import ExpectReturn, Identity, Ready, Report, Submit, WorkerLoad, decode_to_worker
from splitfire.protocol.request import Event, Logprob
from splitfire.protocol.wire import HEADER, frame
from splitfire.text.encoder import shared_length
from splitfire.text.model import TextModel

from support.checkpoints import EOS
from support.servers import Endpoint

PAGE = 16


def make_ready(name="worker", role="both", **fields):
    sizes = {"context": 1 << 20, "pages": 1 << 20, "page_size": PAGE, "step_tokens": 512}
    identity = Identity("weights", "tokenizer", "", "float32", "layout")
    return Ready(id=name, role=role, pid=0, device="cpu", kernels="none", **sizes | {"identity": identity} | fields)


def grammar_tokenizer(folder):
    return LLTokenizer((folder / "tokenizer.json").read_text(), None, [EOS])


class ScriptedServer(Endpoint):
    """`script` is an answer, as text or ids, or a function from the prompt's text to one.

    `tamper` may change the events of each answer, and `load` is what the workers report.
    """

    def __init__(self, folder, context, keys, limits=None, key_options=None, media_hosts=(), **options):
        self.text_model, self._grammar_tokenizer = TextModel(folder, **options), grammar_tokenizer(folder)
        self.script, self.pause_s, self.requests, self.cache = "", 0, [], []
        self.awaited = 0  # how often the worker was told that the last request's conversation would go on
        self.tamper, self.load = lambda events: events, WorkerLoad()
        self.gateway = Gateway("MODEL", self.text_model, Fleet(Limits()), ApiKeys(keys, key_options), (), media_hosts)
        self.loop, self._workers = asyncio.new_event_loop(), []
        self._context, self._limits = context, limits
        self.skipped_s = 0  # how far the connections' clock is ahead

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    @property
    def prompt(self):
        return self.decode(self.requests[-1].prompt)

    def decode(self, ids):
        return b"".join(map(self.text_model.tokenizer.piece, ids)).decode(errors="replace")

    def _answer(self, request):
        self.requests.append(request)
        answer = self.script(self.prompt) if callable(self.script) else self.script
        tokens = self.text_model.tokenizer.encode(answer, add_bos=False) if isinstance(answer, str) else answer
        tokens = [*tokens, EOS][: request.max_tokens]
        if request.grammar:
            matcher = LLMatcher(self._grammar_tokenizer, request.grammar, log_level=0)
            if not matcher.consume_tokens(tokens):
                return [Event(request.id, finish="error", error=f"the grammar forbids the script: {answer}")]
        prompt = list(request.prompt)
        for image in request.images:
            prompt[image.start] = image.digest
        hits = [shared_length(old, prompt[:-1]) for salt, old in self.cache if salt == request.salt]
        self.cache.append((request.salt, prompt + tokens[:-1]))
        scores = [Logprob(0.0, [])] * (request.logprobs is not None)
        events = [Event(request.id, [token], scores) for token in tokens]
        events[0].cached_tokens = max(hits, default=0) // PAGE * PAGE
        events[0].hits = [("device", events[0].cached_tokens)]
        events[-1].finish = "stop" if tokens[-1] == EOS else "length"
        return self.tamper(events)

    async def _work(self, connection):
        reader, writer = await asyncio.open_connection(sock=connection)

        async def beat():
            while True:
                writer.write(frame(Report(self.load)))
                await asyncio.sleep(0.2)

        async def read():
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                message = decode_to_worker(await reader.readexactly(size))
                self.awaited += isinstance(message, ExpectReturn) and message.id == self.requests[-1].id
                for event in self._answer(message.request) if isinstance(message, Submit) else ():
                    writer.write(frame(Report(self.load, [event])))
                    await asyncio.sleep(self.pause_s)

        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            await asyncio.gather(beat(), read())

    async def join(self, *names, **fields):
        ours, theirs = socket.socketpair()
        self._workers.append(asyncio.create_task(self._work(theirs)))
        if self.text_model.image_tokens:
            fields = {"vision": self.text_model.image_tokens.fingerprint} | fields
        ready = make_ready(*names, context=self._context, **fields)
        self.gateway.fleet.admit(ready, *await asyncio.open_connection(sock=ours))

    async def kill(self, *names):
        for name in names:
            self.gateway.fleet.workers[name].close()

    async def start(self):
        await self.join()
        app = build_app(self.gateway, limits=self._limits)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        self.connections = Connections(self._runner, app[LIMITS], lambda: time.monotonic() + self.skipped_s)
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.connections.listen(listener)
        return f"http://127.0.0.1:{self.address[1]}"

    async def stop(self):
        self.gateway.fleet.close()
        self.connections.stop_listening()
        await self._runner.cleanup()
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)


@contextlib.contextmanager
def scripted(folder, context=65536, keys=None, **options):
    """`keys` are secrets by name, of which the server's own calls use the first. `limits` are HttpLimits."""
    server = ScriptedServer(folder, context, keys or {}, **options)
    loop = server.loop
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    Endpoint.__init__(server, server.run(server.start()), keys and next(iter(keys.values())))
    try:
        yield server
    finally:
        server.run(server.stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
