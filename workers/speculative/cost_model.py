"""What steps cost, learnt from the clock.

Only differences between choices matter, and they are small beside what a longer context or a busy machine does to
all steps alike. A Kalman filter keeps the two apart: log seconds are a level that drifts, plus a rise for each size.
"""

import math

import numpy as np

_SLOPE, _SLOPE_DOUBT = 0.5, 0.35  # of log seconds against log size, before any is seen: between flat and proportional
_LIFETIME = 20_000  # steps after which a rise is as doubtful as at first, and so gets tried again
_LEAST_NOISE, _FIRST_NOISE = 0.01**2, 0.04**2
_DRIFT = 0.05  # of the level between timings, over the noise


class Curve:
    """Seconds by size and by one more quantity.

    A size between two of `sizes` costs what the larger does, less a saving that is learnt too: a CUDA graph has none.
    """

    def __init__(self, sizes: list[int], other_effect: float, other_doubt: float) -> None:
        every = np.arange(sizes[-1] + 1).clip(1)
        places, widths = np.searchsorted(sizes, every), np.diff(np.log(sizes))
        spare = np.log(np.array(sizes)[places] / every)
        # By size, what multiplies the level, each rise, the saving and the other quantity's effect.
        self._features = np.column_stack([np.tri(len(sizes))[places], spare, np.zeros(len(every))])
        self._prior = np.array([0, *(_SLOPE * widths), -_SLOPE / 2, other_effect])
        self._doubt = np.diag([0, *(_SLOPE_DOUBT**2 * widths / 2), _SLOPE_DOUBT**2, other_doubt**2])
        self._doubt[1:-2, 1:-2] += _SLOPE_DOUBT**2 * np.outer(widths, widths)
        self._mean, self._covariance, self._noise = self._prior.copy(), self._doubt.copy(), _FIRST_NOISE
        self._latest = self._features[0]
        self.known = False

    def shift(self, doubt: float) -> None:
        """Something has changed every step's cost, by about this share."""
        self._covariance[0, 0] += doubt**2

    def add(self, size: int, other: float, seconds: float, at_most: bool = False) -> None:
        """With `at_most`, the seconds include other work."""
        seen = self._features[size].copy()
        seen[-1] = other
        surprise = math.log(max(seconds, 1e-7)) - float(seen @ self._mean)
        if self.known and at_most and surprise > 0:
            return
        self._covariance[0, 0] += _DRIFT * self._noise
        # Whatever disturbs a step makes it slower. So a fast one is believed at once, and a slow one hardly.
        if not self.known or surprise < -3 * math.sqrt(seen @ self._covariance @ seen + self._noise):
            self.shift(10 * (1 + abs(surprise)))
        spread = self._covariance @ seen
        doubt = float(seen @ spread)
        total = max(doubt + self._noise, max(surprise, 0) ** 2 / 2)
        self._mean += spread * (surprise / total)
        self._covariance -= spread[:, None] * (spread / total)
        if doubt < 2 * self._noise:
            self._noise = max(0.9 * self._noise + 0.1 * min(surprise**2, 6 * self._noise), _LEAST_NOISE)
        self._latest, self.known = seen, True

    def hopeful(self, sizes: slice, other: float) -> np.ndarray:
        """Each is taken for as cheap as it may well be, so that it is tried if that would pay."""
        features = self._features[sizes]
        features[:, -1] = other
        changes = features - self._latest
        return np.exp(features @ self._mean - np.sqrt(np.abs((changes @ self._covariance * changes).sum(1))))

    def age(self, steps: int) -> None:
        """The rises fade towards the prior, around the latest step: what that would cost now stays as it is."""
        kept, pivot = math.exp(-steps / _LIFETIME), np.eye(len(self._mean))
        fading = kept * pivot
        pivot[0, 1:], fading[0, 1:], fading[0, 0] = -self._latest[1:], (1 - kept) * self._latest[1:], 1
        self._mean = fading @ self._mean + (1 - kept) * pivot @ self._prior
        self._covariance = fading @ self._covariance @ fading.T + (1 - kept**2) * pivot @ self._doubt @ pivot.T


def row_sizes(most: int) -> list[int]:
    """They include the sizes of the CUDA graphs."""
    return [*(size for size in (*range(1, 8), *range(8, 32, 4), *range(32, most, 16)) if size < most), most]
