"""Provides `LLM`, which runs the server's gateway and worker for calls from Python instead of over HTTP."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

from splitfire.api.body import convert
from splitfire.api.chat.request import ConversationBody, read_request
from splitfire.api.completions import read_prompts
from splitfire.api.images import with_images
from splitfire.api.job import Alternatives, Choice, Job, Limit, Options, Prompt, Usage
from splitfire.checkpoint.hub import locate
from splitfire.errors import RequestError, SplitfireError
from splitfire.gateway.fleet.fleet import Fleet, Limits
from splitfire.gateway.fleet.supervisor import Supervisor
from splitfire.gateway.options import tier_options, with_ranks, worker_options
from splitfire.gateway.requests.generation import Generation
from splitfire.gateway.requests.prepare import MAX_CHOICES
from splitfire.gateway.service import Gateway, start_message
from splitfire.text.conversation import ToolCall, mend_surrogates
from splitfire.text.model import TextModel

T = TypeVar("T")
Messages = list[dict[str, Any]]


class _Options(Options, kw_only=True):
    """The keyword options that every generating method accepts."""

    max_tokens: Limit | None = None
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None


@dataclass(frozen=True)
class Completion:
    """One prompt's result. Its properties are those of its first choice."""

    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason


class LLM:
    """A model running in a worker process. Calls may come from several threads, and are batched together.

    The arguments are those of `splitfire serve`. Each method's `options` are the sampling fields of the HTTP API.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        device: str = "auto",
        dtype: str = "auto",
        kv_memory: str | int | None = None,
        speculate: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        token_reuse: bool = True,
        host_cache: str | int | None = None,
        disk_cache: str | os.PathLike[str] | None = None,
        disk_cache_size: str | int | None = None,
        weights: str = "auto",
        kv_dtype: str = "auto",
        tp: int | None = None,
        pp: int | None = None,
        ep: int | None = None,
        dp: int | None = None,
        language_model_only: bool = False,
        allowed_media_domains: Sequence[str] = (),
    ) -> None:
        name = os.fspath(model)
        draft_name = None if draft is None else os.fspath(draft)
        disk_folder = None if disk_cache is None else os.fspath(disk_cache)
        tiers = tier_options(host_cache, disk_folder, disk_cache_size)
        options = worker_options(
            device=device,
            dtype=dtype,
            context=context,
            kv_memory=kv_memory,
            speculate=speculate,
            draft=draft_name,
            tiers=tiers,
            weights=weights,
            kv_dtype=kv_dtype,
            language_model_only=language_model_only,
        )
        options = with_ranks(options, tp=tp, pp=pp, ep=ep, dp=dp)
        media_hosts = [allowed_media_domains] if isinstance(allowed_media_domains, str) else allowed_media_domains
        supervisor = Supervisor(["both"])
        # The gateway is asynchronous, so it runs on an event loop in a background thread.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[self._loop], name="splitfire", daemon=True).start()
        self._close = weakref.finalize(self, _shut_down, supervisor, self._loop)
        try:
            text_model = TextModel(locate(name, options.draft), token_reuse=token_reuse, images=options.images)
            self._gateway = Gateway(name, text_model, Fleet(Limits()), media_hosts=media_hosts)
            start = start_message(self._gateway.model, options)
            self._run(supervisor.start(self._gateway.fleet, start))
        except BaseException:
            self._close()
            raise

    @property
    def reads_images(self) -> bool:
        """Whether the model is shown the images in messages. Otherwise it is shown a note in place of each."""
        return self._gateway.reads_images

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue text or token ids. A list of prompts runs as a batch and gives a list of results."""
        results = self._run(self._complete(_prompt_jobs(prompt, options)))
        is_single_prompt = isinstance(prompt, str) or isinstance(prompt[0], int)
        return results[0] if is_single_prompt else results

    @overload
    def chat(self, messages: Messages, **options: Any) -> Completion: ...

    @overload
    def chat(self, messages: list[Messages], **options: Any) -> list[Completion]: ...

    def chat(self, messages: Any, **options: Any) -> Completion | list[Completion]:
        """Answer a conversation of OpenAI-style messages. A list of conversations gives a list of results."""
        is_batch = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations = messages if is_batch else [messages]
        jobs = [self._chat_job(conversation, options) for conversation in conversations]
        results = self._run(self._complete(jobs))
        return results if is_batch else results[0]

    def stream(self, prompt: str | list[int] | Messages, **options: Any) -> Iterator[str]:
        """Yield the text that `generate` or, for messages, `chat` would give. Leaving the loop stops the request."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            jobs = [self._chat_job(prompt, options)]
        else:
            jobs = _prompt_jobs(prompt, options)
        if len(jobs) * jobs[0].options.n > 1:
            raise RequestError("stream takes one prompt, and n should be 1.", param="n")
        if options.get("tools") and options.get("tool_choice") != "none":
            raise RequestError("stream gives only text, so calls would be lost: use chat.", param="tools")
        generation = self._run(self._gateway.prepare(jobs[0]))
        return self._stream(generation)

    def close(self) -> None:
        """Stop the worker and free its memory. With a disk cache, first wait until the worker has saved its pages."""
        if self._close.alive:
            self._run(self._gateway.fleet.saved())
            self._run(self._gateway.close())
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat_job(self, messages: object, options: dict[str, Any]) -> Job:
        body, images = self._gateway.take_images({"messages": messages})
        return with_images(_chat_job(body["messages"], options), images)

    def _stream(self, generation: Generation) -> Iterator[str]:
        """Yield a generation's text on the caller's thread, while the generation itself runs on the event loop."""

        async def enter() -> None:
            generation.__enter__()

        async def read() -> list[Choice]:
            return [] if generation.done else await generation.read()

        self._run(enter())
        try:
            while deltas := self._run(read()):
                yield from (delta.text for delta in deltas if delta.text)
        finally:
            if self._close.alive:
                self._loop.call_soon_threadsafe(generation.__exit__)

    async def _complete(self, jobs: list[Job]) -> list[Completion]:
        """Run the jobs concurrently, and return their results in order."""
        # Prepare every job first, so that a bad prompt fails before any work is done.
        generations = [await self._gateway.prepare(job) for job in jobs]
        # Limit how many jobs run at once, so that a batch of any size cannot overfill the queue.
        running_limit = asyncio.Semaphore(MAX_CHOICES // jobs[0].options.n)

        async def complete(generation: Generation) -> Completion:
            async with running_limit:
                with generation:
                    return Completion(await generation.read_all(), generation.usage)

        tasks = [asyncio.create_task(complete(generation)) for generation in generations]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and block until its result is ready."""
        if not self._close.alive:
            work.close()
            raise SplitfireError("this LLM is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise SplitfireError("this LLM was closed while the call was running") from None
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests


def _prompt_jobs(prompt_or_batch: object, options: dict[str, Any]) -> list[Job]:
    """Return a job for each prompt."""
    prompts = read_prompts(prompt_or_batch)
    prompts = [mend_surrogates(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    return [_job(prompt, options) for prompt in prompts]


def _job(prompt: Prompt, options: dict[str, Any]) -> Job:
    if unknown := options.keys() - _Options.__struct_fields__:
        raise RequestError(f"{min(unknown)} is not an option.", param=min(unknown))
    checked = convert(options, _Options)
    return Job([prompt], checked, checked.max_tokens, checked.logprobs, prompt_logprobs=checked.prompt_logprobs)


def _chat_job(messages: object, options: dict[str, Any]) -> Job:
    """Return a conversation's job. Options such as `tools` belong to the conversation, and the rest to sampling."""
    conversation_fields = ConversationBody.__struct_fields__
    sampling = {name: value for name, value in options.items() if name not in conversation_fields}
    params, conversation = read_request(options | {"messages": messages})
    if sampling.get("thinking_token_budget") is None:
        sampling["thinking_token_budget"] = params.reasoning_budget
    return _job(conversation, sampling)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    # When the loop stops, the runner cancels the calls that are still running.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _shut_down(supervisor: Supervisor, loop: asyncio.AbstractEventLoop) -> None:
    supervisor.stop()
    loop.call_soon_threadsafe(loop.stop)
