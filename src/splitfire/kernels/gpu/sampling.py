"""Sampling in Triton, one program a row, without sorting. `Kernels.sample` defines the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch, only_compiling


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens: tl.tensor, low_key: tl.tensor, high_key: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) + low_key) ^ high_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # The winners have tiny u, where 1 - u would lose their digits: take -log(1 - u) from its series there.
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
    return -tl.log(tl.where(u < 0.03125, series, -tl.log(1 - u)))


@triton.jit
def _race(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    least_scaled: tl.tensor,
    floor: tl.tensor,
    low_key: tl.tensor,
    high_key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The token with the highest noisy score among those whose logit exceeds `floor`."""
    best, winners = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(row + tokens, tokens < VOCAB, -float("inf"))
        scaled = (logits - top) / temperature
        scores = scaled + _gumbel(tokens, low_key, high_key)
        better = (logits > floor) & (scaled >= least_scaled) & (scores > best)
        best, winners = tl.where(better, scores, best), tl.where(better, tokens, winners)
    return tl.min(tl.where(best == tl.max(best, 0), winners, VOCAB), 0)


@triton.jit
def _mass_above(
    row: tl.tensor, top: tl.tensor, temperature: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(row + tokens, tokens < VOCAB, -float("inf"))
        mass += tl.where(logits > floor, tl.exp((logits - top) / temperature), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _sample(
    all_logits: tl.tensor,
    controls: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    stride: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = all_logits + index.to(tl.int64) * stride
    tops, winners = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(row + tokens, tokens < VOCAB, -float("inf"))
        logits = tl.where(logits == logits, logits, float("inf"))  # so that NaN, too, leaves no finite maximum
        tops, winners = tl.maximum(logits, tops), tl.where(logits > tops, tokens, winners)
    top = tl.max(tops, 0)
    winner = tl.min(tl.where(tops == top, winners, VOCAB), 0)
    temperature, top_p = tl.load(controls + 3 * index), tl.load(controls + 3 * index + 1)
    if tl.abs(top) == float("inf"):
        winner = tl.full([], -1, tl.int32)
    elif temperature > 0:
        position = tl.load(positions + index).to(tl.uint32)
        low_key = _mix(tl.load(seeds + 2 * index).to(tl.uint32) ^ position)
        high_key = _mix(tl.load(seeds + 2 * index + 1).to(tl.uint32) + position)
        least_scaled = tl.log(tl.load(controls + 3 * index + 2))
        floor, nucleus = tl.full([], -float("inf"), tl.float32), tl.full([], 0.0, tl.float32)
        if top_p < 1:
            nucleus = top_p * _mass_above(row, top, temperature, floor, VOCAB, BLOCK)
        # A winner outside the nucleus rules out every token that is no likelier, so race again among the rest.
        racing = temperature > 0
        while racing:
            winner = _race(row, top, temperature, least_scaled, floor, low_key, high_key, VOCAB, BLOCK)
            floor = tl.load(row + winner)
            racing = (top_p < 1) & (floor < top)
            if racing:
                racing = _mass_above(row, top, temperature, floor, VOCAB, BLOCK) >= nucleus
    tl.store(out + index, winner)


def sample(logits: Tensor, controls: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocab = logits.shape
    # Tokens are used as indices, so they have to be valid even if the kernel does not run.
    out = (torch.zeros if only_compiling.get() else torch.empty)(rows, dtype=torch.int32, device=logits.device)
    block = min(8192, triton.next_power_of_2(vocab))
    warps = max(1, block // 256)
    launch(_sample, rows)(logits, controls, seeds, positions, out, logits.stride(0), vocab, block, num_warps=warps)
    return out
