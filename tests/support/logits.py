"""Compares an engine's logits with transformers'."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from splitfire.parallel.mesh import Mesh
from splitfire.protocol.request import Request, Sampling

from support.checkpoints import EMBEDDING_ROWS, VOCAB, oracle_logits
from support.engines import make_engine, make_kernels, run

PROMPT = random.Random(0).choices(range(VOCAB), k=90)


def every_logprob(engine, prompt=PROMPT, count=4):
    """The tokens, and [positions, rows] logprobs: over the prompt's chunks, then while decoding."""
    request = Request("a", prompt, count, Sampling(seed=1), logprobs=EMBEDDING_ROWS, score_prompt=True)
    answer = run(engine, [request])["a"]
    rows = [[value for _, value in sorted(entry.top)] for entry in answer.prompt_logprobs + answer.logprobs]
    return prompt + answer.tokens, torch.tensor(rows)


def assert_matches_transformers(folder, tokens, logprobs, tolerance):
    expected = oracle_logits(folder, tokens[:-1]).log_softmax(dim=1)
    assert expected.std() > 1
    torch.testing.assert_close(logprobs, expected[:, :VOCAB], atol=tolerance, rtol=0)


def on_two_ranks(checkpoint):
    barrier, partial_sums = threading.Barrier(2, timeout=60), [None, None]

    def run_rank(rank):
        def all_reduce(tensor):
            partial_sums[rank] = tensor
            barrier.wait()
            total = partial_sums[0] + partial_sums[1]
            barrier.wait()
            return total

        mesh = Mesh(rank, 2, all_reduce)
        return every_logprob(make_engine(checkpoint, make_kernels("torch", torch.float64), mesh=mesh))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, range(2)))
