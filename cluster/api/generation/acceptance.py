"""How much of what is drafted the model accepts: in all, by position in the draft, and by context length."""

from bisect import bisect_left
from collections import Counter
from typing import Any

CONTEXT_LIMITS = (1024, 4096, 16384, 65536, 262144)  # tokens; a last band has no limit


class Acceptance:
    def __init__(self) -> None:
        # One count a step, since this is on the path of every token. The sums are made when somebody asks.
        self._steps: Counter[tuple[int, int, int]] = Counter()

    def count(self, drafted: int, accepted: int, context: int) -> None:
        self._steps[drafted, accepted, bisect_left(CONTEXT_LIMITS, context)] += 1

    def summary(self, longest_draft: int, longest_sequence: int) -> dict[str, Any]:
        """It lists every position and band that those limits allow, used or not."""
        positions = max([longest_draft, *(drafted for drafted, _, _ in self._steps)])
        bands = max([bisect_left(CONTEXT_LIMITS, longest_sequence), *(band for _, _, band in self._steps)]) + 1
        limits = [*CONTEXT_LIMITS, None][: bands if positions else 0]
        return self._totals() | {
            "by_position": [self._at(position) for position in range(1, positions + 1)],
            "by_context": [{"up_to": limit} | self._totals(band) for band, limit in enumerate(limits)],
        }

    def _at(self, position: int) -> dict[str, Any]:
        """Of the drafts that were this long, those accepted this far."""
        drafted = sum(steps for (length, _, _), steps in self._steps.items() if length >= position)
        accepted = sum(steps for (_, length, _), steps in self._steps.items() if length >= position)
        return {"position": position} | _rate(drafted, accepted)

    def _totals(self, only_band: int | None = None) -> dict[str, Any]:
        drafts = drafted = accepted = 0
        for (length, kept, band), steps in self._steps.items():
            if only_band in (None, band):
                drafts, drafted, accepted = drafts + steps, drafted + length * steps, accepted + kept * steps
        return _rate(drafted, accepted) | {"drafts": drafts, "mean_length": 1 + accepted / drafts if drafts else None}


def _rate(drafted: int, accepted: int) -> dict[str, Any]:
    return {"draft_n": drafted, "draft_n_accepted": accepted, "rate": accepted / drafted if drafted else None}
