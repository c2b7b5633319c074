"""Makes a profile by timing a running server."""

import asyncio
import itertools
import secrets
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from splitfire.bench.client import Client
from splitfire.bench.load import warm_up
from splitfire.bench.simulate.fit import Timing, fit
from splitfire.bench.simulate.profile import FORMAT_VERSION, Profile
from splitfire.bench.traffic import Turn, prompt_ids
from splitfire.errors import RequestError, SplitfireError

_ROUNDS = 2
_ANSWERS = 24, 96, 384  # tokens: the next is tried where a batch's streams hardly overlapped
_LEAST_GAPS = 6
_LEAST_CONTEXT = 1024


@dataclass(frozen=True)
class _Kind:
    """What a server does not report: the engine's defaults, and copies in units of attention's own read of KV."""

    slots: int
    step_tokens: int
    host_copy: float
    network_copy: float


_CPU, _GPU = _Kind(64, 576, 2, 15), _Kind(256, 8192, 110, 350)


class _Worker(msgspec.Struct):
    device: str
    page_size: int
    pages: int
    running: int
    step_tokens: int | None = None


class _Status(msgspec.Struct):
    context: int
    workers: list[_Worker]


async def measure_profile(url: str, api_key: str | None, tell: Callable[[str], None]) -> Profile:
    client = Client(url, api_key)
    async with client.http:
        seed = secrets.randbits(32)
        model, vocabulary = await warm_up(client, "", seed, "--fit")
        context, worker = await _describe(client)
        kind, kv_tokens = _CPU if worker.device == "cpu" else _GPU, worker.pages * worker.page_size
        step_tokens, prober = worker.step_tokens or kind.step_tokens, _Prober(client, model, vocabulary, seed)
        batches = _batches(context, kv_tokens, kind.slots, step_tokens) * _ROUNDS
        try:
            for number, batch in enumerate(batches, 1):
                tell(f"Timing {model}: {number} of {len(batches)}")
                await prober.time(*batch, longest=min(context, kv_tokens // batch[0]))
        except RequestError as error:
            raise SplitfireError(f"{url} failed a request while it was being timed: {error}") from None
    if not any(timing.streams for timing in prober.timings):
        raise SplitfireError(f"{url} sends its tokens in bursts, so steps cannot be timed: leave out any proxy")
    times, miss = fit(prober.timings, step_tokens)
    host_s, network_s = (float(f"{times.kv_token_s * ratio:.2g}") for ratio in (kind.host_copy, kind.network_copy))
    times = replace(times, host_token_s=host_s, network_token_s=network_s)
    about = f"{model} on {worker.device}: fitted to {len(prober.timings)} timings, with a mean error of {miss:.0%}"
    return Profile(FORMAT_VERSION, about, context, kv_tokens, worker.page_size, kind.slots, step_tokens, times)


async def _describe(client: Client) -> tuple[int, _Worker]:
    try:
        status = msgspec.json.decode(await client.status(), type=_Status)
    except (RequestError, msgspec.DecodeError) as error:
        raise SplitfireError(f"--fit needs a splitfire server, but {client.url}/status is not one's: {error}") from None
    if len(status.workers) != 1:
        raise SplitfireError(f"--fit times one worker, but {client.url} has {len(status.workers)}: serve with just one")
    if status.workers[0].running:
        raise SplitfireError(f"{client.url} is running other requests, which would spoil the timings: stop them first")
    if status.context < _LEAST_CONTEXT:
        raise SplitfireError(f"--fit needs a context of {_LEAST_CONTEXT:,} tokens, not {status.context:,}: raise it")
    return status.context, status.workers[0]


def _batches(context: int, kv_tokens: int, slots: int, step_tokens: int) -> list[tuple[int, int]]:
    """Streams, and the tokens in each one's prompt. Between them, every cost has a part of its own."""
    lengths = 2, step_tokens // 16, step_tokens // 4, step_tokens, 2 * step_tokens, 4 * step_tokens
    batches = [(1, tokens) for tokens in lengths] + [(2**n, 2) for n in range(1, slots.bit_length() - 1)]
    batches += [(6, step_tokens)]
    sized = ((n, min(max(2, tokens), min(context, kv_tokens // n) - _ANSWERS[1])) for n, tokens in batches)
    return [(streams, tokens) for streams, tokens in dict.fromkeys(sized) if tokens >= 2]


class _Prober:
    def __init__(self, client: Client, model: str, vocabulary: range, seed: int) -> None:
        self.timings: list[Timing] = []
        self._client, self._model, self._vocabulary, self._seed = client, model, vocabulary, seed
        self._names = map(str, itertools.count())

    async def time(self, streams: int, tokens: int, longest: int) -> None:
        turns = [Turn(((next(self._names), tokens),), 0) for _ in range(streams)]
        prompts = [prompt_ids(turn, self._seed, self._vocabulary) for turn in turns]
        for attempt, answer in enumerate(count for count in _ANSWERS if tokens + count <= longest):
            sent = await asyncio.gather(*(self._send(prompt, answer) for prompt in prompts))
            if streams == 1 and not attempt:  # later the prompt is cached
                self.timings.append(Timing(0, tokens, sent[0][1] - sent[0][0]))
            # Only while all of them stream is a gap one step of the whole batch.
            start_s, end_s = max(times[1] for times in sent), min(times[-1] for times in sent)
            gaps = [b - a for times in sent for a, b in itertools.pairwise(times) if start_s <= a and b <= end_s]
            if len(gaps) >= _LEAST_GAPS * streams:
                self.timings.append(Timing(streams, tokens + answer // 2, statistics.median(gaps)))
                return

    async def _send(self, prompt: list[int], answer: int) -> list[float]:
        """When it was sent, and then when each chunk came."""
        sent_s = time.perf_counter()
        reply = await self._client.complete(self._model, prompt, answer)
        return [sent_s, *(sent_s + since_s for since_s in reply.chunks_s)]
