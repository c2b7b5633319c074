"""Prometheus metrics, under vLLM's names so that existing dashboards need only a new prefix."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from splitfire.gateway.fleet import Fleet

_PREFIX = "splitfire:"
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, model_name: str, fleet: Fleet) -> None:
        self._model_name = model_name
        self._fleet = fleet
        # These change with every token, too often for the library's locks.
        self._generated, self._gaps, self._gaps_s = 0, [0] * (len(_SECONDS) + 1), 0.0
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, about: str) -> Counter:
            return Counter(_PREFIX + name, about, ["model_name"], registry=registry).labels(model_name)

        def seconds(name: str, about: str) -> Histogram:
            histogram = Histogram(
                f"{_PREFIX}{name}_seconds", about, ["model_name"], registry=registry, buckets=_SECONDS
            )
            return histogram.labels(model_name)

        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._queued = seconds("request_queue_time", "From reaching a worker to being scheduled.")
        self._whole = seconds("e2e_request_latency", "From a request's arrival to its end.")
        self._handoff = seconds("kv_handoff", "From the end of a prefill to the first step on the decoder.")
        labels = ["model_name", "finished_reason"]
        self._finished = Counter(_PREFIX + "request_success", "Requests ended.", labels, registry=registry)
        about = "Prompt tokens found in the prefix cache, by where they were."
        self._tier_hits = Counter(_PREFIX + "prefix_cache_tier_hits", about, ["model_name", "tier"], registry=registry)
        about = "Turns that reused much less than they could have."
        self._misses = Counter(_PREFIX + "cache_misses", about, ["model_name", "cause"], registry=registry)

    def first_token(self, waited_s: float, queued_s: float, prompt_tokens: int, hits: dict[str, int]) -> None:
        self._first_token.observe(waited_s)
        self._queued.observe(queued_s)
        self._prompt.inc(prompt_tokens)
        self._queries.inc(prompt_tokens)
        self._hits.inc(sum(hits.values()))
        for tier, tokens in hits.items():
            self._tier_hits.labels(self._model_name, tier).inc(tokens)

    def tokens(self, count: int, gap_s: float | None) -> None:
        self._generated += count
        if gap_s is not None:
            self._gaps[bisect_left(_SECONDS, gap_s)] += 1
            self._gaps_s += gap_s

    def handoff(self, seconds: float) -> None:
        self._handoff.observe(seconds)

    def cache_miss(self, cause: str) -> None:
        self._misses.labels(self._model_name, cause).inc()

    def finished(self, reason: str, total_s: float) -> None:
        self._finished.labels(self._model_name, reason).inc()
        self._whole.observe(total_s)

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name", "worker"]
        running = GaugeMetricFamily(_PREFIX + "num_requests_running", "Requests running.", labels=labels)
        waiting = GaugeMetricFamily(_PREFIX + "num_requests_waiting", "Requests queued.", labels=labels)
        usage = GaugeMetricFamily(_PREFIX + "kv_cache_usage_perc", "Share of KV pages leased, 0 to 1.", labels=labels)
        preemptions = CounterMetricFamily(_PREFIX + "num_preemptions", "Requests pre-empted.", labels=labels)
        healthy = GaugeMetricFamily(_PREFIX + "worker_healthy", "1 while a worker responds.", labels=[*labels, "role"])
        received = CounterMetricFamily(_PREFIX + "kv_received_pages", "Pages from other workers.", labels=labels)
        about = "Requests moved to another worker."
        moves = CounterMetricFamily(_PREFIX + "request_moves", about, labels=["model_name", "cause"])
        for cause in ("failover", "drain"):
            moves.add_metric([self._model_name, cause], self._fleet.moves[cause])
        drafted, accepted = (
            CounterMetricFamily(f"{_PREFIX}spec_decode_num_{name}_tokens", about, labels=[*labels, "drafter"])
            for name, about in (("draft", "Drafts checked."), ("accepted", "Drafts that held."))
        )
        for worker in self._fleet.workers.values():
            names, load = [self._model_name, worker.id], worker.load
            running.add_metric(names, load.running)
            waiting.add_metric(names, load.waiting)
            usage.add_metric(names, load.pages_leased / worker.ready.pages)
            preemptions.add_metric(names, load.preemptions)
            healthy.add_metric([*names, worker.ready.role], worker.healthy)
            received.add_metric(names, load.received_pages)
            for drafter, (checked, held) in load.drafts.items():
                drafted.add_metric([*names, drafter], checked)
                accepted.add_metric([*names, drafter], held)
        generated = CounterMetricFamily(_PREFIX + "generation_tokens", "Tokens generated.", labels=labels[:1])
        generated.add_metric([self._model_name], self._generated)
        about = "Between one step's tokens and the next."
        gaps = HistogramMetricFamily(_PREFIX + "inter_token_latency_seconds", about, labels=labels[:1])
        bounds = [*map(str, _SECONDS), "+Inf"]
        gaps.add_metric([self._model_name], list(zip(bounds, accumulate(self._gaps), strict=True)), self._gaps_s)
        yield from (generated, gaps, running, waiting, usage, preemptions, healthy, received, moves, drafted, accepted)

    def render(self) -> bytes:
        return generate_latest(self._registry)
