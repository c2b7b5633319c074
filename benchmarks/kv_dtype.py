"""Measures how far FP8 KV moves a model's predictions from those with 16-bit KV, by position in a long prompt.

Usage: python benchmarks/kv_dtype.py [MODEL] [--tokens N] [--facts N]
The prompt is Python's own reference manual, with made-up codes scattered through it. Its end asks for each code again.
"""

import argparse
import random
from collections.abc import Iterator
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from traffic import MODEL

from splitfire.checkpoint.hub import locate
from splitfire.engine.build import build_engine
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.machine import init_device
from splitfire.gateway.service import start_message
from splitfire.protocol.messages import WorkerOptions
from splitfire.protocol.ranks import RankPlacement
from splitfire.protocol.request import Request
from splitfire.text.model import TextModel

STEP_TOKENS = 256
FIRST_BUCKET = 512  # each later bucket of positions ends twice as far on
COLOURS = ("red", "green", "blue", "yellow", "black", "white", "purple", "orange")
THINGS = ("door", "boat", "piano", "garden", "bridge", "lamp", "tower", "wagon")


class Prompt(NamedTuple):
    tokens: list[int]
    text_end: int  # where the questions start
    answers: list[slice]  # the tokens of each code that is asked for


class Scores(NamedTuple):
    """Each tensor has an entry for every position but the last. The pairs are for 16-bit KV and then for FP8."""

    divergence: Tensor
    best: Tensor  # [2, positions]: the likeliest next token
    logprob: Tensor  # [2, positions]: of the token that does come next


def make_prompt(text: TextModel, length: int, facts: int) -> Prompt:
    rng = random.Random(0)

    def encode(words: str) -> list[int]:
        return text.tokenizer.encode(words, add_bos=False)

    names = rng.sample([f"{colour} {thing}" for colour in COLOURS for thing in THINGS], facts)
    pairs = [(encode(f"\nThe code of the {name} is"), encode(f" {rng.randrange(10_000, 100_000)}")) for name in names]
    manual = encode(" ".join(" ".join(topics[name] for name in sorted(topics)).split()))
    tokens = text.tokenizer.encode("The Python reference\n", add_bos=True)
    stop = encode(".\n")
    between = (length - len(tokens) - 2 * sum(len(question + code + stop) for question, code in pairs)) // facts
    if not 0 < between * facts <= len(manual):
        raise SystemExit(f"--tokens must leave room for the facts, and the text has only {len(manual):,} tokens")
    for index, (question, code) in enumerate(pairs):
        tokens += question + code + stop + manual[index * between : (index + 1) * between]
    text_end = len(tokens)
    answers = []
    for question, code in rng.sample(pairs, facts):
        tokens += question
        answers.append(slice(len(tokens), len(tokens) + len(code)))
        tokens += code + stop
    return Prompt(tokens, text_end, answers)


@torch.inference_mode()
def logprobs_by_step(text: TextModel, tokens: list[int], *, fp8_kv: bool) -> Iterator[Tensor]:
    """Prefill the tokens on an engine of its own, and yield the logprobs of each step's tokens."""
    options = WorkerOptions(context=len(tokens) + 1, speculate=False, step_tokens=STEP_TOKENS, fp8_kv=fp8_kv)
    start = start_message(text, options)
    kernels, _ = init_device(start, RankPlacement("auto"))
    model = Blueprint.read(start, kernels).whole
    engine = build_engine(model, start)
    engine.scheduler.add(Request("prompt", tokens, max_tokens=1))
    while step := engine.scheduler.plan():
        forward = engine.runner.forward(engine.runner.begin(step, eager=True))
        shape = len(forward.hidden), model.config.vocab_size
        logits = torch.empty(shape, dtype=kernels.exact_dtype, device=kernels.device)
        model.logits(forward.hidden, logits)
        yield logits.log_softmax(dim=1).cpu()
        engine.scheduler.commit(step, engine.runner.sample(forward).outcomes())


def score(text: TextModel, tokens: list[int]) -> Scores:
    runs = [logprobs_by_step(text, tokens[:-1], fp8_kv=fp8_kv) for fp8_kv in (False, True)]
    following = torch.tensor(tokens[1:]).split(STEP_TOKENS)
    steps = []
    for plain, fp8, expected in zip(*runs, following, strict=True):
        both = torch.stack([plain, fp8])
        divergence = (plain.exp() * (plain - fp8)).sum(dim=1)
        steps.append(Scores(divergence, both.argmax(dim=2), both[:, range(len(expected)), expected]))
    return Scores(*(torch.cat(parts, dim=-1) for parts in zip(*steps, strict=True)))


def report(prompt: Prompt, scores: Scores) -> None:
    print("| Positions | Mean KL, nats | 99th percentile | Same top token | Perplexity, 16-bit | Perplexity, FP8 |")
    print("|---|---|---|---|---|---|")
    edges = [0, *(FIRST_BUCKET << n for n in range(20) if FIRST_BUCKET << n < 0.8 * prompt.text_end), prompt.text_end]
    for first, end in [*pairwise(edges), (0, prompt.text_end)]:
        divergence = scores.divergence[first:end]
        same = (scores.best[0, first:end] == scores.best[1, first:end]).float().mean()
        plain, fp8 = scores.logprob[:, first:end].mean(dim=1).neg().exp().tolist()
        cells = f"{divergence.mean():.4f} | {divergence.quantile(0.99):.3f} | {same:.1%} | {plain:.2f} | {fp8:.2f}"
        print(f"| {first:,} to {end:,} | {cells} |")
    is_right = scores.best == torch.tensor(prompt.tokens[1:])
    codes = [slice(answer.start - 1, answer.stop - 1) for answer in prompt.answers]  # the positions that predict each
    recalled = sum(is_right[:, code].all(dim=1).int() for code in codes)
    logprob = sum(scores.logprob[:, code].sum(dim=1) for code in codes) / len(codes)
    print(f"Of {len(codes)} codes, 16-bit KV recalls {recalled[0]} and FP8 KV recalls {recalled[1]}.")
    print(f"A code's mean logprob is {logprob[0]:.2f} with 16-bit KV and {logprob[1]:.2f} with FP8 KV.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--tokens", type=int, default=8192, help="the length of the prompt")
    parser.add_argument("--facts", type=int, default=24, choices=range(1, 65), metavar="1..64", help="codes to recall")
    arguments = parser.parse_args()
    text = TextModel(locate(arguments.model))
    prompt = make_prompt(text, arguments.tokens, arguments.facts)
    report(prompt, score(text, prompt.tokens))


if __name__ == "__main__":
    main()
