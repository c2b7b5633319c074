"""The part of the gated delta rule that needs no state, for all chunks at once: the convolution and the solve.

With `S` the state before a chunk, and `g` the running sum of the chunk's decays, the chunk has

    updates = solver @ (v - exp(g) * (k @ S))
    outputs = exp(g) * (q @ S) + scores @ updates

This file's kernel leaves `q`, `k`, `v`, `g`, `solver` and `scores` in scratch memory, for that of `delta_scan.py`.

If each channel has its own decay, `exp(g)` cannot be taken out of the products. This kernel then leaves `q * exp(g)`
and `k * exp(g)` in place of `q` and `k`, and also what is left of each key at the chunk's end.
"""

import triton
import triton.language as tl

from splitfire.kernels.gpu.delta_decays import channel_decays, channel_products, decays_of, fade_in_place, head_products
from splitfire.kernels.gpu.delta_work import find_unit, load_fields, load_rows, store_rows, token_rows
from splitfire.kernels.reference.delta import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _find_earlier(
    start: tl.tensor,
    base: tl.tensor,
    source_state: tl.tensor,
    key_head: tl.tensor,
    table: tl.tensor,
    planes: tl.tuple,
    pool: tl.tuple,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Find the inputs before a row's first token, which may lie on both sides of the start of that token's page.

    Return where the page's inputs start, where those before the page end, and whether there are any before it.
    """
    newer = find_unit(planes[1], key_head, tl.load(table + start // PAGE, start % PAGE > 0, -1), pool)
    has_page = start - base >= PAGE
    page = find_unit(planes[1], key_head, tl.load(table + start // PAGE - 1, has_page, -1), pool)
    history = find_unit(planes[0], key_head, source_state, pool)
    older = tl.where(has_page, page + PAGE * CHANNELS, history + (TAPS - 1) * CHANNELS)
    return newer, older, has_page | (source_state >= 0)


@triton.jit
def _convolve(
    view: tl.tuple,
    column: tl.tensor,  # where the wanted channels start in the view
    channel: tl.tensor,  # and where they start among the key head's channels
    run: tl.tuple,
    earlier: tl.tuple,  # from `_find_earlier`
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the results for a run of tokens in float32, and the tokens' own inputs. Both are [tokens, WIDTH]."""
    key_head, positions, real, shift, start, weights = run
    newer, older, has_older = earlier
    edge = start - start % PAGE
    total = tl.zeros([positions.shape[0], WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        seen = positions - (TAPS - 1 - tap)
        stored = tl.where(seen >= edge, newer, older) + (seen - edge) * CHANNELS + channel
        rows = tl.where(seen >= start, token_rows(view, seen + shift, key_head) + column, stored)
        inputs = load_rows(rows, real & ((seen >= edge) | has_older), SIZE, WIDTH)
        # Weights with the shape of the inputs get their layout too. Otherwise each tap would wait for the one before.
        factors = load_rows(weights + tap * CHANNELS + channel + tl.zeros_like(seen), real, SIZE, WIDTH)
        total += inputs.to(tl.float32) * factors
    return total * tl.sigmoid(total), inputs


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)[:, None]


@triton.jit
def _load_of_head(view: tl.tuple, tokens: tl.tensor, real: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Return this value head's number for each token, in float32."""
    head = tl.program_id(0)
    return tl.load(token_rows(view, tokens, head // GROUP) + head % GROUP, real, 0.0).to(tl.float32)


@triton.jit
def _invert(lower: tl.tensor, count: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the inverse of the identity plus a strictly lower triangle, of which only `count` rows are not zero.

    Each round doubles the inverted blocks on the diagonal: the inverse of [[A, 0], [B, C]] has -C' B A' in its corner,
    where A' and C' are the inverses so far. Unlike the powers of a series, these stay small when keys are alike.
    """
    rows = tl.arange(0, lower.shape[0])
    apart = rows[:, None] ^ rows[None, :]  # its highest bit is the size of the corner that an entry is in
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    operand = lower.to(OPERAND)
    size = 2
    while size < count:
        corners = tl.where((apart >= size) & (apart < 2 * size), operand, 0.0).to(OPERAND)
        blocks = inverse.to(OPERAND)
        left = tl.dot(blocks, corners, input_precision=PRECISION)
        inverse = tl.dot((-left).to(OPERAND), blocks, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _solver(
    overlaps: tl.tensor, rates: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    rows = tl.arange(0, rates.shape[0])
    lower = tl.where(rows[:, None] > rows[None, :], overlaps * rates[:, None], 0.0)
    # The inverse's entries are within 1, so float16 can hold them, and it rounds more finely than BF16.
    OPERAND: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    return _invert(lower, count, OPERAND, PRECISION) * rates[None, :]


@triton.jit(do_not_specialize=["directory_stride", "page_bytes", "table_stride"])
def solve_chunks(
    chunks: tl.tensor,
    scratch: tl.tuple,
    inputs: tl.tuple,  # the queries, keys, values, rates and steps, as `token_rows` takes them
    weights: tl.tuple,  # the convolution, the logarithms of the decays, and the steps' biases
    planes: tl.tuple,  # the history, and the recent inputs, keys and decays
    directory: tl.tensor,
    recent_table: tl.tensor,
    directory_stride: int,
    page_bytes: int,
    table_stride: int,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,  # KEY, rounded up to a power of two
    VALUE_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PAGE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,  # whether each of a key's channels has its own decay
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    BOUND: tl.constexpr,  # as `DeltaSpec.decay_bound`
    RUN: tl.constexpr,  # the tokens that are convolved at a time, so that a short chunk costs little
    PART: tl.constexpr,  # the channels whose decays are applied at a time, if that divides KEY
) -> None:
    """Each program has one chunk and one value head. A group's programs all write the same queries and keys."""
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    shift, slot, start, end, base, target, source_state, page = load_fields(chunks, tl.program_id(1))
    if end == 0:
        return
    head = tl.program_id(0)
    key_head = head // GROUP
    column = head % GROUP * VALUE
    channel = 2 * KEY + column
    first = tl.maximum(start, page * PAGE)
    count = tl.minimum(end, (page + 1) * PAGE) - first
    rows = tl.arange(0, CHUNK)
    tokens = first + shift + rows
    rates = tl.sigmoid(_load_of_head(inputs[3], tokens, rows < count, GROUP))
    if BY_CHANNEL:
        total = tl.zeros([KEY_WIDTH], tl.float32)
    else:
        steps = _load_of_head(inputs[4], tokens, rows < count, GROUP) + tl.load(weights[2] + head)
        decays = tl.where(rows < count, decays_of(steps, weights[1], BOUND), 0.0)

    pool = (directory, directory_stride, page_bytes)
    table = recent_table + slot * table_stride
    earlier = _find_earlier(start, base, source_state, key_head, table, planes, pool, CHANNELS, TAPS, PAGE)
    keeps = first >= target
    block = tl.load(table + page, keeps, -1)
    kept_inputs = find_unit(planes[1], key_head, block, pool)
    kept_keys = find_unit(planes[2], key_head, block, pool)
    kept_decays = find_unit(planes[3], head, block, pool)
    convolved, mixers, all_totals = scratch
    convolved += key_head * CHANNELS
    token_stride = tl.num_programs(0) // GROUP * CHANNELS
    for done in tl.range(0, count, RUN, num_stages=1, disable_licm=True):
        positions = first + done + tl.arange(0, RUN)
        real = positions < first + count
        run = (key_head, positions, real, shift, start, weights[0] + key_head * TAPS * CHANNELS)
        q, q_inputs = _convolve(inputs[0], 0, 0, run, earlier, KEY, KEY_WIDTH, CHANNELS, TAPS, PAGE)
        k, k_inputs = _convolve(inputs[1], 0, KEY, run, earlier, KEY, KEY_WIDTH, CHANNELS, TAPS, PAGE)
        v, v_inputs = _convolve(inputs[2], column, channel, run, earlier, VALUE, VALUE_WIDTH, CHANNELS, TAPS, PAGE)
        k = _unit_length(k)
        results = convolved + (positions + shift) * token_stride
        store_rows(results, _unit_length(q) * KEY**-0.5, real, KEY)
        store_rows(results + KEY, k, real, KEY)
        store_rows(results + channel, v, real, VALUE)
        copies = kept_inputs + positions % PAGE * CHANNELS
        store_rows(copies, q_inputs, real & keeps, KEY)
        store_rows(copies + KEY, k_inputs, real & keeps, KEY)
        store_rows(copies + channel, v_inputs, real & keeps, VALUE)
        store_rows(kept_keys + positions % PAGE * KEY, k, real & keeps, KEY)
        if BY_CHANNEL:
            run_decays = channel_decays(inputs[4], weights, positions + shift, real, KEY, KEY_WIDTH, BOUND)
            store_rows(kept_decays + positions % PAGE * KEY, run_decays, real & keeps, KEY)
            run_sums = all_totals + ((positions + shift) * tl.num_programs(0) + head) * KEY
            store_rows(run_sums, total[None, :] + tl.cumsum(run_decays, 0), real, KEY)
            total += tl.sum(run_decays, 0)
    tl.debug_barrier()  # each thread now reads what others wrote

    real = rows < count
    own = convolved + tokens * token_stride
    places = tokens * tl.num_programs(0) + head
    own_mixers = mixers + places * (2 * CHUNK + BY_CHANNEL * KEY)
    if BY_CHANNEL:
        sums = all_totals + ((first + shift) * tl.num_programs(0) + head) * KEY
        PART_WIDTH: tl.constexpr = PART if KEY % PART == 0 else KEY_WIDTH
        PART_SIZE: tl.constexpr = PART if KEY % PART == 0 else KEY
        overlaps, scores = channel_products(own, sums, count, KEY, PART_SIZE, PART_WIDTH, PRECISION)
        own_scores = fade_in_place(own, sums, count, own_mixers + 2 * CHUNK, KEY, PART_SIZE, PART_WIDTH)
        scores = tl.where(rows[:, None] == rows[None, :], own_scores[:, None], scores)
    else:
        q = load_rows(own, real, KEY, KEY_WIDTH)
        k = load_rows(own + KEY, real, KEY, KEY_WIDTH)
        totals = tl.cumsum(decays, 0)
        tl.store(kept_decays + first % PAGE + rows, decays, real & keeps)
        tl.store(all_totals + places, totals, real)
        overlaps, scores = head_products(q, k, totals, PRECISION)
    store_rows(own_mixers + CHUNK, scores, real, CHUNK)
    store_rows(own_mixers, _solver(overlaps, rates, count, own.dtype.element_ty, PRECISION), real, CHUNK)
