"""Real Mooncake under real workers. The first test runs all those marked `mooncake`, in a network namespace."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from splitfire.checkpoint.identity import fingerprint
from splitfire.kv.remote.mooncake import _Segment
from splitfire.protocol.messages import Identity
from splitfire.protocol.request import Request, Sampling, Sources

from support.engines import make_engine, make_kernels, run, take_turn
from support.fleets import Joined, prompt_of
from support.hosts import run_isolated
from support.mooncake import Master
from support.peers import evict_all, on_network
from support.servers import ROOT, serve, wait_for

EXACT = "--dtype", "float64", "--device", "cpu", "--context", "4096"
# The files and folders that have tests marked `mooncake`.
FILES = "system/test_mooncake.py", "kv", "binding", "engine/test_parallel.py"


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: all(") T " in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")))


@pytest.mark.timeout(2500)
def test_all_that_needs_mooncake(exhaustive):
    loading = subprocess.run([sys.executable, "-c", "import mooncake.store"], capture_output=True, text=True)
    if loading.returncode and not os.environ.get("CI"):
        pytest.skip(f"needs Mooncake and Debian's libibverbs1: {loading.stderr.splitlines()[-1]}")
    options = ["--exhaustive"] if exhaustive else []
    arguments = "-q", "--durations", "12", "-m", "mooncake", *options, *FILES
    report = run_isolated("pytest", *arguments, timeout_s=2400 if exhaustive else 500)
    print(report)
    assert int(re.search(r"(\d+) passed", report)[1]) > 50


def test_every_file_with_mooncake_tests_is_listed():
    tests = ROOT / "tests"
    marked = [path for path in tests.rglob("test_*.py") if "mark.mooncake" in path.read_text()]
    assert all(any(path.is_relative_to(tests / name) for name in FILES) for path in marked)


@pytest.mark.mooncake
def test_a_store_is_shared_by_servers_and_its_death_fails_no_request(roomy, expected, tmp_path):
    master = Master("--enable_offload=true", segment_bytes=0)
    flags = *EXACT, "--mooncake-store", master.name, "--mooncake-memory", "64MiB"
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        more = ("--mooncake-ssd", str(tmp_path)), ("--prefill", "1", "--decode", "1", "--transport", "mooncake")
        first, second = pool.map(lambda own: stack.enter_context(serve(roomy, *flags, *own)), more)
        history = prompt_of(1000) + first.stream(prompt_of(1000), 40, cache_salt="")
        first.wait_until_idle()
        turn = history + prompt_of(300)
        assert second.stream(turn, 10, cache_salt="") == expected(turn, 10)
        assert second.metric("tier_hits", '"store"') == 1024 > 0.95 * len(history)
        assert second.total("prefilled_tokens", "decode") == 1 and "failed" not in second.log

        prompts = [prompt_of(300 + n % 5) for n in range(24)]
        answers = pool.map(lambda n: (first, second)[n % 2].stream(prompts[n], 30, cache_salt=str(n % 3)), range(24))
        early = [next(answers) for _ in range(6)]
        master.kill()
        assert [*early, *answers] == [expected(prompt, 30) for prompt in prompts]
        for server in (first, second):
            server.wait_until_idle()
            assert "Going on without the store" in server.log and "Restarting" not in server.log
    master.start()  # Freeing a client whose master is dead holds the GIL for 25 s, whenever the collector does that.


@pytest.mark.mooncake
def test_pages_come_back_from_the_stores_ssd(roomy, expected, tmp_path):
    """The one worker's 16 MiB hold 500 pages, and it computes 750."""
    master = Master("--enable_offload=true", "--default_kv_lease_ttl=100", segment_bytes=0)
    flags = "--mooncake-store", master.name, "--mooncake-memory", "16MiB", "--mooncake-ssd", str(tmp_path)
    with serve(roomy, *EXACT, *flags, "--kv-memory", "4MiB") as server:
        server.stream(prompt_of(500), 1, cache_salt="")
        wait_for(lambda: sum(path.is_file() for path in tmp_path.rglob("*")) >= 15)
        for _ in range(48):
            server.stream(prompt_of(500), 1)
            time.sleep(0.03)
        server.wait_until_idle()
        assert server.stream(prompt_of(500), 5, cache_salt="") == expected(prompt_of(500), 5)
        assert server.metric("tier_hits", '"store"') == 480
        key = next(
            "splitfire" + path.name.split("splitfire")[1]
            for path in sorted(tmp_path.rglob("*splitfire*"), key=os.path.getmtime)
        )
        assert not any(one.is_memory_replica() for one in master.client.get_replica_desc(key))


@pytest.mark.mooncake
def test_pages_that_a_frozen_peer_may_still_write_are_not_used_until_it_has(roomy, expected, monkeypatch):
    """The peer freezes after it offers its pages and before they are read. It wakes once the request is answered."""
    monkeypatch.setattr("splitfire.kv.remote.mooncake.PATIENCE_S", 0.5)
    read, prompt = _Segment._read, prompt_of(200)
    flags = *EXACT, "--transport", "mooncake", "--secret", "secret"
    with serve(roomy, *flags[-2:], verb="gateway") as gateway, Joined(roomy, gateway.url, *flags) as worker:
        worker.wait_until_healthy(gateway)
        gateway.stream(prompt, 1, cache_salt="")
        holder, engine = gateway.worker(), make_engine(roomy, make_kernels("torch", torch.float64))
        engine.scheduler.namespace = Identity(
            fingerprint(roomy), "", "", "float64", "gqa:2x2x16 32 torch.float64"
        ).namespace
        with on_network(engine, "mooncake"):
            peer = replace(engine.peer, instance="holder", port=int(holder["address"].split(":")[1]))
            request = Request("a", prompt, 8, Sampling(7, presence_penalty=0.5), sources=Sources(peer, 6))
            assert run(engine, [request])["a"].hits == {"peer": 192}
            evict_all(engine)

            monkeypatch.setattr(_Segment, "_read", lambda *given: (freeze(holder["pid"]), read(*given)))
            engine.add(request)
            tokens = []
            wait_for(
                lambda: tokens.extend(one for event in take_turn(engine) for one in event.tokens) or len(tokens) == 8
            )
            assert tokens == expected(prompt, 8) and engine.scheduler.pool.leased == 6
            os.kill(holder["pid"], signal.SIGCONT)
            run(engine, [])  # until no page is leased
            assert run(engine, [replace(request, sources=Sources())])["a"].tokens == tokens
