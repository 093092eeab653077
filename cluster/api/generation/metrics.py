"""The counters and histograms of the traffic since the server started."""

from prometheus_client import Counter, Histogram

from tandem.cluster.api.generation.acceptance import AcceptanceStats

_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKEN_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1)


class Metrics:
    def __init__(self) -> None:
        # These are plain integers, because they change with every token.
        self.prompt_tokens = self.generated_tokens = self.cached_tokens = 0
        self.acceptance = AcceptanceStats()
        self.requests = Counter("tandem_requests", "Sequences ended, by cause.", ["finish"], registry=None)
        for finish in ("stop", "length", "cancelled", "error", "rejected"):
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
