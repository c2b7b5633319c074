"""Real workers hand over and take over the requests of a sparse and of a compressed model."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from splitfire.protocol.request import Request, Sampling

from support.deepseek_v4 import write_deepseek_v4
from support.deepseek_v41 import write_v41
from support.engines import make_engine, make_kernels, run
from support.fleets import Joined, prompt_of
from support.large import write_deepseek_with_mtp
from support.servers import serve, wait_for

ANSWER_TOKENS = 300
MODELS = {
    "glm-5.2": lambda folder: write_deepseek_with_mtp(folder, "glm-5.2-fp8", like_layer=2)[0],
    "deepseek-v4": lambda folder: write_deepseek_v4(folder, mtp=True)[0],
    "deepseek-v4.1": lambda folder: write_v41(folder) and folder,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_an_answer_goes_on_unchanged_when_its_worker_is_killed(tmp_path, name):
    folder = MODELS[name](tmp_path)
    prompt = prompt_of(110)
    engine = make_engine(folder, make_kernels("torch", torch.float64))
    expected = run(engine, [Request("a", prompt, ANSWER_TOKENS, Sampling(7, presence_penalty=0.5))])["a"].tokens
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(serve(folder, "--secret", "s", verb="gateway"))
        flags = "--secret", "s", "--dtype", "float64", "--step-tokens", 48
        workers = [
            stack.enter_context(Joined(folder, f"127.0.0.1:{gateway.port}", "--role", role, *flags))
            for role in ("prefill", "decode", "decode")
        ]
        for worker in workers:
            worker.wait_until_healthy(gateway)
        tokens = []
        answer = stack.enter_context(ThreadPoolExecutor(1)).submit(gateway.stream, prompt, ANSWER_TOKENS, tokens)
        wait_for(lambda: len(tokens) > 20)
        (victim,) = (one for one in workers[1:] if one.status(gateway)["running"])
        assert victim.status(gateway)["received_pages"]
        victim.process.kill()
        assert answer.result(120) == expected
        assert gateway.metric('cause="failover"') == 1
