"""Servers with data-parallel replicas, which are workers of their own to a gateway, and which fail together."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from splitfire.protocol.request import Request, Sampling

from support.checkpoints import write_checkpoint
from support.engines import make_engine, make_kernels, run
from support.fleets import Joined, prompt_of
from support.servers import is_running, serve, wait_for

EXACT = "--dtype", "float64", "--device", "cpu", "--context", "4096"
PROMPTS = [prompt_of(200, first) for first in (5, 6)]
TOKENS = 150


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "max_position_embeddings": 4096}
    return write_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe", torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def expected(moe):
    requests = [Request(str(prompt), prompt, TOKENS, Sampling(7, presence_penalty=0.5)) for prompt in PROMPTS]
    answers = run(make_engine(moe, make_kernels("torch", torch.float64)), requests)
    return [answer.tokens for answer in answers.values()]


def stream_on_both(server, pool):
    """Start two answers, and return them once both replicas are decoding."""
    tokens = [], []
    answers = [pool.submit(server.stream, prompt, TOKENS, own) for prompt, own in zip(PROMPTS, tokens, strict=True)]
    wait_for(lambda: min(map(len, tokens)) > 3)
    return answers


def test_replicas_hold_different_requests_and_restart_together(moe, expected):
    with serve(moe, *EXACT, "--dp", "2", "--kv-memory", "32MiB") as server, ThreadPoolExecutor() as pool:
        assert server.model and "2 workers on cpu with --dp 2" in server.log
        workers = server.workers()
        assert [worker["id"] for worker in workers] == ["worker-0", "worker-0.1"]
        assert [answer.result() for answer in stream_on_both(server, pool)] == expected
        assert [worker["prefilled_tokens"] for worker in server.workers()] == [200, 200]

        # A conversation returns to the replica that holds it.
        body = {"prompt": PROMPTS[0], "max_tokens": 1}
        usages = [server.call("/v1/completions", body)[1]["usage"] for _ in range(2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 192]

        answers = stream_on_both(server, pool)
        os.kill(workers[1]["pid"], signal.SIGKILL)
        assert [answer.result() for answer in answers] == expected
        assert (
            re.search("worker-0.1 has gone|rank 1 was ended by SIGKILL", server.log) and "Traceback" not in server.log
        )
        pids = [worker["pid"] for worker in server.workers() if worker["healthy"]]
        assert len(pids) == 2 and not is_running(workers[0]["pid"])
    wait_for(lambda: not any(map(is_running, pids)), 10)


def test_replicas_join_a_gateway_and_drain_together(moe, expected):
    with (
        serve(moe, verb="gateway") as gateway,
        Joined(moe, f"127.0.0.1:{gateway.port}", *EXACT, "--dp", "2") as worker,
        ThreadPoolExecutor() as pool,
    ):
        wait_for(lambda: sum(replica["healthy"] for replica in gateway.workers()) == 2, 120)
        wait_for(lambda: worker.log.count("Joined") == 2)
        pids = [replica["pid"] for replica in gateway.workers()]
        assert len({replica["address"] for replica in gateway.workers()}) == 2 and gateway.model
        answers = stream_on_both(gateway, pool)
        worker.process.terminate()
        assert [answer.result() for answer in answers] == expected  # they have nowhere else to go
        assert worker.process.wait(30) == 0
        wait_for(lambda: not gateway.workers() and not any(map(is_running, pids)), 10)
        assert gateway.log.count("left: it has drained") == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "cause"), [((), "refused this worker: it has other weights"), (("--port", 65535), "port 65536")]
)
def test_a_worker_ends_with_the_reason_why_a_replica_cannot_join(tiny, moe, flags, cause):
    with (
        serve(moe if flags else tiny, verb="gateway") as gateway,
        Joined(moe, gateway.url, *EXACT, "--dp", "2", *flags) as worker,
    ):
        assert worker.process.wait(120) == 1
        assert re.search(f"error: .*{cause}", worker.log)
