"""An estimator of acceptance rates: the probability that a draft token is accepted, given that those before it were."""

import math

import numpy as np

_PRIOR_TRIALS, _MAX_POOLED_TRIALS = 4.0, 400
# The pooled rate counts as this many trials against a sequence's own. The more alike sequences are, the more it counts.
_MIN_WEIGHT, _INITIAL_WEIGHT, _MAX_WEIGHT = 6.0, 12.0, 150.0
_MIN_POSITION_WEIGHT = 48.0
# A sequence's counts decay at every step. One that gets no drafts therefore returns to the pooled rate, and is retried.
_SEQUENCE_DECAY = 0.992
_POOLED_DECAY = 0.85  # The pooled counts decay by this when a slot whose sequence had enough trials is reused.


class AcceptanceEstimator:
    """Estimates the rates of one source of drafts, and shrinks each sequence's towards those of all sequences."""

    def __init__(self, slots: int, max_length: int, prior: float) -> None:
        self._prior = prior
        # Along the first axis, these count the verified and the accepted tokens at each draft position.
        self._by_slot, self._pooled = np.zeros((2, slots, max_length)), np.zeros((2, max_length))
        self._pending: list[tuple[int, int, int]] = []

    def reset(self, slot: int) -> None:
        self._apply_pending()
        self._pooled *= _POOLED_DECAY ** min(self.trials(slot) / _INITIAL_WEIGHT, 1)
        self._by_slot[:, slot] = 0

    def add(self, slot: int, drafted: int, accepted: int) -> None:
        self._pending.append((slot, min(drafted, accepted + 1), accepted))

    def decay(self, steps: float) -> None:
        self._by_slot *= _SEQUENCE_DECAY**steps

    def trials(self, slot: int) -> float:
        return float(self._by_slot[0, slot, 0])

    def std_error(self, slots: list[int], rate: float) -> float:
        """Return the standard error of `rate`, which is these sequences' mean acceptance rate."""
        return math.sqrt(rate * (1 - rate) / (self._by_slot[0, slots].sum() + _MIN_WEIGHT * len(slots)))

    def rates(self, slots: list[int]) -> np.ndarray:
        """Return the estimates as an array of shape [slots, draft positions]."""
        self._apply_pending()
        rate, by_position = self._prior, []
        for tried, accepted in zip(*self._pooled.tolist(), strict=True):  # Each position's prior is the one before.
            rate = (accepted + _PRIOR_TRIALS * rate) / (tried + _PRIOR_TRIALS)
            by_position.append(min(max(rate, 0.02), 0.98))
        pooled, (trials, hits) = np.array(by_position), self._by_slot[:, slots]
        total_hits, total_misses, expected = hits.sum(1), (trials - hits).sum(1), trials @ pooled
        weight = _pooled_weight(total_hits - expected, total_hits + total_misses, by_position[0])
        prior_hits, prior_misses = weight * pooled[0], weight * (1 - pooled[0])
        hit_ratio = (total_hits + prior_hits) / (expected + prior_hits)
        miss_ratio = (total_misses + prior_misses) / (total_hits + total_misses - expected + prior_misses)
        odds = (hit_ratio / miss_ratio)[:, None] * (pooled / (1 - pooled))
        weight = max(4 * weight, _MIN_POSITION_WEIGHT)
        return (hits + weight * odds / (1 + odds)) / (trials + weight)

    def _apply_pending(self) -> None:
        """Count the pending results in one vectorised update, because the device is waiting."""
        if self._pending:
            results, self._pending = np.array(self._pending).T, []
            counts = results[1:, :, None] > np.arange(self._by_slot.shape[2])
            self._by_slot += (results[0] == np.arange(self._by_slot.shape[1])[:, None]).astype(float) @ counts
            self._pooled += counts.sum(1)
            self._pooled *= _MAX_POOLED_TRIALS / np.maximum(self._pooled[0], _MAX_POOLED_TRIALS)


def _pooled_weight(surplus: np.ndarray, trials: np.ndarray, rate: float) -> float:
    """Return the pooled rate's weight. It falls as the sequences' hits vary by more than binomial noise explains."""
    overdispersion = float(surplus @ surplus) / (rate * (1 - rate)) - float(trials.sum())
    variance = (overdispersion + 2 * _INITIAL_WEIGHT) / (float(trials @ trials) + 2 * _INITIAL_WEIGHT**2)
    return max(1 / max(variance, 1 / _MAX_WEIGHT), _MIN_WEIGHT)
