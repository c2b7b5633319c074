"""Runs workers that join a gateway, as processes, and proxies that cut or stall their links at a chosen moment."""

import asyncio
import contextlib
import random
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from msgspec.structs import replace

from splitfire.protocol.messages import Ready, Report, decode_to_gateway
from splitfire.protocol.peers import Prefill, decode_pages, decode_question
from splitfire.protocol.wire import ANSWER_BYTES, CHALLENGE_BYTES, PROOF_BYTES, Channel, frame

from support.servers import ENV, SPLITFIRE, wait_for


def prompt_of(length, first=5):
    return [first, *random.Random(length).choices(range(3, 400), k=length - 1)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Joined:
    """A `splitfire worker` process."""

    def __init__(self, model, address, *flags, prefix=(), env=ENV):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*prefix, *SPLITFIRE, "worker", str(model), "--join", address, *map(str, flags)]
        self.process = subprocess.Popen(command, stderr=self._log, env=env)
        self.pid = self.process.pid

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def status(self, gateway):
        return next((one for one in gateway.workers() if one["pid"] == self.pid), None)

    def wait_until_healthy(self, gateway):
        # A start takes seconds, and asking more often would take CPU time from it.
        wait_for(lambda: self.process.poll() is not None or (self.status(gateway) or {}).get("healthy"), 120, 0.1)
        assert self.process.poll() is None, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log


def pipe(source, target):
    with contextlib.suppress(OSError):
        while data := source.socket.recv(1 << 16):
            target.socket.sendall(data)


class Proxy:
    """Forwards connections to a port. `forward` and `back` move the bytes, and a connection closes when one ends."""

    def __init__(self, port, forward=pipe, back=pipe):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port, forward, back], daemon=True).start()

    def close(self):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, port, forward, back):
        with contextlib.suppress(OSError):
            while True:
                caller = Channel(self._listener.accept()[0])
                threading.Thread(target=self._carry, args=[caller, port, forward, back], daemon=True).start()

    def _carry(self, caller, port, forward, back):
        def move(how, source, target):
            with contextlib.suppress(OSError):
                how(source, target)
            source.interrupt()
            target.interrupt()

        with caller, contextlib.suppress(OSError), Channel(socket.create_connection(("127.0.0.1", port))) as callee:
            (answers := threading.Thread(target=move, args=[back, callee, caller], daemon=True)).start()
            move(forward, caller, callee)
            answers.join()


class FaultProxies:
    """Proxies the workers' links to their gateway, and their links to each other by rewriting each peer's port.

    `cut_after` closes a worker's link once that many more tokens have passed. `stalls` holds up the handoff of the
    prompts that start with a given token: before the first page, within the pages, or after the last.
    """

    def __init__(self, gateway_port):
        self.cut_after, self.stalls, self.stalled, self.resume = None, {}, set(), threading.Event()
        self.page_bytes = 0
        self._proxies = [Proxy(int(gateway_port), self._reports)]
        self.address = f"127.0.0.1:{self._proxies[0].port}"

    def close(self):
        for proxy in self._proxies:
            proxy.close()

    def _reports(self, worker, gateway):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += worker.read(1)
        gateway.socket.sendall(head)
        gateway.socket.sendall(worker.read(ANSWER_BYTES))
        while True:
            message = worker.receive(decode_to_gateway)
            if isinstance(message, Ready):
                self._proxies.append(proxy := Proxy(message.peer.port, self._question, self._pages))
                message = replace(message, peer=replace(message.peer, port=proxy.port))
            for event in message.events if isinstance(message, Report) and self.cut_after is not None else ():
                if event.tokens and len(event.tokens) > self.cut_after:
                    kept, self.cut_after = self.cut_after, None
                    event = replace(event, tokens=event.tokens[:kept], logprobs=event.logprobs[:kept], finish=None)
                    gateway.send(replace(message, events=[replace(event, drafts=max(0, kept - 1))]))
                    return
                self.cut_after -= len(event.tokens)
            gateway.send(message)

    def _question(self, asker, exporter):
        exporter.socket.sendall(asker.read(ANSWER_BYTES))
        question = asker.receive(decode_question)
        exporter.moment = isinstance(question, Prefill) and self.stalls.pop(question.request.prompt[0], None)
        if exporter.moment == "before":
            self._stall("before")
        exporter.send(question)
        with contextlib.suppress(OSError):
            asker.read(1)

    def _pages(self, exporter, asker):
        asker.socket.sendall(exporter.read(CHALLENGE_BYTES))
        asker.socket.sendall(exporter.read(PROOF_BYTES))
        while True:
            pages = exporter.receive(decode_pages)
            data = frame(pages) + exporter.read(len(pages.places) * self.page_bytes)
            if getattr(exporter, "moment", None) == "during" and pages.places:
                asker.socket.sendall(data[: -self.page_bytes // 2])
                self._stall("during")
                return
            asker.socket.sendall(data)

    def _stall(self, moment):
        self.stalled.add(moment)
        self.resume.wait(120)
