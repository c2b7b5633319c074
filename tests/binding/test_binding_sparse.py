"""The binding test for models that attend to only some of the context: no feature changes a single token.

The workload's prompts are several times as long as what a token attends to. By default most models run each of
`GROUPS` once, and some of those runs are on several ranks. Every pair and every layout run with `--exhaustive`.
"""

import functools
import itertools

import pytest
import torch

from support import binding, replicas
from support.binding import (
    EVERYTHING,
    GROUPS,
    OWN_MTP_LAYER,
    RUNS,
    as_parameter,
    assert_same_tokens,
    generate,
    pair_name,
    plain_answers,
    train_head,
)
from support.deepseek_v4 import write_deepseek_v4
from support.deepseek_v4_dspark import write_v4_with_dspark
from support.deepseek_v41 import write_v41
from support.engines import make_kernels
from support.glm5_next import write_glm5_next
from support.large import write_deepseek_with_mtp
from support.ranks import LAYOUTS

MODELS = {
    "glm-5.2": lambda folder: write_deepseek_with_mtp(folder, "glm-5.2-fp8", like_layer=2)[0],
    "glm-5.3-flash": lambda folder: write_glm5_next(folder)[0],
    "deepseek-v4": lambda folder: write_deepseek_v4(folder, mtp=True)[0],
    "deepseek-v4-dspark": lambda folder: write_v4_with_dspark(folder) and folder,
    "deepseek-v4.1": lambda folder: write_v41(folder) and folder,
}
ALL_LAYOUTS = {"one rank": None, **LAYOUTS, "dp2": replicas.LAYOUTS["dp2"]}
DEFAULT_LAYOUTS = ["one rank", "pp2", "one rank", "one rank", "tp2"]  # for the first groups; the rest have one rank


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = MODELS[name](tmp_path_factory.mktemp("sparse"))
        return folder, plain_answers(folder)

    return prepare


def assert_binds(folder, plain, features, layout=None):
    features = features - {"lossless weights"}  # these checkpoints are not BF16
    replicas.assert_binds_in(layout, folder, features, plain, OWN_MTP_LAYER)


def layout_runs():
    usual = list(itertools.zip_longest(DEFAULT_LAYOUTS, GROUPS, fillvalue="one rank"))
    for name, layout, features in itertools.product(MODELS, ALL_LAYOUTS, [*GROUPS, EVERYTHING]):
        by_default = usual[1:2] if name == "deepseek-v4.1" else usual  # it caches as V4 does, but drafts otherwise
        if name == "glm-5.3-flash":  # it adds only its pools to what other models cache
            by_default = [("one rank", EVERYTHING)]
        if name == "deepseek-v4-dspark":  # it caches as V4 does, and drafts as V4.1 does
            by_default = []
        marks = [] if (layout, features) in by_default else [pytest.mark.exhaustive]
        yield pytest.param(
            name, ALL_LAYOUTS[layout], features, id=f"{name}-{pair_name(features)}-{layout}", marks=marks
        )


@pytest.mark.parametrize(("name", "layout", "features"), list(layout_runs()))
def test_same_tokens_in_each_layout(model, name, layout, features):
    assert_binds(*model(name), features, layout)


@pytest.mark.parametrize("features", [as_parameter(run, pytest.mark.exhaustive) for run in RUNS], ids=pair_name)
@pytest.mark.parametrize("name", MODELS)
def test_same_tokens_under_every_pair(model, name, features):
    assert_binds(*model(name), features)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_same_tokens_when_a_hit_ends_inside_an_entry(model, name, monkeypatch):
    """The hits end at 96 tokens, halfway through one of V4's longest entries. Prompts and answers then complete it."""
    folder = model(name)[0]
    monkeypatch.setattr(binding, "PREFIX_TOKENS", 102)
    plain = plain_answers(folder)
    for features in [*GROUPS, EVERYTHING]:
        assert_binds(folder, plain, features)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_same_tokens_with_a_trained_eagle_head_in_place_of_the_models_own(model, name, tmp_path):
    folder, plain = model(name)
    head = train_head(folder, plain, tmp_path)
    answers = generate(folder, make_kernels("torch", torch.float64), GROUPS[1], plain, head, layout=LAYOUTS["pp2"])
    assert_same_tokens(answers, plain, GROUPS[1])
