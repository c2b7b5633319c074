"""Whole models in each quantized format against transformers, and the settings that each tool's config may have."""

import functools
import json
import shutil
from pathlib import Path

import msgspec
import pytest
import torch

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.checkpoint.config import decode_config, read_declared_config
from splitfire.checkpoint.identity import fingerprint
from splitfire.checkpoint.quantizers import read_quantization
from splitfire.kernels.choose import choose_dtype
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.layout import Layout
from splitfire.weights.inventory import Inventory
from splitfire.weights.pieces import Piece

from support import gpt_oss, hybrids
from support.checkpoints import edit_json
from support.engines import CPU, make_engine, make_kernels
from support.folders import quietly
from support.fuzz import fuzz, mutate
from support.large import DEEPSEEK, LLAMA4, QWEN, published
from support.logits import PROMPT, assert_matches_transformers, every_logprob
from support.quantizers import (
    FP8_BLOCK,
    FP8_CHANNEL,
    INT4_ZERO_POINTS,
    MXFP4,
    NVFP4,
    awq,
    fused_experts,
    gptq,
    in_activation_order,
    in_groups,
    modelopt,
    transformers_fp8,
)
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only

WIDE = {"hidden_size": 64, "intermediate_size": 96}
WIDE_LLAMA4 = LLAMA4 | WIDE | {"intermediate_size_mlp": 64}
WIDE_DEEPSEEK = DEEPSEEK | {"kv_lora_rank": 64}
GRANITE = WIDE | {"num_local_experts": 3, "num_experts_per_tok": 2}


def without(packer, *words):
    """Leave the modules whose names have one of the words unquantized."""

    def quantize(tensors, stored):
        kept = {name: stored.pop(name) for name in list(stored) if any(word in name for word in words)}
        section = packer(tensors, stored)
        stored |= kept
        return section | {"modules_to_not_convert": list(words)}

    return quantize


def gptq_with_dynamic(tensors, stored):
    """The keys have other settings than the queries and values. The output head is quantized, and one MLP is not."""
    dynamic = {r"-:.*\.1\.mlp\..*": {}, r"+:.*\.k_proj": {"bits": 8, "group_size": -1}}
    gptq(8, -1, sym=False)(tensors, stored, "k_proj")
    gptq(sym=False).quantize("lm_head.weight", tensors, stored)
    without(gptq(sym=False), ".1.mlp.")(tensors, stored)
    return gptq(sym=False, dynamic=dynamic, lm_head=True).section


def modelopt_mixed(tensors, stored):
    modelopt("NVFP4")(tensors, stored, ".experts.")
    modelopt("FP8")(tensors, stored)
    layers = {f"model.layers.{index}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for index in range(2)}
    layers |= {f"model.layers.{index}.self_attn": {"quant_algo": "FP8"} for index in range(2)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def granite_by_channel(tensors, stored):
    """Granite's experts are fused, with their outputs first."""
    for name in [name for name in stored if name.endswith("put_linear.weight")]:
        packed, values = FP8_CHANNEL.pack(stored[name].flatten(0, 1), 0)
        tensors[name] = values.view_as(stored[name])
        stored[f"{name}_scale"] = packed["weight_scale"].view(len(stored[name]), -1, 1)
        stored[name] = packed["weight"].view_as(stored[name])
    return FP8_CHANNEL(tensors, stored)


# Each has the family, its settings, the quantizer, and the layout that it is tested under by default, if any.
MODELS = {
    "deepseek awq": ("deepseek_v3", WIDE_DEEPSEEK, without(awq(), "kv_a_proj_with_mqa"), "tp2"),
    "deepseek nvfp4": ("deepseek_v3", WIDE_DEEPSEEK, modelopt("NVFP4"), "ep2"),
    "deepseek in groups": (
        "deepseek_v3",
        WIDE_DEEPSEEK,
        in_groups(self_attn=FP8_BLOCK, up_proj=NVFP4, rest=MXFP4),
        None,
    ),
    "qwen2 gptq with dynamic": ("qwen2", WIDE, gptq_with_dynamic, "tp2"),
    "qwen3 gptq in activation order": ("qwen3_moe", QWEN, gptq(sym=False, desc_act=True), "tp4 ep2"),
    "qwen3 modelopt mixed": ("qwen3_moe", QWEN, modelopt_mixed, None),
    "llama int4 in activation order": ("llama", WIDE, in_activation_order(INT4_ZERO_POINTS), None),
    "llama fp8 with e8m0 scales": (
        "llama",
        WIDE,
        transformers_fp8(weight_block_size=(32, 32), scale_fmt="ue8m0"),
        None,
    ),
    "llama4 fp8 by channel": ("llama4_text", WIDE_LLAMA4, fused_experts(FP8_CHANNEL, separate=True), "pp2"),
    "llama4 int4": ("llama4_text", WIDE_LLAMA4, fused_experts(INT4_ZERO_POINTS, separate=True), None),
    "llama4 modelopt fp8": ("llama4_text", WIDE_LLAMA4, fused_experts(modelopt("FP8")), None),
    "llama4 nvfp4": ("llama4_text", WIDE_LLAMA4, fused_experts(modelopt("NVFP4")), "tp2"),
    "gpt-oss nvfp4": ("gpt_oss", gpt_oss.TINY, fused_experts(modelopt("NVFP4")), None),
    "granite fp8 by channel": ("granitemoe", GRANITE, granite_by_channel, None),
}
HYBRIDS = {
    "qwen3.5 awq": ("qwen3.5-moe", without(awq(16), "in_proj_a", "in_proj_b")),
    "qwen3-next nvfp4": ("qwen3-next", NVFP4),
    "gemma4 gptq": ("gemma4", gptq(8, 16, desc_act=True)),
}
ALL_LAYOUTS = LAYOUTS | {"one rank": Layout(), "tp4 ep2": Layout(tp=4, ep=2)}
BY_DEFAULT = {(name, layout) for name, (*_, layout) in MODELS.items()} | {("qwen3.5 awq", "one rank")}


def cases():
    for name in [*MODELS, *HYBRIDS]:
        has_experts = not name.startswith(("llama ", "qwen2", "gemma4"))
        for layout in ALL_LAYOUTS:
            if (has_experts or "ep2" not in layout) and (name in MODELS or layout != "tp4 ep2"):
                yield (name, layout) if (name, layout) in BY_DEFAULT else exhaustive_only(name, layout)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("quantized")
        if name in HYBRIDS:
            hybrid, quantize = HYBRIDS[name]
            return hybrids.write_hybrid(folder, hybrid, quantize=quantize)
        family, settings, quantize, _ = MODELS[name]
        return published(folder, family, settings, quantize=quantize)

    return write


def assert_matches(folder, plain, layout):
    ranks = {"layout": layout, "rank_group": rank_group_of(layout.ranks, ThreadLauncher)} if layout.ranks > 1 else {}
    engine = make_engine(folder, make_kernels("native", torch.float32), **ranks)
    assert engine.loaded[0].quantized
    assert_matches_transformers(plain, *every_logprob(engine, PROMPT[:12], 3), 3e-4)


@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_logits_match_transformers(written, name, layout):
    assert_matches(*written(name), ALL_LAYOUTS[layout])


@pytest.mark.parametrize("name", ["deepseek awq", "llama4 nvfp4", *map(exhaustive_only, list(MODELS)[1:3])])
def test_the_config_alone_gives_the_weights_size(written, name):
    folder, _ = written(name)
    sources = Inventory.read(folder), read_declared_config(folder / "config.json")
    sizes = {build_model(Builder(make_kernels("torch", torch.bfloat16)), source).weight_bytes for source in sources}
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("qwen2 gptq with dynamic", "quantize_config.json"),
        ("llama4 nvfp4", "hf_quant_config.json"),
        exhaustive_only("llama fp8 with e8m0 scales", None),
    ],
)
def test_a_bundle_loads_with_the_settings_in_the_tools_own_file(written, name, file, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    original, plain = written(name)
    folder = shutil.copytree(original, tmp_path / "model")
    if file:
        section = json.loads((folder / "config.json").read_text())["quantization_config"]
        del section["quant_method"]
        edit_json(folder / "config.json", remove=["quantization_config"])
        (folder / file).write_text(json.dumps({"quantization": section} if "hf" in file else section))
    compress(folder, tmp_path / "bundle", quietly)
    assert_matches(tmp_path / "bundle", plain, Layout())
    assert fingerprint(tmp_path / "bundle") == fingerprint(original)


def test_nvidias_file_adds_nvfp4_to_a_config_that_says_fp8(tmp_path):
    def quantize(tensors, stored):
        modelopt("NVFP4")(tensors, stored, ".mlp.")
        return transformers_fp8(weight_block_size=(32, 32))(tensors, stored)

    folder, plain = published(tmp_path, "llama", WIDE, quantize=quantize)
    section = {"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn*"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    assert_matches(folder, plain, Layout())
    config = read_declared_config(folder / "config.json")
    kinds = [
        config.quantization.declared_for(f"model.layers.0.{name}").kind for name in ("mlp.up_proj", "self_attn.q_proj")
    ]
    assert kinds == ["nvfp4", "fp8"]
    assert decode_config(msgspec.json.encode(config)) == config


def test_awq_runs_in_float16(written, tmp_path):
    original, plain = written("deepseek awq")
    folder = shutil.copytree(original, tmp_path / "model")
    edit_json(folder / "config.json", remove=["dtype"])
    dtype = choose_dtype("auto", Inventory.read(folder).config, CPU)
    assert dtype == torch.float16
    assert_matches_transformers(
        plain, *every_logprob(make_engine(folder, make_kernels("native", dtype)), PROMPT[:4], 1), 0.1
    )


def compressed_section(stored_format="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": groups}


@pytest.mark.parametrize(
    ("section", "encoded"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, '{"block":[128,128],"kind":"fp8","skipped":[]}'),
        (
            compressed_section(group_size=32, actorder="weight") | {"ignore": ["lm_head", "re:.*gate"]},
            '{"block":[1,32],"kind":"int4","skipped":["lm_head","re:.*gate"]}',
        ),
        (compressed_section(strategy="channel"), '{"block":[1,0],"kind":"int4","skipped":[]}'),
    ],
)
def test_the_first_formats_keep_their_part_of_the_page_keys(section, encoded):
    assert msgspec.json.encode(read_quantization(section, Path()), order="sorted").decode() == encoded


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' in quantization_config is not supported"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype 'fp6'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "dynamic": {".*mlp": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "is no pattern"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVIDIA's format 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
        (compressed_section("marlin-24"), "format 'marlin-24'"),
        (compressed_section(num_bits=2), "num_bits 2"),
        (compressed_section(strategy="tensor"), "strategy 'tensor'"),
        (compressed_section("int-quantized", num_bits=8, symmetric=False), "symmetric False"),
        (compressed_section("float-quantized", num_bits=8, type="float", strategy="block"), "needs a block_structure"),
        (compressed_section() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_settings_are_refused_by_name(section, cause):
    with pytest.raises(SplitfireError, match=cause):
        read_quantization(section, Path())


def test_damaged_settings_are_read_or_refused():
    sections = [gptq(dynamic={"-:a": {}, "b": {"bits": 8}}).section, awq().section, modelopt_mixed({}, {})]
    sections.append(in_groups(self_attn=FP8_BLOCK, up_proj=NVFP4, rest=INT4_ZERO_POINTS)({}, {}))

    def case(rng):
        try:
            quantization = read_quantization(mutate(rng, rng.choice(sections)), Path())
            Builder(make_kernels("torch", torch.float32), quantization=quantization).matrix(Piece("b.weight", (8, 64)))
        except SplitfireError:
            return "refused"
        return "read"

    fuzz(case, 200, "read", "refused")


def test_deepseek_in_nvfp4_is_sized_from_its_configs(shared, tmp_path):
    """The experts have 654 billion weights of 4.5 bits, and the other 17 billion are BF16 or NVFP4."""
    config = shutil.copy(shared / "configs/DeepSeek-V3.1-NVFP4.json", tmp_path / "config.json")
    section = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.self_attn*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    model = build_model(Builder(make_kernels("torch", torch.bfloat16)), read_declared_config(config))
    assert 395e9 < model.weight_bytes < 400e9
