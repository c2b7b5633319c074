"""Short runs for the pretend GPU. Each depends on certain waits, so that removing one of them causes a race.

A scenario takes the device and a draft head's folder, and returns the answers to some of `REQUESTS`.
"""

import contextlib
from functools import cache
from unittest import mock

from llguidance import LLMatcher
from msgspec.structs import replace

from splitfire.engine.images import ImageEncoder
from splitfire.engine.runner.slots import Slots
from splitfire.engine.runner.stage import StageRunner
from splitfire.protocol.layout import Layout
from splitfire.protocol.request import Image, Request, Sampling, Sources

from support.async_clocks import acting_as, host
from support.binding import SCHEMA
from support.checkpoints import EOS
from support.engines import run
from support.fleets import prompt_of
from support.hybrids import write_hybrid
from support.peers import evict_all, on_network
from support.pictures import saved, shapes
from support.shortage import running_out
from support.vision import write_idefics3

_GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA)

SHORT = Request("short", prompt_of(5), 4, Sampling(1))
SCORED = Request("scored", prompt_of(9), 3, Sampling(2, presence_penalty=0.5), logprobs=2, score_prompt=True)
MASKED = Request("masked", prompt_of(7), 4, Sampling(3), grammar=_GRAMMAR, stop_ids=frozenset([EOS]))
# A page has 32 tokens. These have one step, so no later result shows that the draft head has ended.
LONG = Request("long", prompt_of(70), 1, Sampling(4), logprobs=0)
OTHER = Request("other", prompt_of(20, first=6), 1, Sampling(5))
# Its last step fills a page.
FILLING = Request("filling", prompt_of(30, first=7), 4, Sampling(6))
REQUESTS = [SHORT, SCORED, MASKED, LONG, OTHER, FILLING]


def overlapped_steps(device, head):
    return run(device.make_engine(depth=2), [SHORT])


def logprobs_from_graphs(device, head):
    return run(device.make_engine(depth=2, graphs=True), [SHORT, SCORED])


def grammar_masks(device, head):
    return run(device.make_engine(depth=2), [MASKED, SCORED])


def eagle_drafts(device, head):
    engine = device.make_engine(depth=2, draft=head, sources=["eagle3"])
    answers = run(engine, [SHORT, MASKED])
    assert engine.scheduler.load().drafts["eagle3"][0]
    return answers


def host_tier(device, head):
    """Pages are saved while the head writes to them, and loaded into one that it wrote to for another request.

    Only from a graph does the head's work come after a step's results.
    """
    with _connected(device.make_engine(draft=head, graphs=True), host_bytes=1 << 20) as engine:
        run(engine, [LONG])
        _evict(engine)
        return run(engine, [OTHER]) | _run_from(engine, LONG, "host")


def host_tier_under_pressure(device, head):
    """The pool has four pages, so the scheduler itself evicts while steps are in flight."""
    with _connected(device.make_engine(depth=2, draft=head, kv_tokens=128), host_bytes=1 << 20) as engine:
        run(engine, [LONG])
        answers = run(engine, [FILLING, OTHER, SCORED])
        return answers | _run_from(engine, LONG, "host")


def head_catching_up(device, head):
    """Without drafts the head's work is put off, so it is the eviction that launches it."""
    with _connected(device.make_engine(draft=head), host_bytes=1 << 20) as engine:
        answers = run(engine, [FILLING])
        _evict(engine)
        assert engine.scheduler.cache.host.keys
        return answers


def abandoned_step(device, head):
    """A step writes KV and runs out of memory before it has results. Its page is the next to be loaded into."""
    with _connected(device.make_engine(), host_bytes=1 << 20) as engine:
        run(engine, [LONG])
        _evict(engine)
        with running_out(Slots, "accept", lambda *_: True), acting_as(engine.host):
            engine.add(OTHER)
            engine.turn()
        assert engine.scheduler.load().out_of_memory_steps == 1
        engine.abort(OTHER.id)
        return _run_from(engine, LONG, "host")


def pages_for_a_peer(device, head):
    with (
        _connected(device.make_engine(draft=head, graphs=True)) as holder,
        _connected(device.make_engine(draft=head)) as engine,
    ):
        run(holder, [LONG])
        return _run_from(engine, replace(LONG, sources=Sources(holder.peer, 2)), "peer", [holder])


def handoff_to_two_ranks(device, head):
    """Each rank reads its parts of the pages straight from the prefiller's memory."""
    with (
        _connected(device.make_engine(), "mapped") as prefiller,
        _connected(device.make_engine(layout=Layout(tp=2)), "mapped") as engine,
    ):
        answers = run(engine, [replace(LONG, sources=Sources(prefiller=prefiller.peer))], peers=[prefiller])
        assert engine.scheduler.load().received_pages
        return answers


def pages_of_two_ranks(device, head):
    """Two ranks export pages, forget them and fetch them back. The leader's fence must cover the other rank's head."""
    with (
        _connected(device.make_engine(draft=head, graphs=True, layout=Layout(tp=2))) as ranks,
        _connected(device.make_engine(draft=head)) as single,
    ):
        run(ranks, [LONG])
        _run_from(single, replace(LONG, sources=Sources(ranks.peer, 2)), "peer", [ranks])
        _evict(ranks)
        return _run_from(ranks, replace(LONG, sources=Sources(single.peer, 2)), "peer", [single])


def snapshots_of_two_ranks(device, head):
    """A state goes from two ranks to one and back. The model is another, so its answers are checked here."""
    folder = _hybrid(head.parent / "async-hybrid")
    with (
        _connected(device.make_engine(folder=folder, layout=Layout(tp=2))) as ranks,
        _connected(device.make_engine(folder=folder)) as single,
    ):
        expected = run(ranks, [LONG])[LONG.id].tokens
        there = _run_from(single, replace(LONG, sources=Sources(ranks.peer, 2)), "peer", [ranks])
        _evict(ranks)
        back = _run_from(ranks, replace(LONG, sources=Sources(single.peer, 2)), "peer", [single])
    assert there[LONG.id].tokens == back[LONG.id].tokens == expected
    return {}


def images(device, head):
    """Embeddings go to the host and back."""

    def advance(encoder, asked, advance=ImageEncoder.advance):
        stream = host().stream
        before = stream.launched
        tokens = advance(encoder, asked)
        if tokens and stream.launched > before:
            if portions and stream.awaited < portions[-1]:
                stream.trial.report("the tower is two portions ahead of its device")
            portions.append(stream.launched)
        return tokens

    portions = []
    folder = _with_tower(head.parent / "async-vision")
    request = replace(OTHER, max_tokens=3, images=[Image(b"a", saved(shapes(96, 20)), [(2, 16)])])
    with mock.patch.object(ImageEncoder, "advance", advance):
        answer = run(device.make_engine(folder=folder, depth=2, step_tokens=8), [request])[request.id]
    assert answer.finish == "length" and len(portions) > 2
    return {}


def pipeline(device, head):
    """A prompt's chunks follow each other through two stages."""

    def run_pass(stage, step, run_pass=StageRunner.run):
        stream = host().stream
        before = stream.launched
        run_pass(stage, step)
        if passed and stream.awaited < before:
            stream.trial.report("a stage is two passes ahead of its device")
        passed.append(step)

    passed = []
    engine = device.make_engine(depth=2, step_tokens=24, layout=Layout(pp=2))
    with mock.patch.object(StageRunner, "run", run_pass):
        answers = run(engine, [LONG])
    assert len(passed) > 1
    return answers


def compressed_weights(device, head):
    """There are more chunks than threads, so each thread fills its buffer several times."""
    with (
        mock.patch("splitfire.weights.loader.uses_prefetcher", lambda _: True),
        mock.patch.multiple("splitfire.weights.prefetch", _BUFFER_BYTES=8000, _AHEAD_BYTES=30_000),
    ):
        engine = device.make_engine(weights="lossless")
    assert any(engine.loaded[0].compressed)
    return run(engine, [OTHER])


SCENARIOS = [
    overlapped_steps,
    logprobs_from_graphs,
    grammar_masks,
    eagle_drafts,
    host_tier,
    host_tier_under_pressure,
    head_catching_up,
    abandoned_step,
    pages_for_a_peer,
    handoff_to_two_ranks,
    pages_of_two_ranks,
    snapshots_of_two_ranks,
    images,
    pipeline,
    compressed_weights,
]


_with_tower = cache(write_idefics3)


@contextlib.contextmanager
def _connected(engine, transport="tcp", **tiers):
    """Pages go to and from a socket as a GPU's do, through a staging buffer, which here holds one at a time."""
    with on_network(engine, transport, **tiers), mock.patch("splitfire.kv.shards._STAGING_BYTES", 1):
        engine.pages.on_gpu = True
        yield engine


@cache
def _hybrid(folder):
    """Its state takes several slices."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return write_hybrid(folder, "qwen3.5", head_dim=16, linear_value_head_dim=128, **layers)[0]


def _evict(engine):
    with acting_as(engine.host):
        evict_all(engine)


def _run_from(engine, request, tier, peers=()):
    answers = run(engine, [request], peers=peers)
    assert answers[request.id].hits.get(tier) == 64
    return answers
