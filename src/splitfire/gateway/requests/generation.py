"""Runs one job: dispatches its requests, collects their output for the reader, and aborts whatever is left."""

import asyncio
import time
from functools import partial
from typing import Protocol, Self

from splitfire.api.job import CacheMiss, Choice, Usage
from splitfire.errors import RequestError
from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.metrics.prometheus import Metrics
from splitfire.gateway.requests.failover import RequestGroup, RoutedRequest
from splitfire.gateway.requests.page_holders import Route
from splitfire.gateway.requests.prepare import Prepared
from splitfire.gateway.requests.spellings import share_spelling
from splitfire.gateway.requests.writer import ChoiceWriter
from splitfire.protocol.request import Event
from splitfire.text.calls.parser import Part
from splitfire.text.model import TextModel

# The HTTP status for each finish reason that means a failure.
_FAILURE_STATUS = {"refused": 400, "error": 500, "lost": 503}
# When a job's choices end for different reasons, the reason that comes first here is the job's.
_FINISH_PRIORITY = ("error", "abort", "length", "tool_calls", "stop")


class Sink(Protocol):
    """Takes a generation's output at the moment when it arrives."""

    takes_text: bool  # whether `send_text` may stand in for a delta that only adds to one part of an answer

    def send_delta(self, delta: Choice) -> None: ...

    def send_text(self, index: int, part: Part, text: str) -> None: ...


class Generation:
    """A job that runs on the fleet. Entering it dispatches its choices, and leaving it aborts any unfinished choice."""

    def __init__(
        self,
        prepared: Prepared,
        groups: list[RequestGroup],
        model: TextModel,
        fleet: Fleet,
        metrics: Metrics,
        arrived_s: float,
    ) -> None:
        """`groups` has a RequestGroup for each prompt."""
        self.prompt_ids = prepared.prompt_ids
        self.groups = groups
        self.image_bytes = len(prepared.requests) * sum(len(image.data) for image in prepared.requests[0].images)
        self.first_token_s: float | None = None  # when the job's first token arrived, on the monotonic clock
        self.queued_s = 0.0  # how long the choice with that token waited on its worker
        self._finish_reasons: set[str] = set()
        self._prepared = prepared
        self._encoder = model.encoder
        self._writers = [ChoiceWriter(prepared, index, model.tokenizer) for index in range(len(prepared.requests))]
        self._cache_miss: CacheMiss | None = None
        self._fleet = fleet
        self._metrics = metrics
        self._counters = metrics.counters
        self._arrived_s = arrived_s
        self._started_s: dict[ChoiceWriter, float] = {}  # when each choice's first token arrived
        self._unfinished: dict[ChoiceWriter, RoutedRequest] = {}
        for index, writer in enumerate(self._writers):
            group = groups[index // prepared.job.options.n]
            listener = partial(self._on_event, writer)
            self._unfinished[writer] = RoutedRequest(writer.request, group, fleet, listener)
        # Each choice's unread output is merged, so a slow reader gets fewer, longer deltas and no backlog grows.
        self._unread: dict[int, Choice] = {}
        self._error: RequestError | None = None
        self._reader: asyncio.Future[None] | None = None  # what `read` is waiting for
        self._sink: Sink | None = None  # set only while `read` waits

    def __enter__(self) -> Self:
        self._fleet.check_room(len(self._writers))
        self._fleet.answering += 1
        for routed in self._unfinished.values():
            routed.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._fleet.answering -= 1
        for writer in list(self._unfinished):
            self._finish(writer, "error" if self._error else "abort")
        # The error's traceback refers to this object, and that cycle would keep the prompts in memory.
        self._error = None

    @property
    def done(self) -> bool:
        """Whether every choice has finished and all of the output has been read."""
        return not self._unfinished and not self._unread

    @property
    def finish_reason(self) -> str | None:
        return min(self._finish_reasons, key=_FINISH_PRIORITY.index, default=None)

    @property
    def usage(self) -> Usage:
        """The job's token counts so far.

        A prompt and its cache hits count once, however many choices it has, and only after its first token.
        """
        writers = self._writers
        n = self._prepared.job.options.n
        prompt_tokens = 0
        cached_tokens = 0
        for first in range(0, len(writers), n):
            started = [writer for writer in writers[first : first + n] if writer in self._started_s]
            if started:
                prompt_tokens += len(started[0].request.prompt)
                cached_tokens += min(writer.cached_tokens for writer in started)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=sum(len(writer.generated) for writer in writers),
            cached_tokens=cached_tokens,
            reasoning_tokens=sum(writer.reasoning_tokens for writer in writers),
            cache_miss=self._cache_miss,
            accepted_drafts=sum(writer.accepted_drafts for writer in writers),
            rejected_drafts=sum(writer.rejected_drafts for writer in writers),
        )

    async def read(self, sink: Sink | None = None) -> list[Choice]:
        """Wait for new output and return it. After `wake` there may be none. Raises RequestError if the job failed.

        With a `sink`, the wait goes on until a choice ends, and the output before that goes to the sink as it arrives.
        That spares a switch of tasks for each token. Whatever the sink raises is raised here.
        """
        if not self._unread and not self._error:
            self._reader = asyncio.get_running_loop().create_future()
            self._sink = sink
            try:
                await self._reader
            finally:
                self._reader = None
                self._sink = None
        if self._error and not self._unread:
            raise self._error
        deltas = list(self._unread.values())
        self._unread = {}
        return deltas

    async def wait_for_start(self, most_s: float) -> None:
        """Wait that long at most for the first output. Raises RequestError if the job fails before it has a token."""
        if not self._unread and not self._error:
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await asyncio.wait([self._reader], timeout=most_s)
            finally:
                self._reader = None
        if self._error and self.first_token_s is None:
            raise self._error

    def wake(self) -> None:
        """Make a waiting `read` return, even if there is nothing new."""
        self._sink = None
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def read_all(self) -> list[Choice]:
        """Wait for the job to finish, and return each choice's whole output."""
        choices = [Choice(index) for index in range(len(self._writers))]
        while not self.done:
            for delta in await self.read():
                choices[delta.index].extend(delta)
        return choices

    def _on_event(self, writer: ChoiceWriter, event: Event) -> None:
        """Turn a worker's event into output or an error, and pass that to the reader."""
        sink = self._sink
        if sink and sink.takes_text and (text := writer.carry_on(event)) is not None:
            self._measure(writer, event, len(event.tokens))
            try:
                if text:
                    sink.send_text(writer.index, writer.open_part, text)
            except Exception as error:
                self._fail_reader(error)
        elif event.finish in _FAILURE_STATUS:
            self._fail(RequestError(f"The request failed: {event.error}.", status=_FAILURE_STATUS[event.finish]))
        elif not self._error and (delta := writer.write(event)):
            self._measure(writer, event, len(delta.token_ids))
            self._pass_on(writer, delta)

    def _pass_on(self, writer: ChoiceWriter, delta: Choice) -> None:
        if self._sink and not delta.finish_reason:
            try:
                self._sink.send_delta(delta)
            except Exception as error:
                self._fail_reader(error)
            return
        self._add_unread(delta)
        if delta.finish_reason:
            self._finish(writer, delta.finish_reason)
        self.wake()

    def _fail(self, error: RequestError) -> None:
        self._error = error
        for unfinished in self._unfinished:
            if ending := unfinished.abandon():
                self._add_unread(ending)
        self.wake()

    def _fail_reader(self, error: Exception) -> None:
        """Hand the sink's error to the reader. The sink runs in the task of a worker's link, which must go on."""
        self._sink = None
        if self._reader and not self._reader.done():
            self._reader.set_exception(error)

    def _add_unread(self, delta: Choice) -> None:
        unread = self._unread.setdefault(delta.index, delta)
        if unread is not delta:
            unread.extend(delta)

    def _measure(self, writer: ChoiceWriter, event: Event, tokens: int) -> None:
        """Record the metrics of an event that brought tokens."""
        now_s = time.monotonic()
        if writer.last_token_s:
            self._counters.gaps.add(now_s - writer.last_token_s)
        else:
            self._measure_first(writer, event, now_s)
        writer.last_token_s = now_s
        if event.handoff_s is not None:
            self._metrics.handoff(event.handoff_s)
        self._counters.generated_tokens += tokens

    def _measure_first(self, writer: ChoiceWriter, event: Event, now_s: float) -> None:
        self._started_s[writer] = now_s
        hits = _by_tier(event.hits, writer.cached_tokens)
        if self.first_token_s is None:
            self.first_token_s = now_s
            self.queued_s = event.queued_s or 0.0
            self._explain_miss(hits, event.matched_tokens or 0)
        self._metrics.first_token(
            waited_s=now_s - self._arrived_s,
            queued_s=event.queued_s or 0,
            prompt_tokens=len(writer.request.prompt),
            hits=hits,
        )

    def _explain_miss(self, hits: dict[str, int], matched_tokens: int) -> None:
        chat = self._prepared.chat
        if not chat:
            return
        if miss := chat.turn.explain(hits, Route(self._fleet, self.groups[0]), matched_tokens):
            self._cache_miss = miss
            self._metrics.cache_miss(miss.cause)

    def _finish(self, writer: ChoiceWriter, reason: str) -> None:
        """End a choice's request, remember its answer for the conversation's next turn, and record its metrics."""
        routed = self._unfinished.pop(writer)
        routed.end()
        if reason == "tool_calls":
            routed.expect_return()
        chat = self._prepared.chat
        if chat and writer.generated:
            self._encoder.remember(chat.encoded, writer.generated)
            share_spelling(self._encoder, chat.encoded, writer.generated, self._fleet, self.groups[0].worker)
            chat.turn.end(writer.generated, writer.answer(), Route(self._fleet, self.groups[0]))
        if writer in self._started_s:
            self._metrics.decoded(
                tokens=len(writer.generated),
                decoding_s=writer.last_token_s - self._started_s[writer],
                accepted_drafts=writer.accepted_drafts,
                rejected_drafts=writer.rejected_drafts,
            )
        self._finish_reasons.add(reason)
        self._metrics.finished(reason, time.monotonic() - self._arrived_s)


def _by_tier(hits: list[tuple[str, int]], cached_tokens: int) -> dict[str, int]:
    """Count the cached tokens that each tier gave. `hits` lists each tier with the token at which its part ends."""
    tokens_by_tier = {}
    start = 0
    for tier, reported_end in hits:
        end = min(reported_end, cached_tokens)
        if end > start:
            tokens_by_tier[tier] = end - start
        start = end
    return tokens_by_tier
