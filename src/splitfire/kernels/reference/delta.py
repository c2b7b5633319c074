"""The gated delta rule, with the short convolution before it and the gated norm after it.

A decay is the logarithm of the share of the state that a token keeps. Kimi delta attention has one for each of a key's
channels, where the plain rule has one for a whole head.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.kernels.backend import Backend
from splitfire.kernels.batch import Batch, BatchShape
from splitfire.kernels.reference.rowwise import normalise
from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import NO_STATE, DeltaInputs, DeltaWeights, PlaneView, RecentPlanes, StateCache

_CHUNK_TOKENS = 64  # the tokens whose updates are solved for together
_CHANNEL_CHUNK_TOKENS = 16  # the same with a decay for each channel, where each pair of tokens has a vector of decays
L2_EPS = 1e-6
# A channel's decay stops here. What it keeps of the state, two parts in a billion, is below float32's rounding already.
# Without the limit, one huge decay in a running sum would round away the small ones after it.
STRONGEST_DECAY = -20.0


class _Row(NamedTuple):
    """One row of a batch. The last four fields are its entry in `Batch.folds`."""

    tokens: slice
    slot: int
    start: int  # the position of its first token
    base: int
    target: int
    source_state: int
    target_state: int


class DeltaRule(Backend):
    """See `kernels/states.py` for how a state is kept. Like attention, the backend plans once for each step."""

    reads_on_host = True

    def workspace_bytes(self, spec: DeltaSpec, shape: BatchShape) -> int:
        """Return the most device memory that a call takes beyond its result, for a batch of that shape."""
        per_token = 4 * spec.key_heads * spec.channels + 4 * spec.value_heads * (spec.key_size + spec.value_size)
        states = 4 * spec.value_heads * spec.key_size * spec.value_size
        pairs = 0
        if spec.channel_decays:
            per_token += 4 * spec.value_heads * spec.key_size
            pairs = 3 * spec.value_heads * _CHANNEL_CHUNK_TOKENS**2 * spec.key_size
        return (shape.max_width * per_token + states + pairs) * self.precision.exact.itemsize

    def prepare(self, spec: DeltaSpec, batch: Batch) -> Any:
        """Return the plan, which the backend finds again in `batch.plans[spec]`."""
        assert batch.folds is not None
        positions = batch.positions.tolist()
        bounds = itertools.pairwise(batch.row_starts.tolist())
        rows = zip(bounds, batch.row_slots.tolist(), batch.folds.tolist(), strict=True)
        return [
            _Row(slice(start, end), slot, positions[start], *fold) for (start, end), slot, fold in rows if end > start
        ]

    def __call__(
        self, spec: DeltaSpec, inputs: DeltaInputs, weights: DeltaWeights, batch: Batch, cache: StateCache
    ) -> Tensor:
        """Return [tokens, value_heads * value_size], which is good until the next call. Padding tokens get zeros.

        For each row, this reads the state at its base, and the recent blocks from there up to its first token. If the
        row's target is past its base, this writes the state at the target. It writes the row's tokens from the target
        on to the recent blocks. No other recent block of the row need exist.
        """
        out = inputs.values.new_zeros((len(inputs.values), spec.value_heads, spec.value_size))
        opening = torch.sigmoid if spec.sigmoid_gate else functional.silu
        for row in batch.plans[spec]:
            mixed = self._run_row(spec, row, inputs, weights, cache).transpose(0, 1)
            gates = inputs.gates[row.tokens].reshape(mixed.shape).to(mixed.dtype)
            out[row.tokens] = normalise(mixed, weights.norm, weights.eps) * opening(gates)
        return out.flatten(1)

    def _run_row(
        self, spec: DeltaSpec, row: _Row, inputs: DeltaInputs, weights: DeltaWeights, cache: StateCache
    ) -> Tensor:
        """Return [value_heads, tokens, value_size]. Every tensor here has its heads first."""
        exact = self.precision.exact

        def by_value_head(x: Tensor) -> Tensor:
            return x.repeat_interleave(spec.group, dim=0)

        base_state, history = (_read_state(plane, cache, row.source_state).to(exact) for plane in cache.state)
        earlier = _Positions(cache, row.slot, row.base, row.start)
        past = RecentPlanes(*(earlier.read(plane).to(exact) for plane in cache.recent))

        projected = torch.cat([part[row.tokens] for part in (inputs.queries, inputs.keys, inputs.values)], dim=2)
        projected = projected.transpose(0, 1).to(exact)
        count = projected.shape[1]
        all_inputs = torch.cat([history, past.inputs, projected], dim=1)
        windows = all_inputs[:, row.start - row.base :].unfold(1, count, 1)  # [heads, conv_width, channels, tokens]
        convolved = functional.silu((windows * weights.convolution[..., None]).sum(dim=1)).transpose(1, 2)
        queries, keys, values = convolved.split([spec.key_size, spec.key_size, spec.group * spec.value_size], dim=2)
        queries = _unit_length(queries) * spec.key_size**-0.5
        keys = _unit_length(keys)
        values = values.unflatten(2, (spec.group, -1)).transpose(1, 2).flatten(0, 1)
        rates = inputs.rates[row.tokens].flatten(1).to(exact).sigmoid().T[..., None]
        decays = _decays(spec, inputs.steps[row.tokens].flatten(1).to(exact), weights)

        state = _advance(base_state, by_value_head(past.keys), past.updates, past.decays)
        outputs, updates = _recur(state, by_value_head(queries), by_value_head(keys), values, rates, decays)

        new = RecentPlanes(projected, keys, updates, decays)
        if folded := row.target - row.base:
            _, *changes = (torch.cat(parts, dim=1)[:, :folded] for parts in zip(past, new, strict=True))
            state = _advance(base_state, by_value_head(changes[0]), *changes[1:])
            history = all_inputs[:, folded : folded + spec.conv_width - 1]
            for plane, content in zip(cache.state, (state, history), strict=True):
                _write(plane, _state_starts(plane, cache, row.target_state), content)
        first_kept = max(row.start, row.target)
        kept = _Positions(cache, row.slot, first_kept, row.start + count)
        for plane, content in zip(cache.recent, new, strict=True):
            _write(plane, kept.starts(plane), content[:, first_kept - row.start :])
        return outputs


def _decays(spec: DeltaSpec, steps: Tensor, weights: DeltaWeights) -> Tensor:
    """Turn [tokens, value_heads * decay_size] steps into [value_heads, tokens, decay_size] decays."""
    steps = (steps + weights.step_biases).unflatten(1, (spec.value_heads, -1))
    speeds = weights.log_decays.exp()[:, None]
    decays = spec.decay_bound * (speeds * steps).sigmoid() if spec.decay_bound else -speeds * functional.softplus(steps)
    if spec.channel_decays:
        decays = decays.clamp(min=STRONGEST_DECAY)
    return decays.transpose(0, 1)


def _recur(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each token's output and its update, starting from `state`.

    A token's update is `rate * (value - key @ state)`, where the state has decayed and has the earlier updates. Within
    a chunk, that is a triangular system of equations.
    """
    outputs = []
    updates = []
    chunk_tokens = _CHUNK_TOKENS if decays.shape[2] == 1 else _CHANNEL_CHUNK_TOKENS
    chunks = zip(*(x.split(chunk_tokens, dim=1) for x in (queries, keys, values, rates, decays)), strict=True)
    for q, k, v, rate, decay in chunks:
        total = decay.cumsum(dim=1)
        overlaps, scores = _pair_products(q, k, rate, total)
        wanted = rate * (v - (k * total.exp()) @ state)
        update = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        outputs.append((q * total.exp()) @ state + scores @ update)
        updates.append(update)
        if len(updates) * chunk_tokens < queries.shape[1]:
            state = _advance(state, k, update, decay)
    return torch.cat(outputs, dim=1), torch.cat(updates, dim=1)


def _pair_products(q: Tensor, k: Tensor, rate: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each token's key (times its rate) and its query by what is left of every key up to its own.

    `total` is the running sum of the decays. Only its differences are raised, since `exp(-total)` would overflow.
    """
    if total.shape[2] == 1:
        between = (total - total.mT).tril().exp().tril()
        return rate * between * (k @ k.mT), between * (q @ k.mT)
    left = (total[:, :, None] - total[:, None]).clamp(max=0).exp() * k[:, None]  # [heads, later, earlier, channels]
    overlaps, scores = (left @ torch.stack([rate * k, q], dim=3)).unbind(3)
    return overlaps.tril(), scores.tril()


def _advance(state: Tensor, keys: Tensor, updates: Tensor, decays: Tensor) -> Tensor:
    """Return the state after some tokens whose updates are known."""
    # Summing from the end keeps the small sums of the last tokens, which matter most, exact.
    from_each = functional.pad(decays, (0, 0, 0, 1)).flip(1).cumsum(dim=1).flip(1).exp()
    return torch.baddbmm(state * from_each[:, :1].mT, (keys * from_each[:, 1:]).mT, updates)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPS)


class _Positions:
    """A run of one request's positions in the recent blocks."""

    def __init__(self, cache: StateCache, slot: int, start: int, end: int) -> None:
        page_size = cache.recent.keys.rows
        positions = torch.arange(start, end, device=cache.directory.device)
        self._pages = cache.directory[cache.recent_table[slot, positions // page_size]]
        self._rows = positions % page_size

    def starts(self, plane: PlaneView) -> Tensor:
        return _row_starts(plane, self._pages, self._rows)

    def read(self, plane: PlaneView) -> Tensor:
        return _every_row(plane)[self.starts(plane)]


def _read_state(plane: PlaneView, cache: StateCache, state: int) -> Tensor:
    if state == NO_STATE:
        return plane.elements.new_zeros((len(plane.places), plane.rows, plane.width))
    return _every_row(plane)[_state_starts(plane, cache, state)]


def _state_starts(plane: PlaneView, cache: StateCache, state: int) -> Tensor:
    return _row_starts(plane, cache.directory[state, None], torch.arange(plane.rows, device=cache.directory.device))


def _row_starts(plane: PlaneView, pages: Tensor, rows: Tensor) -> Tensor:
    """Return [units, rows]: where those rows of each unit start in the pool. `pages` has each row's block's pages."""
    columns, offsets = plane.places.unbind(1)
    return pages.T[columns].long() * plane.elements.shape[1] + offsets[:, None] + rows * plane.width


def _every_row(plane: PlaneView) -> Tensor:
    """View the pool so that index `n` is the row that starts at element `n`."""
    return plane.elements.view(-1).unfold(0, plane.width, 1)


def _write(plane: PlaneView, starts: Tensor, content: Tensor) -> None:
    _every_row(plane)[starts] = content.to(plane.elements.dtype)
