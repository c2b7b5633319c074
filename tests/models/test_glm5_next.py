"""GLM-5.3 Flash against transformers, and at its full size. `test_binding_sparse.py` has its binding test."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.masking_utils import create_compression_mask

from splitfire import SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.protocol.layout import Layout
from splitfire.protocol.request import Request, Sampling

from support.checkpoints import oracle
from support.engines import CPU, make_engine, make_kernels, run
from support.fleets import prompt_of
from support.glm5_next import LAYERS, LINEAR, as_published, write_glm5_next
from support.heads import guessing
from support.logits import assert_matches_transformers, every_logprob, on_ranks
from support.plans import plan
from support.ranks import LAYOUTS
from support.spread import exhaustive_only

TOLERANCE = 5e-4
META = torch.device("meta")
DELTA_MODULES = [f"{part}_proj" for part in ("q", "k", "v", "o", "b", "f_a", "f_b", "g_a", "g_b")]
FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [  # the published config spells these names otherwise than the tensors do
        f"model.layers.{index}.self_attn.{module}"
        for index in range(46)
        for module in (["kv_b_proj", "indexer"] if index % 4 == 3 or index == 45 else DELTA_MODULES)
    ],
}
VARIANTS = {
    "pools of 1": {"index_kpool": 1},
    "pools of 32": {"index_kpool": 32, "index_topk": 64},
    "a shared indexer and unbounded decays": {
        "layer_types": [LINEAR, "indexed_attention", "indexed_attention", LINEAR],
        "indexer_types": ["full", "full", "shared", "shared"],
        "linear_lower_bound": None,
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_glm5_next(tmp_path_factory.mktemp("glm"))


def write_full_size(folder, quantization=None, **changes):
    """Apart from the size of a pool, transformers' defaults are the published sizes."""
    config = transformers.Glm5NextConfig(text_config={"index_kpool": 4}, dtype="bfloat16")
    values = config.to_dict()
    values |= {"text_config": as_published(values["text_config"]) | changes, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(values))
    return config


@pytest.mark.parametrize(("kernels", "step_tokens"), [("torch", 70), ("native", 7)])
def test_logits_match_transformers(folders, kernels, step_tokens):
    engine = make_engine(folders[0], make_kernels(kernels, torch.float32), step_tokens=step_tokens)
    assert_matches_transformers(folders[1], *every_logprob(engine, prompt_of(188), 9), TOLERANCE)


@pytest.mark.parametrize("layout", [name if name == "tp2 x pp2" else exhaustive_only(name) for name in LAYOUTS])
def test_logits_match_transformers_on_several_ranks(folders, layout):
    result = on_ranks(folders[0], LAYOUTS[layout], make_kernels("native", torch.float32))
    assert_matches_transformers(folders[1], *result, TOLERANCE)


@pytest.mark.exhaustive
def test_logits_match_transformers_on_triton(folders):
    engine = make_engine(folders[0], make_kernels("triton", torch.float32), step_tokens=50)
    assert_matches_transformers(folders[1], *every_logprob(engine, prompt_of(66), 3), TOLERANCE)


@pytest.mark.parametrize("variant", [name if "shared" in name else exhaustive_only(name) for name in VARIANTS])
def test_other_settings_match_transformers_under_its_own_names(tmp_path, variant):
    _, plain = write_glm5_next(tmp_path, **VARIANTS[variant])
    resaved = shutil.copytree(plain, tmp_path / "resaved")
    oracle(plain).save_pretrained(resaved, save_original_format=False)
    engine = make_engine(resaved, make_kernels("native", torch.float32), step_tokens=45)
    assert_matches_transformers(plain, *every_logprob(engine, prompt_of(188), 5), TOLERANCE)


def test_fp8_kv_gives_the_same_logits_however_it_is_computed(folders):
    whole, chunked = (
        make_engine(folders[0], Kernels(CPU, torch.float64, fp8_kv=True), step_tokens=tokens) for tokens in (256, 29)
    )
    request = Request("a", prompt_of(150), 6, Sampling(1), logprobs=0)
    answers = [run(engine, [request])["a"] for engine in (whole, chunked, chunked)]
    expected, *others = ([entry.value for entry in answer.logprobs] for answer in answers)
    assert answers[2].cached_tokens == 128
    assert others == [pytest.approx(expected, abs=1e-9)] * 2


def test_drafts_have_the_logits_of_the_mtp_layer_made_of_transformers_modules(folders, tmp_path):
    """transformers has no MTP layer for this model, so its layer 1 is given the MTP layer's weights."""
    published, plain = folders
    prefix = f"{LAYERS}.4."
    swapped = load_file(plain / "model.safetensors")
    tensors = {name.removeprefix(prefix): one for name, one in swapped.items() if name.startswith(prefix)}
    swapped |= {f"{LAYERS}.1.{name}": swapped.pop(prefix + name) for name in tensors if f"{LAYERS}.1.{name}" in swapped}
    save_file(swapped, shutil.copytree(plain, tmp_path / "swapped") / "model.safetensors", {"format": "pt"})
    model = oracle(plain)
    text_model = model.model.language_model
    layer = oracle(tmp_path / "swapped").model.language_model.layers[1]

    def norm(name, values):
        return torch.rms_norm(values, [64], tensors[f"{name}.weight"], text_model.config.rms_norm_eps)

    def mtp(ids, states):
        x = torch.cat([norm("enorm", text_model.embed_tokens(ids)), norm("hnorm", states)], dim=2)
        x = x @ tensors["eh_proj.weight"].T
        mask = create_compression_mask(config=text_model.config, inputs_embeds=x, attention_mask=None, cache=None)
        x = x + layer.self_attn(layer.input_layernorm(x), mask)[0]
        return norm("shared_head.norm", x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]

    engine = make_engine(published, make_kernels("native", torch.float32), sources=["mtp"], step_tokens=41)
    drafted = guessing(engine, Request("a", prompt_of(70), 6, Sampling(temperature=0)))[0]
    assert drafted
    for tokens, guesses, logits in drafted:
        with torch.no_grad():
            states = text_model(torch.tensor([tokens[:-1]])).last_hidden_state
            for depth, own in enumerate(logits):
                last = mtp(torch.tensor([tokens[1:] + guesses[:depth]]), states)
                torch.testing.assert_close(own, model.lm_head(last)[0, 0], atol=2e-3, rtol=0)
                states = torch.cat([states, last], dim=1)


def test_the_full_size_config_accounts_for_every_text_tensor(tmp_path):
    with META:
        theirs = transformers.Glm5NextForConditionalGeneration(write_full_size(tmp_path, num_nextn_predict_layers=0))
    sizes = [tensor.numel() for name, tensor in theirs.state_dict().items() if ".visual." not in name]
    model = Blueprint(read_model_config(tmp_path), Kernels(META, torch.bfloat16)).whole
    ours = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    assert sum(ours.values()) == sum(sizes)


def test_a_page_has_one_key_for_each_pool_in_any_stage(tmp_path):
    write_full_size(tmp_path, num_nextn_predict_layers=0)
    stages = Blueprint(read_model_config(tmp_path), GpuShapes(META, torch.bfloat16)).stages(Layout(pp=4))
    assert sum(stage.kv_spec.kv_bytes for stage in stages) == 11 * 2 * (64 * 512 + 16 * 128)


def test_the_published_list_of_bf16_modules_is_understood(tmp_path):
    write_full_size(tmp_path, FP8)
    quantization = read_model_config(tmp_path).quantization
    assert [bool(quantization.declared_for(f"{LAYERS}.{index}.self_attn.o_proj")) for index in (2, 3)] == [False, True]


@pytest.mark.exhaustive
def test_it_holds_requests_of_a_million_tokens_on_eight_h200s(tmp_path):
    write_full_size(tmp_path, FP8)
    found = json.loads(plan(tmp_path / "config.json", "8xH200", "--json", "--context", "1048576"))
    assert found["context"] == 1 << 20 and found["kv_tokens"] >= 5_000_000


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ({"mhc": False}, "mhc"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"index_kpool_compress": False}, "index_kpool_compress"),
        ({"index_kpool": 64}, "index_kpool"),
        ({"index_topk": 2046}, "index_topk"),
        ({"indexer_types": ["full", "shared"] * 22 + ["full"]}, "'shared'"),
        ({"indexer_types": ["full"]}, "indexer_types"),
        ({"layer_types": ["sliding_attention"] * 45}, "sliding_attention"),
        ({"layer_types": [LINEAR] * 45}, "without any full_attention"),
        ({"layer_types": []}, "layer_types"),
        ({"layer_types": 7}, "layer_types"),
        ({"linear_attn_config": {"use_full_rank_gate": True}}, "use_full_rank_gate"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, changes, cause):
    write_full_size(tmp_path, **changes)
    with pytest.raises(SplitfireError, match=cause):
        read_model_config(tmp_path)
