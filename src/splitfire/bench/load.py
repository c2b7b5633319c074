"""Sends traffic to a server and keeps what came of each request."""

import asyncio
import secrets
import sys
import time
from collections.abc import Iterator

import uvloop

from splitfire.bench.client import Client
from splitfire.bench.stats import Outcome
from splitfire.bench.traffic import Session, Turn, prompt_ids
from splitfire.errors import RequestError, SplitfireError

# Vocabularies keep their special tokens at either end. The second range is for toy models, which refuse the first.
VOCABULARIES = range(512, 31744), range(32, 256)


class Load:
    def __init__(self, url: str, api_key: str | None, model: str | None, seed: int) -> None:
        self.model, self.vocabulary = model or "", VOCABULARIES[0]
        self._url, self._api_key, self._seed = url, api_key, seed
        self._outcome = Outcome()
        self._began: float | None = None

    def run(self, sessions: list[Session], concurrency: int) -> Outcome:
        """Ctrl-C drops the open requests and gives what has finished."""
        self._outcome.planned = sum(len(session.turns) for session in sessions)
        try:
            uvloop.run(self._run(sessions, concurrency))
        except KeyboardInterrupt:
            if self._began is None:
                raise
        finally:
            _show("")
        return self._outcome

    async def _run(self, sessions: list[Session], concurrency: int) -> None:
        self._client = Client(self._url, self._api_key)
        async with self._client.http:
            await self._prepare()
            print(f"Loading {self._url}, which serves {self.model}", file=sys.stderr)
            self._began = began = time.perf_counter()
            try:
                await self._send(sessions, concurrency, began)
            finally:
                self._outcome.wall_s = time.perf_counter() - began

    async def _prepare(self) -> None:
        try:
            self.model = self.model or await self._client.first_model()
            try:
                await self._warm_up()
            except RequestError as error:
                if error.status != 400:
                    raise
                self.vocabulary = VOCABULARIES[1]
                await self._warm_up()
        except RequestError as error:
            if error.status in (401, 403):
                problem = "refused the API key" if self._api_key else "needs an API key"
                raise SplitfireError(f"{self._url} {problem}: set --api-key or SPLITFIRE_API_KEY") from None
            if error.code == "unreachable":
                raise SplitfireError(f"no server answers at {self._url} ({error}): start one, or set --url") from None
            raise SplitfireError(f"{self._url} failed a trial request: {error}") from None

    async def _warm_up(self) -> None:
        """Keeps whatever a server does only once out of the figures."""
        prompt = prompt_ids(Turn((("warm-up", 31),), 4), self._seed, self.vocabulary)
        await self._client.complete(self.model, [*prompt, self.vocabulary[-1]], 4)

    async def _send(self, sessions: list[Session], concurrency: int, began: float) -> None:
        async def take_turns(waiting: Iterator[Session]) -> None:
            for session in waiting:
                await self._converse(session)

        async def on_time(session: Session, due: float) -> None:
            self._outcome.late_s = max(self._outcome.late_s, time.perf_counter() - due)
            await self._converse(session)

        async with asyncio.TaskGroup() as tasks:
            untimed = (session for session in sessions if session.start_s is None)
            for _ in range(min(concurrency, len(sessions))):
                tasks.create_task(take_turns(untimed))
            for session in sessions:
                if session.start_s is not None:
                    await asyncio.sleep(began + session.start_s - time.perf_counter())
                    tasks.create_task(on_time(session, began + session.start_s))

    async def _converse(self, session: Session) -> None:
        outcome, name = self._outcome, secrets.token_hex(8) if len(session.turns) > 1 else None
        for turn in session.turns:
            await asyncio.sleep(turn.pause_s)
            prompt = prompt_ids(turn, self._seed, self.vocabulary)
            try:
                outcome.replies.append(await self._client.complete(self.model, prompt, turn.output_tokens, name))
            except RequestError as error:
                outcome.failures.append(str(error))
            _show(f"{len(outcome.replies):,} of {outcome.planned:,} answered, {len(outcome.failures):,} failed")


def _show(progress: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{progress}", end="", file=sys.stderr, flush=True)
