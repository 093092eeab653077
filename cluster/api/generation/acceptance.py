"""Counts how many draft tokens the model accepts: in total, by position in the draft, and by context length."""

from bisect import bisect_left
from collections import Counter
from typing import Any

# These are the buckets' bounds in tokens. One more bucket has no bound.
CONTEXT_LIMITS = (1024, 4096, 16384, 65536, 262144)


class AcceptanceStats:
    def __init__(self) -> None:
        # A step adds to one counter, keyed by (drafted, accepted, context bucket). `summary` does the sums, because
        # `count` runs in every step.
        self._steps: Counter[tuple[int, int, int]] = Counter()

    def count(self, drafted: int, accepted: int, context: int) -> None:
        self._steps[drafted, accepted, bisect_left(CONTEXT_LIMITS, context)] += 1

    def summary(self, draft_max: int, max_model_len: int) -> dict[str, Any]:
        """Return the rates for every position and context bucket that these limits allow, including unused ones."""
        positions = max([draft_max, *(drafted for drafted, _, _ in self._steps)])
        buckets = max([bisect_left(CONTEXT_LIMITS, max_model_len), *(bucket for _, _, bucket in self._steps)]) + 1
        limits = [*CONTEXT_LIMITS, None][: buckets if positions else 0]
        return self._totals() | {
            "by_position": [self._at_position(position) for position in range(1, positions + 1)],
            "by_context": [{"up_to": limit} | self._totals(bucket) for bucket, limit in enumerate(limits)],
        }

    def _at_position(self, position: int) -> dict[str, Any]:
        """Return how many drafts reached this position, and how many were accepted up to it."""
        drafted = sum(steps for (length, _, _), steps in self._steps.items() if length >= position)
        accepted = sum(steps for (_, length, _), steps in self._steps.items() if length >= position)
        return {"position": position} | _rate(drafted, accepted)

    def _totals(self, only_bucket: int | None = None) -> dict[str, Any]:
        drafts = drafted = accepted = 0
        for (length, kept, bucket), steps in self._steps.items():
            if only_bucket in (None, bucket):
                drafts, drafted, accepted = drafts + steps, drafted + length * steps, accepted + kept * steps
        return _rate(drafted, accepted) | {"drafts": drafts, "mean_length": 1 + accepted / drafts if drafts else None}


def _rate(drafted: int, accepted: int) -> dict[str, Any]:
    return {"draft_n": drafted, "draft_n_accepted": accepted, "rate": accepted / drafted if drafted else None}
