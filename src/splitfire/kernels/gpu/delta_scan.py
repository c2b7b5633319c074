"""The part of the gated delta rule that goes in order: it carries a head's state through a row's pages.

The state stays in registers, in float32. It is held as [values, keys], so that it is the left side of every product
that it takes part in. Hopper reads that side from registers, and needs 64 rows there, which a decoding row's tokens
would not fill. Every result therefore has its tokens last.
"""

import triton
import triton.language as tl

from splitfire.kernels.gpu.delta_work import find_unit, load_fields, load_rows, store_rows, token_rows


@triton.jit
def _advance(
    state: tl.tensor,
    keys: tl.tensor,  # [tokens, keys]
    updates: tl.tensor,  # [values, tokens]
    totals: tl.tensor,  # [tokens]: the running sum of the decays
    last: tl.tensor,  # the sum of them all
    PRECISION: tl.constexpr,
) -> tl.tensor:
    decayed = (updates * tl.exp(last - totals)[None, :]).to(keys.dtype)
    return tl.dot(decayed, keys, state * tl.exp(last), input_precision=PRECISION)


@triton.jit
def _advance_by_channel(
    state: tl.tensor,
    ending_keys: tl.tensor,  # [tokens, keys]: what is left of each token's key after them all
    updates: tl.tensor,  # [values, tokens]
    last: tl.tensor,  # [keys]: the sum of each channel's decays
    PRECISION: tl.constexpr,
) -> tl.tensor:
    return tl.dot(updates, ending_keys, state * tl.exp(last)[None, :], input_precision=PRECISION)


@triton.jit
def _load_recent(
    entry: tl.tensor,  # the address of the block's entry in the table
    count: tl.tensor,  # how many of its tokens came before the row, which may be none
    planes: tl.tuple,
    pool: tl.tuple,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the keys, updates and decays. By channel, they are in the form that `_advance_by_channel` takes."""
    head = tl.program_id(0)
    rows = tl.arange(0, PAGE)
    real = rows < count
    block = tl.load(entry, count > 0, -1)
    keys = find_unit(planes[3], head // GROUP, block, pool) + rows * KEY
    updates = find_unit(planes[4], head, block, pool) + rows * VALUE
    stored = find_unit(planes[5], head, block, pool)
    if BY_CHANNEL:
        totals = tl.cumsum(load_rows(stored + rows * KEY, real, KEY, KEY_WIDTH), 0)
        decays = tl.min(totals, 0)
        keys = load_rows(keys, real, KEY, KEY_WIDTH)
        keys = (keys * tl.exp(decays[None, :] - totals)).to(keys.dtype)
    else:
        decays = tl.load(stored + rows, real, 0.0)
        keys = load_rows(keys, real, KEY, KEY_WIDTH)
    return keys, load_rows(updates, real, VALUE, VALUE_WIDTH), decays


@triton.jit
def _replay(state: tl.tensor, recent: tl.tuple, BY_CHANNEL: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Return the state after a recent block's tokens. That is one product, which is quicker than reading the state."""
    keys, updates, decays = recent
    if BY_CHANNEL:
        state = _advance_by_channel(state, keys, tl.trans(updates), decays, PRECISION)
    else:
        totals = tl.cumsum(decays, 0)
        state = _advance(state, keys, tl.trans(updates), totals, tl.min(totals, 0), PRECISION)
    return state


@triton.jit
def _run_chunk(
    state: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    kept: tl.tensor,  # the address of the first token's row in the recent updates
    keeps: tl.tensor,
    scratch: tl.tuple,
    ending: tl.tuple,  # the output, the gates, and the norm's weights and epsilon
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
) -> tl.tensor:
    """Write a chunk's outputs and updates, and return the state after it."""
    VALUE_WIDTH: tl.constexpr = state.shape[0]
    KEY_WIDTH: tl.constexpr = state.shape[1]
    convolved, mixers, all_totals = scratch
    out, gate_view, norm, eps = ending
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    column = head % GROUP * VALUE
    rows = tl.arange(0, CHUNK)
    real = rows < count
    tokens = first_token + rows
    places = tokens * heads + head
    own = convolved + (tokens * (heads // GROUP) + head // GROUP) * (2 * KEY + GROUP * VALUE)
    q = load_rows(own, real, KEY, KEY_WIDTH)
    k = load_rows(own + KEY, real, KEY, KEY_WIDTH)
    v = load_rows(own + 2 * KEY + column, real, VALUE, VALUE_WIDTH)
    own_mixers = mixers + places * (2 * CHUNK + BY_CHANNEL * KEY)
    solver = load_rows(own_mixers, real, CHUNK, CHUNK)
    scores = load_rows(own_mixers + CHUNK, real, CHUNK, CHUNK)
    gates = load_rows(token_rows(gate_view, tokens, head // GROUP) + column, real, VALUE, VALUE_WIDTH)
    last_place = (first_token + count - 1) * heads + head
    if BY_CHANNEL:
        dims = tl.arange(0, KEY_WIDTH)
        last = tl.load(all_totals + last_place * KEY + dims, dims < KEY, 0.0)
        ending_keys = load_rows(own_mixers + 2 * CHUNK, real, KEY, KEY_WIDTH)
        faded = 1.0  # `q` and `k` have faded already
    else:
        last = tl.load(all_totals + last_place)
        totals = tl.load(all_totals + places, real, 0.0)
        faded = tl.exp(totals)[None, :]

    dtype = q.dtype
    rounded = state.to(dtype)
    missing = tl.trans(v) - tl.dot(rounded, tl.trans(k), input_precision=PRECISION) * faded
    mixed = tl.dot(rounded, tl.trans(q), input_precision=PRECISION) * faded
    updates = tl.dot(missing.to(dtype), tl.trans(solver), input_precision=PRECISION)
    mixed = tl.dot(updates.to(dtype), tl.trans(scores), mixed, input_precision=PRECISION)
    store_rows(kept + rows * VALUE, tl.trans(updates.to(dtype)), real & keeps, VALUE)
    if BY_CHANNEL:
        state = _advance_by_channel(state, ending_keys, updates.to(dtype), last, PRECISION)
    else:
        state = _advance(state, k, updates, totals, last, PRECISION)

    mixed = tl.trans(mixed)
    gates = gates.to(tl.float32)
    normed = mixed * tl.rsqrt(tl.sum(mixed * mixed, 1) / VALUE + eps)[:, None] * norm[None, :]
    if not SIGMOID_GATE:
        normed *= gates
    store_rows(out + places * VALUE, normed * tl.sigmoid(gates), real, VALUE)
    return state


@triton.jit
def _write_history(
    row: tl.tuple,  # its shift, start, target and target state
    table: tl.tensor,
    inputs: tl.tuple,
    planes: tl.tuple,
    pool: tl.tuple,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Copy the last inputs before the target. Only the launch before this one reads a history, so there is no race."""
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    shift, start, target, target_state = row
    key_head = tl.program_id(0) // GROUP
    column = tl.program_id(0) % GROUP * VALUE
    rows = tl.arange(0, triton.next_power_of_2(TAPS))
    real = rows < TAPS - 1
    positions = target - (TAPS - 1) + rows
    tokens = positions + shift
    is_new = positions >= start
    block = tl.load(table + target // PAGE - 1, target - PAGE < start, -1)
    recent = find_unit(planes[2], key_head, block, pool) + positions % PAGE * CHANNELS
    history = find_unit(planes[1], key_head, target_state, pool) + rows * CHANNELS
    for part in tl.static_range(2):  # the first of a group copies the queries and the keys
        sources = tl.where(is_new, token_rows(inputs[part], tokens, key_head), recent + part * KEY)
        copies = real & (column == 0)
        store_rows(history + part * KEY, load_rows(sources, copies, KEY, KEY_WIDTH), copies, KEY)
    sources = tl.where(is_new, token_rows(inputs[2], tokens, key_head), recent + 2 * KEY) + column
    store_rows(history + 2 * KEY + column, load_rows(sources, real, VALUE, VALUE_WIDTH), real, VALUE)


@triton.jit(do_not_specialize=["directory_stride", "page_bytes", "table_stride"])
def scan_states(
    rows: tl.tensor,
    scratch: tl.tuple,
    inputs: tl.tuple,  # the queries, keys, values and gates, as `token_rows` takes them
    out: tl.tensor,
    norm: tl.tensor,
    eps: float,
    planes: tl.tuple,  # a state's two planes, then a recent block's four
    directory: tl.tensor,
    recent_table: tl.tensor,
    directory_stride: int,
    page_bytes: int,
    table_stride: int,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PAGE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
) -> None:
    """Each program has one row and one whole value head. So it can normalise its outputs, and fold in place."""
    shift, slot, start, end, base, target, source_state, target_state = load_fields(rows, tl.program_id(1))
    if end == 0:
        return
    head = tl.program_id(0)
    pool = (directory, directory_stride, page_bytes)
    table = recent_table + slot * table_stride
    if target > base:
        row = (shift, start, target, target_state)
        _write_history(row, table, inputs, planes, pool, GROUP, KEY, VALUE, KEY_WIDTH, VALUE_WIDTH, TAPS, PAGE)

    dims = tl.arange(0, KEY_WIDTH)
    value_dims = tl.arange(0, VALUE_WIDTH)
    ending = (out, inputs[3], tl.load(norm + value_dims, value_dims < VALUE, 0.0), eps)
    source = find_unit(planes[0], head, source_state, pool) + dims * VALUE
    has_state = (dims < KEY) & (source_state >= 0)
    # Most rows have one recent block. It is loaded out here, so that it and the state arrive together. But a decay for
    # each channel would not fit in the registers beside the state, so those are applied to the keys first.
    if not BY_CHANNEL:
        stored = load_rows(source, has_state, VALUE, VALUE_WIDTH)
    recent = _load_recent(
        table + base // PAGE, start - base, planes, pool, GROUP, KEY, VALUE, KEY_WIDTH, VALUE_WIDTH, PAGE, BY_CHANNEL
    )
    if BY_CHANNEL:
        stored = load_rows(source, has_state, VALUE, VALUE_WIDTH)
    state = _replay(tl.trans(stored), recent, BY_CHANNEL, PRECISION)

    # The first leg goes from the base to the target, and most rows have none. The second goes on to the row's end.
    for leg in tl.range((target == base).to(tl.int32), 2, num_stages=1, disable_licm=True):
        keeps = leg == 1
        low = tl.where(keeps, target, base)
        high = tl.where(keeps, end, target)
        pages_before = tl.cdiv(tl.minimum(high, start), PAGE)
        for page in tl.range(tl.maximum(low, base + PAGE) // PAGE, pages_before, num_stages=1, disable_licm=True):
            more = _load_recent(
                table + page, start - page * PAGE, planes, pool,
                GROUP, KEY, VALUE, KEY_WIDTH, VALUE_WIDTH, PAGE, BY_CHANNEL,
            )  # fmt: skip
            state = _replay(state, more, BY_CHANNEL, PRECISION)
        low = tl.maximum(low, start)
        for page in tl.range(low // PAGE, tl.where(high > low, tl.cdiv(high, PAGE), 0), disable_licm=True):
            first = tl.maximum(low, page * PAGE)
            count = tl.minimum(high, (page + 1) * PAGE) - first
            kept = find_unit(planes[4], head, tl.load(table + page, keeps, -1), pool) + first % PAGE * VALUE
            state = _run_chunk(
                state, first + shift, count, kept, keeps, scratch, ending,
                GROUP, KEY, VALUE, BY_CHANNEL, CHUNK, PRECISION, SIGMOID_GATE,
            )  # fmt: skip
        if leg == 0:
            folded = find_unit(planes[0], head, target_state, pool) + dims * VALUE
            store_rows(folded, tl.trans(state), dims < KEY, VALUE)
