"""DeepSeek-V3.2 and GLM-5 at their full size, and their configs. `test_large_models.py` compares their logits."""

import json
import math

import pytest
import torch
import transformers

from splitfire import SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.base import Kernels
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.protocol.layout import Layout

from support.plans import plan

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# transformers' defaults are the published sizes.
FULL_SIZE = {
    "GLM-5.2": ("glm_moe_dsa", {"index_topk_freq": 4, "index_skip_topk_offset": 3, "max_position_embeddings": 1 << 20}),
    "DeepSeek-V3.2": ("deepseek_v32", {}),
    "GLM-4.5-Air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}),
}


def write_config(folder, name, remove=(), **changes):
    model_type, settings = FULL_SIZE[name]
    config = transformers.AutoConfig.for_model(model_type, dtype="bfloat16", **settings)
    values = {key: value for key, value in config.to_dict().items() if key not in remove} | changes
    (folder / "config.json").write_text(json.dumps(values))
    return config


@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_configs_account_for_every_tensor(tmp_path, name):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(write_config(tmp_path, name)).state_dict()
    model = Blueprint(read_model_config(tmp_path), Kernels(torch.device("meta"), torch.bfloat16)).whole
    ours = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    assert sum(ours.values()) == sum(tensor.numel() for tensor in theirs.values())
    assert {key for key in ours if ".experts." not in key} == {key for key in theirs if ".experts." not in key}


@pytest.mark.parametrize(
    "spelling",
    [{}, {"index_topk_pattern": "FFF" + "SSSF" * 18 + "SSS", "index_topk_freq": 1}],
    ids=["period", "pattern"],
)
def test_each_way_of_saying_which_layers_have_an_indexer(tmp_path, spelling):
    theirs = write_config(tmp_path, "GLM-5.2", remove=["indexer_types"], **spelling)
    assert list(read_model_config(tmp_path).indexer_types) == theirs.indexer_types
    assert theirs.indexer_types.count("full") == 21


def test_only_layers_with_an_indexer_cache_its_keys_or_begin_a_stage(tmp_path):
    theirs = write_config(tmp_path, "GLM-5.2")
    kernels = GpuShapes(torch.device("meta"), torch.bfloat16)
    stages = Blueprint(read_model_config(tmp_path), kernels).stages(Layout(pp=8))
    assert all(theirs.indexer_types[stage.layers.start] == "full" for stage in stages)
    assert sum(stage.kv_spec.page_bytes for stage in stages) == 64 * 2 * (78 * 576 + 21 * 128)
    spans = sorted(span for stage in stages for span in stage.kv_spec.spans)
    assert [start for start, _ in spans] == [0, *(start + size for start, size in spans[:-1])]


def test_glm_5_2_holds_a_million_tokens_on_eight_h200s(tmp_path):
    write_config(tmp_path, "GLM-5.2", quantization_config=FP8, num_nextn_predict_layers=1)
    found = json.loads(plan(tmp_path / "config.json", "8xH200", "--json", "--kv-dtype", "fp8", "--context", "1048576"))
    assert found["context"] == 1 << 20 and found["kv_tokens"] >= 3_000_000


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer_types": ["shared"] * 78}, "the first should be 'full'"),
        ({"indexer_types": ["full"] * 77}, "an entry for each layer"),
        ({"indexer_types": ["full", "pooled"] * 39}, "pooled"),
        ({"mlp_layer_types": ["sparse", "dense"] * 39}, "first the dense ones"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"index_head_dim": 32}, "index_head_dim"),
        ({"index_topk": 0}, "index_topk"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"topk_method": "greedy"}, "topk_method"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, changes, cause):
    write_config(tmp_path, "GLM-5.2", **changes)
    with pytest.raises(SplitfireError, match=cause):
        read_model_config(tmp_path)
