"""Counts since the server started, and their Prometheus text."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKEN_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1)


class Metrics:
    def __init__(self) -> None:
        # Plain integers, because these change with every token.
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.drafted = 0
        self.accepted = 0
        self.requests = Counter("tandem_requests", "Sequences ended, by cause.", ["finish"], registry=None)
        for finish in ("stop", "length", "cancelled", "error"):
            self.requests.labels(finish)
        self.first_token_seconds = Histogram(
            "tandem_time_to_first_token_seconds",
            "From submission to a sequence's first token, queueing included.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=None,
        )
        self.token_seconds = Histogram(
            "tandem_time_per_output_token_seconds",
            "A sequence's mean time for each token after its first.",
            buckets=_TOKEN_BUCKETS,
            registry=None,
        )


@dataclass(frozen=True)
class Load:
    """The engine at this moment."""

    ready: bool
    running: int
    waiting: int
    cache_tokens_used: int
    cache_tokens: int


@dataclass(frozen=True)
class Scrape:
    metrics: Metrics
    load: Load

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        metrics, load = self.metrics, self.load
        for name, meaning, total in (
            ("prompt_tokens", "Prompt tokens processed.", metrics.prompt_tokens),
            ("generated_tokens", "Tokens generated for clients.", metrics.generated_tokens),
            ("draft_tokens", "Tokens drafted.", metrics.drafted),
            ("draft_accepted_tokens", "Drafted tokens that the model accepted.", metrics.accepted),
        ):
            yield CounterMetricFamily(f"tandem_{name}", meaning, total)
        for name, meaning, value in (
            ("ready", "1 when a request would be served.", load.ready),
            ("requests_running", "Sequences in the engine's batch.", load.running),
            ("requests_waiting", "Sequences queued for a slot or for cache.", load.waiting),
            ("cache_used_tokens", "Cache in use.", load.cache_tokens_used),
            ("cache_size_tokens", "Cache in all.", load.cache_tokens),
        ):
            yield GaugeMetricFamily(f"tandem_{name}", meaning, value)
        for collector in (metrics.requests, metrics.first_token_seconds, metrics.token_seconds):
            yield from collector.collect()
