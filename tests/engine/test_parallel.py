"""How ranks divide a model and its pages. Ranks are threads here; `test_ranks` and the binding test have processes."""

import contextlib
import itertools
import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from splitfire import SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.hub import locate_copy
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.placing import local_places
from splitfire.gateway.options import with_ranks
from splitfire.kernels.reference.matmul import ExpertMatmul
from splitfire.kernels.reference.routing import Router
from splitfire.kv.spans import match, size_of
from splitfire.parallel import groups
from splitfire.parallel.calls import dial
from splitfire.parallel.mesh import Mesh
from splitfire.parallel.stages import cut_stages
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import WorkerOptions
from splitfire.protocol.request import Request, Sampling, Sources
from splitfire.protocol.wire import HandshakeError

from support.checkpoints import write_checkpoint
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import write_head
from support.large import write_large
from support.logits import assert_matches_transformers, on_ranks
from support.peers import on_network
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of

REQUEST = Request("a", prompt_of(150), 6, Sampling(1))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    shape = {"num_hidden_layers": 5, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    return write_checkpoint(tmp_path_factory.mktemp("deep"), "qwen3_moe", tie_word_embeddings=True, **shape)


def blueprint(folder):
    return Blueprint(read_model_config(folder), make_kernels("torch", torch.float32))


def engine_on(folder, layout, name="", **settings):
    rank_group = layout.ranks > 1 and rank_group_of(layout.ranks, ThreadLauncher, name)
    return make_engine(folder, make_kernels("torch", torch.float64), layout=layout, rank_group=rank_group, **settings)


@pytest.mark.parametrize(
    "layout", [Layout(pp=3), Layout(pp=5), Layout(tp=4), Layout(4, 1, 2), Layout(2, 1, 4)], ids=str
)
def test_longer_pipelines_and_mixed_slicing_match_transformers(deep, layout):
    assert_matches_transformers(deep, *on_ranks(deep, layout), 2e-4)


def test_a_draft_head_gets_its_aux_hidden_states_from_every_stage(deep, tmp_path):
    write_head(head := tmp_path, "speculators", aux_layers=[4, 0, 2], kv_heads=2)
    requests = [replace(REQUEST, id=str(n), prompt=prompt_of(70 + n)) for n in range(4)]
    pages = []
    for layout in (Layout(), Layout(tp=2, pp=3)):
        engine = engine_on(deep, layout, draft=head, sources=["eagle3"], depth=2, step_tokens=50)
        answers = run(engine, requests)
        rows = torch.empty((8, engine.pages.page_bytes), dtype=torch.uint8)
        engine.pages.read(engine.scheduler.pool.find(sorted(engine.scheduler.pool.keys)), rows)
        pages.append(([answer.tokens for answer in answers.values()], rows.view(torch.float64)))
    assert pages[0][0] == pages[1][0]
    torch.testing.assert_close(pages[0][1], pages[1][1])


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(ep=2)], ids=str)
def test_a_layer_takes_two_all_reduces_even_with_a_shared_expert(layout, tmp_path, monkeypatch):
    reduce, calls = groups._gloo_reduce, Counter()
    monkeypatch.setattr(groups, "_gloo_reduce", lambda group, x: calls.update([group.rank()]) or reduce(group, x))
    folder, _ = write_large(tmp_path, "kimi-k2.5-int4")
    engine = engine_on(folder, layout)
    calls.clear()
    run(engine, [replace(REQUEST, max_tokens=1)])
    # One more is the embedding's. In the last, which only eager steps have, ranks say if they ran out of memory.
    assert calls[0] == 2 * read_model_config(folder).num_hidden_layers + 2


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_rank_reads_only_its_own_part_and_only_small_tensors_are_on_two(tmp_path, layout):
    whole = blueprint(write_large(tmp_path, "qwen3-moe")[0])
    reads = {piece.name: torch.zeros(piece.shape) for weight in whole.whole.weights for piece in weight.pieces}
    for stage, lane in itertools.product(whole.stages(layout), range(layout.width)):
        for weight in whole.build(Mesh(lane, layout.width, layout.ep), stage.layers).weights:
            for piece in weight.pieces:
                reads[piece.name][tuple(slice(part.start, part.stop) for part in piece.ranges)] += 1
    for name, counts in reads.items():
        repeated = "norm" in name or name.endswith("mlp.gate.weight")
        assert counts.unique().tolist() == [layout.width if repeated else 1], name


def test_a_rank_asks_for_backends_at_its_own_shapes(deep):
    config = replace(read_model_config(deep), num_attention_heads=32, num_key_value_heads=1)
    (stage,) = Blueprint(config, make_kernels("triton", torch.float16)).stages(Layout(tp=2))
    assert [(spec.heads, spec.kv_heads) for spec in stage.attention_specs] == [(16, 1)]


def test_with_ep_a_rank_has_whole_experts(deep):
    (stage,) = blueprint(deep).stages(Layout(ep=2))
    experts = [piece for weight in stage.weights for piece in weight.pieces if ".experts." in piece.name]
    assert {piece.name.split(".")[5] for piece in experts} == {"0", "1"}
    assert all(piece.local_shape == piece.shape for piece in experts)


def test_a_rank_whose_experts_no_token_chooses_still_joins_every_collective(tmp_path, monkeypatch):
    route, routed_linear, choices = Router.route, ExpertMatmul.linear, []

    def favour_the_first_half(self, logits, routing, bias, *more):
        return route(self, logits, routing, bias + 99 * (torch.arange(len(bias)) < len(bias) // 2), *more)

    def count(self, x, packed, outputs, routes, bias):
        choices.append(int(routes.starts[-1] - routes.starts[0]))
        return routed_linear(self, x, packed, outputs, routes, bias)

    monkeypatch.setattr(Router, "route", favour_the_first_half)
    folder, _ = write_large(tmp_path, "deepseek-without-query-rank")
    alone, split = engine_on(folder, Layout()), engine_on(folder, Layout(ep=2))
    expected = run(alone, [REQUEST])["a"].tokens
    monkeypatch.setattr(ExpertMatmul, "linear", count)
    assert run(split, [REQUEST])["a"].tokens == expected
    assert 0 < choices.count(0) == len(choices) / 2


@pytest.mark.parametrize("seed", range(30))
def test_no_other_cut_has_a_cheaper_dearest_stage(seed):
    rng = random.Random(seed)
    costs = [rng.choice([1, 1, 2, 9]) for _ in range(rng.randint(1, 9))]
    stages = cut_stages(costs, count := rng.randint(1, len(costs)))
    cuts = ([0, *inner, len(costs)] for inner in itertools.combinations(range(1, len(costs)), count - 1))
    assert [layer for stage in stages for layer in stage] == list(range(len(costs))) and all(stages)
    assert max(sum(costs[s.start : s.stop]) for s in stages) == min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise(cut)) for cut in cuts
    )


def test_the_stage_with_the_output_head_gets_fewer_layers(real):
    first, last = (len(stage.layers) for stage in blueprint(real).stages(Layout(pp=2)))
    assert first + last == 30 and first > last + 1


@pytest.mark.parametrize("seed", range(30))
def test_matched_runs_rebuild_a_ranks_part_from_any_cover(seed):
    rng = random.Random(seed)
    whole, owners = rng.randbytes(60), [rng.sample(range(3), rng.randint(1, 2)) for _ in range(20)]
    sources = [[(3 * n, 3) for n in range(20) if rank in owners[n]] for rank in range(3)]
    target = [(5 * n, 5) for n in range(12) if rng.random() < 0.6]

    def part(spans):
        return b"".join(whole[start : start + size] for start, size in spans)

    built, matched = bytearray(size_of(target)), match(target, sources)
    for spans, runs in zip(sources, matched, strict=True):
        for run_ in runs:
            built[run_.target : run_.target + run_.size] = part(spans)[run_.source : run_.source + run_.size]
    assert built == part(target)
    assert sum(one.size for runs in matched for one in runs) == len(built)


@pytest.mark.parametrize("transport", ["tcp", "mapped", pytest.param("mooncake", marks=pytest.mark.mooncake)])
@pytest.mark.parametrize(
    ("model", "sender", "receiver"),
    [
        ("qwen3-moe", Layout(tp=2), Layout(pp=2)),
        ("qwen3-moe", Layout(tp=2, pp=2), Layout()),
        ("qwen3-moe", Layout(tp=4), Layout(ep=2)),  # more ranks than KV heads
        ("kimi-k2.5-int4", Layout(tp=2, pp=2), Layout(tp=2)),  # every rank of a stage has all of its latents
    ],
    ids=str,
)
def test_differently_sharded_workers_hand_over_pages(tmp_path, model, sender, receiver, transport):
    folder, _ = write_large(tmp_path, model)
    request = replace(REQUEST, logprobs=0)
    expected = run(engine_on(folder, Layout()), [request])["a"]
    with contextlib.ExitStack() as stack:
        prefiller = stack.enter_context(on_network(engine_on(folder, sender, "sender", step_tokens=64), transport))
        decoder = stack.enter_context(on_network(engine_on(folder, receiver), transport))
        answer = run(decoder, [replace(request, sources=Sources(prefiller=prefiller.peer))], peers=[prefiller])["a"]
        assert bool(decoder.pages.shards.leader._attached) == (transport != "tcp")
    assert answer.tokens == expected.tokens
    assert [one.value for one in answer.logprobs] == pytest.approx([one.value for one in expected.logprobs], abs=1e-9)
    assert (decoder.scheduler.load().received_pages, decoder.scheduler.load().prefilled_tokens) == (5, 1)


def test_pages_that_four_ranks_saved_are_read_by_one(deep, tmp_path):
    disk = {"disk_folder": str(tmp_path), "disk_bytes": 1 << 30}
    with on_network(engine_on(deep, Layout(tp=2, pp=2)), **disk) as writer:
        expected = run(writer, [REQUEST])["a"]
    with on_network(engine_on(deep, Layout()), **disk) as reader:
        answer = run(reader, [REQUEST])["a"]
    assert (answer.tokens, answer.hits) == (expected.tokens, {"disk": 128})


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((3, None, None), "4 attention heads cannot be divided among 3 ranks"),
        ((None, 3, None), "2 layers cannot make 3 stages"),
        ((None, None, 2), "this one has none"),
        ((2, None, 3), "one must divide the other"),
        ((64, 64, None), "4096 ranks"),
        ((0, None, None), "--tp 0 should be"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tiny, sizes, cause):
    with pytest.raises(SplitfireError, match=cause):
        blueprint(tiny).stages(with_ranks(WorkerOptions(), *sizes).layout)


def test_ranks_take_the_gpus_in_turn():
    def places(*arguments):
        return [(place.device, place.sharers, place.crowded) for place in local_places(*arguments)]

    assert places("auto", 4, 1, 2, 2) == [("cuda:2", 1, False), ("cuda:3", 1, False)]
    assert places("cuda:4", 8, 0, 1, 2) == [("cuda:4", 1, False), ("cuda:5", 1, False)]
    assert places("cuda:1", 2, 1, 2, 1) == [("cuda:1", 2, False)]
    assert places("auto", 1, 0, 1, 2) == [("cuda:0", 2, True)] * 2
    assert places("auto", 0, 1, 2, 2) == [("cpu", 4, False)] * 2
    with pytest.raises(SplitfireError, match="the last is cuda:7"):
        places("cuda:7", 8, 0, 1, 2)


def test_ranks_refuse_a_caller_without_the_secret():
    rank_group = rank_group_of(2, ThreadLauncher)
    for address in (rank_group._listener.getsockname(), rank_group.addresses[1]):
        with pytest.raises(HandshakeError):
            dial(address, "a guess")


def test_other_weights_on_another_machine_are_refused(deep, monkeypatch):
    monkeypatch.setattr("splitfire.engine.ranks.follower.machine_id", lambda: "another")
    with pytest.raises(SplitfireError, match="rank 1 differ"):
        engine_on(deep, Layout(pp=2))


def test_another_machine_finds_a_hub_model_by_its_revision(real, tmp_path):
    assert locate_copy(tmp_path.joinpath(*real.parts[-3:])) == real
    with pytest.raises(SplitfireError, match="same path"):
        locate_copy(tmp_path / "model")
