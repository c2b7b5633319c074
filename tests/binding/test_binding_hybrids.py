"""The binding test for a model with recurrent states and for one with windows: no feature changes a single token.

By default each model runs each of `GROUPS`, and most features at once in BF16. Every pair of features, and every
group in every layout, runs with `--exhaustive`. Kimi Linear has both states and latents, and by default
runs two groups.
"""

import functools
import itertools

import pytest
import torch

from support.binding import (
    EVERYTHING,
    GROUPS,
    OWN_MTP_LAYER,
    RUNS,
    as_parameter,
    assert_logprobs_close,
    assert_same_tokens,
    generate,
    pair_name,
    plain_answers,
    ranks_for,
    train_head,
)
from support.engines import make_kernels
from support.hybrids import write_hybrid
from support.ranks import LAYOUTS
from support.spread import exhaustive_only

MODELS = ["qwen3.5-moe", "gemma4-moe"]
KIMI = "kimi-linear"
KIMI_GROUPS = [GROUPS[2], GROUPS[4]]  # between them, they have drafts, the disk and a handoff


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def prepare(name, **settings):
        """Qwen drafts with its MTP layer, and the others with an EAGLE-3 head."""
        has_mtp = name.startswith("qwen")
        root = tmp_path_factory.mktemp("hybrid")
        folder, theirs = write_hybrid(root, name, mtp=has_mtp, dtype=torch.bfloat16, **settings)
        plain = plain_answers(folder)
        head = OWN_MTP_LAYER if has_mtp else train_head(folder, plain, tmp_path_factory.mktemp("head"))
        return folder, plain, head, theirs

    return prepare


def single_rank_runs():
    for name in [*MODELS, KIMI]:
        by_default = KIMI_GROUPS if name == KIMI else GROUPS
        for features in [*map(frozenset, GROUPS), EVERYTHING, *RUNS]:
            marks = as_parameter(features, *([] if features in by_default else [pytest.mark.exhaustive])).marks
            yield pytest.param(name, features, id=f"{name}-{pair_name(features)}", marks=marks)


@pytest.mark.parametrize(("name", "features"), list(single_rank_runs()))
def test_same_tokens_in_float64(model, name, features):
    folder, plain, head, _ = model(name)
    assert_same_tokens(generate(folder, make_kernels("torch", torch.float64), features, plain, head), plain, features)


def layout_runs():
    """By default each layout has one run, and between them those runs have every way to move a snapshot."""
    by_default = list(zip(itertools.cycle(MODELS), LAYOUTS, [GROUPS[4], GROUPS[1], GROUPS[5], GROUPS[2]]))
    for name, layout, features in itertools.product([*MODELS, KIMI], LAYOUTS, [EVERYTHING, *GROUPS]):
        marks = [] if (name, layout, features) in by_default else [pytest.mark.exhaustive]
        yield pytest.param(name, LAYOUTS[layout], features, id=f"{name}-{pair_name(features)}-{layout}", marks=marks)


@pytest.mark.parametrize(("name", "layout", "features"), list(layout_runs()))
def test_same_tokens_in_each_layout(model, name, layout, features):
    folder, plain, head, _ = model(name)
    answers = generate(
        folder, make_kernels("torch", torch.float64), features, plain, head, **ranks_for(layout, features)
    )
    assert_same_tokens(answers, plain, features)


@pytest.mark.parametrize("name", [*MODELS, exhaustive_only(KIMI)])
def test_close_logprobs_in_bf16_on_the_cpu_kernels(model, name):
    # Kimi's sigmoid router has near ties that rounded KV would decide, so here every token takes all six experts.
    folder, plain, head, theirs = model(name, num_experts_per_tok=6) if name == KIMI else model(name)
    assert_logprobs_close(
        theirs, generate(folder, make_kernels("native", torch.bfloat16), EVERYTHING, plain, head), 0.05
    )
