"""Folders as transformers and the quantizers really save them: the tensors say more than the config does."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.checkpoint.config import read_declared_config, read_model_config
from splitfire.checkpoint.identity import fingerprint
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.weights import loader
from splitfire.weights.inventory import Inventory

from support.checkpoints import VOCAB, edit_json, oracle, write_checkpoint
from support.engines import make_engine, make_kernels
from support.folders import quietly
from support.large import DEEPSEEK, KIMI, LLAMA4, QWEN, fp8, int4, published
from support.logits import PROMPT, every_logprob
from support.plans import plan
from support.quantizers import modelopt
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
BF16 = torch.bfloat16
GRANITE = {"num_local_experts": 4, "num_experts_per_tok": 2}
WIDE = {"hidden_size": 64, "intermediate_size": 96}
NVIDIA_FP8 = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


# Each of these writes a folder, and returns it with the transformers model that it must match.
def tied(folder, change):
    write_checkpoint(folder, dtype=BF16)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, change)
    return folder, oracle(folder)


def fused(folder, family, settings):
    original = oracle(write_checkpoint(folder / "original", family, BF16, **settings))
    original.save_pretrained(folder, save_original_format=False)
    edit_json(folder / "config.json", dtype="bfloat16")
    edit_tensors(folder, lambda tensors: tensors.update({name: one.to(BF16) for name, one in tensors.items()}))
    shutil.move(folder / "original/tokenizer.json", folder)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(folder / "model.safetensors"))
    return folder, oracle(folder)


def kimi(folder, *, original_format, tie):
    text = oracle(write_checkpoint(folder / "text", "deepseek_v3", BF16, **KIMI))
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(
        text_config=text.config.to_dict(), vision_config=vision, projection_hidden_size=16, tie_word_embeddings=tie
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    if not tie:
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.to(BF16).save_pretrained(folder, save_original_format=original_format)
    shutil.move(folder / "text/tokenizer.json", folder)
    return folder, type(model).from_pretrained(folder, dtype=torch.float32)


def windowed(folder, family, **settings):
    write_checkpoint(folder, family, BF16, **settings | {"use_sliding_window": True})
    edit_json(folder / "config.json", remove=[] if "layer_types" in settings else ["layer_types"])
    return folder, oracle(folder)


def quantized(folder, family, settings, quantize):
    """transformers gets the values that the codes stand for, since it multiplies by such codes only on a GPU."""
    model, plain = published(folder, family, settings, quantize=quantize)
    return model, oracle(plain)


def fp8_with_skipped(tensors, stored):
    """The lists name modules that are quantized, and leave out the attention of layer 0, which is not."""
    chosen = {name: tensor for name, tensor in tensors.items() if "layers.0.self_attn" not in name}
    config = fp8(chosen, stored)
    tensors.update(chosen)
    return config | {"modules_to_not_convert": ["*lm_head", "model.layers.1*"], "ignored_layers": ["*.mlp.gate"]}


def fused_fp8(tensors, stored):
    config = fp8(tensors, stored)
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        for suffix in ("", "_scale_inv"):
            gate, up, down = (
                torch.stack([stored.pop(f"{experts}.{n}.{which}_proj.weight{suffix}") for n in range(5)])
                for which in ("gate", "up", "down")
            )
            stored[f"{experts}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
            stored[f"{experts}.down_proj{suffix}"] = down
    return config


def with_nvidia_file(folder):
    model, reference = quantized(folder, "llama", {"hidden_size": 160, "intermediate_size": 264}, modelopt("FP8"))
    edit_json(model / "config.json", remove=["quantization_config"])
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": NVIDIA_FP8}))
    return model, reference


FOLDERS = {
    "tied, with another head": (tied, lambda tensors: None),
    "tied, with only a head": (tied, lambda tensors: tensors.pop(EMBEDDING)),
    "fused qwen3": (fused, "qwen3_moe", QWEN),
    "fused deepseek": (fused, "deepseek_v3", DEEPSEEK),
    "fused granite": (fused, "granitemoe", GRANITE),
    "fused llama4": (fused, "llama4_text", LLAMA4),
    "fused kimi": (functools.partial(kimi, original_format=False, tie=False),),
    "fused fp8": (quantized, "qwen3_moe", QWEN, fused_fp8),
    "kimi saved again, tied": (functools.partial(kimi, original_format=True, tie=True),),
    "window after the last layer": (functools.partial(windowed, sliding_window=4, max_window_layers=2), "qwen2"),
    "window in no layer type": (
        functools.partial(windowed, sliding_window=4, max_window_layers=0, layer_types=["full_attention"] * 2),
        "qwen3",
    ),
    "window as long as the context": (functools.partial(windowed, sliding_window=512, **QWEN), "qwen3_moe"),
    "window in a family without one": (functools.partial(windowed, sliding_window=4), "llama"),
    "int4 that ignores a parent": (quantized, "qwen3_moe", QWEN, int4(ignore=["lm_head", "model.layers.0.mlp"])),
    "fp8 with globs": (quantized, "llama", WIDE, fp8_with_skipped),
    "nvidia fp8": (with_nvidia_file,),
    "nvidia fp8 with experts": (quantized, "deepseek_v3", DEEPSEEK, modelopt("FP8")),
}
DIVIDED = [name for name in FOLDERS if name.startswith("fused")] + ["nvidia fp8 with experts"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def write(name):
        writer, *arguments = FOLDERS[name]
        return writer(tmp_path_factory.mktemp("saved"), *arguments)

    return write


def assert_matches(reference, folder, **settings):
    engine = make_engine(folder, make_kernels("native", torch.float32), kv_tokens=128, slots=1, **settings)
    tokens, logprobs = every_logprob(engine, PROMPT[:12], 2)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(dim=1)
    assert expected.std() > 1
    torch.testing.assert_close(logprobs, expected[:, :VOCAB], atol=3e-4, rtol=0)
    return engine


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_and_its_bundle_match_transformers(saved, name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    folder, reference = saved(name)
    assert_matches(reference, folder)
    compress(folder, tmp_path / "bundle", quietly)
    if read_model_config(folder).dtype == "bfloat16":
        engine = assert_matches(reference, tmp_path / "bundle", weights="lossless")
        compressed_bytes, dense_bytes = engine.loaded[0].compressed
        assert 0 < compressed_bytes < dense_bytes
    else:
        assert assert_matches(reference, tmp_path / "bundle").loaded[0].quantized


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, layout) for name in DIVIDED for layout in ("tp2", "ep2")] + [("tied, with only a head", "pp2")],
)
def test_a_divided_model_matches_transformers(saved, name, layout):
    folder, reference = saved(name)
    assert_matches(reference, folder, layout=LAYOUTS[layout], rank_group=rank_group_of(2, ThreadLauncher))


@pytest.mark.parametrize("name", ["nvidia fp8", "fused fp8"])
def test_the_gpus_way_of_reading_gives_the_same(saved, name, monkeypatch):
    monkeypatch.setattr(loader, "uses_prefetcher", lambda device: True)
    folder, reference = saved(name)
    assert_matches(reference, folder)


def weight_bytes(source):
    return build_model(Builder(make_kernels("torch", torch.float32)), source).weight_bytes


def test_a_tied_table_that_is_stored_twice_is_held_once(folder, monkeypatch):
    monkeypatch.setattr("splitfire.weights.inventory._COMPARED_ROWS", 100)
    untied_bytes = weight_bytes(Inventory.read(folder))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors[OUTPUT].copy_(tensors[EMBEDDING]))
    assert weight_bytes(Inventory.read(folder)) == weight_bytes(read_model_config(folder)) < untied_bytes
    edit_tensors(folder, lambda tensors: tensors[OUTPUT][-1, -1].add_(1))
    assert weight_bytes(Inventory.read(folder)) == untied_bytes


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen2", "sliding_window": 511, "max_window_layers": 1},
        {"model_type": "qwen2", "max_window_layers": 0, "max_position_embeddings": 4097},
        {"model_type": "qwen3", "sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "qwen3_moe", "sliding_window": 64, "max_window_layers": 2},
    ],
)
def test_a_window_that_applies_is_refused(folder, settings):
    edit_json(folder / "config.json", use_sliding_window=True, **settings)
    with pytest.raises(SplitfireError, match="sliding-window attention"):
        read_model_config(folder)


def widen_codes(tensors):
    tensors.update({name: tensor.float() for name, tensor in tensors.items()})


def add_second_scale(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight_scale_2"] = torch.tensor(1.0)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("fused fp8", widen_codes, "is F32, but config.json implies F8_E4M3"),
        ("nvidia fp8", widen_codes, "is F32, but config.json implies F8_E4M3"),
        ("nvidia fp8", add_second_scale, "NVFP4"),
    ],
)
def test_tensors_that_would_give_wrong_numbers_are_refused(saved, tmp_path, name, change, cause):
    folder = shutil.copytree(saved(name)[0], tmp_path / "model")
    edit_tensors(folder, change)
    with pytest.raises(SplitfireError, match=cause):
        make_engine(folder, make_kernels("torch", torch.float32))


def test_nvidias_file_beside_unquantized_weights_changes_nothing(tiny, folder):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert Inventory.read(folder).config == Inventory.read(tiny).config
    assert fingerprint(folder) == fingerprint(tiny)


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A8_AWQ"])
def test_nvidias_other_formats_are_refused_by_name_from_the_configs(folder, algorithm):
    (folder / "model.safetensors").unlink()
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    with pytest.raises(SplitfireError, match=f"NVIDIA's format '{algorithm}' is not supported"):
        plan(folder, "1xH100")


@pytest.mark.parametrize(
    ("method", "skipped", "is_quantized"),
    [
        ("fp8", "*lm_head", True),
        ("fp8", "*.mlp", False),
        ("fp8", "*.mlp.gate", True),
        ("fp8", "model.*.mlp", False),
        ("fp8", "model.layers.0.mlp", False),
        ("modelopt", "model.layers.1*", True),
        ("modelopt", "model.layers.0*", False),
        ("int4", "model.layers.0.mlp", True),
        ("int4", "model.layers.0.mlp.gate_proj", False),
    ],
)
def test_a_config_alone_says_what_is_quantized(folder, method, skipped, is_quantized):
    sections = {
        "fp8": {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": [skipped]},
        "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": [skipped]},
        "int4": int4(ignore=[skipped])({}, {}),
    }
    edit_json(folder / "config.json", quantization_config=sections[method])
    quantization = read_declared_config(folder / "config.json").quantization
    assert bool(quantization.declared_for("model.layers.0.mlp.gate_proj")) == is_quantized


def test_plan_halves_nvidias_fp8_and_says_when_it_assumes_no_quantization(shared):
    found = json.loads(plan(shared / "configs/Llama-3.1-70B-Instruct-FP8.json", "1xH200", "--json"))
    assert round(found["weights_bytes"] / 1e9) == 73
    assert "taken to be unquantized" in plan(shared / "configs/Qwen3-8B.json", "1xH200")
