"""Well-formed nonsense between a gateway and its worker fails a request or closes the link. See `support.fuzz`."""

import asyncio
import contextlib
import copy
from types import SimpleNamespace

import msgspec
import torch

from splitfire import RequestError
from splitfire.api.job import Job, Options
from splitfire.gateway.fleet.fleet import Fleet, Limits
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.failover import RequestGroup
from splitfire.gateway.requests.generation import Generation
from splitfire.gateway.requests.prepare import prepare
from splitfire.gateway.service import Gateway
from splitfire.protocol.messages import Changes, Report, Submit, WorkerLoad, decode_to_gateway, decode_to_worker
from splitfire.protocol.request import Event, Logprob, Request, Sampling
from splitfire.protocol.wire import unpack
from splitfire.text.model import TextModel

from support.engines import make_engine, make_kernels, run
from support.fuzz import fuzz, mutate
from support.scripted import make_ready


def mutated(rng, message, decode):
    return unpack(msgspec.msgpack.encode(mutate(rng, msgspec.msgpack.decode(msgspec.msgpack.encode(message)))), decode)


def test_what_a_worker_says(text_folder):
    model, score = TextModel(text_folder("plain")), Logprob(-1.0, [(5, -1.0)])
    prepared = prepare(Job([list(range(5, 8))], Options(), 3, logprobs=1, echo=True), model, TurnHistory(), 99)
    writer = SimpleNamespace(write=len, is_closing=bool, transport=SimpleNamespace(abort=bool))
    name = f"{prepared.requests[0].id}.1"
    first = Event(name, [5, 6], [score] * 2, [score] * 2, 1, 2, [("device", 2)], queued_s=0.1, handoff_s=0.1)
    events = [first, Event(name, [7], [score], finish="length")]
    script = [make_ready(), *(Report(WorkerLoad(), [event], {"device": Changes([1], [2])}) for event in events)]

    async def case(rng):
        said, place, fleet = copy.deepcopy(script), rng.randrange(3), Fleet(Limits())
        try:
            said[place] = mutated(rng, script[place], decode_to_gateway)
        except ConnectionError:
            return "malformed"
        gateway = Gateway("MODEL", model, fleet)
        link = fleet.admit(said[0], asyncio.StreamReader(), writer)
        job = Generation(prepared, [RequestGroup()], model, fleet, gateway.metrics, 0)
        with contextlib.closing(fleet), contextlib.suppress(RequestError), job:
            try:
                for report in said[1:]:
                    link._take(report)
            except ConnectionError:
                assert fleet.requests  # to carry on elsewhere
                return "closed"
            if fleet.requests:
                return "open"
            async with asyncio.timeout(2):
                (choice,) = await job.read_all()
            assert choice.finish_reason and len(choice.token_ids) == len(choice.logprobs) - 3 <= 3
            assert 0 <= job.usage.cached_tokens <= 3 and job.usage.rejected_drafts >= 0
            assert await gateway.metrics.render()
            return "answered"
        return "failed"

    with asyncio.Runner() as runner:
        fuzz(lambda rng: runner.run(case(rng)), 300, "malformed", "closed", "answered")


def test_what_a_gateway_asks(tiny):
    """The engine has no `KvTransfers`, so no address in a request is ever dialled."""
    engine = make_engine(tiny, make_kernels("torch", torch.float32))
    sampling = Sampling(1, 0.5, 0.9, 5, 0.1, 1, 1, 1.1, ((5, 1.0),))
    good = Request("good", [5, 6], 3, sampling, [7], frozenset([1]), logprobs=1, score_prompt=True)
    expected = run(engine, [good])["good"].tokens

    def case(rng):
        try:
            request = mutated(rng, Submit(good), decode_to_worker).request
        except ConnectionError:
            return "malformed"
        request = msgspec.structs.replace(request, id="odd", sources=good.sources)
        try:
            engine.add(request)
        except ValueError:
            return "refused"
        engine.abort("odd")
        answers = run(engine, [request, good])
        assert answers["odd"].finish and answers["good"].tokens == expected
        return "answered"

    fuzz(case, 200, "malformed", "refused", "answered")
