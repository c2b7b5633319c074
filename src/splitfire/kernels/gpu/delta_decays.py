"""Computes the delta rule's decays, and applies them within a chunk. The kernel of `delta_chunks.py` calls these."""

import triton
import triton.language as tl

from splitfire.kernels.gpu.delta_work import load_rows, store_rows, token_rows
from splitfire.kernels.reference.delta import STRONGEST_DECAY

_STRONGEST_DECAY = tl.constexpr(STRONGEST_DECAY)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round most of a small term away, so that takes the start of the logarithm's series.
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def decays_of(biased_steps: tl.tensor, log_decays: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    speed = tl.exp(tl.load(log_decays + tl.program_id(0)))
    return BOUND * tl.sigmoid(speed * biased_steps) if BOUND < 0 else -speed * _softplus(biased_steps)


@triton.jit
def channel_decays(
    view: tl.tuple,
    weights: tl.tuple,
    tokens: tl.tensor,
    real: tl.tensor,
    KEY: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BOUND: tl.constexpr,
) -> tl.tensor:
    """Return [tokens, KEY_WIDTH], with zeros for the tokens that are not real."""
    head = tl.program_id(0)
    steps = load_rows(token_rows(view, tokens, head), real, KEY, KEY_WIDTH).to(tl.float32)
    biases = load_rows(weights[2] + head * KEY + tl.zeros_like(tokens), real, KEY, KEY_WIDTH)
    decays = tl.maximum(decays_of(steps + biases, weights[1], BOUND), _STRONGEST_DECAY)
    return tl.where(real[:, None], decays, 0.0)


@triton.jit
def head_products(
    q: tl.tensor, k: tl.tensor, totals: tl.tensor, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply each token's key and its query by what is left of every key up to its own."""
    rows = tl.arange(0, q.shape[0])
    between = tl.exp(tl.where(rows[:, None] >= rows[None, :], totals[:, None] - totals[None, :], -float("inf")))
    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between
    return overlaps, tl.dot(q, tl.trans(k), input_precision=PRECISION) * between


@triton.jit
def channel_products(
    own: tl.tensor,  # the addresses of the tokens' queries, which their keys follow
    sums: tl.tensor,  # the address of the first token's running sums of decays
    count: tl.tensor,
    KEY: tl.constexpr,
    PART: tl.constexpr,  # the channels that are taken at a time, so that they fit in the registers; it divides KEY
    PART_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return what `head_products` does, with a decay for each channel, but leave out each token's product with itself.

    A matmul needs the decay between two tokens as a factor for each of them. Neither factor exceeds 1 if both are taken
    from a token between the two. Each round does that for the pairs on opposite sides of the middle of a block, and the
    next round's blocks are twice as long. So no decay can overflow, however strong it is.
    """
    PARTS: tl.constexpr = KEY // PART
    rows = tl.arange(0, own.shape[0])
    real = rows < count
    stride = tl.num_programs(0) * KEY
    apart = tl.where(rows[:, None] > rows[None, :], rows[:, None] ^ rows[None, :], 0)
    scores = tl.zeros(apart.shape, tl.float32)
    overlaps = tl.zeros(apart.shape, tl.float32)
    rounds = tl.sum(((1 << tl.arange(0, 8)) < count).to(tl.int32), 0)
    for done in tl.range(rounds * PARTS, num_stages=1, disable_licm=True):
        size = 1 << done // PARTS
        channel = done % PARTS * PART
        middles = tl.minimum((rows & -2 * size) + size, count - 1)
        totals = load_rows(sums + rows * stride + channel, real, PART, PART_WIDTH)
        factors = tl.exp(-tl.abs(totals - load_rows(sums + middles * stride + channel, real, PART, PART_WIDTH)))
        q = (load_rows(own + channel, real, PART, PART_WIDTH) * factors).to(own.dtype.element_ty)
        k = (load_rows(own + KEY + channel, real, PART, PART_WIDTH) * factors).to(own.dtype.element_ty)
        across = (apart >= size) & (apart < 2 * size)
        overlaps = tl.where(across, tl.dot(k, tl.trans(k), overlaps, input_precision=PRECISION), overlaps)
        scores = tl.where(across, tl.dot(q, tl.trans(k), scores, input_precision=PRECISION), scores)
    return overlaps, scores


@triton.jit
def fade_in_place(
    own: tl.tensor,  # these are as for `channel_products`
    sums: tl.tensor,
    count: tl.tensor,
    ending_keys: tl.tensor,  # the rows for what is left of each key at the chunk's end
    KEY: tl.constexpr,
    PART: tl.constexpr,
    PART_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Multiply each query and key by the chunk's decay so far. Return their products with each other before that."""
    rows = tl.arange(0, own.shape[0])
    real = rows < count
    stride = tl.num_programs(0) * KEY
    own_scores = tl.zeros(rows.shape, tl.float32)
    for part in tl.range(KEY // PART, num_stages=1, disable_licm=True):
        channel = part * PART
        q = load_rows(own + channel, real, PART, PART_WIDTH).to(tl.float32)
        k = load_rows(own + KEY + channel, real, PART, PART_WIDTH).to(tl.float32)
        totals = load_rows(sums + rows * stride + channel, real, PART, PART_WIDTH)
        last = load_rows(sums + (count - 1 + tl.zeros_like(rows)) * stride + channel, real, PART, PART_WIDTH)
        own_scores += tl.sum(q * k, 1)
        store_rows(ending_keys + channel, k * tl.exp(last - totals), real, PART)
        tl.debug_barrier()  # every thread has read these channels before any overwrites them
        faded = tl.exp(totals)
        store_rows(own + channel, q * faded, real, PART)
        store_rows(own + KEY + channel, k * faded, real, PART)
    return own_scores
