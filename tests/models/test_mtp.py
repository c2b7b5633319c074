"""A checkpoint's own MTP layer drafts what transformers' does, is on by default, and changes no token."""

import copy
import functools
import itertools
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from splitfire import SplitfireError
from splitfire.checkpoint.identity import fingerprint
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.tuning import Tuning
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.protocol.request import Request, Sampling

from support.checkpoints import EOS, VOCAB, edit_json, oracle, with_latent_epsilon
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import guessing
from support.hybrids import write_hybrid
from support.large import write_deepseek_with_mtp
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only

MODELS = ["qwen3.5", "qwen3.5-moe", "deepseek"]
# These keep the layer where DeepSeek-V3 does. Each number is a layer of the model that has the MTP layer's shapes.
LIKE_DEEPSEEK = {"deepseek-v3.2": 1, "glm-5.2-fp8": 2, "glm-4.6": 1, "glm-4.7-flash": 1}
GREEDY = Request("a", prompt_of(70), 6, Sampling(temperature=0))


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("mtp")
        if name in LIKE_DEEPSEEK:
            return write_deepseek_with_mtp(folder, name, LIKE_DEEPSEEK[name])
        return write_deepseek_with_mtp(folder) if name == "deepseek" else write_hybrid(folder, name, mtp=True)

    return write


def in_layout(name, layout):
    """The binding test runs Qwen's layer in other layouts."""
    is_default = (name, layout) in [("deepseek", "pp2"), ("deepseek", "ep2")]
    return pytest.param(name, layout) if is_default else exhaustive_only(name, layout)


def their_mtp(folder, plain):
    """transformers loads the layer from the published tensors, for the model that it has read from the plain ones."""
    model = copy.deepcopy(oracle(plain))
    model.config.name_or_path = str(folder)
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = ["indexed_attention" if hasattr(model.config, "index_topk") else "full_attention"]
    model.config.mtp_mlp_layer_types = ["sparse"]
    if not model.config.model_type.startswith("qwen"):
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    mtp = with_latent_epsilon(MtpModel.from_pretrained(model).eval())
    if model.config.model_type == "glm_moe_dsa":  # its block also returns the positions that the indexer chose
        mtp.layers[0].mtp_block.register_forward_hook(lambda _block, _inputs, outputs: outputs[0])
    return model, mtp


@pytest.mark.parametrize("name", [*MODELS, *LIKE_DEEPSEEK])
def test_drafts_have_the_logits_of_transformers_mtp_layer(with_mtp, name):
    folder, plain = with_mtp(name)
    model, mtp = their_mtp(folder, plain)
    engine = make_engine(folder, make_kernels("native", torch.float32), sources=["mtp"], step_tokens=40)
    for tokens, guesses, logits in guessing(engine, GREEDY)[0]:
        with torch.no_grad():
            states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
            for depth, own in enumerate(logits):
                ids = torch.tensor([tokens[1:] + guesses[:depth]])
                last = mtp.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, input_ids=ids)[:, -1:]
                torch.testing.assert_close(own, model.lm_head(last)[0, 0], atol=2e-3, rtol=0)
                states = torch.cat([states, last], dim=1)


@pytest.mark.parametrize(("name", "layout"), [*itertools.starmap(in_layout, itertools.product(MODELS[1:], LAYOUTS))])
def test_its_drafts_change_no_token_in_any_layout_or_after_a_hit(with_mtp, name, layout):
    folder, _ = with_mtp(name)
    request = replace(GREEDY, max_tokens=30, sampling=Sampling(3, temperature=2))  # shared noise makes drafts hold
    expected = run(make_engine(folder, make_kernels("torch", torch.float64)), [request])["a"].tokens
    ranks = {"layout": LAYOUTS[layout], "rank_group": rank_group_of(LAYOUTS[layout].ranks, ThreadLauncher)}
    engine = make_engine(folder, make_kernels("torch", torch.float64), sources=["mtp"], depth=2, **ranks)
    first, second = (run(engine, [request])["a"] for _ in range(2))
    assert (first.tokens, second.tokens, second.cached_tokens) == (expected, expected, 64)
    checked, accepted = engine.scheduler.load().drafts["mtp"]
    assert 0 < accepted < checked


def blueprint_of(folder, **options):
    start = Start(str(folder), VOCAB, [EOS], WorkerOptions(**options))
    return Blueprint.read(start, make_kernels("torch", torch.float32))


@pytest.mark.parametrize("name", MODELS)
def test_it_is_on_unless_speculation_is_off_or_the_tensors_are_gone(with_mtp, name):
    folder, plain = with_mtp(name)
    assert blueprint_of(folder).whole.head.name == "mtp"
    assert not blueprint_of(folder, speculate=False).whole.head
    edit_json(plain / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    assert not blueprint_of(plain).whole.head


def test_a_layer_that_lacks_a_tensor_is_left_out(with_mtp, tmp_path):
    folder = shutil.copytree(with_mtp("deepseek")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.2.shared_head.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert not blueprint_of(folder).whole.head


def test_it_is_left_out_where_only_the_model_fits(with_mtp):
    blueprint, options = blueprint_of(with_mtp("deepseek")[0]), WorkerOptions(context=512, weights="dense")

    def has_head(free):
        try:
            return bool(blueprint.fit(Layout(), Tuning(1, 8, 1), options, [free]).stages[0].head)
        except SplitfireError:
            return None

    outcomes = map(has_head, range(1 << 19, 4 << 20, 1 << 17))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [None, False, True]


def test_deepseek_keeps_its_page_keys(with_mtp):
    folder, _ = with_mtp("deepseek")
    drafting, plain = (blueprint_of(folder, speculate=speculate).whole.kv_spec for speculate in (True, False))
    assert drafting.layout == plain.layout == "mla:2x1x56 32 torch.float32" != drafting.byte_layout
    digests = set()
    for layers in (0, 1):
        edit_json(folder / "config.json", num_nextn_predict_layers=layers)
        digests.add(fingerprint(folder))
    assert len(digests) == 1
