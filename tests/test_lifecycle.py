"""Clients that leave, workers that freeze or die, and servers that are told to stop."""

import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checkpoints import write_checkpoint
from support.servers import is_running, serve, wait_for

ENDLESS = {"prompt": [5, 6], "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Its context is long enough that a request runs for as long as a test needs."""
    return write_checkpoint(tmp_path_factory.mktemp("roomy"), dtype=torch.bfloat16, max_position_embeddings=65536)


@pytest.fixture(scope="module")
def server(roomy):
    with serve(roomy, "--kv-memory", "16MiB", key="secret") as server:
        yield server
        assert "Traceback" not in server.log


def send(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", int(server.port), timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {server.key}"})
    return connection


def aborts(server):
    lines = [line for line in server.call("/metrics")[1].splitlines() if 'total{finished_reason="abort"' in line]
    return sum(float(line.split()[-1]) for line in lines)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    before = aborts(server), server.worker()["prefilled_tokens"]
    decoding = send(server, ENDLESS | {"stream": stream, "n": 2})
    wait_for(lambda: server.worker()["running"] == 2)
    prefilling = send(server, ENDLESS | {"stream": stream, "prompt": [7] * 60_000, "cache_salt": str(stream)})
    wait_for(lambda: server.worker()["running"] == 3)
    queued = send(server, ENDLESS | {"stream": stream, "prompt": [8] * 60_000})
    wait_for(lambda: server.worker()["waiting"] == 1)
    for connection in (queued, prefilling, decoding):
        connection.close()
    server.wait_until_idle()
    assert aborts(server) - before[0] == 4
    assert server.worker()["prefilled_tokens"] - before[1] < 61_000


def test_a_stop_string_frees_pages_too(server):
    assert server.call("/v1/completions", ENDLESS | {"stop": "e"})[1]["choices"][0]["finish_reason"] == "stop"
    server.wait_until_idle()


def test_a_full_queue_gets_429(server):
    crowd = [send(server, ENDLESS | {"prompt": [[5]] * 8, "n": 128}) for _ in range(4)]
    wait_for(lambda: sum(map(server.worker().get, ("running", "waiting"))) == 4096)
    response = send(server, ENDLESS).getresponse()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    for connection in crowd:
        connection.close()
    server.wait_until_idle()


def test_preempted_requests_resume_without_loss(tiny):
    bodies = [{"prompt": [n] * 30, "max_tokens": 200, "seed": n, "n": 2, "ignore_eos": True} for n in range(5, 9)]
    with serve(tiny, "--kv-memory", "256KiB", "--dtype", "float32") as server, ThreadPoolExecutor(4) as pool:

        def choices(body):
            return server.call("/v1/completions", body)[1]["choices"]

        alone = list(map(choices, bodies))
        assert list(pool.map(choices, bodies)) == alone
        preemptions = next(line for line in server.call("/metrics")[1].splitlines() if "preemptions_total{" in line)
        assert float(preemptions.split()[-1]) > 0


def test_health_fails_while_the_worker_is_frozen(server):
    pid = server.worker()["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: server.call("/health")[0] == 503)
        assert server.call("/v1/completions", {"prompt": "x"})[0] == 503
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_for(lambda: server.call("/health")[0] == 200)
    assert server.call("/v1/completions", {"prompt": "x"})[0] == 200


@pytest.mark.parametrize("ending", ["worker killed", "terminated"])
def test_open_requests_are_told_when_the_server_ends(roomy, ending):
    with serve(roomy) as server:
        pid, stream, whole = server.worker()["pid"], send(server, ENDLESS | {"stream": True}), send(server, ENDLESS)
        wait_for(lambda: server.worker()["running"] == 2)
        os.kill(*(pid, signal.SIGKILL) if ending == "worker killed" else (server.process.pid, signal.SIGTERM))
        *_, error, done = filter(None, stream.getresponse().read().decode().splitlines())
        assert json.loads(error[6:])["error"]["type"] == "server_error" and done == "data: [DONE]"
        assert whole.getresponse().status == 503
        assert server.process.wait(60) == (ending == "worker killed")
        assert not is_running(pid) and "Traceback" not in server.log
        assert ("error: the worker was ended by SIGKILL" in server.log) == (ending == "worker killed")


def test_the_worker_does_not_outlive_a_killed_gateway(tiny):
    with serve(tiny) as server:
        pid = server.worker()["pid"]
        assert is_running(pid)
        server.process.kill()
        wait_for(lambda: not is_running(pid))
