"""The binding test under data parallelism, in real processes: no feature changes a token on any replica.

The first replica runs the features. The others answer the same requests meanwhile, and each is idle part of the time.
"""

import functools

import pytest
import torch

from splitfire.kernels.reference.routing import Router
from splitfire.kernels.reference.rowwise import SiluMul

from support.binding import (
    EVERYTHING,
    GROUPS,
    OWN_MTP_LAYER,
    assert_logprobs_close,
    assert_same_tokens,
    generate,
    has_grammar,
    pair_name,
    plain_answers,
    ranks_for,
    workload,
)
from support.engines import make_kernels, run
from support.hybrids import write_hybrid
from support.large import write_deepseek_with_mtp
from support.ranks import ThreadLauncher, rank_group_of
from support.replicas import LAYOUTS, Replicas, beside_replicas
from support.shortage import running_out

MODELS = ["deepseek", "qwen3.5-moe", "gemma4-moe", "kimi-linear"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def prepare(name):
        """The first two have an MTP layer with experts. Gemma's router reads other values than its experts do."""
        folder = tmp_path_factory.mktemp("replicas")
        if name == "deepseek":
            folder, theirs = write_deepseek_with_mtp(folder)
        else:
            folder, theirs = write_hybrid(folder, name, mtp=name.startswith("qwen"), dtype=torch.bfloat16)
        return folder, plain_answers(folder), theirs

    return prepare


def runs():
    """By default two replicas run each group. The group with a draft head also gets a pipeline and a hybrid model."""
    by_default = [("deepseek", "dp2", group) for group in GROUPS]
    by_default += [
        ("deepseek", "dp2 x pp2", GROUPS[1]),
        ("qwen3.5-moe", "dp2", GROUPS[1]),
    ]
    for name in MODELS:
        for layout in LAYOUTS:
            for features in [*GROUPS, EVERYTHING]:
                marks = [] if (name, layout, features) in by_default else [pytest.mark.exhaustive]
                yield pytest.param(name, layout, features, id=f"{name}-{layout}-{pair_name(features)}", marks=marks)


@pytest.mark.parametrize(("name", "layout", "features"), list(runs()))
def test_same_tokens_in_float64(model, name, layout, features):
    folder, plain, _ = model(name)
    if name == "deepseek":  # its weights are not BF16
        features = features - {"lossless weights"}
    elif name in ("gemma4-moe", "kimi-linear"):  # they have no MTP layer
        features = features - {"eagle3 drafts"}
    kernels = make_kernels("torch", torch.float64)
    with beside_replicas(workload(has_grammar(features))) as others:
        answers = generate(folder, kernels, features, plain, OWN_MTP_LAYER, **ranks_for(LAYOUTS[layout], features))
    assert_same_tokens(answers, plain, features)
    assert len(others) >= LAYOUTS[layout].dp - 1
    for other in others:
        assert len(other) >= 3
        assert_same_tokens(other, plain, features & {"grammar", "forced drafts"})


def test_close_logprobs_in_bf16_on_the_cpu_kernels(model):
    folder, plain, theirs = model("qwen3.5-moe")
    kernels = make_kernels("native", torch.bfloat16)
    with beside_replicas(workload(grammar=False)) as others:
        answers = generate(folder, kernels, GROUPS[1], plain, OWN_MTP_LAYER, layout=LAYOUTS["dp2"])
    for each in (answers, *others):
        assert_logprobs_close(theirs, each, 0.05)


def on_threads(folder, layout):
    layout = LAYOUTS[layout]
    kernels = make_kernels("torch", torch.float64)
    return Replicas(folder, kernels, layout, rank_group_of(layout.ranks, ThreadLauncher), depth=2, step_tokens=64)


@pytest.mark.parametrize(("layout", "count"), [("dp2", 2), ("dp2 x tp2", 9), ("dp2 x pp2", 7)])
def test_all_replicas_redo_a_step_in_which_one_rank_runs_out_of_memory(model, layout, count):
    folder, plain, _ = model("deepseek")
    replicas = on_threads(folder, layout)
    (other,) = replicas.others
    with running_out(SiluMul, "__call__", lambda before, *_: before == count) as failures:
        other.submit(workload(grammar=False))
        answers = run(replicas.engine, workload(grammar=False))
        replicas.finish()
    assert failures and replicas.engine.scheduler.load().out_of_memory_steps == 1
    for each in (answers, other.answers):
        assert_same_tokens(each, plain, set())


def test_a_replica_holds_only_its_own_requests_kv_and_its_padding_reaches_no_expert(model, monkeypatch):
    folder, _, _ = model("deepseek")
    route = Router.route
    routed_tokens = []

    def counting_route(*arguments):
        routes = route(*arguments)
        routed_tokens.append((int(routes.starts[-1]) // routes.weights.shape[1], len(routes.weights)))
        return routes

    monkeypatch.setattr("splitfire.kernels.base.Kernels.graph_sizes", (4,))
    replicas = on_threads(folder, "dp2")
    monkeypatch.setattr(Router, "route", counting_route)
    replicas.others[0].submit([request for request in workload(grammar=False) if request.id == "stops"])
    replicas.finish()
    assert set(routed_tokens) == {(1, 8)}
    assert not replicas.engine.scheduler.pool.keys
    assert replicas.engine.runner.memory.pages[:-1].eq(255).all()
