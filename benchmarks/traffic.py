"""What the fleet benchmarks share: servers on loopback, and streamed requests of random token ids."""

import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Reply:
    sent_s: float = field(default_factory=time.perf_counter)
    arrivals_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s


class Server:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def complete(
        self, prompt: list[int], count: int, session: str | None = None, reply: Reply | None = None, **fields: Any
    ) -> Reply:
        """At temperature 1, so that speculation gains nothing."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 1, "seed": 0, "ignore_eos": True, **fields}
        body |= {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
        reply, headers = reply or Reply(), {"x-session-affinity": session} if session else {}
        async with self._http.post("/v1/completions", json=body, headers=headers, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    for choice in event["choices"]:
                        reply.arrivals_s.append(time.perf_counter())
                        reply.tokens += choice["token_ids"]
                    if event.get("usage"):
                        reply.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply

    async def workers(self) -> list[dict[str, Any]]:
        return (await (await self._http.get("/status")).json())["workers"]

    async def metric(self, name: str) -> float:
        text = await (await self._http.get("/metrics")).text()
        return sum(map(float, re.findall(rf"^splitfire:{name}\S* (\S+)$", text, re.MULTILINE)))


@contextlib.asynccontextmanager
async def serve(model: str, flags: str, env: dict[str, str] | None = None) -> AsyncIterator[Server]:
    command = "-m", "splitfire", "serve", model, "--port", "0", *flags.split()
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE, env=env)
    try:
        log = b""
        while not (url := re.search(rb"Serving .* at (http://[\d.:]+)", log)):
            log += await process.stderr.readline()
            if process.stderr.at_eof():
                sys.exit(log.decode())
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=1800)
        async with aiohttp.ClientSession(url[1].decode(), connector=connector, timeout=timeout) as http:
            yield Server(http)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def fresh(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 30000), k=count)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
