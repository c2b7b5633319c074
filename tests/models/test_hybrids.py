"""The families with window or recurrent layers give transformers' logits, past the window and across chunks."""

import functools
import itertools
import json
import math

import msgspec
import pytest
import torch
import transformers

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.checkpoint.config import decode_config, read_model_config
from splitfire.engine.setup.layouts import compare_layouts
from splitfire.kernels.base import Kernels
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kv.spec import cache_groups
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import WorkerOptions
from splitfire.weights.inventory import Inventory

from support.configs import FULL_SIZE, write_config
from support.engines import make_engine, make_kernels
from support.fleets import prompt_of
from support.folders import quietly
from support.hybrids import HYBRIDS, write_hybrid
from support.logits import assert_matches_transformers, every_logprob, on_ranks
from support.ranks import LAYOUTS
from support.spread import exhaustive_only, spread


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return functools.cache(lambda name: write_hybrid(tmp_path_factory.mktemp("hybrid"), name))


@pytest.mark.parametrize(("name", "kernels"), list(itertools.product(HYBRIDS, ["torch", "native"])))
def test_logits_match_transformers(hybrid, name, kernels):
    folder, plain = hybrid(name)
    engine = make_engine(folder, make_kernels(kernels, torch.float32), step_tokens=70)
    assert_matches_transformers(plain, *every_logprob(engine, prompt_of(155), count=12), 3e-4)


@pytest.mark.parametrize(("name", "layout"), spread(HYBRIDS, LAYOUTS))
def test_logits_match_transformers_in_each_layout(hybrid, name, layout):
    folder, plain = hybrid(name)
    has_experts = name.endswith(("moe", "next")) or name.startswith("kimi")
    layout = LAYOUTS["tp2" if layout == "ep2" and not has_experts else layout]
    assert_matches_transformers(plain, *on_ranks(folder, layout, count=8), 3e-4)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe", "kimi-linear"])
def test_a_text_model_as_transformers_saves_it_loads_too(hybrid, name):
    _, plain = hybrid(name)
    assert_matches_transformers(plain, *every_logprob(make_engine(plain, make_kernels("torch", torch.float32))), 3e-4)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe", exhaustive_only("kimi-linear")])
def test_bundles_and_the_loader_of_a_gpu_give_the_same_weights(tmp_path, monkeypatch, name):
    folder, _ = write_hybrid(tmp_path, name, dtype=torch.bfloat16)
    compress(folder, tmp_path / "bundle", quietly)
    expected = on_ranks(folder, LAYOUTS["tp2"])[1]
    assert torch.equal(on_ranks(tmp_path / "bundle", LAYOUTS["tp2"])[1], expected)
    monkeypatch.setattr("splitfire.weights.loader.uses_prefetcher", lambda device: True)
    assert torch.equal(on_ranks(folder, LAYOUTS["tp2"])[1], expected)


def test_a_wrapper_around_another_text_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}')
    with pytest.raises(SplitfireError, match="model_type 'ministral3' is not supported"):
        read_model_config(tmp_path)


@pytest.mark.parametrize("name", ["qwen3-next", *map(exhaustive_only, ["qwen3.5", "gemma4-moe", "kimi-linear"])])
def test_logits_match_transformers_on_triton(hybrid, name):
    folder, plain = hybrid(name)
    engine = make_engine(folder, make_kernels("triton", torch.float32), step_tokens=40)
    assert_matches_transformers(plain, *every_logprob(engine, prompt_of(63), 3), 3e-4)


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-26B-A4B"])
def test_full_size_configs_account_for_every_text_tensor(tmp_path, name):
    write_config(tmp_path, name)
    config = read_model_config(tmp_path)
    assert decode_config(msgspec.json.encode(config)) == config
    model = build_model(Builder(Kernels(torch.device("meta"), torch.bfloat16)), config)
    ours = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    text = transformers.AutoConfig.for_model(config.model_type, **FULL_SIZE[name]["text_config"])
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(text).state_dict()
    if config.tie_word_embeddings:
        del theirs["lm_head.weight"]
    assert sum(ours.values()) == sum(tensor.numel() for tensor in theirs.values())
    assert {key for key in theirs if ".experts." not in key} == {
        key.replace("language_model.", "") for key in ours if ".experts." not in key
    }


@pytest.mark.parametrize(("name", "gain"), [("gemma-4-26B-A4B", 9), ("Llama-4-Scout-17B-16E-Instruct", 3.3)])
def test_freeing_windows_holds_many_more_long_requests(tmp_path, name, gain):
    write_config(tmp_path, name)
    spec = build_model(Builder(GpuShapes(torch.device("meta"), torch.bfloat16)), read_model_config(tmp_path)).kv_spec
    context = 128 * 1024
    unfreed = context // spec.page_size * (spec.kv_bytes + spec.block_layout("window").whole_bytes)
    assert unfreed / (cache_groups([spec]).request_pages(context) * spec.page_bytes) > gain


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", exhaustive_only("Qwen3.5-27B"), "gemma-4-26B-A4B"])
def test_every_layout_of_two_gpus_is_planned_with_the_whole_context(tmp_path, name):
    write_config(tmp_path, name)
    options = compare_layouts(Inventory.of_config(read_model_config(tmp_path)), WorkerOptions(), 2, 80 << 30)
    assert len(options) > 1 and all(option.plan.capacity.context == 262_144 for option in options)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("gemma-4-26B-A4B", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input 256 is not supported"),
        ("gemma-4-26B-A4B", {"num_kv_shared_layers": 20}, "num_kv_shared_layers 20 is not supported"),
        ("gemma-4-26B-A4B", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma-4-26B-A4B", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("gemma-4-26B-A4B", {"per_layer_config": {"4": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma-4-26B-A4B", {"num_global_key_value_heads": 3}, "KV heads that divide"),
        ("gemma-4-26B-A4B", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ("Qwen3.5-27B", {"layer_types": ["mamba"] * 64}, "the layer type 'mamba' is not supported"),
        ("Qwen3.5-27B", {"layer_types": ["full_attention"]}, "an entry for each layer"),
        ("Qwen3.5-27B", {"layer_types": ["linear_attention"] * 64}, "without any full_attention layer"),
        ("Qwen3.5-27B", {"attn_output_gate": False}, "attn_output_gate False"),
        ("Qwen3.5-27B", {"linear_num_value_heads": 40}, "multiple of linear_num_key_heads"),
    ],
)
def test_a_config_with_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, name, edit, cause):
    config = FULL_SIZE[name] | {"text_config": FULL_SIZE[name]["text_config"] | edit}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SplitfireError, match=cause):
        read_model_config(tmp_path)
