"""DeepSeek V4 against transformers, far past its window and its indexer's top-k, and at its full size."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from splitfire import SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.protocol.layout import Layout
from splitfire.protocol.request import Request, Sampling
from splitfire.weights.inventory import Inventory

from support.checkpoints import edit_json, oracle
from support.configs import V4_FLASH, V4_FORMATS
from support.deepseek_v4 import quantize_as_published, write_deepseek_v4
from support.deepseek_v4_dspark import write_v4_with_dspark
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import guessing
from support.llama_cpp import assert_drafts_match, assert_logits_match, open_record
from support.logits import assert_matches_transformers, every_logprob, on_ranks
from support.plans import plan
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_deepseek_v4(tmp_path_factory.mktemp("v4"), mtp=True)


@pytest.fixture(scope="module")
def with_dspark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4-dspark")
    assert write_v4_with_dspark(folder) == open_record("deepseek_v4").metadata()["checkpoint"], "record it again"
    return folder


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(V4_FLASH | changes))
    return folder / "config.json"


@pytest.mark.parametrize(("kernels", "layout", "step_tokens"), [("torch", 0, 70), ("native", 1, 7), ("native", 0, 256)])
def test_logits_match_transformers(folders, kernels, layout, step_tokens):
    engine = make_engine(folders[layout], make_kernels(kernels, torch.float32), step_tokens=step_tokens)
    assert_matches_transformers(folders[1], *every_logprob(engine, prompt_of(188), 9), 5e-4)


@pytest.mark.parametrize("layout", ["tp2 x pp2", exhaustive_only("ep2")])
def test_logits_match_transformers_on_several_ranks(folders, layout):
    assert_matches_transformers(folders[1], *on_ranks(folders[0], LAYOUTS[layout]), 5e-4)


@pytest.mark.exhaustive
def test_logits_match_transformers_on_triton(folders):
    engine = make_engine(folders[0], make_kernels("triton", torch.float32), step_tokens=50)
    assert_matches_transformers(folders[1], *every_logprob(engine, prompt_of(66), 3), 5e-4)


@pytest.mark.exhaustive
def test_the_published_formats_match_transformers_and_every_tensor_is_read(tmp_path):
    published, saved = write_deepseek_v4(tmp_path, mtp=True)
    quantize_as_published(published, saved)
    kernels = make_kernels("native", torch.float32)
    model = Blueprint(Inventory.read(published), kernels, mtp=True).whole
    read = {piece.name for weight in model.all_weights for piece in weight.pieces}
    assert read == load_file(published / "model.safetensors").keys()
    engine = make_engine(published, kernels, sources=["mtp"], step_tokens=70)
    assert_matches_transformers(saved, *every_logprob(engine, prompt_of(140), 9), 5e-4)


def test_fp8_kv_gives_the_same_tokens_however_it_is_computed(folders):
    def engine(step_tokens):
        return make_engine(
            folders[0], Kernels(torch.device("cpu"), torch.float64, fp8_kv=True), step_tokens=step_tokens
        )

    request = Request("a", prompt_of(150), 8, Sampling(1), logprobs=0)
    chunked = engine(13)
    answers = [run(each, [request])["a"] for each in (engine(256), chunked, chunked)]
    assert answers[2].cached_tokens == 128
    for answer in answers[1:]:
        assert [one.value for one in answer.logprobs] == pytest.approx(
            [one.value for one in answers[0].logprobs], abs=1e-9
        )


def test_drafts_have_the_logits_of_the_mtp_layer_made_of_transformers_modules(folders, tmp_path):
    """transformers has no MTP layer for V4. Its block, final connection and norm are those of a model of one layer."""
    published, saved = folders
    tensors = {name.removeprefix("mtp.0."): one for name, one in load_file(published / "model.safetensors").items()}
    layer_tensors = {
        f"layers.0.{name}": one
        for name, one in tensors.items()
        if name.startswith(("attn", "ffn", "hc_attn", "hc_ffn"))
    }
    stored = load_file(published / "model.safetensors")
    ending = {name: stored[f"mtp.0.{name}"] for name in ("hc_head_fn", "hc_head_base", "hc_head_scale", "norm.weight")}
    folder = shutil.copytree(saved, tmp_path / "layer")
    save_file(
        layer_tensors | ending | {name: stored[name] for name in ("embed.weight", "head.weight")},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    edit_json(folder / "config.json", num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    model, mtp = oracle(saved), oracle(folder)

    def final_streams(owner, ids, streams=None):
        found = []
        with owner.model.hc_head.register_forward_pre_hook(lambda _, given: found.append(given[0])):
            replacing = owner.model.layers[0].register_forward_pre_hook(
                lambda _, given: None if streams is None else (streams, *given[1:])
            )
            with replacing:
                return owner(ids).logits[0, -1], found[0]

    def project(name, norm, values):
        return torch.rms_norm(values, [64], tensors[f"{norm}.weight"], 1e-6) @ tensors[f"{name}.weight"].T

    engine = make_engine(published, make_kernels("native", torch.float32), sources=["mtp"], step_tokens=40)
    drafted = guessing(engine, Request("a", prompt_of(70), 8, Sampling(temperature=0)))[0]
    assert drafted
    for tokens, guesses, logits in drafted:
        with torch.no_grad():
            states = final_streams(model, torch.tensor([tokens[:-1]]))[1]
            for depth, own in enumerate(logits):
                ids = torch.tensor([tokens[1:] + guesses[:depth]])
                inputs = project("e_proj", "enorm", model.model.embed_tokens(ids))[:, :, None] + project(
                    "h_proj", "hnorm", states
                )
                expected, streams = final_streams(mtp, ids, inputs)
                torch.testing.assert_close(own, expected, atol=2e-3, rtol=0)
                states = torch.cat([states, streams[:, -1:]], dim=1)


@pytest.mark.exhaustive
def test_a_release_with_dspark_matches_llama_cpp_and_every_tensor_is_read(with_dspark):
    kernels = make_kernels("native", torch.float32)
    model = Blueprint(Inventory.read(with_dspark), kernels, mtp=True).whole
    read = {piece.name for weight in model.all_weights for piece in weight.pieces}
    assert read ^ load_file(with_dspark / "model.safetensors").keys() == {"mtp.2.confidence_head.proj.weight"}
    assert_logits_match("deepseek_v4", make_engine(with_dspark, kernels, step_tokens=70))


@pytest.mark.parametrize(
    ("kernels", "layout"), [("native", None), exhaustive_only("torch", "tp2 x pp2"), exhaustive_only("triton", None)]
)
def test_dsparks_drafts_have_the_logits_of_llama_cpps(with_dspark, kernels, layout):
    ranks = {"layout": LAYOUTS[layout], "rank_group": rank_group_of(4, ThreadLauncher)} if layout else {}
    dtype = torch.float64 if layout else torch.float32
    engine = make_engine(with_dspark, make_kernels(kernels, dtype), sources=["mtp"], **ranks)
    assert_drafts_match("deepseek_v4", engine, 9)


def test_the_full_size_config_accounts_for_every_tensor(tmp_path):
    write_config(tmp_path)
    model = Blueprint(read_model_config(tmp_path), Kernels(torch.device("meta"), torch.bfloat16)).whole
    ours = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        ).state_dict()
    assert sum(ours.values()) == sum(tensor.numel() for tensor in theirs.values())
    assert sum(".experts." not in name for name in ours) == sum(".experts." not in name for name in theirs)


def test_a_page_holds_only_entries_and_the_layers_that_read_ids_stay_in_the_first_stage(tmp_path):
    write_config(tmp_path)
    blueprint = Blueprint(read_model_config(tmp_path), GpuShapes(torch.device("meta"), torch.bfloat16))
    assert blueprint.whole.kv_spec.kv_bytes == 2 * (21 * 16 * (512 + 128) + 20 * 512)
    assert blueprint.whole.possible_stage_starts == [0, *range(3, 43)]
    with pytest.raises(SplitfireError, match="8 groups of attention heads cannot be divided among 16"):
        blueprint.stages(Layout(tp=16))


def test_v4_flash_holds_requests_of_a_million_tokens_on_two_h200s(tmp_path):
    config = write_config(tmp_path, **V4_FORMATS)
    found = json.loads(plan(config, "2xH200", "--json", "--context", "1048576"))
    assert found["context"] == 1 << 20 and found["kv_tokens"] >= 5_000_000
    assert 155e9 < found["weights_bytes"] < 175e9


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compress_ratios": [4] * 42}, "an entry for each layer"),
        ({"compress_ratios": [96] * 43}, "powers of two"),
        ({"layer_types": ["full_attention"] * 43}, "compress_ratios"),
        ({"mlp_layer_types": ["moe", "hash_moe"] + ["moe"] * 41}, "first 'hash_moe'"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"dspark_target_layer_ids": [41, 42, 43]}, "dspark_target_layer_ids"),
        ({"o_groups": 5}, "o_groups"),
        ({"qk_rope_head_dim": 256}, "qk_rope_head_dim"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, changes, cause):
    write_config(tmp_path, **changes)
    with pytest.raises(SplitfireError, match=cause):
        read_model_config(tmp_path)
