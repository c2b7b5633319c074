"""Kimi K3 against llama.cpp, and at its full size."""

import json
import math
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors import safe_open

from splitfire import SplitfireError
from splitfire.checkpoint.config import decode_config, model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.batch import Activation
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.specs import ActivationSpec, MixSumsSpec
from splitfire.kernels.verify import compare
from splitfire.text.built_in import TEMPLATES
from splitfire.weights.inventory import Inventory

from support.checkpoints import edit_json
from support.engines import make_engine, make_kernels
from support.kimi_k3 import FULL_SIZE, published_config, write_k3
from support.llama_cpp import assert_logits_match, open_record
from support.plans import plan
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only
from support.tagged import answer_of
from support.templates import write_text_model
from support.turns import Turn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    assert write_k3(folder) == open_record("kimi_k3").metadata()["checkpoint"], "run make_kimi_k3.py again"
    return folder


def full_size_config(**changes):
    return model_config(published_config(FULL_SIZE | changes), Path("config.json"))


@pytest.mark.parametrize(
    ("kernels", "step_tokens", "tokens"),
    [("native", 13, 200), exhaustive_only("torch", 1, 200), exhaustive_only("triton", 45, 70)],
)
def test_logits_match_llama_cpp(folder, kernels, step_tokens, tokens):
    assert_logits_match(
        "kimi_k3", make_engine(folder, make_kernels(kernels, torch.float32), step_tokens=step_tokens), tokens
    )


@pytest.mark.parametrize("name", ["tp2 x pp2", exhaustive_only("ep2")])
def test_logits_match_llama_cpp_on_several_ranks(folder, name):
    ranks = {"layout": LAYOUTS[name], "rank_group": rank_group_of(LAYOUTS[name].ranks, ThreadLauncher)}
    assert_logits_match("kimi_k3", make_engine(folder, make_kernels("torch", torch.float64), step_tokens=70, **ranks))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("spec", [MixSumsSpec(9, 100), ActivationSpec(100, Activation("situ", 4.0, 25.0))])
def test_the_triton_kernels_match_their_references(spec, dtype):
    compare(spec, make_kernels("triton", dtype), Workload(((0, 3),)))


def test_a_folder_without_a_template_gets_the_built_in_one_and_its_call_format(folder, tmp_path):
    write_text_model(tmp_path, TEMPLATES["kimi_k3"])
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    shutil.copy(folder / "config.json", tmp_path)
    turn = Turn(tmp_path, tool_choice="required")
    assert turn.allows(answer_of("kimi_k3", "Hm.", "", [("get_weather", {"city": "Oslo"})]))
    assert not turn.allows(answer_of("kimi_k3", "Hm.", "", [("get_weather", {"town": "Oslo"})]))


def test_every_text_tensor_that_llama_cpp_converts_is_read(folder):
    model = Blueprint(Inventory.read(folder), make_kernels("torch", torch.float32)).whole
    read = {piece.name for weight in model.weights for piece in weight.pieces}
    with safe_open(folder / "model.safetensors", "pt") as stored:
        assert set(stored.keys()) ^ read == {"vision_tower.patch_embed.proj.weight"}


@pytest.mark.exhaustive
def test_the_full_size_has_the_published_number_of_parameters_and_only_its_experts_are_quantized():
    config = full_size_config()
    assert decode_config(msgspec.json.encode(config)) == config
    model = Blueprint(config, GpuShapes(torch.device("meta"), torch.bfloat16)).whole
    sizes = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    packed = 2 * sum(size for name, size in sizes.items() if name.endswith("_packed"))
    plain = sum(size for name, size in sizes.items() if not name.endswith(("_packed", "_scale")))
    assert packed == 92 * 896 * 3 * 3072 * 3584
    assert packed + plain == pytest.approx(2.78e12, rel=0.002)


@pytest.mark.exhaustive
def test_the_full_size_is_planned_on_sixteen_h200s(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published_config(FULL_SIZE)))
    found = json.loads(plan(tmp_path / "config.json", "16xH200", "--json"))
    assert found["context"] == 1 << 20 and found["kv_tokens"] >= 1 << 20


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dsa_config": {"dsa_layers": [4]}}, "dsa_config .* is not supported"),
        ({"hidden_act": "silu"}, "hidden_act 'silu' is not supported"),
        ({"mla_use_nope": False}, "mla_use_nope False is not supported"),
        ({"model_type": "deepseek_v3"}, "text_config.model_type 'deepseek_v3' is not supported"),
        ({"topk_method": "greedy"}, "topk_method 'greedy' is not supported"),
        ({"attn_res_block_size": None}, "attn_res_block_size"),
        ({"activation_situ_linear_beta": -1}, "activation_situ_linear_beta"),
        ({"routed_expert_hidden_size": 8192}, "cannot be more than hidden_size"),
        ({"num_hidden_layers": 94}, "should name each layer once"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(changes, cause):
    with pytest.raises(SplitfireError, match=cause):
        full_size_config(**changes)
