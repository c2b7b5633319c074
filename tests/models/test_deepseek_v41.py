"""DeepSeek-V4.1 against llama.cpp, far past its window and both levels of its indexer, and at its full size."""

import contextlib
import json

import pytest
import torch
from safetensors import safe_open

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.protocol.layout import Layout
from splitfire.weights.inventory import Inventory

from support.deepseek_v41 import V41_FLASH, published_config, write_v41
from support.engines import make_engine, make_kernels
from support.llama_cpp import assert_drafts_match, assert_logits_match, open_record
from support.plans import plan
from support.ranks import LAYOUTS, ThreadLauncher, rank_group_of
from support.spread import exhaustive_only


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v41")
    assert write_v41(folder) == open_record("deepseek_v41").metadata()["checkpoint"], "run make_deepseek_v41.py again"
    return folder


def ranks(name):
    layout = name and LAYOUTS[name]
    return {"layout": layout, "rank_group": rank_group_of(layout.ranks, ThreadLauncher)} if layout else {}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(published_config(V41_FLASH | changes)))
    return folder / "config.json"


@pytest.mark.parametrize(("kernels", "step_tokens"), [("torch", 70), ("native", 13), exhaustive_only("torch", 1)])
def test_logits_match_llama_cpp(folder, kernels, step_tokens):
    assert_logits_match(
        "deepseek_v41", make_engine(folder, make_kernels(kernels, torch.float32), step_tokens=step_tokens)
    )


@pytest.mark.parametrize("name", ["tp2 x pp2", exhaustive_only("ep2")])
def test_logits_match_llama_cpp_on_several_ranks(folder, name):
    assert_logits_match(
        "deepseek_v41", make_engine(folder, make_kernels("torch", torch.float64), step_tokens=70, **ranks(name))
    )


@pytest.mark.exhaustive
def test_logits_match_llama_cpp_on_triton(folder):
    assert_logits_match(
        "deepseek_v41", make_engine(folder, make_kernels("triton", torch.float32), step_tokens=45), tokens=60
    )


@pytest.mark.parametrize(
    ("kernels", "length", "layout"),
    [
        ("native", 94, None),
        ("torch", 9, None),
        exhaustive_only("torch", 94, "tp2 x pp2"),
        exhaustive_only("triton", 9, None),
    ],
)
def test_drafts_have_the_logits_of_llama_cpps(folder, kernels, length, layout):
    dtype = torch.float64 if layout else torch.float32
    engine = make_engine(folder, make_kernels(kernels, dtype), sources=["mtp"], step_tokens=40, **ranks(layout))
    assert_drafts_match("deepseek_v41", engine, length)


@pytest.mark.exhaustive
def test_a_bundle_of_it_matches_llama_cpp(folder, tmp_path):
    compress(folder, tmp_path / "bundle", lambda total: contextlib.nullcontext(int))
    assert_logits_match(
        "deepseek_v41", make_engine(tmp_path / "bundle", make_kernels("native", torch.float32)), tokens=60
    )


def test_every_tensor_that_llama_cpp_converts_is_read(folder):
    model = Blueprint(Inventory.read(folder), make_kernels("torch", torch.float32), mtp=True).whole
    read = {piece.name for weight in model.all_weights for piece in weight.pieces}
    with safe_open(folder / "model.safetensors", "pt") as stored:
        assert {
            name for name in set(stored.keys()) ^ read if not name.endswith(("bias_vl", "confidence_head.proj.weight"))
        } == set()


def test_a_page_holds_the_entries_of_four_layers_and_only_the_last_of_them_can_begin_a_stage(tmp_path):
    write_config(tmp_path)
    blueprint = Blueprint(read_model_config(tmp_path), GpuShapes(torch.device("meta"), torch.bfloat16))
    assert blueprint.whole.kv_spec.kv_bytes == 2 * (3 * 32 + 64) * (512 + 128)
    assert blueprint.whole.possible_stage_starts == [0, 20]
    with pytest.raises(SplitfireError, match="lower --pp"):
        blueprint.stages(Layout(pp=4))


def test_v41_flash_fits_four_h200s_because_its_tables_stay_on_the_host(tmp_path):
    config = write_config(tmp_path)
    found = json.loads(plan(config, "4xH200", "--json", "--context", "1048576"))
    assert found["context"] == 1 << 20 and found["kv_tokens"] >= 5_000_000
    assert found["host_bytes"] == found["dp"] * sum(V41_FLASH["engram_num_embeddings"]) * (256 + 8)
    alone = Blueprint(read_model_config(tmp_path), GpuShapes(torch.device("meta"), torch.bfloat16), mtp=True).whole
    assert alone.weight_bytes + alone.host_bytes == pytest.approx(511e9, rel=0.01)  # the size of the published files


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compress_ratios": [4] * 40}, "above 2"),
        ({"kv_source_layer_ids": [2, 8, 14]}, "layer 20 has no layer of its own ratio"),
        ({"index_source_layer_ids": [2, 8, 14]}, "must also be in index_source_layer_ids"),
        ({"index_source_layer_ids": [2, 8, 14, 20, 40]}, "must name layers"),
        ({"candidate_source_layer_id": 14}, "must have its ratio"),
        ({"candidate_block_size": 12}, "candidate_block_size"),
        ({"candidate_topk_blocks": 64}, "candidate_topk_blocks"),
        ({"engram_layer_ids": [14, 1]}, "in order"),
        ({"engram_n_heads": 4}, "engram_num_embeddings"),
        ({"engram_head_dim": 100}, "engram_head_dim"),
        ({"dspark_target_layer_ids": [40]}, "dspark_target_layer_ids"),
        ({"gate_temp": 2.0}, "gate_temp"),
        ({"num_hash_layers": 3}, "num_hash_layers"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, changes, cause):
    write_config(tmp_path, **changes)
    with pytest.raises(SplitfireError, match=cause):
        read_model_config(tmp_path)
