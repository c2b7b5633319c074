"""Builds the fleet's Prometheus series from each worker's last report, so a worker's series end when it leaves."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.fleet.link import WorkerLink
from splitfire.protocol.messages import Role

PREFIX = "splitfire:"
# The series that are simply a field of a worker's load: each name maps to the field and the help text.
_LOAD_SERIES = {
    "num_requests_running": ("running", "Requests running."),
    "num_requests_waiting": ("waiting", "Requests queued."),
    "tier_pending_saves": ("saves", "Runs of pages on their way to the disk or the store."),
    "num_preemptions_total": ("preemptions", "Requests pre-empted."),
    "worker_out_of_memory_steps_total": ("out_of_memory_steps", "Steps that ran out of GPU memory and were redone."),
    "kv_received_pages_total": ("received_pages", "Pages from other workers."),
    "worker_prefilled_tokens_total": ("prefilled_tokens", "Prompt tokens computed."),
    "worker_encoded_images_total": ("encoded_images", "Images that went through the vision tower."),
    "worker_generated_tokens_total": ("generated_tokens", "Tokens sampled."),
}


def family(model: str, name: str, help_text: str, labels: Sequence[str], rows: Iterable[tuple[object, ...]]) -> Metric:
    """Build a metric: a counter if `name` ends in _total, and otherwise a gauge.

    Each row holds the values of `labels`, followed by the number.
    """
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(PREFIX + name, help_text, labels=["model_name", *labels])
    for *label_values, value in rows:
        assert isinstance(value, int | float)
        metric.add_metric([model, *map(str, label_values)], value)
    return metric


def fleet_gauges(model: str, fleet: Fleet) -> Iterator[Metric]:
    """Yield the metrics of the fleet as a whole, and then the metrics that have a series for each worker."""
    workers = list(fleet.workers.values())
    accepting = Counter(worker.ready.role for worker in workers if worker.accepting)
    by_role = ((role, accepting[role]) for role in get_args(Role))
    yield family(model, "num_workers", "Workers that take requests.", ["role"], by_role)
    yield family(model, "worker_departures_total", "Workers that died, froze or left.", [], [(fleet.departures,)])
    yield family(model, "num_requests_open", "Choices on a worker or waiting for one.", [], [(fleet.open_requests,)])
    moves = ((cause, fleet.moves[cause]) for cause in ("failover", "drain"))
    yield family(model, "request_moves_total", "Requests moved to another worker.", ["cause"], moves)

    def per_worker(name: str, help_text: str, rows: Iterable[tuple[object, ...]], *labels: str) -> Metric:
        return family(model, name, help_text, ["worker", *labels], rows)

    for name, (field, help_text) in _LOAD_SERIES.items():
        yield per_worker(name, help_text, ((worker.id, getattr(worker.load, field)) for worker in workers))
    healthy = ((worker.id, worker.ready.role, worker.healthy) for worker in workers)
    yield per_worker("worker_healthy", "1 while it responds.", healthy, "role")
    draining = ((worker.id, worker.draining) for worker in workers)
    yield per_worker("worker_draining", "1 while it is leaving.", draining)
    leased = ((worker.id, worker.load.pages_leased / worker.ready.pages) for worker in workers)
    yield per_worker("kv_cache_usage_perc", "Share of KV pages leased, 0 to 1.", leased)

    drafted = []
    accepted = []
    eager = []
    for worker in workers:
        for drafter, (drafted_tokens, accepted_tokens) in worker.load.drafts.items():
            drafted.append((worker.id, drafter, drafted_tokens))
            accepted.append((worker.id, drafter, accepted_tokens))
        for cause in ("size", "uncaptured"):
            eager.append((worker.id, cause, worker.load.eager_steps.get(cause, 0)))
    yield per_worker("spec_decode_num_draft_tokens_total", "Drafts checked.", drafted, "drafter")
    yield per_worker("spec_decode_num_accepted_tokens_total", "Drafts that held.", accepted, "drafter")
    yield per_worker("worker_eager_steps_total", "Steps that ran without a graph.", eager, "cause")

    cached = ((worker.id, *row) for worker in workers for row in _cached_tokens(worker, fleet))
    yield per_worker("tier_cached_tokens", "Pages that a tier is known to hold, in tokens.", cached, "tier")
    capacity = ((worker.id, *row) for worker in workers for row in _capacity_tokens(worker))
    yield per_worker("tier_capacity_tokens", "Pages that a tier has room for, in tokens.", capacity, "tier")
    tier_health = ((worker.id, *row) for worker in workers for row in _tier_health(worker))
    yield per_worker("tier_healthy", "0 while a worker goes on without a tier.", tier_health, "tier")
    failures = ((worker.id, *row) for worker in workers for row in worker.load.tier_failures.items())
    yield per_worker("tier_failures_total", "Reads and saves of KV that failed.", failures, "tier")


def _tier_health(worker: WorkerLink) -> Iterator[tuple[str, bool]]:
    for tier in worker.ready.tiers:
        yield tier, worker.healthy and tier not in worker.load.tiers_down


def _cached_tokens(worker: WorkerLink, fleet: Fleet) -> Iterator[tuple[str, int]]:
    yield "device", worker.load.pages_cached * worker.ready.page_size
    for tier, scope in worker.ready.tiers.items():
        # Only a shared tier has a scope. The host tier is the worker's alone.
        pages = len(fleet.shared[tier, scope]) if scope else worker.load.host_pages_cached
        yield tier, pages * worker.ready.page_size


def _capacity_tokens(worker: WorkerLink) -> Iterator[tuple[str, int]]:
    yield "device", worker.ready.pages * worker.ready.page_size
    if "host" in worker.ready.tiers:
        yield "host", worker.load.host_pages * worker.ready.page_size
