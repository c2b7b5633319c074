"""What can be shown about the GPU path without a GPU, and the rest where there is one."""

import json
import subprocess
import sys

import pytest
import torch

from splitfire.protocol.request import Request, Sampling

from support.checkpoints import VOCAB, write_checkpoint
from support.engines import make_engine, make_kernels, needs_gpu, run
from support.plans import plan
from support.servers import ENV, ROOT, serve
from support.spread import exhaustive_only

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may use


@pytest.fixture(scope="module")
def dry_runner(tmp_path_factory):
    """Gives a function from a case's arguments to its report. One process imports torch for all of the cases."""
    pytest.importorskip("triton")
    log_path = tmp_path_factory.mktemp("dry_run") / "log"
    env = ENV | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "support.dry_run"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def report(arguments):
        print(arguments, file=process.stdin, flush=True)
        line = process.stdout.readline()
        assert line.strip(), log_path.read_text()
        return json.loads(line)

    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=env, cwd=ROOT / "tests", stderr=log, **pipes) as process,
    ):
        yield report


@pytest.fixture(
    scope="module",
    params=[
        "90 llama bfloat16 32 8 128",
        exhaustive_only("90 llama4_text bfloat16 40 8 128 lossless"),
        "90 deepseek-int4 bfloat16 64 64 128 ranks",
        exhaustive_only("90 deepseek-int4 bfloat16 64 64 128 replicas"),
        exhaustive_only("90 llama bfloat16 32 8 128 fp8-kv"),
        exhaustive_only("90 deepseek-int4 bfloat16 8 8 128 fp8-kv"),
        exhaustive_only("80 deepseek-fp8 bfloat16 16 16 128"),
        exhaustive_only("90 qwen3 float32 28 4 128"),  # float32 attention takes long to compile
        exhaustive_only("89 granitemoe float16 12 3 128"),
    ],
)
def dry_run(request, dry_runner):
    case = {
        "architecture": int(request.param[:2]),
        "half": "16" in request.param,
        "latent": "deepseek" in request.param,
    }
    case["lossless"] = "lossless" in request.param
    case["experts"] = case["latent"] or "moe" in request.param or "llama4" in request.param
    return dry_runner(request.param) | case


def test_every_kernel_compiles_and_fits(dry_run):
    kernels = dry_run["kernels"]
    attend, cache = (name + "_latents" * dry_run["latent"] for name in ("_attend", "_rope_and_cache"))
    names = {attend, cache, "_plan_items", "_rms_norm", "_silu_mul"}
    names |= {"_scan_chunks", "_pick_tokens", "_apply_masks"}
    latent = {"_join_parts", "_attend_shared_latents", "_join_shared", "_gather_latents", "_attend_expanded"}
    names |= {"_plan_shared", *(latent if dry_run["latent"] else ["_attend_shared"])}
    compressed = {"_lossless_vector", "_lossless_linear", "_add_splits", "_decompress"}
    names |= compressed if dry_run["lossless"] else {"_routed_linear"} if dry_run["experts"] else set()
    names |= {"_choose_experts", "_group_choices", "_combine"} if dry_run["experts"] else set()
    assert names <= {k["name"] for k in kernels} <= names | {"_round_to_fp8", "_add_splits"}  # for some matrices only
    assert all(k["cubin_bytes"] and k["shared_bytes"] <= SHARED_MEMORY[dry_run["architecture"]] for k in kernels)
    if not dry_run["half"]:
        return
    attending = [k for k in kernels if k["name"].startswith("_attend")]
    assert all("cp.async" in k["instructions"] and {"wgmma", "mma.sync"} & set(k["instructions"]) for k in attending)
    if dry_run["architecture"] == 90:
        assert all("wgmma" in k["instructions"] for k in attending if k["rows"] >= 64)
        large_rows = 64 if dry_run["latent"] else 128  # the sums of such a tile take half of the registers
        assert all(k["spilled_bytes"] < (512 if k in attending and k["rows"] >= large_rows else 32) for k in kernels)


def test_steps_neither_wait_for_the_device_nor_compile_nor_capture_after_the_warm_up(dry_run):
    assert dry_run["steps"] > 40
    assert dry_run["compiled_late"] == 0
    assert dry_run["compiled_in_turn"] == 0  # they all compiled side by side
    assert dry_run["eager_steps"] == {"size": dry_run["large_steps"]}


def test_the_memory_plan_matches_what_is_allocated(dry_run):
    planned, measured = dry_run["planned"], dry_run["measured"]
    assert (measured["weights"], measured["resident"]) == (planned["weights"], planned["resident"])
    assert 0.75 * planned["step"] < measured["step"] <= 1.01 * planned["step"]


@pytest.mark.parametrize(
    "name", ["Qwen3.5-27B", *map(exhaustive_only, ["gemma-4-26B-A4B", "Kimi-Linear", "Kimi-K3", "GLM-5.3-Flash"])]
)
def test_hybrid_models_at_their_real_widths_run_from_graphs_within_their_plan(dry_runner, name):
    report = dry_runner(f"90 {name} bfloat16 1 1 1")
    test_steps_neither_wait_for_the_device_nor_compile_nor_capture_after_the_warm_up(report)
    assert all(kernel["shared_bytes"] <= SHARED_MEMORY[90] for kernel in report["kernels"])
    planned, measured = report["planned"], report["measured"]
    assert (measured["weights"], measured["resident"]) == (planned["weights"], planned["resident"])
    # The plan adds the delta rule's scratch to the widest activations, which in these two are those of an MLA layer.
    least = 0.6 if name in ("Kimi-Linear", "GLM-5.3-Flash") else 0.7
    if name == "Kimi-K3":  # the plan gives every token of a step the activations of a token in a draft's block
        least = 0.45
    assert least * planned["step"] < measured["step"] <= planned["step"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "tower"), [("Qwen3.5-27B", "qwen3_5"), ("gemma-4-26B-A4B", "gemma4")])
def test_images_neither_wait_for_the_device_nor_compile_and_only_their_own_steps_are_eager(dry_runner, name, tower):
    report = dry_runner(f"90 {name} bfloat16 1 1 1 {tower}")
    assert report["compiled_late"] == 0
    assert report["eager_steps"] == {"size": report["image_steps"]}
    assert report["measured"]["resident"] == report["planned"]["resident"]


@pytest.mark.exhaustive
def test_deepseek_v41_at_its_real_widths_runs_and_drafts_from_graphs_within_its_plan(dry_runner):
    report = dry_runner("90 DeepSeek-V4.1 bfloat16 1 1 1")
    test_steps_neither_wait_for_the_device_nor_compile_nor_capture_after_the_warm_up(report)
    planned, measured = report["planned"], report["measured"]
    assert report["graphs"]["drafting a block"] and measured["step"] <= planned["step"]
    # The dry run counts the host's tables too, but not the few tensors that are made from lists.
    assert measured["resident"] == pytest.approx(planned["resident"] + planned["host"], abs=1 << 20)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "name", "option"),
    [
        (90, "DeepSeek-V4", "long"),
        (90, "DeepSeek-V4-DSpark", ""),
        (90, "GLM-5.2", "long"),
        (89, "DeepSeek-V4", "fp8-kv"),
        (80, "DeepSeek-V3.2", ""),
    ],
)
def test_sparse_models_at_their_real_widths_run_and_draft_within_their_plan(dry_runner, architecture, name, option):
    """With the option "long", a prompt of a million tokens is prefilled too."""
    report = dry_runner(f"{architecture} {name} bfloat16 1 1 1 {option}")
    assert (report["compiled_late"], report["compiled_in_turn"]) == (0, 0) and report["graphs"]["drafting"]
    assert report["eager_steps"] == {"size": report["large_steps"]}
    assert all(kernel["shared_bytes"] <= SHARED_MEMORY[architecture] for kernel in report["kernels"])
    planned, measured = report["planned"], report["measured"]
    assert (measured["weights"], measured["resident"]) == (planned["weights"], planned["resident"])
    assert 0.5 * planned["step"] < measured["step"] <= planned["step"]


def requests(count):
    sampling = Sampling(1, 0.8, 0.9, 20, 0.01, 0.2, 0.2, 1.1, ((3, 1.0),))
    return [Request(str(n), list(range(n, VOCAB - 300 + 9 * n)), 30, sampling, logprobs=2) for n in range(count)]


@needs_gpu
def test_cuda_graphs_with_padding_match_eager_steps(tiny, caplog):
    eager = make_kernels("triton", torch.float32)
    eager.graph_sizes = eager.mixed_sizes = ()
    expected = run(make_engine(tiny, eager), requests(5))
    answers = run(make_engine(tiny, make_kernels("triton", torch.float32), depth=2), requests(5))
    assert "failed" not in caplog.text
    assert [answer.tokens for answer in answers.values()] == [answer.tokens for answer in expected.values()]


@needs_gpu
def test_cuda_sees_no_synchronisation_in_a_launch(tiny):
    engine = make_engine(tiny, make_kernels("triton", torch.bfloat16), depth=2)
    run(engine, requests(5))
    for request in requests(5):
        engine.add(request)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner = engine.runner
        launched = [runner.sample(runner.forward(runner.begin(engine.scheduler.plan()))) for _ in range(8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(outcome.tokens) for outcome in launched[-1].outcomes()] == [1] * 5


@needs_gpu
@pytest.mark.parametrize("weights", ["dense", "lossless"])
def test_the_plan_is_within_three_percent_of_what_a_full_gpu_holds(tmp_path, weights):
    """The model is wide enough for KV to fill the card."""
    wide = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    folder = write_checkpoint(
        tmp_path, dtype=torch.bfloat16, max_position_embeddings=32768, num_hidden_layers=4, **wide
    )
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    planned = json.loads(plan(folder, f"1x{before / 2**30:.3f}GiB", "--json", "--weights", weights))
    with serve(folder, "--weights", weights) as server:
        server.stream([5] * 20_000, 20)
        used, worker = before - torch.cuda.mem_get_info()[0], server.worker()
    assert worker["pages"] * worker["page_size"] == pytest.approx(planned["kv_tokens"], rel=0.03)
    assert used == pytest.approx(sum(planned[f"{part}_bytes"] for part in ("weights", "overhead", "kv")), rel=0.03)
