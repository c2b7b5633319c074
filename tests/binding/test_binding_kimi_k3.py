"""The binding test for Kimi K3, whose stages pass on several sums and whose experts exchange narrow latents.

Here the feature "eagle3 drafts" uses a DSpark head. Only two of the runs are made without `--exhaustive`.
"""

import itertools

import pytest
import torch

from splitfire.kernels.reference.rowwise import SiluMul

from support import replicas
from support.binding import (
    EVERYTHING,
    GROUPS,
    RUNS,
    as_parameter,
    assert_same_tokens,
    generate,
    pair_name,
    plain_answers,
    train_head,
    workload,
)
from support.checkpoints import VOCAB
from support.engines import make_kernels, run
from support.k3_dspark import write_recalling_dspark
from support.kimi_k3 import TINY, write_k3
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.shortage import running_out

ALL_LAYOUTS = {"one rank": None, **LAYOUTS, **{name: replicas.LAYOUTS[name] for name in ("dp2", "dp2 x tp2")}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder, its plain answers, and a DSpark head that is sometimes right."""
    folder = tmp_path_factory.mktemp("k3")
    write_k3(folder)
    plain = plain_answers(folder)
    answers = [answer.tokens for answer in plain[0].values()]
    return folder, plain, write_recalling_dspark(tmp_path_factory.mktemp("head"), TINY["hidden_size"], VOCAB, answers)


def runs():
    groups = [*map(frozenset, GROUPS), EVERYTHING]
    for layout, features in [*itertools.product(ALL_LAYOUTS, groups), *(("one rank", pair) for pair in RUNS)]:
        is_default = (layout, features) == ("one rank", GROUPS[1])
        marks = as_parameter(features, *([] if is_default else [pytest.mark.exhaustive])).marks
        yield pytest.param(ALL_LAYOUTS[layout], features, id=f"{pair_name(features)}-{layout}", marks=marks)


@pytest.mark.parametrize(("layout", "features"), list(runs()))
def test_same_tokens_in_float64(model, layout, features):
    folder, plain, head = model
    replicas.assert_binds_in(layout, folder, features, plain, head)


@pytest.mark.exhaustive
def test_same_tokens_with_an_eagle_head_that_was_trained_on_the_last_sum(model, tmp_path):
    folder, plain, _ = model
    head = train_head(folder, plain, tmp_path)
    answers = generate(folder, make_kernels("torch", torch.float64), GROUPS[1], plain, head, layout=LAYOUTS["pp2"])
    assert_same_tokens(answers, plain, GROUPS[1])


def test_a_rank_that_runs_out_of_memory_joins_collectives_of_both_widths(model):
    folder, plain, _ = model
    layout = ALL_LAYOUTS["dp2 x tp2"]
    kernels = make_kernels("torch", torch.float64)
    both = replicas.Replicas(folder, kernels, layout, rank_group_of(layout.ranks, ThreadLauncher), step_tokens=64)
    with running_out(SiluMul, "__call__", lambda before, *_: before == 0) as failures:
        answers = run(both.engine, workload(grammar=False)[:1])
        both.finish()
    assert failures and both.engine.scheduler.load().out_of_memory_steps == 1
    assert_same_tokens(answers, plain, set())
