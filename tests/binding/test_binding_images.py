"""The binding test for prompts with images: no feature changes a single token.

By default each of `GROUPS` runs on one model in one layout. Every pair and every layout run with `--exhaustive`.
"""

import functools
import itertools

import pytest
import torch

from support import replicas
from support.binding import (
    EVERYTHING,
    GROUPS,
    RUNS,
    as_parameter,
    pair_name,
    plain_answers,
    train_head,
    workload,
)
from support.engines import make_engine, make_kernels, run
from support.ranks import LAYOUTS
from support.vision import VISION_MODELS, VISION_VARIANTS

# The first has plain attention, the second rope by rows and columns and recurrent layers, and the third windows in
# which an image's tokens attend both ways.
MODELS = ["idefics3", "qwen3_5_moe", "gemma4"]
ALL_LAYOUTS = {"one rank": None, **LAYOUTS, "dp2": replicas.LAYOUTS["dp2"]}
DEFAULT_RUNS = [  # for each of `GROUPS`
    ("qwen3_5_moe", "one rank"),
    ("idefics3", "pp2"),
    ("gemma4", "one rank"),
    ("gemma4", "one rank"),
    ("gemma4", "tp2"),
    ("qwen3_5_moe", "one rank"),
    ("idefics3", "one rank"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = (VISION_MODELS | VISION_VARIANTS)[name](tmp_path_factory.mktemp(name))
        return folder, plain_answers(folder)

    return prepare


@functools.cache
def head_for(model, name):
    folder, plain = model(name)
    (folder / "head").mkdir()
    return train_head(folder, plain, folder / "head")


def assert_binds(model, name, features, layout=None):
    folder, plain = model(name)
    features = features - {"lossless weights"}  # these checkpoints are not BF16
    head = head_for(model, name) if "eagle3 drafts" in features else None
    replicas.assert_binds_in(layout, folder, features, plain, head)


def layout_runs():
    by_default = [(*one, features) for one, features in zip(DEFAULT_RUNS, GROUPS, strict=True)]
    for name, layout, features in itertools.product(MODELS, ALL_LAYOUTS, [*GROUPS, EVERYTHING]):
        marks = [] if (name, layout, features) in by_default else [pytest.mark.exhaustive]
        if layout not in ("ep2", "dp2") or name == "qwen3_5_moe":  # the others have no experts
            yield pytest.param(
                name, ALL_LAYOUTS[layout], features, id=f"{name}-{pair_name(features)}-{layout}", marks=marks
            )


@pytest.mark.parametrize(("name", "layout", "features"), list(layout_runs()))
def test_same_tokens_in_each_layout(model, name, layout, features):
    assert_binds(model, name, features, layout)


@pytest.mark.parametrize("features", [as_parameter(run, pytest.mark.exhaustive) for run in RUNS], ids=pair_name)
@pytest.mark.parametrize("name", MODELS)
def test_same_tokens_under_every_pair(model, name, features):
    assert_binds(model, name, features)


@pytest.mark.parametrize("cache", ["disk tier", "peer's cache"])
def test_a_handoff_that_stops_before_an_image_still_finds_the_cache(model, cache):
    assert_binds(model, "gemma4", {cache, "handoff"})


def test_the_images_change_the_answers(model):
    folder, plain = model("idefics3")
    without = run(make_engine(folder, make_kernels("torch", torch.float64)), workload(grammar=False))
    assert {name for name, answer in plain[0].items() if answer.tokens != without[name].tokens} >= {"greedy", "sampled"}
