"""A model of step times that is learnt online.

Only the differences between draft lengths matter, and they are small beside the effect that a longer context or a
busy machine has on all steps. A Kalman filter separates the two: the logarithm of the time is a drifting level plus
an increment for each size bucket.
"""

import math

import numpy as np

# The prior slope of log time against log size lies between constant (0) and proportional (1).
_PRIOR_SLOPE, _PRIOR_SLOPE_STD = 0.5, 0.35
_DECAY_STEPS = 20_000  # An increment returns to its prior over about this many steps, and is then measured again.
_MIN_NOISE, _INITIAL_NOISE = 0.01**2, 0.04**2  # These are variances of a measurement.
_DRIFT = 0.05  # The level's variance grows by this share of the noise between measurements.


class CostModel:
    """Predicts seconds from a size and one covariate, whose coefficient has the given prior.

    A size between two buckets costs as much as the larger one, less a learnt saving. Under CUDA graphs, that is 0.
    """

    def __init__(self, buckets: list[int], covariate_mean: float, covariate_std: float) -> None:
        sizes = np.arange(buckets[-1] + 1).clip(1)
        indices, gaps = np.searchsorted(buckets, sizes), np.diff(np.log(buckets))
        padding = np.log(np.array(buckets)[indices] / sizes)
        # A size's features multiply the level, each increment, the saving and the covariate's coefficient.
        self._features = np.column_stack([np.tri(len(buckets))[indices], padding, np.zeros(len(sizes))])
        self._prior_mean = np.array([0, *(_PRIOR_SLOPE * gaps), -_PRIOR_SLOPE / 2, covariate_mean])
        self._prior_cov = np.diag([0, *(_PRIOR_SLOPE_STD**2 * gaps / 2), _PRIOR_SLOPE_STD**2, covariate_std**2])
        self._prior_cov[1:-2, 1:-2] += _PRIOR_SLOPE_STD**2 * np.outer(gaps, gaps)
        self._mean, self._cov, self._noise = self._prior_mean.copy(), self._prior_cov.copy(), _INITIAL_NOISE
        self._latest = self._features[0]
        self.has_data = False

    def loosen_level(self, std: float) -> None:
        """Make the level more uncertain, because something has changed every step's time by about this share."""
        self._cov[0, 0] += std**2

    def add(self, size: int, covariate: float, seconds: float, upper_bound: bool = False) -> None:
        """Add a measurement. With `upper_bound` it includes other work, so it can only lower the estimate."""
        features = self._features[size].copy()
        features[-1] = covariate
        residual = math.log(max(seconds, 1e-7)) - float(features @ self._mean)
        if self.has_data and upper_bound and residual > 0:
            return
        self._cov[0, 0] += _DRIFT * self._noise
        # A disturbance only ever slows a step. So a fast outlier resets the level, and a slow one gets little weight.
        if not self.has_data or residual < -3 * math.sqrt(features @ self._cov @ features + self._noise):
            self.loosen_level(10 * (1 + abs(residual)))
        cross_cov = self._cov @ features
        variance = float(features @ cross_cov)
        total = max(variance + self._noise, max(residual, 0) ** 2 / 2)
        self._mean += cross_cov * (residual / total)
        self._cov -= cross_cov[:, None] * (cross_cov / total)
        if variance < 2 * self._noise:
            self._noise = max(0.9 * self._noise + 0.1 * min(residual**2, 6 * self._noise), _MIN_NOISE)
        self._latest, self.has_data = features, True

    def predict(self, sizes: slice, covariate: float) -> np.ndarray:
        """Return each size's time less one standard deviation, so that a size that might be best gets tried."""
        features = self._features[sizes]
        features[:, -1] = covariate
        changes = features - self._latest
        return np.exp(features @ self._mean - np.sqrt(np.abs((changes @ self._cov * changes).sum(1))))

    def decay(self, steps: int) -> None:
        """Move the increments towards the prior, without changing the prediction for the latest measured size."""
        kept, pivot = math.exp(-steps / _DECAY_STEPS), np.eye(len(self._mean))
        transition = kept * pivot
        pivot[0, 1:], transition[0, 1:], transition[0, 0] = -self._latest[1:], (1 - kept) * self._latest[1:], 1
        self._mean = transition @ self._mean + (1 - kept) * pivot @ self._prior_mean
        self._cov = transition @ self._cov @ transition.T + (1 - kept**2) * pivot @ self._prior_cov @ pivot.T


def token_buckets(maximum: int) -> list[int]:
    """Return the size buckets for a step's token count. They include the sizes of the CUDA graphs."""
    return [*(size for size in (*range(1, 8), *range(8, 32, 4), *range(32, maximum, 16)) if size < maximum), maximum]
