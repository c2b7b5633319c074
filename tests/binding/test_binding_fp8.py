"""The binding test with FP8 KV. That changes tokens, but no feature, tier or layout may change them any further.

The models cover grouped-query attention, latent attention, windows and recurrent states. By default two of them have
one run each, on several ranks. The rest runs with `--exhaustive`.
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
    assert_same_tokens,
    generate,
    pair_name,
    plain_answers,
    ranks_for,
    train_head,
    workload,
)
from support.engines import make_engine, make_kernels, run
from support.hybrids import write_hybrid
from support.large import write_deepseek_with_mtp
from support.ranks import LAYOUTS
from support.spread import exhaustive_only

MODELS = ["deepseek", "qwen3.5-moe", "gemma4-moe", "kimi-linear"]
BY_DEFAULT = [("deepseek", "pp2", EVERYTHING), ("qwen3.5-moe", "tp2", GROUPS[4])]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def prepare(name):
        """Gemma and Kimi draft with an EAGLE-3 head, and the others with their MTP layers."""
        root = tmp_path_factory.mktemp("fp8")
        has_mtp = name in ("deepseek", "qwen3.5-moe")
        if name == "deepseek":
            folder, _ = write_deepseek_with_mtp(root)
        else:
            folder, _ = write_hybrid(root, name, mtp=has_mtp, dtype=torch.bfloat16)
        plain = plain_answers(folder, fp8_kv=True)
        return folder, plain, OWN_MTP_LAYER if has_mtp else train_head(folder, plain, tmp_path_factory.mktemp("head"))

    return prepare


def assert_binds(model, name, features, **ranks):
    folder, plain, head = model(name)
    if name == "deepseek":  # its checkpoint is not BF16
        features = features - {"lossless weights"}
    kernels = make_kernels("torch", torch.float64, fp8_kv=True)
    assert_same_tokens(generate(folder, kernels, features, plain, head, **ranks), plain, features)


def layout_runs():
    for name, layout, features in itertools.product(MODELS, LAYOUTS, [EVERYTHING, *GROUPS]):
        marks = [] if (name, layout, features) in BY_DEFAULT else [pytest.mark.exhaustive]
        yield pytest.param(name, LAYOUTS[layout], features, id=f"{name}-{pair_name(features)}-{layout}", marks=marks)


@pytest.mark.parametrize(("name", "layout", "features"), list(layout_runs()))
def test_same_tokens_in_each_layout(model, name, layout, features):
    assert_binds(model, name, features, **ranks_for(layout, features))


@pytest.mark.parametrize("features", [as_parameter(one, pytest.mark.exhaustive) for one in RUNS], ids=pair_name)
@pytest.mark.parametrize("name", MODELS)
def test_same_tokens_with_every_pair_of_features(model, name, features):
    assert_binds(model, name, features)


@pytest.mark.parametrize(("name", "kernels"), [("qwen3.5-moe", "native"), exhaustive_only("deepseek", "triton")])
def test_the_fast_kernels_round_as_the_reference_does(model, name, kernels):
    """A value near a tie may get another code, so they are only held to be far nearer than unrounded KV is."""
    folder, plain, _ = model(name)
    expected = torch.tensor([entry.value for entry in plain[0]["scored"].prompt_logprobs])

    def error(kernels):
        answer = run(make_engine(folder, kernels, step_tokens=40), workload(grammar=False)[-1:])["scored"]
        return (torch.tensor([entry.value for entry in answer.prompt_logprobs]) - expected).abs().median()

    assert 20 * error(make_kernels(kernels, torch.float32, fp8_kv=True)) < error(make_kernels("torch", torch.float32))
