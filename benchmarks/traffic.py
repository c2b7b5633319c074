"""Starts servers on loopback and streams requests of random token ids to them, for the other benchmarks."""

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
    """A streamed answer, which is filled in as its chunks arrive."""

    sent_s: float = field(default_factory=time.perf_counter)
    arrivals_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    text: str = ""  # only of a chat
    prompt_tokens: int = 0
    cached_tokens: int = 0
    total_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s


class Server:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def complete(
        self, prompt: list[int], count: int, session: str | None = None, reply: Reply | None = None, **fields: Any
    ) -> Reply:
        """Stream `count` tokens into `reply`, or into a new Reply. At temperature 1, speculation gains nothing."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 1, "seed": 0, "ignore_eos": True, **fields}
        return await self._stream("/v1/completions", body, session, reply or Reply())

    async def chat(self, messages: list[dict[str, Any]], count: int) -> Reply:
        body = {"messages": messages, "max_tokens": count, "temperature": 0}
        return await self._stream("/v1/chat/completions", body, None, Reply())

    async def _stream(self, path: str, body: dict[str, Any], session: str | None, reply: Reply) -> Reply:
        body |= {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
        headers = {"x-session-affinity": session} if session else {}
        async with self._http.post(path, json=body, headers=headers, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    for choice in event["choices"]:
                        reply.text += choice.get("delta", {}).get("content") or ""
                        if choice.get("token_ids"):
                            reply.arrivals_s.append(time.perf_counter())
                            reply.tokens += choice["token_ids"]
                    if usage := event.get("usage"):
                        reply.prompt_tokens = usage["prompt_tokens"]
                        reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                        reply.total_tokens = usage["total_tokens"]
        return reply

    async def workers(self) -> list[dict[str, Any]]:
        response = await self._http.get("/status")
        status = await response.json()
        return status["workers"]

    async def metric(self, name: str) -> float:
        """Return the sum of a metric over all of its labels."""
        response = await self._http.get("/metrics")
        text = await response.text()
        return sum(map(float, re.findall(rf"^splitfire:{name}\S* (\S+)$", text, re.MULTILINE)))


@contextlib.asynccontextmanager
async def serve(model: str, flags: str, env: dict[str, str] | None = None) -> AsyncIterator[Server]:
    """Run `splitfire serve` on a free port until the block ends. If it fails to start, exit with its log."""
    command = "-m", "splitfire", "serve", model, "--port", "0", *flags.split()
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE, env=env)
    try:
        log = b""
        while not (url := re.search(rb"Serving .* at (http://[\d.:]+)", log)):
            log += await process.stderr.readline()
            if process.stderr.at_eof():
                sys.exit(log.decode())
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=1800)
        async with aiohttp.ClientSession(url[1].decode(), connector=connector, timeout=timeout) as http:
            yield Server(http)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def random_ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 30000), k=count)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
