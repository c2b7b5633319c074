"""The binding test's workload and features.

A new feature adds its name to FEATURES and its effect to `generate`. If it overrides another, or another overrides it,
it also says so in HIDDEN_BY.
"""

import contextlib
import os
import random
import tempfile
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from splitfire.kernels.base import Kernels
from splitfire.protocol.request import Image, ReasoningBudget, Request, Sampling, Sources, Tenant, TokenRules
from splitfire.text.model import TextModel
from splitfire.training.fit import Trainer
from splitfire.training.publish import publish
from splitfire.training.settings import TrainingSettings
from splitfire.training.student import Student
from splitfire.training.target import Example, Target
from splitfire.weights.inventory import Inventory

from support.checkpoints import EOS, VOCAB, oracle_logits
from support.engines import HAS_GPU, make_engine, make_kernels, run
from support.mooncake import one_client
from support.pairs import cover, every_pair
from support.peers import evict_all, on_network
from support.pictures import saved, shapes
from support.ranks import ThreadLauncher, rank_group_of
from support.shortage import running_out

FEATURES = [
    "depth 2",
    "depth 3",
    "small chunks",
    "cache hit",
    "scarce pages",
    "pre-emption",
    "good drafts",
    "wrong drafts",
    "forced drafts",
    "suffix drafts",
    "eagle3 drafts",
    "grammar",
    "padded graphs",
    "graphs at start-up",
    "out of memory",
    "shared prefixes, paced prompts",
    "resumption",
    "handoff",
    "peer's cache",
    "mapped memory",
    "host tier",
    "disk tier",
    "lossless weights",
    "one at a time",
    "tenants",
]
MOONCAKE = ["store tier", "mooncake transport"]
TRANSPORTS = {"handoff": "tcp", "mapped memory": "mapped", "mooncake transport": "mooncake"}
LOCAL_CACHES = {"cache hit", "host tier"}
CACHES = {
    "host tier": "host",
    "cache hit": "device",
    "disk tier": "disk",
    "peer's cache": "peer",
    "store tier": "store",
}
PREFIX_TOKENS = 70  # that the long prompts share; a test may patch this
OWN_MTP_LAYER = "mtp"  # given in place of a draft head, this makes "eagle3 drafts" use the model's MTP layer
DRAFTERS = {name for name in FEATURES if name.endswith(" drafts")}
# What overrides a feature, leaves it little to do, or keeps `generate` from checking that it took effect.
# A run counts for a pair only if no third feature in it hides either of the two.
HIDDEN_BY = {
    # Masks and the host's drafts wait for the steps in flight.
    "depth 2": {"grammar", "forced drafts", "suffix drafts", "depth 3"},
    "depth 3": {"grammar", "forced drafts", "suffix drafts"},
    # These two need long answers side by side, and a grammar makes the answers short.
    "scarce pages": {"grammar", "forced drafts", "one at a time", "resumption"},
    "shared prefixes, paced prompts": {"grammar", "forced drafts", "one at a time", "small chunks", "scarce pages"},
    "pre-emption": {"one at a time", "resumption"},
    "out of memory": {"resumption"},
    "grammar": {"forced drafts"},
    "tenants": {"one at a time"},
    "graphs at start-up": {"small chunks", "one at a time"},
    "padded graphs": {"small chunks", "one at a time"},
    **{name: DRAFTERS - {name} | {"resumption"} for name in DRAFTERS},
    **{name: CACHES.keys() - {name} | {"pre-emption"} for name in CACHES},
    **{name: TRANSPORTS.keys() - {name} | CACHES.keys() | {"pre-emption"} for name in TRANSPORTS},
}
EVERYTHING = frozenset(FEATURES) - {"mapped memory", "one at a time", "graphs at start-up"}
# Every feature meets every layout. Those that share a run neither override each other nor hide each other's effect.
GROUPS = [
    {"depth 2", "cache hit", "forced drafts", "shared prefixes, paced prompts"},
    {"depth 3", "eagle3 drafts", "host tier", "padded graphs"},
    {"small chunks", "good drafts", "disk tier", "out of memory"},
    {"scarce pages", "pre-emption", "wrong drafts", "grammar"},
    {"handoff", "suffix drafts", "lossless weights"},
    {"mapped memory", "one at a time", "graphs at start-up"},
    {"peer's cache", "resumption", "tenants"},
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 5}, "b": {"enum": [1, "x", None]}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},  # so that any vocabulary reaches the end
}


def plan_runs():
    """Each feature alone, and then runs of many in which every pair meets. Mooncake's are few, since they are slow."""
    alone = [frozenset({name}) for name in FEATURES + MOONCAKE]
    with_mooncake = [pair for pair in every_pair(FEATURES + MOONCAKE) if pair & set(MOONCAKE)]
    return [*alone, *cover(every_pair(FEATURES), HIDDEN_BY), *cover(with_mooncake, HIDDEN_BY)]


def as_parameter(features, *marks):
    return pytest.param(features, marks=[*marks, *[pytest.mark.mooncake] * bool(features & set(MOONCAKE))])


RUNS = plan_runs()
PAIRS = [
    *map(as_parameter, RUNS),
    *(as_parameter(pair, pytest.mark.exhaustive) for pair in every_pair(FEATURES + MOONCAKE) if pair not in RUNS),
]


def pair_name(features):
    return " + ".join(sorted(features))


def workload(grammar):
    rng = random.Random(0)
    prefix, *tails = (rng.choices(range(3, VOCAB), k=length) for length in (PREFIX_TOKENS, 9, 26, 5, 1))
    penalties = Sampling(3, 0.7, presence_penalty=0.5, frequency_penalty=0.7, repetition_penalty=1.3)
    requests = [
        Request("greedy", prefix + tails[0], 24, Sampling(temperature=0)),
        Request("sampled", prefix + tails[1], 36, Sampling(1, top_p=0.9, top_k=50, min_p=0.01)),
        Request("penalised", tails[2], 40, replace(penalties, logit_bias=((7, 5.0), (8, 5.0)))),
        Request("stops", tails[3], 40, Sampling(6), stop_ids=frozenset(range(100, 125))),
        Request("scored", prefix, 3, Sampling(5), score_prompt=True),
    ]
    if grammar:
        constrained = {"grammar": LLMatcher.grammar_from_json_schema(SCHEMA), "stop_ids": frozenset([EOS])}
        requests[1:3] = [replace(request, max_tokens=120, **constrained) for request in requests[1:3]]
        # Token rules use the same masks as grammars, so they are part of that feature.
        banned = [[token] for token in range(200, 300)]
        requests[3] = replace(requests[3], rules=TokenRules(12, None, banned, ReasoningBudget(5, None, 9)))
    return [replace(request, logprobs=2) for request in requests]


def with_images(requests, vision):
    """Put images into the long prompts: one in the first page, and one across the end of the pages that they share.

    The scored prompt has the same tokens as the others, but another second image.
    """

    def image(seed, *, start=None, end=None):
        picture = shapes(100, 40, seed)
        layout = vision.layout(*picture.size)
        return Image(bytes([seed]), saved(picture), [(start or end - layout.tokens, layout.tokens)], layout.columns)

    shared = [image(0, start=1), image(1, end=69)]
    images = {"greedy": shared, "sampled": shared, "scored": [shared[0], image(2, end=69)]}
    return [replace(request, images=images.get(request.id, [])) for request in requests]


def scripted_guess(features, known):
    """Good drafts are the known answer. Wrong ones are noise, or with both, the answer spoilt here and there."""
    rng = random.Random(1)
    spoilt = ("wrong drafts" in features) * (0.3 if "good drafts" in features else 1)

    def draft(sequence, position):
        following = known[sequence.request.id].tokens[position - len(sequence.request.prompt) :] + [EOS] * 4
        return [rng.randrange(VOCAB) if rng.random() < spoilt else token for token in following[: rng.randrange(5)]]

    return draft if features & {"good drafts", "wrong drafts"} else None


def has_grammar(features):
    return bool(features & {"grammar", "forced drafts"})


def generate(folder, kernels, features, plain=None, head=None, **ranks):
    """`ranks` are for the engine that answers. Its peers, and whoever filled its tiers, have one rank."""
    with contextlib.ExitStack() as network:
        return generate_within(network, folder, kernels, features, plain, head, ranks)


def generate_within(network, folder, kernels, features, plain, head, ranks):
    requests, rng = workload(has_grammar(features)), random.Random(2)
    small_chunk = 7
    if vision := Inventory.read(folder).vision:
        requests = with_images(requests, vision)
        small_chunk += requests[0].images[0].tokens * vision.attends_both_ways
    sources = [name for name in ("forced", "suffix", "eagle3") if f"{name} drafts" in features]
    if head == OWN_MTP_LAYER:
        sources = ["mtp" if name == "eagle3" else name for name in sources]
    if kernels.name == "triton" and not HAS_GPU:  # in the interpreter each step takes a second
        requests = [replace(request, max_tokens=min(request.max_tokens, 9)) for request in requests]
    if "tenants" in features:  # the last is short of a slot until it takes one from the first
        tenants = [Tenant("ann"), Tenant("ann"), Tenant("ann"), Tenant("bob", 3), Tenant("bob", 3)]
        requests = [replace(one, tenant=tenants[n], priority=-(n % 2)) for n, one in enumerate(requests)]
    if "padded graphs" in features:
        kernels.graph_sizes, kernels.mixed_sizes = (4, 8, 24), (48, 160, 256)
    elif "graphs at start-up" in features:
        kernels.graph_sizes, kernels.mixed_sizes = (8,), (48,)
    if "graphs at start-up" in features:  # as a GPU does; several ranks have to be threads to see this
        network.enter_context(mock.patch.object(Kernels, "warms_up", True))
    kernels.min_shared_pages = int(paced := "shared prefixes, paced prompts" in features)

    def new_engine(**ranks):
        return make_engine(
            folder,
            kernels,
            depth=3 if "depth 3" in features else 2 if "depth 2" in features else 1,
            step_tokens=small_chunk if "small chunks" in features else 256,
            kv_tokens=186 + PREFIX_TOKENS if "scarce pages" in features else 2048,
            slots=1 if "one at a time" in features else 4 if "tenants" in features else 8,
            guess=scripted_guess(features, plain and plain[has_grammar(features)]),
            sources=sources,
            draft=head if "eagle3" in sources else None,
            weights="lossless" if "lossless weights" in features else "dense",
            paced=paced,
            **ranks,
        )

    def connected(ranks=None, **more):
        engine, transports = (
            new_engine(**ranks or {}),
            [TRANSPORTS[name] for name in sorted(features & TRANSPORTS.keys())],
        )
        engine.scheduler.namespace = namespace
        return network.enter_context(on_network(engine, *transports[-1:], **persistent, **more))

    def disturb(turn, answers):
        if "pre-emption" in features and turn % 9 == 4 and turn < 90:
            for one in (engine, *peers):
                one.scheduler.preempt(rng.choice(requests).id)
        for request in requests if cuts else ():
            if len(answers[request.id].tokens) >= cuts[request.id]:
                engine.abort(request.id)

    warming, namespace = [replace(one, max_tokens=1) for one in requests[:2]], os.urandom(8)
    hit_tokens = PREFIX_TOKENS // 32 * 32
    if vision and vision.attends_both_ways and features & TRANSPORTS.keys() and not features & LOCAL_CACHES:
        # A prefill worker stops at the page before the second image, and the shared tiers are searched no further.
        hit_tokens = 32
        warming = [replace(one, resume_points=[hit_tokens + 1]) for one in warming]
    peers, hints, cuts, persistent = [], Sources(), None, {}
    host = {"host_bytes": 16 << 20} if "host tier" in features else {}
    if "disk tier" in features:
        persistent |= {"disk_folder": network.enter_context(tempfile.TemporaryDirectory()), "disk_bytes": 1 << 30}
    if "store tier" in features:
        persistent |= {"store": network.enter_context(one_client())}
    if persistent:
        run(connected(), warming)
    if features & TRANSPORTS.keys():
        peers, hints = [prefiller := connected()], Sources(prefiller=prefiller.peer)
    if "peer's cache" in features:
        run(holder := connected(), warming)
        peers, hints = [*peers, holder], replace(hints, holder=holder.peer, held_pages=PREFIX_TOKENS // 32)
    engine = connected(ranks, **host) if peers or persistent or host else new_engine(**ranks)
    requests = [replace(one, sources=hints) for one in requests]
    if "cache hit" in features or host:
        run(engine, warming)
    if host:
        evict_all(engine)
    if "resumption" in features:
        cuts = {request.id: rng.randint(1, 12) for request in requests}
    failing_steps = (3, 11) if "out of memory" in features else ()
    with running_out(engine.runner._sampler, "_penalise", lambda count, *_: count in failing_steps):
        answers = run(engine, requests, disturb, peers)
    if failing_steps and "resumption" not in features:
        assert engine.scheduler.load().out_of_memory_steps
    assert any(engine.loaded[0].compressed) == ("lossless weights" in features)
    caches = [tier for name, tier in CACHES.items() if name in features]
    if caches and ("pre-emption" not in features or caches[0] == "device"):
        assert any(answer.hits.get(caches[0]) == hit_tokens for answer in answers.values())
    if peers and not caches and "pre-emption" not in features:
        assert engine.scheduler.load().received_pages
    if "pre-emption" in features and not features & {"one at a time", "resumption"}:
        assert engine.scheduler.load().preemptions
    if len(sources) == 1 and not features & {"resumption", "good drafts", "wrong drafts"}:
        checked, accepted = engine.scheduler.load().drafts[sources[0]]
        # With peers, the threads' timing decides which answers a drafter has seen, and so how good its guesses are.
        # The tiny hybrid and vision models seldom repeat themselves, and an MTP layer is untrained.
        seldom_repeats = engine.scheduler.capacity.groups or vision
        may_all_fail = peers or sources == ["mtp"] or (seldom_repeats and sources == ["suffix"])
        assert checked and (may_all_fail or (accepted and (sources == ["forced"] or accepted < checked)))
    if cuts:  # another engine carries on from the tokens alone
        engine, cuts = connected(ranks, **host) if engine.kv_transfers else new_engine(**ranks), None
        cut_short = [r for r in requests if not answers[r.id].finish]
        assert cut_short
        resumed = [replace(r, generated=answers[r.id].tokens, score_prompt=False) for r in cut_short]
        for request_id, rest in run(engine, resumed, disturb, peers).items():
            answer = answers[request_id]
            answer.tokens, answer.finish = answer.tokens + rest.tokens, rest.finish
            answer.logprobs += rest.logprobs
    return answers


def ranks_for(layout, features):
    """The stand-in for CUDA IPC, and the patch that captures graphs at start-up, work only within one process."""
    return {
        "layout": layout,
        "rank_group": rank_group_of(layout.ranks, ThreadLauncher) if "mapped memory" in features else None,
    }


def plain_answers(folder, fp8_kv=False):
    """With no feature on, without and with grammars."""
    kernels = make_kernels("torch", torch.float64, fp8_kv)
    return [generate(folder, kernels, features) for features in (set(), {"grammar"})]


def train_head(folder, plain, out):
    """Trained briefly on the very answers, so that some of its guesses hold, greedy and sampled, and some do not."""
    settings = TrainingSettings(str(folder), out, out, None, 0, 0, 1, 3, VOCAB, 0.02, 256, "cpu")
    target = Target(TextModel(folder), "cpu", 256)
    examples = [Example(one.id, one.prompt + plain[0][one.id].tokens, len(one.prompt)) for one in workload(False)]
    torch.manual_seed(0)
    student = Student(target.model, torch.arange(3, VOCAB), 256)
    Trainer(student, target, settings).fit([examples] * 25, out / "state", lambda *progress: None)
    torch.set_num_threads(1)
    publish(student, target.model, settings, [])
    return out


def values(answer):
    return [entry.value for entry in answer.prompt_logprobs + answer.logprobs]


def assert_same_tokens(answers, plain, features):
    expected = plain[has_grammar(features)]
    for name, answer in answers.items():
        assert (answer.tokens, answer.finish) == (expected[name].tokens, expected[name].finish)
        assert values(answer) == pytest.approx(values(expected[name]), abs=1e-9)
    if "good drafts" in features:
        assert max(answer.longest_event for answer in answers.values()) > 1


def assert_logprobs_close(folder, answers, tolerance):
    for request in workload(grammar=False):
        answer = answers[request.id]
        tokens = request.prompt + answer.tokens
        expected = oracle_logits(folder, tokens[:-1]).log_softmax(dim=1)[range(len(tokens) - 1), tokens[1:]]
        assert answer.finish in ("stop", "length")
        assert values(answer) == pytest.approx(expected[-len(values(answer)) :].tolist(), abs=tolerance)
