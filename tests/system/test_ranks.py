"""Servers whose workers have several ranks: real processes that die, a real model, and a real Ray cluster."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest import mock

import pytest
import torch

from splitfire.parallel.cluster import RayLauncher
from splitfire.protocol.request import Request, Sampling
from splitfire.text.model import TextModel

from support.checkpoints import TOOL_MODEL, download
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.hosts import run_isolated
from support.ranks import LAYOUTS, own_rank_group
from support.servers import ENV, SPLITFIRE, is_running, serve, wait_for

EXACT = "--dtype", "float64", "--device", "cpu", "--context", "4096"

# Each process of a server runs this first. The call is longer than a gateway or a leader waits for a heartbeat.
HOLD_THE_GIL = """
import ctypes, os, pathlib, threading, time

def hold_when_asked(request=pathlib.Path(__file__).with_name(f"hold-{os.getpid()}")):
    while not request.exists():
        time.sleep(0.05)
    ctypes.PyDLL(None).sleep(7)
    request.unlink()

threading.Thread(target=hold_when_asked, daemon=True).start()
"""


def children(pid, command="."):
    return list(map(int, subprocess.run(["pgrep", "-P", str(pid), "-f", command], capture_output=True).stdout.split()))


def wait_until_gone(pids, seconds=10):
    wait_for(lambda: not any(map(is_running, pids)), seconds)


def outlast_a_held_gil(server, pool, folder, expected):
    """The leader of the worker that has a request holds its GIL, and so does a rank of the other worker."""
    tokens = []
    answer = pool.submit(server.stream, prompt_of(300), 150, tokens)
    wait_for(lambda: len(tokens) > 5)
    prefiller, decoder = sorted(server.workers(), key=lambda one: one["role"] == "decode")
    requests = [folder / f"hold-{pid}" for pid in (decoder["pid"], prefiller["rank_pids"][1])]
    for request in requests:
        request.touch()
    while any(request.exists() for request in requests):
        assert all(one["healthy"] for one in server.workers()), server.log
        time.sleep(0.1)
    assert answer.result() == expected(prompt_of(300), 150)
    assert server.metric('cause="failover"') == 0 and "Restarting" not in server.log


def test_a_dead_or_frozen_rank_ends_its_worker_and_a_busy_one_does_not(roomy, expected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_THE_GIL)
    env = ENV | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ENV['PYTHONPATH']}"}
    flags = "--prefill", "1", "--decode", "1", "--pp", "2"
    with serve(roomy, *EXACT, *flags, env=env) as server, ThreadPoolExecutor() as pool:
        assert "with --pp 2" in server.log and server.worker()["layout"] == {"tp": 1, "pp": 2, "ep": 1, "dp": 1}
        assert server.stream(prompt_of(300), 10) == expected(prompt_of(300), 10)
        assert server.total("received_pages", "decode") == 10
        outlast_a_held_gil(server, pool, tmp_path, expected)
        for number, cause in (
            (signal.SIGKILL, "rank 1 was ended by SIGKILL"),
            (signal.SIGSTOP, "rank 1 has not answered"),
        ):
            tokens = []
            answer = pool.submit(server.stream, prompt_of(300), 150, tokens)
            wait_for(lambda tokens=tokens: len(tokens) > 5)
            worker = next(one for one in server.workers() if one["running"])
            os.kill(worker["rank_pids"][1], number)
            wait_until_gone(worker["rank_pids"])
            assert answer.result() == expected(prompt_of(300), 150) and cause in server.log
            wait_for(lambda: sum(one["healthy"] for one in server.workers()) == 2)
        server.wait_until_idle()
        pids = [pid for one in server.workers() for pid in one["rank_pids"]]
        assert len(set(pids)) == 4 and "Traceback" not in server.log
    wait_until_gone(pids)  # the server was killed outright


def test_a_rank_that_dies_while_starting_ends_the_server_with_the_cause(tiny):
    command = [*SPLITFIRE, "serve", str(tiny), "--port", "0", "--device", "cpu", "--tp", "2"]
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE, text=True) as process:
        (leader,) = wait_for(lambda: children(process.pid))
        os.kill(wait_for(lambda: children(leader, r"\.rank"))[0], signal.SIGKILL)
        assert process.communicate(timeout=30)[1].startswith("error: rank 1 was ended by SIGKILL")
    assert process.returncode == 1


def test_granite_gives_the_same_text_under_each_layout(exhaustive):
    """Each layout loads 2.7 GB, so by default only the one with expert parallelism and lossless weights runs."""
    text = TextModel(download(TOOL_MODEL))
    questions = ["The capital of France is", "def fibonacci(n):", "Three facts about the Moon:\n1."]
    requests = [
        Request(one, text.tokenizer.encode(one, add_bos=True), 12, Sampling(temperature=0)) for one in questions
    ]

    def answers(layout, weights="dense"):
        with own_rank_group(layout.ranks if layout else 1) as rank_group:
            return generate(layout, weights=weights, rank_group=rank_group)

    def generate(layout, **options):
        kernels = make_kernels("native", torch.bfloat16)
        engine = make_engine(text.folder, kernels, layout=layout, vocab_size=text.vocab_size, **options)
        sizes[layout] = sum(rank.weights for rank in engine.loaded)
        return [b"".join(map(text.tokenizer.piece, answer.tokens)) for answer in run(engine, requests).values()]

    sizes = {}
    alone = answers(None)
    assert b"Paris" in alone[0]
    for name in LAYOUTS if exhaustive else ["ep2"]:
        assert answers(LAYOUTS[name], "lossless" if name == "ep2" else "dense") == alone, name
    assert sizes[LAYOUTS["ep2"]] <= 0.77 * sizes[None]
    assert not exhaustive or sizes[LAYOUTS["tp2"]] < 1.001 * sizes[None]


def test_two_ray_nodes_serve_one_model(roomy, expected, tmp_path):
    pytest.importorskip("ray")
    report = run_isolated("support.ray_cluster", roomy, tmp_path, *EXACT)
    assert f"tokens: {expected(prompt_of(100), 40)}" in report


def test_a_ray_node_that_runs_out_of_memory_is_named_as_the_cause():
    exceptions = pytest.importorskip("ray.exceptions")
    cause = "1 worker(s) were killed due to the node running low on memory."
    ray = mock.MagicMock(exceptions=exceptions)
    ray.get.side_effect = exceptions.OutOfMemoryError(f"{cause}\nRefer to the documentation.")
    endings = SimpleQueue()
    RayLauncher(ray, [mock.Mock()], [None]).launch([], endings.put)
    assert endings.get(timeout=60) == f"a Ray node is out of memory: {cause}"
