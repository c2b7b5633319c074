"""What is particular to Kimi Linear: its spellings, its variants and its pages. `test_hybrids.py` checks the rest."""

import json
import math
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearForgetGate

from splitfire import SplitfireError
from splitfire.checkpoint.config import decode_config, model_config
from splitfire.engine.setup.layouts import compare_layouts
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kv.spec import cache_groups
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import WorkerOptions
from splitfire.weights.inventory import Inventory

from support.checkpoints import edit_json, oracle
from support.configs import KIMI_LINEAR
from support.hybrids import write_hybrid
from support.logits import assert_matches_transformers, on_ranks
from support.ranks import LAYOUTS


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("kimi"), "kimi-linear", n_group=3, topk_group=2, norm_topk_prob=False)


def full_size_config(**edit):
    return model_config(KIMI_LINEAR | edit, Path("config.json"))


def full_size_model(**kernel_options):
    kernels = GpuShapes(torch.device("meta"), torch.bfloat16, **kernel_options)
    return build_model(Builder(kernels), full_size_config())


def test_transformers_own_tensor_names_load_too(checkpoint, tmp_path):
    _, plain = checkpoint
    oracle(plain).save_pretrained(tmp_path, save_original_format=False)
    for file in plain.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    assert "model.layers.0.self_attn.forget_gate.A_log" in load_file(tmp_path / "model.safetensors")
    assert_matches_transformers(plain, *on_ranks(tmp_path, LAYOUTS["tp2"]), 3e-4)


def test_a_bounded_decay_and_a_full_rank_gate_match_transformers(checkpoint, tmp_path, monkeypatch):
    """The oracle gets the bounded decay of GLM's layer. The full-rank gate is the product of its two narrow ones."""
    published, plain = checkpoint
    folder = shutil.copytree(published, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for layer in [key.removesuffix(".A_log") for key in tensors if key.endswith(".A_log")]:
        narrow = tensors.pop(f"{layer}.g_a_proj.weight")
        tensors[f"{layer}.g_proj.weight"] = tensors.pop(f"{layer}.g_b_proj.weight") @ narrow
        tensors[f"{layer}.A_log"] = torch.cat([tensors[f"{layer}.A_log"].flatten(), torch.zeros(3)])
    save_file(tensors, folder / "model.safetensors")
    linear = json.loads((folder / "config.json").read_text())["linear_attn_config"]
    variant = {"gate_lower_bound": -0.5, "use_full_rank_gate": True}
    edit_json(folder / "config.json", linear_attn_config=linear | variant)
    monkeypatch.setattr(KimiLinearForgetGate, "forward", Glm5NextTextForgetGate.forward)
    monkeypatch.setattr(KimiLinearForgetGate, "safe_gate_lower_bound", -0.5, raising=False)
    assert_matches_transformers(plain, *on_ranks(folder, LAYOUTS["tp2"]), 3e-4)


def test_the_full_size_config_accounts_for_every_tensor():
    model = full_size_model()
    assert decode_config(msgspec.json.encode(model.config)) == model.config
    ours = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**KIMI_LINEAR)
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    assert sum(ours.values()) == sum(tensor.numel() for tensor in theirs.values())
    assert {
        "model.layers.0.mlp.gate_proj.weight",
        "model.layers.0.self_attn.k_conv1d.weight",
        "model.layers.1.block_sparse_moe.experts.255.w3.weight",
        "model.layers.26.self_attn.kv_a_proj_with_mqa.weight",
    } < ours.keys()


@pytest.mark.parametrize("fp8_kv", [False, True])
def test_states_fill_the_pages_that_the_latents_size(fp8_kv):
    spec = full_size_model(fp8_kv=fp8_kv).kv_spec
    assert spec.page_bytes - spec.kv_bytes < 256
    state_bytes = spec.block_layout("state").whole_bytes
    assert state_bytes == 20 * 32 * (128 * 128 * 4 + 3 * 384 * 2)
    assert cache_groups([spec]).state_pages * spec.page_bytes < 1.15 * state_bytes


def test_every_layout_of_two_gpus_is_planned_with_the_whole_context():
    options = compare_layouts(Inventory.of_config(full_size_config()), WorkerOptions(), 2, 80 << 30)
    assert len(options) > 1 and all(option.plan.capacity.context == 1_048_576 for option in options)


def linear_with(**settings):
    return {"linear_attn_config": KIMI_LINEAR["linear_attn_config"] | settings}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"mla_use_nope": False}, "mla_use_nope False is not supported"),
        ({"mla_use_output_gate": True}, "mla_use_output_gate True is not supported"),
        ({"attn_res_block_size": 12}, "attn_res_block_size 12 is not supported"),
        ({"routed_expert_hidden_size": 3584}, "routed_expert_hidden_size 3584 is not supported"),
        ({"hidden_act": "situ"}, "hidden_act 'situ' is not supported"),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func 'softmax' is not supported"),
        ({"mlp_layer_types": ["sparse"] * 26 + ["dense"]}, "first the dense ones"),
        ({"num_experts_per_token": 300}, "num_experts_per_tok cannot be more"),
        ({"linear_attn_config": [1]}, "linear_attn_config should be an object"),
        ({"linear_attn_config": None}, "should name each layer once"),
        (linear_with(allow_neg_eigval=True), "linear_attn_config.allow_neg_eigval is not supported"),
        (linear_with(full_attn_layers=[3, 7, 11, 15, 19, 23, 26]), "should name each layer once"),
        (linear_with(kda_layers=["1"]), "should name each layer once"),
        (linear_with(kda_layers=list(range(1, 28)), full_attn_layers=[]), "without any full_attention layer"),
        (linear_with(gate_lower_bound=5), "lower_bound"),
        (linear_with(short_conv_kernel_size=1), "short_conv_kernel_size must be 2 or more"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(edit, cause):
    with pytest.raises(SplitfireError, match=cause):
        full_size_config(**edit)
