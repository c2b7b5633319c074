"""Chooses a request's workers, as a pure function of the request and the fleet, so that a simulator can call it too.

Every cost is in units of the time that prefilling one token takes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Generic, Protocol, TypeVar

from splitfire.gateway.routing.snapshots import position_before, snapshot_keys
from splitfire.gateway.routing.worker_state import Reservation, WorkerState
from splitfire.protocol.keys import OPENER_TOKENS
from splitfire.protocol.messages import Ready

_COPY_COST = 0.25  # of getting one token's KV from a tier or from another worker
# The share of the mean load by which a conversation's worker may exceed another before the conversation moves.
_AFFINITY_TOLERANCE = 0.5
_MIN_COPY_PAGES = 2  # A smaller gain is not copied from another worker.
_RECENT_REQUESTS = 16  # Recent work is counted over about this many requests for each worker.


class Candidate(Protocol):
    """What the router needs to know of a worker."""

    ready: Ready
    state: WorkerState

    @property
    def healthy(self) -> bool: ...

    @property
    def accepting(self) -> bool: ...


W = TypeVar("W", bound=Candidate)


@dataclass(frozen=True)
class Demand:
    """What the router needs to know of a request."""

    tokens: int  # in the prompt, plus any that have been generated
    longest: int  # the most tokens that the request may grow to
    keys: Sequence[int]  # of the pages that could come from a cache
    affine_worker: str | None = None  # the worker that the conversation was last on
    divisible: bool = True  # whether one worker can prefill the request for another
    group_worker: str | None = None  # the worker that runs the other choices of the same prompt
    resume_points: Sequence[int] = ()  # as in `Request`
    vision: str = ""  # if the request has images, the `Ready.vision` that they were laid out for


@dataclass(frozen=True)
class Placement(Generic[W]):
    """The router's decision for one request."""

    worker: W  # receives the request and decodes it
    prefiller: W | None  # `worker` asks it for the prefill if more than `short_tokens` are missing
    short_tokens: int
    holder: W | None  # has a longer cached prefix than the worker that is expected to prefill
    held_pages: int  # the longest hit on the device of any worker that could be the holder
    cached_pages: int  # the longest hit if the tiers of the chosen workers count too
    reservations: dict[W, Reservation]  # the load on each worker until the first token
    decoding: Reservation  # the load on `worker` from the first token on


def can_take(worker: Candidate, longest: int, vision: str = "") -> bool:
    """Whether a worker accepts requests, has the context for `longest` tokens, and can read any images."""
    return worker.accepting and worker.ready.context >= longest and _has_vision(worker, vision)


def route(demand: Demand, fleet: Iterable[W]) -> Placement[W] | None:
    """Choose the workers that decode a request, prefill it and supply its prefix. Return None if none can take it."""
    fleet = [worker for worker in fleet if _has_vision(worker, demand.vision)]
    eligible = [worker for worker in fleet if can_take(worker, demand.longest)]
    if not eligible:
        return None
    page_size = eligible[0].ready.page_size
    tokens = demand.tokens
    keys = demand.keys

    # Count the prompt's pages that each worker has on its device now, will have there soon, and has in any tier.
    # If the model needs snapshots, pages count only up to the furthest one.
    held = {worker: worker.state.holds(keys) for worker in fleet if _can_supply(worker, demand)}
    ranked = sorted(held, key=lambda worker: (-held[worker], worker.state.work))
    holders = {_kind(worker): worker for worker in reversed(ranked)}  # the best of each kind
    expected = {worker: worker.state.will_hold(keys) for worker in eligible}
    loadable = {worker: worker.state.can_load(keys) if worker.ready.tiers else expected[worker] for worker in eligible}

    def copy_cost(worker: W) -> float:
        return _COPY_COST * (tokens - expected[worker] * page_size)

    def prefill_cost(worker: W) -> float:
        missing_tokens = tokens - expected[worker] * page_size
        copyable_pages = max(held[holders[_kind(worker)]], loadable[worker]) - expected[worker]
        return missing_tokens - (1 - _COPY_COST) * copyable_pages * page_size

    prefillers, decoders = _split_by_role(eligible, demand)
    decoder = _choose_decoder(decoders, copy_cost if prefillers else prefill_cost, demand)
    prefillers = [worker for worker in prefillers if _kind(worker) == _kind(decoder)]
    holder = holders[_kind(decoder)]

    # Handing a short prompt to a prefiller pays only if no history has to be copied and a prefiller is idle.
    short_tokens = page_size
    if loadable[decoder] or all(worker.state.work for worker in prefillers):
        short_tokens += _short_turn_tokens(decoder.ready)
    if decoder.ready.role == "both" or not prefillers:
        prefillers.append(decoder)
    # A prefiller is named even for a short turn, because the decoder may find that pages counted on here are gone.
    prefiller = min(prefillers, key=lambda worker: (prefill_cost(worker) + worker.state.work, worker.state.recent_work))
    is_long = tokens - loadable[decoder] * page_size > short_tokens
    if decoder.ready.groups:  # A handoff takes place at the prompt's last snapshot, which the decoder may have.
        is_long = is_long and _last_snapshot(decoder.ready, demand) > loadable[decoder]
    prefills_on = prefiller if is_long else decoder

    copies_prefix = held[holder] - expected[prefills_on] >= _MIN_COPY_PAGES
    decode_work = _decode_cost(tokens)
    prefill_work = prefill_cost(prefills_on)
    if prefills_on is decoder:
        prefill_work += decode_work
    # One worker may have several parts to play, and then the last of these entries counts.
    reservations = {prefiller: Reservation()}
    if copies_prefix:
        reservations[holder] = Reservation()
    reservations[decoder] = Reservation(decode_work, _coming_keys(decoder.ready, demand, expected[decoder], ()))
    coming_keys = _coming_keys(prefills_on.ready, demand, expected[prefills_on], demand.resume_points)
    reservations[prefills_on] = Reservation(prefill_work, coming_keys)
    return Placement(
        worker=decoder,
        prefiller=None if prefiller is decoder else prefiller,
        short_tokens=short_tokens,
        holder=holder if copies_prefix else None,
        held_pages=held[holder],
        cached_pages=max(held[holder], loadable[decoder], loadable[prefills_on]),
        reservations=reservations,
        decoding=Reservation(decode_work),
    )


def reserve(request_id: str, placement: Placement[W], fleet: Sequence[W]) -> None:
    """Add a placement's load to its workers, after decaying every worker's recent work."""
    for worker in fleet:
        worker.state.recent_work *= 1 - 1 / (_RECENT_REQUESTS * len(fleet))
    for worker, reservation in placement.reservations.items():
        worker.state.reserve(request_id, reservation)
        worker.state.recent_work += reservation.work


def _coming_keys(worker: Ready, demand: Demand, hit: int, resume_points: Sequence[int]) -> Sequence[int]:
    """Return the keys that a worker is about to cache for a request that resumes there after `hit` pages."""
    page_keys = demand.keys[hit:]
    if not worker.groups:
        return page_keys
    last = _last_snapshot(worker, demand)
    positions = {last, *(position_before(tokens, worker.page_size) for tokens in resume_points)}
    return [*page_keys, *snapshot_keys(worker.groups, demand.keys, (at for at in positions if hit < at <= last))]


def _last_snapshot(worker: Ready, demand: Demand) -> int:
    """Return the position of the last snapshot that a worker makes within a prompt."""
    return min(position_before(demand.tokens - OPENER_TOKENS, worker.page_size), len(demand.keys))


def _has_vision(worker: Candidate, vision: str) -> bool:
    """A worker of an earlier release would ignore a request's images, and cache KV that was computed without them."""
    return not vision or worker.ready.vision == vision


def _kind(worker: Candidate) -> bool:
    """Only workers of one kind can use each other's pages. In earlier releases, Llama 4 keeps its windows in them."""
    return worker.ready.groups is None


def _can_supply(worker: Candidate, demand: Demand) -> bool:
    """Whether the request may copy cached pages from a worker.

    A draining worker supplies only the conversations that are leaving it. Otherwise it might never finish draining.
    """
    return worker.accepting or (worker.healthy and worker.ready.id == demand.affine_worker)


def _split_by_role(workers: list[W], demand: Demand) -> tuple[list[W], list[W]]:
    """Return the workers that may prefill the request for another worker, and the workers that may decode it."""
    prefillers = [worker for worker in workers if worker.ready.role == "prefill"]
    decoders = [worker for worker in workers if worker.ready.role != "prefill"]
    if prefillers and not (decoders and demand.divisible):
        # The request cannot be split, so a prefill worker runs all of it.
        decoders = prefillers
        prefillers = []
    with_group = [worker for worker in decoders if worker.ready.id == demand.group_worker]
    return prefillers, with_group or decoders


def _choose_decoder(workers: list[W], prompt_cost: Callable[[W], float], demand: Demand) -> W:
    """Return the conversation's worker unless that worker is overloaded, and otherwise the cheapest worker."""

    def cost(worker: W) -> float:
        return prompt_cost(worker) + worker.state.work

    affine_worker = next((worker for worker in workers if worker.ready.id == demand.affine_worker), None)
    if affine_worker:
        best = min(workers, key=cost)
        mean_work = fmean(worker.state.work for worker in workers)
        slack = _AFFINITY_TOLERANCE * mean_work + 2 * _decode_cost(demand.tokens)
        return affine_worker if cost(affine_worker) <= cost(best) + slack else best
    # A new conversation will stay where it starts, and a worker's conversations add no load between their turns. So
    # recent work counts too, which also keeps a shared system prompt from drawing every conversation to one worker.
    mean_recent = fmean(worker.state.recent_work for worker in workers) or 1
    return min(workers, key=lambda worker: cost(worker) + demand.tokens * worker.state.recent_work / mean_recent)


def _decode_cost(tokens: int) -> float:
    """Estimate the cost of a typical answer: a few hundred steps, each of which reads the whole context."""
    return 128 + tokens / 4


def _short_turn_tokens(worker: Ready) -> int:
    """Return the most new tokens that a decoder prefills itself, besides the history's partial page."""
    return max(128, worker.step_tokens // 16)
