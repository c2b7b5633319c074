"""gpt-oss against transformers, with its experts in MXFP4 and in BF16."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from splitfire import SplitfireError
from splitfire.bundle.convert import compress
from splitfire.check.models import load_random_weights, narrowed
from splitfire.checkpoint.config import read_declared_config, read_model_config
from splitfire.checkpoint.files import INDEX, tensor_names, weight_files
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routing
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.parallel.mesh import Mesh
from splitfire.protocol.layout import Layout
from splitfire.protocol.request import Request, Sampling
from splitfire.weights.prefetch import WeightPrefetcher
from splitfire.weights.quantized.fp4 import Mxfp4

from support.checkpoints import edit_json, oracle
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.folders import contents, quietly
from support.gpt_oss import FULL_SIZE, write_full_size_config, write_gpt_oss
from support.heads import dense_logits, guessing, write_head
from support.hub import NAME, hub_of
from support.logits import assert_matches_transformers, every_logprob, on_ranks
from support.plans import plan
from support.ranks import LAYOUTS
from support.spread import exhaustive_only, spread

FORMATS = ["mxfp4", "bf16"]
META = Kernels(torch.device("meta"), torch.bfloat16)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss"))


def logprobs(folder, kernels="native", dtype=torch.bfloat16, **options):
    return every_logprob(make_engine(folder, make_kernels(kernels, dtype), **options))[1]


def add_other_copies(folder):
    """The published repositories also have the weights as OpenAI's own code and its Metal port read them."""
    for name in ("original/model.safetensors", "original/config.json", "metal/model.bin"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not for this server")
    return folder


@pytest.mark.parametrize("kernels", ["torch", "native"])
@pytest.mark.parametrize("stored", FORMATS)
def test_logits_match_transformers(folders, stored, kernels):
    engine = make_engine(folders[stored], make_kernels(kernels, torch.float32), step_tokens=70)
    assert_matches_transformers(folders["bf16"], *every_logprob(engine, prompt_of(155), count=12), 3e-4)


@pytest.mark.parametrize("stored", ["mxfp4", exhaustive_only("bf16")])
def test_logits_match_transformers_in_triton(tmp_path, stored):
    """The model and the prompt are smaller, because the interpreter is slow."""
    folders = write_gpt_oss(tmp_path, num_hidden_layers=2, intermediate_size=32, num_local_experts=3, sliding_window=6)
    engine = make_engine(folders[stored], make_kernels("triton", torch.float32), step_tokens=20)
    assert_matches_transformers(folders["bf16"], *every_logprob(engine, prompt_of(23), count=2), 3e-4)


@pytest.mark.parametrize(("stored", "layout"), spread(FORMATS, ["tp2", "pp2", "ep2"], rounds=2))
def test_logits_match_transformers_in_each_layout(folders, stored, layout):
    assert_matches_transformers(folders["bf16"], *on_ranks(folders[stored], LAYOUTS[layout]), 3e-4)


@pytest.mark.parametrize("kernels", ["native", exhaustive_only("torch")])
def test_each_group_of_experts_adds_its_biases_once(folders, kernels):
    dtype = torch.float32 if kernels == "native" else torch.float64  # the other ranks choose their kernels by it
    found = on_ranks(folders["mxfp4"], Layout(tp=4, ep=2), make_kernels(kernels, dtype))
    assert_matches_transformers(folders["bf16"], *found, 3e-4)


def test_transformers_reads_the_mxfp4_folder_as_the_same_model(folders):
    method = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folders["mxfp4"], quantization_config=method)
    expected = oracle(folders["bf16"]).state_dict()
    torch.testing.assert_close(theirs.float().state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", FORMATS)
def test_lossless_weights_and_bundles_change_nothing(folders, stored, tmp_path):
    expected = logprobs(folders[stored])
    compress(add_other_copies(shutil.copytree(folders[stored], tmp_path / "model")), tmp_path / "bundle", quietly)
    assert torch.equal(logprobs(tmp_path / "bundle"), expected)
    torch.testing.assert_close(logprobs(folders[stored], weights="lossless"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", FORMATS)
def test_every_piece_comes_through_the_prefetcher(folders, stored, monkeypatch):
    expected = logprobs(folders[stored], "torch")
    taken = []
    take = WeightPrefetcher.take
    monkeypatch.setattr("splitfire.weights.loader.uses_prefetcher", lambda device: True)
    monkeypatch.setattr("splitfire.weights.prefetch._BUFFER_BYTES", 5000)
    monkeypatch.setattr(WeightPrefetcher, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    assert torch.equal(logprobs(folders[stored], "torch"), expected)
    assert taken and all(values is not None for values in taken)
    assert_matches_transformers(folders["bf16"], *on_ranks(folders[stored], LAYOUTS["tp2"]), 3e-4)


@pytest.mark.parametrize("is_indexed", [True, exhaustive_only(False)])
def test_the_other_copies_of_the_weights_are_neither_downloaded_nor_loaded(folders, tmp_path, is_indexed):
    folder = shutil.copytree(folders["mxfp4"], tmp_path / "model")
    shard = folder / "model.safetensors"
    if is_indexed:
        shard = shard.rename(folder / "model-00000-of-00000.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensor_names([shard]), shard.name)}))
    needed = set(contents(folder))
    assert weight_files(add_other_copies(folder)) == [shard]
    with hub_of(folder, tmp_path / "home") as hub:
        code = f"from splitfire.checkpoint.hub import locate; locate({NAME!r})"
        subprocess.run([sys.executable, "-c", code], env=hub.env, check=True, timeout=120)
    assert set(hub.downloads) == needed


def test_an_eagle_head_drafts_for_it(folders, tmp_path):
    tensors = write_head(tmp_path / "head", "speculators", hidden=64, aux_layers=[0, 1, 2])
    tensors["fc.weight"] = tensors["fc.weight"][:, : 3 * 64].contiguous()  # it was written for a wider target
    save_file(tensors, tmp_path / "head/model.safetensors")
    edit_json(tmp_path / "head/config.json", target_hidden_size=64)
    request = Request("a", prompt_of(70), 6, Sampling(temperature=0))
    kernels = make_kernels("native", torch.float32)
    steps, answer = guessing(
        make_engine(folders["mxfp4"], kernels, draft=tmp_path / "head", sources=["eagle3"]), request
    )
    for tokens, guesses, logits in steps:
        expected = dense_logits(folders["bf16"], tensors, tokens, guesses, (0, 1, 2))
        torch.testing.assert_close(logits[: len(guesses)], expected, atol=2e-4, rtol=0)
    assert answer.tokens == run(make_engine(folders["mxfp4"], kernels), [request])["a"].tokens


@pytest.mark.parametrize(("size", "expert_gigabytes"), [("20b", 10.15), ("120b", 60.91)])
def test_full_size_configs_account_for_every_tensor(tmp_path, size, expert_gigabytes):
    values = json.loads(write_full_size_config(tmp_path, size).read_text())
    model = build_model(Builder(META), read_model_config(tmp_path))
    stored = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    ours = {name: count for name, count in stored.items() if not name.endswith(("_blocks", "_scales"))}
    ours |= {name.removesuffix("_blocks"): 2 * count for name, count in stored.items() if name.endswith("_blocks")}
    del values["quantization_config"]
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values)).state_dict()
    assert ours == {name: tensor.numel() for name, tensor in theirs.items()}
    packed_bytes = sum(weight.nbytes for weight in model.weights if isinstance(weight, Mxfp4))
    assert 8 * packed_bytes == 4.25 * sum(count for name, count in ours.items() if name.endswith("_proj"))
    assert round(packed_bytes / 1e9, 2) == expert_gigabytes


@pytest.mark.parametrize("size", FULL_SIZE)
def test_the_published_configs_say_what_the_defaults_do(shared, tmp_path, size):
    published = read_declared_config(shared / f"configs/gpt-oss-{size}.json")
    assert published == read_declared_config(write_full_size_config(tmp_path, size))
    windows = [replace(published, layer_types=()).window_of(index) for index in range(4)]
    assert windows == [published.window_of(index) for index in range(4)] == [128, 0, 128, 0]


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_ranks_take_whole_groups_of_units_and_the_first_has_the_most(ranks):
    shares = [Mesh(rank, ranks).share_experts(32, 2880, 32)[1] for rank in range(ranks)]
    assert [unit for share in shares for unit in share] == list(range(2880))
    assert all(share.start % 32 == 0 and 0 <= len(shares[0]) - len(share) <= 32 for share in shares)
    with pytest.raises(SplitfireError, match=f"32 expert units cannot be divided among {ranks} ranks in groups of 32"):
        Mesh(0, ranks).share_experts(32, 32, 32)


@pytest.mark.parametrize(("size", "gpus"), [("20b", "4xH100"), ("120b", "1xH100"), exhaustive_only("120b", "8xH100")])
def test_every_layout_has_a_plan(tmp_path, size, gpus):
    report = json.loads(plan(write_full_size_config(tmp_path, size), gpus, "--json"))
    assert all(layout["fits"] for layout in report["layouts"]), report


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "'fp8' is not supported"),
        ({"model_type": "llama"}, "quant_method 'mxfp4' is not supported for this family"),
        ({"intermediate_size": 2896}, "must be multiples of 32"),
        ({"layer_types": ["chunked_attention"] * 24}, "the layer type 'chunked_attention' is not supported"),
        ({"sliding_window": None}, "sliding_window must be above 0"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "the RoPE type 'dynamic' is not supported"),
        ({"swiglu_limit": -1}, "swiglu_limit"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, edit, reason):
    with pytest.raises(SplitfireError, match=reason):
        read_declared_config(write_full_size_config(tmp_path, "20b", **edit))


def test_the_stored_tensors_decide_whether_the_experts_are_packed(folders, tmp_path):
    for stored, other in (FORMATS, reversed(FORMATS)):
        shutil.copy(folders[other] / "config.json", shutil.copytree(folders[stored], tmp_path / stored))
    assert torch.equal(logprobs(tmp_path / "bf16"), logprobs(folders["bf16"]))
    with pytest.raises(SplitfireError, match=r"gate_up_proj is in MXFP4, but config\.json does not declare that"):
        logprobs(tmp_path / "mxfp4")
    edit_json(shutil.copy(folders["mxfp4"] / "config.json", tmp_path / "mxfp4/config.json"), intermediate_size=64)
    with pytest.raises(SplitfireError, match=r"gate_up_proj_bias has shape \(5, 192\)"):
        logprobs(tmp_path / "mxfp4")


def test_random_mxfp4_weights_keep_the_variance_of_their_inputs(tmp_path):
    config = replace(narrowed(read_declared_config(write_full_size_config(tmp_path, "20b"))), num_local_experts=4)
    model = build_model(Builder(Kernels(torch.device("cpu"), torch.float32)), config)
    load_random_weights(model)
    gate_up = next(weight for weight in model.weights if isinstance(weight, Mxfp4))
    routes = model.kernels.routing.route(torch.rand(16, 4), Routing(2))
    assert 0.6 < gate_up.multiply_routed(torch.randn(16, config.hidden_size), routes).std() < 1.6
