"""`splitfire check` passes on a sound machine, and reports planted faults, crashes and hangs without stopping."""

import dataclasses
import json
import math
import sys
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from msgspec.structs import replace

from splitfire.check import backends, copies, graphs, groups, memory, step
from splitfire.check.cases import attention_workloads, describe_spec, model_specs
from splitfire.check.child import Check, Findings, run_check, run_group
from splitfire.check.collectives import Collectives
from splitfire.check.messages import GROUPS, CheckJob, Finished
from splitfire.check.models import LLAMA_8B, SMALL_MOE, narrowed, with_layers
from splitfire.check.report import CheckResult
from splitfire.check.rig import Rig
from splitfire.check.run import CheckRun
from splitfire.check.subject import CPU_SIZES, GPU_SIZES, Subject
from splitfire.check.timings import least_work
from splitfire.check.tune import Tuner
from splitfire.checkpoint.config import model_config
from splitfire.checkpoint.quantization import Quantization
from splitfire.cli import check as command
from splitfire.cli.main import main
from splitfire.engine.runner.host_copies import Packet
from splitfire.errors import SplitfireError
from splitfire.kernels import verify
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import NopeScaling
from splitfire.kernels.gpu import tuned
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.tiles import default_tiles, tuning_key
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.reference.rowwise import AddRmsNorm, SiluMul
from splitfire.kernels.specs import AttentionSpec, MatmulSpec, RopeSpec
from splitfire.kv.memory import PageMemory
from splitfire.parallel.mesh import Mesh

from support import kimi_k3
from support.configs import GLM_5_2, GLM_FLASH, V4_FLASH
from support.engines import CPU, TRITON_HALF, make_kernels

TINY = replace(narrowed(LLAMA_8B), vocab_size=300, hidden_size=64, intermediate_size=64, head_dim=16)
SPEC = AttentionSpec(heads=2, kv_heads=1, head_size=16)
FEW_KEYS = Workload(((70, 1), (5, 1)))

# It stands in for the real child, without torch. Each group's name says what its first check does.
SCRIPTED_CHILD = """
import os, signal, time
from splitfire.check.child import Check, connect_to_parent, run_group
from splitfire.check.messages import Finished, Refused, decode_job

line, tell = connect_to_parent()
job = decode_job(line)
if job.device == "missing":
    tell(Refused("there is no such device"))
if job.device == "broken":
    os._exit(3)
spoilt = []
actions = {
    "crash": lambda findings: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda findings: time.sleep(600),
    "spoil": lambda findings: spoilt.append(1) or 1 / 0,
    "print": lambda findings: print("a library's chatter", flush=True),
}
for group in job.groups:
    checks = [
        Check(group, actions[group], limit_s=0.2 if group == "hang" and job.device == "cpu" else 600),
        Check(f"needs {group}", print, needs=group),
        Check(f"after {group}", lambda findings: findings.figures.update(pid=os.getpid())),
    ]
    if not run_group(group, checks, job.done, tell, lambda: not spoilt):
        os._exit(0)
tell(Finished())
os._exit(0)
"""


def run_command(monkeypatch, *arguments):
    """Return the exit status, or the message of an error."""
    monkeypatch.setattr(sys, "argv", ["splitfire", "check", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code or 0


def results_of(checks):
    messages = []
    assert run_group("group", checks, {}, messages.append, lambda: True)
    return {message.name: message for message in messages if isinstance(message, CheckResult)}


def subject_with(kernels, config=TINY):
    subject = Subject(CPU, [config], CPU_SIZES)
    subject.new_kernels = lambda: kernels
    return subject


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    (tmp_path / "scripted_child.py").write_text(SCRIPTED_CHILD)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*groups, device="cpu", limit_s=300):
        run = CheckRun(CheckJob(device, None, list(groups)), limit_s, lambda message: None, "scripted_child")
        run.complete()
        return {result.name: result for result in run.results}

    return run


def test_every_group_passes_and_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert run_command(monkeypatch, "--device", "cpu", "--tune") == 0
    report = json.loads((tmp_path / "splitfire-check.json").read_text())
    assert (report["format"], report["passed"], report["machine"]["device"]) == (1, True, "cpu")
    results = {result["name"]: result for result in report["results"]}
    assert len(results) == len(report["results"])
    assert list(dict.fromkeys(result["group"] for result in results.values())) == ["tune", *GROUPS]
    assert all(result["reason"] for result in results.values() if result["status"] == "skipped")
    compared = {name.split()[0] for name, result in results.items() if result["group"] == "backends"}
    assert compared == set(Kernels(CPU, torch.bfloat16).candidates)
    for name in ("KV from another process by TCP", "send and receive between two ranks", "profile of a decoding step"):
        assert results[name]["status"] == "passed"
    assert [row["streams"] for row in results["time of a decoding step"]["rows"]] == [1, CPU_SIZES.streams]
    assert "there is nothing to tune on a CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no/such/folder"], "downloads nothing"),
        (["nobody/uncached"], "downloads nothing"),
        ([""], "downloads nothing"),
        (["."], "has no config.json"),
        (["other.json"], "model_type 'other' is not supported"),
        (["--only", "graphs,grpahs"], "'grpahs' is not a group"),
        (["--output", "."], "is a folder"),
        (["--output", "missing/report.json"], "there is no folder missing"),
        (["--device", "tpu"], "should be auto, cpu"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "CheckRun", None)
    (tmp_path / "other.json").write_text('{"model_type": "other"}')
    assert cause in run_command(monkeypatch, *arguments)


def test_a_failure_is_in_the_report_and_the_exit_status(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_bytes(msgspec.json.encode(TINY))
    jobs = []

    def failing(job, limit_s, show):
        jobs.append(job)
        return SimpleNamespace(
            complete=list, machine={}, results=[CheckResult("copies", "a copy", "failed", "bad bytes")]
        )

    monkeypatch.setattr(command, "CheckRun", failing)
    assert run_command(monkeypatch, tmp_path, "--only", "step,copies", "--output", tmp_path / "report.json") == 1
    assert (jobs[0].groups, jobs[0].config.hidden_size) == (["copies", "step"], 64)
    assert json.loads((tmp_path / "report.json").read_text())["passed"] is False
    assert "a copy: bad bytes" in capsys.readouterr().out


def test_the_rest_runs_after_a_crash_a_hang_and_an_unusable_process(scripted):
    results = scripted("print", "crash", "hang", "spoil")
    assert "SIGKILL" in results["crash"].reason
    assert "did not end within" in results["hang"].reason
    assert "ZeroDivisionError" in results["spoil"].traceback
    statuses = ["passed"] * 3 + ["failed", "skipped", "passed"] * 3
    assert [result.status for result in results.values()] == statuses
    assert len({result.figures["pid"] for name, result in results.items() if name.startswith("after")}) == 4


def test_running_out_of_time_or_of_processes_is_a_failure(scripted):
    for options, cause in [({"device": "slow", "limit_s": 0.5}, "--seconds"), ({"device": "broken"}, "status 3")]:
        failed, *rest = scripted("hang", "print", **options).values()
        assert failed.status == "failed" and cause in failed.reason
        assert [(result.group, result.status) for result in rest] == [("hang", "skipped"), ("print", "skipped")]
    with pytest.raises(SplitfireError, match="no such device"):
        scripted("print", device="missing")


@pytest.mark.parametrize(
    ("asked", "processes"),
    [
        (["tune", "backends", "ranks", "memory", "step"], [["tune"], ["backends", "ranks"], ["memory", "step"]]),
        (["copies"], [["copies"]]),
    ],
)
def test_on_a_gpu_memory_is_measured_in_a_new_process(monkeypatch, asked, processes):
    subject = SimpleNamespace(on_gpu=True, new_kernels=list, describe=dict, tidy_up=lambda: True)
    monkeypatch.setattr(Subject, "open", lambda *_: subject)
    for listed in groups._PROCESSES:
        for name in listed:
            monkeypatch.setitem(listed, name, lambda _, name=name: [Check(name, id)])
    done = {}
    for names in processes:
        messages = []
        groups.run_job(CheckJob("cuda", None, asked, done), messages.append)
        assert [message.name for message in messages if isinstance(message, CheckResult)] == names
        assert (Finished() in messages) == (names == processes[-1])
        done |= dict.fromkeys(names, "passed")


def test_steps_are_timed_while_they_overlap_as_on_a_gpu():
    subject = subject_with(make_kernels("native", torch.bfloat16))
    subject.rig._depth = 2
    assert {result.status for result in results_of(step.checks(subject)).values()} == {"passed", "skipped"}
    steady = step._steady_steps(subject.rig, 3, 96, 4)
    assert len(steady) > 16 and {row.width for one in steady for row in one.step.rows} == {5}


def test_broken_backends_fail_and_the_others_are_still_checked():
    class WrongWhenLarge(SiluMul):  # so that the comparison at start-up would not notice
        def __call__(self, gate_up, activation):
            return super().__call__(gate_up, activation) * (1.01 if len(gate_up) > 50 else 1)

    class Raising(AddRmsNorm):
        name = "raising"

        def __call__(self, *arguments):
            raise RuntimeError("no such kernel")

    kernels = Kernels(CPU, torch.bfloat16)
    kernels.offer(silu_mul=WrongWhenLarge(kernels.precision), rms_norm=Raising(kernels.precision))
    results = results_of(backends.checks(subject_with(kernels)))
    failed = {name: result.reason for name, result in results.items() if result.status != "passed"}
    assert failed.pop("rms_norm (64) on raising") == "RuntimeError: no such kernel"
    assert failed.pop("silu_mul (64) on torch").startswith("for 96 tokens, it differs")
    assert not failed and "sample (300) on torch" in results


def test_a_graph_that_reads_stale_inputs_is_found(monkeypatch):
    def without_ids(packet, target, copy_to=Packet.copy_to):
        copy_to(packet, target)
        target.tensors()[0].zero_()

    subject = subject_with(make_kernels("native", torch.bfloat16))
    monkeypatch.setattr(Packet, "copy_to", without_ids)
    (result,) = results_of(graphs.checks(subject)).values()
    assert result.status == "failed" and "log-probabilities differ" in result.reason


def test_a_copy_that_loses_a_page_is_found(monkeypatch):
    def all_but_one(self, source, origins, target, places, *_, copy=PageMemory.copy):
        copy(self, source, origins[1:], target, places[1:])

    monkeypatch.setattr(PageMemory, "copy", all_but_one)
    result = run_check("copies", next(copies.checks(Subject(CPU, [TINY], CPU_SIZES))), {})
    assert result.status == "failed" and "pages arrived with other bytes" in result.reason


def test_a_sum_that_lacks_a_rank_is_found(monkeypatch):
    monkeypatch.setattr("splitfire.check.collectives.connect", lambda *_: (Mesh(0, 2), object()))
    monkeypatch.setattr("splitfire.check.collectives.try_links", lambda *_: None)
    with pytest.raises(Exception, match="rank 0 got a wrong result"):
        Collectives(0, "cpu", TINY, None).run("all-reduce")


@pytest.mark.parametrize(("step_bytes", "status"), [(0, "passed"), (1 << 30, "failed")])
def test_a_step_that_takes_more_memory_than_planned_is_found(step_bytes, status):
    subject = subject_with(Kernels(CPU, torch.bfloat16))
    rig = subject.rig
    rig.run_every_kind_of_step = lambda: None
    taken = rig.model.weight_bytes + rig.runner.memory.pages.nbytes
    rig.model.kernels.memory = SimpleNamespace(
        allocated=lambda: taken, take_peak=lambda: taken + step_bytes, free=lambda: rig.free_at_start - taken
    )
    result = results_of(memory.checks(subject))["memory against the plan"]
    assert result.status == status
    assert ("the largest step" in result.reason) == bool(step_bytes)


def test_late_compiles_and_missing_graphs_are_found():
    kernels = Kernels(CPU, torch.bfloat16)
    kernels.warms_up = True
    kernels.graph_sizes = (1, 2)
    subject = subject_with(kernels)
    subject.rig.run_every_kind_of_step = lambda: None
    start, warm, *_ = step.checks(subject)
    done = {start.name: "passed"}
    assert run_check("step", warm, done).status == "passed"
    subject.rig.compiled_late.append("_attend")
    assert "compile: _attend" in run_check("step", warm, done).reason
    subject.rig.runner.graphs[0].drop()
    assert "0 of 3 graphs of the forward pass" in run_check("step", warm, done).reason


def test_the_profiler_names_each_launch():
    launches = defaultdict(list)
    with step.trace_kernels(launches, "CPU"):
        torch.ones(4).neg_().neg_()
    assert len(launches["aten::neg_"]) == 2


@pytest.mark.parametrize("quantization", [Quantization("fp8", (128, 128)), Quantization("int4", (1, 32))])
def test_random_quantized_weights_give_sensible_logits(quantization):
    config = replace(narrowed(SMALL_MOE), quantization=quantization, num_local_experts=8, vocab_size=300)
    rig = Rig.full_size(Kernels(CPU, torch.bfloat16), config)
    (event,) = rig.run(rig.requests(1, 5, 1, logprobs=1))[0].events
    assert -math.log(300) + 1 < event.logprobs[0].top[0][1] < -1  # neither flat nor certain


def test_a_model_that_is_cut_down_keeps_its_kinds_of_layers():
    def cut(values, count=2):
        return with_layers(model_config(values, Path("config.json")), count)

    assert (cut(V4_FLASH).compress_ratios, cut(V4_FLASH).num_hash_layers) == ((128, 4), 1)
    assert cut(GLM_5_2).indexer_types == ("full", "shared")
    assert cut(kimi_k3.published_config(kimi_k3.FULL_SIZE)).layer_types == ("linear_attention", "full_attention")
    assert cut(GLM_FLASH, 1).layer_types == ("full_attention",)  # a model needs one such layer for its pages


def test_layers_with_and_without_rope_are_checked_under_different_names():
    with_rope = RopeSpec(32, 8, 128)
    assert describe_spec(with_rope) != describe_spec(
        dataclasses.replace(with_rope, nope_scaling=NopeScaling(0.1, 8192))
    )


def test_a_gpu_is_checked_at_real_widths_and_floors_count_the_least_work():
    kernels = GpuShapes(torch.device("meta"), torch.bfloat16)
    subject = Subject(kernels.device, [LLAMA_8B, SMALL_MOE], GPU_SIZES)
    subject.new_kernels = lambda: kernels
    specs = model_specs(subject)
    attention = AttentionSpec(32, 8, 128)
    head = MatmulSpec("dense", 128256, 4096)
    assert attention in specs and head in specs
    assert len({(spec.operation, describe_spec(spec)) for spec in specs}) == len(specs)
    workloads = attention_workloads(GPU_SIZES, 64)
    assert least_work(attention, workloads["1 row at 131072"], kernels) == (2**29 + 2**14, 2**31)
    assert least_work(attention, workloads["a prompt of 4096"], kernels)[1] == 2 * 4096 * 4097 * 32 * 128
    apart, shared = (least_work(attention, workloads[f"64 rows {how} 1024"], kernels) for how in ("at", "sharing"))
    assert apart[0] - shared[0] == 63 * 1024 * 4096
    assert least_work(head, Workload(((0, 1),)), kernels) == (2 * (128256 * 4097 + 4096), 2 * 128256 * 4096)


@pytest.fixture
def fussy_kernels(monkeypatch):
    """Triton's kernels, on which tiles of 7 stages do not compile and those of 6 give wrong results."""
    kernels = make_kernels("triton", TRITON_HALF)
    from splitfire.kernels.gpu import attention

    def launch(spec, work, shared, shared_rows, q, *others, launch=attention._launch):
        if work.cut.tile.stages == 7:
            raise RuntimeError("out of shared memory")
        launch(spec, work, shared, shared_rows, -q if work.cut.tile.stages == 6 else q, *others)

    monkeypatch.setattr(attention, "_launch", launch)
    monkeypatch.setattr(verify, "_ATTENTION_WORKLOADS", (FEW_KEYS,))
    return kernels


def decode_tile(**settings):
    defaults = default_tiles(SPEC, TRITON_HALF)
    return replace(defaults, decode=replace(defaults.decode, **settings))


def test_the_tuner_keeps_the_fastest_tile_that_is_right(fussy_kernels):
    def seconds(work):
        work()
        return {7: 1, 6: 2, 2: 3, 1: 4, 5: 5}[fussy_kernels.card.tiles(SPEC, TRITON_HALF).decode.stages]

    def variants(tile):
        return [replace(tile, stages=stages) for stages in (1, 7, 2, 6)]

    findings = Findings()
    tuner = Tuner(fussy_kernels, SPEC, seconds, math.inf)
    tuner.tune("decode", [FEW_KEYS], [variants], findings)
    assert tuner.best == decode_tile(stages=2)
    assert (findings.rows[0]["tried"], findings.rows[0]["rejected"]) == (4, 2)
    late = Tuner(fussy_kernels, SPEC, lambda work, calls=count(1): 1 / next(calls), time.monotonic())  # noqa: B008
    late.tune("decode", [FEW_KEYS], [variants], findings)
    assert late.best == decode_tile()


@pytest.mark.parametrize(("stages", "kept"), [(2, True), (6, False), (7, False)])
def test_tuned_tiles_that_fail_at_start_up_give_way_to_the_defaults(fussy_kernels, caplog, stages, kept):
    fussy_kernels.use_tuned({tuning_key(SPEC, TRITON_HALF): decode_tile(stages=stages)})
    assert verify.choose_backends(fussy_kernels, [SPEC])["attention"] != "torch"
    assert fussy_kernels.card.tiles(SPEC, TRITON_HALF) == (decode_tile(stages=stages) if kept else decode_tile())
    assert ("tuned tiles" in caplog.text) != kept


def test_a_failed_compile_does_not_stop_later_ones(fussy_kernels):
    from triton.runtime._async_compile import active_mode

    with fussy_kernels.compiling():
        active_mode.get().submit("key", lambda: 1 / 0, print)
    assert active_mode.get() is None


def test_tiles_are_kept_for_each_card_release_and_shape(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    other = AttentionSpec(4, 1, 16)
    tuned.save_tiles("NVIDIA H100", "3.6.0", SPEC, torch.bfloat16, decode_tile(waves=1))
    path = tuned.save_tiles("NVIDIA H100", "3.6.0", other, torch.bfloat16, decode_tile(waves=2))
    assert tuned.load_tiles("NVIDIA H100", "3.6.0") == {
        tuning_key(SPEC, torch.bfloat16): decode_tile(waves=1),
        tuning_key(other, torch.bfloat16): decode_tile(waves=2),
    }
    assert tuned.load_tiles("NVIDIA H200", "3.6.0") == tuned.load_tiles("NVIDIA H100", "3.7.0") == {}
    assert list(path.parent.iterdir()) == [path] and not caplog.records

    good = path.read_text()
    for text, cause in [
        (good[:-9], "truncated"),
        ('{"format": 2, "attention": []}', "it has format 2"),
        (good.replace('"rows": 16', '"rows": 24'), "power of two"),
        (good.replace('"group": 4', '"group": 32'), "holds a group"),
    ]:
        path.write_text(text)
        caplog.clear()
        assert tuned.load_tiles("NVIDIA H100", "3.6.0") == {}
        assert len(caplog.records) == 1 and cause in caplog.text
