"""How likely a drafted token is to be right, given that those before it were."""

import math

import numpy as np

_HOPE_WEIGHT, _MOST_USUAL_TRIALS = 4.0, 400
# What is usual weighs against a sequence's own record as so many trials: the more, the more alike sequences are.
_LEAST_WEIGHT, _FIRST_WEIGHT, _MOST_WEIGHT = 6.0, 12.0, 150.0
_LEAST_POSITION_WEIGHT = 48.0
# For each step of drafting, whoever's: a sequence that has been given up on drifts back to the usual, and is retried.
_OWN_MEMORY = 0.992
_USUAL_MEMORY = 0.85  # for each newcomer, if the sequence that it replaces was given a fair trial


class Odds:
    """Of one source of drafts. A sequence starts from what is usual at each position, and departs by its record."""

    def __init__(self, slots: int, longest: int, hope: float) -> None:
        self._hope = hope
        # By slot and position: how often a token there was verified, and how often it was right.
        self._own, self._usual = np.zeros((2, slots, longest)), np.zeros((2, longest))
        self._news: list[tuple[int, int, int]] = []

    def forget(self, slot: int) -> None:
        self._take_news()
        self._usual *= _USUAL_MEMORY ** min(self.trials(slot) / _FIRST_WEIGHT, 1)
        self._own[:, slot] = 0

    def add(self, slot: int, drafted: int, accepted: int) -> None:
        self._news.append((slot, min(drafted, accepted + 1), accepted))

    def age(self, steps: float) -> None:
        self._own *= _OWN_MEMORY**steps

    def trials(self, slot: int) -> float:
        return float(self._own[0, slot, 0])

    def doubt(self, slots: list[int], chance: float) -> float:
        """The standard error of their mean chance."""
        return math.sqrt(chance * (1 - chance) / (self._own[0, slots].sum() + _LEAST_WEIGHT * len(slots)))

    def chances(self, slots: list[int]) -> np.ndarray:
        """By slot and position."""
        self._take_news()
        chance, by_position = self._hope, []
        for tried, right in zip(*self._usual.tolist(), strict=True):  # Each starts from the one before.
            chance = (right + _HOPE_WEIGHT * chance) / (tried + _HOPE_WEIGHT)
            by_position.append(min(max(chance, 0.02), 0.98))
        usual, (trials, hits) = np.array(by_position), self._own[:, slots]
        right, wrong, due = hits.sum(1), (trials - hits).sum(1), trials @ usual
        weight = _usual_weight(right - due, right + wrong, by_position[0])
        prior_right, prior_wrong = weight * usual[0], weight * (1 - usual[0])
        lucky = (right + prior_right) / (due + prior_right)
        unlucky = (wrong + prior_wrong) / (right + wrong - due + prior_wrong)
        odds = (lucky / unlucky)[:, None] * (usual / (1 - usual))
        weight = max(4 * weight, _LEAST_POSITION_WEIGHT)
        return (hits + weight * odds / (1 + odds)) / (trials + weight)

    def _take_news(self) -> None:
        """In one go, since the device waits meanwhile."""
        if self._news:
            news, self._news = np.array(self._news).T, []
            counted = news[1:, :, None] > np.arange(self._own.shape[2])
            self._own += (news[0] == np.arange(self._own.shape[1])[:, None]).astype(float) @ counted
            self._usual += counted.sum(1)
            self._usual *= _MOST_USUAL_TRIALS / np.maximum(self._usual[0], _MOST_USUAL_TRIALS)


def _usual_weight(surplus: np.ndarray, trials: np.ndarray, chance: float) -> float:
    """From how much further the sequences' hits stray from their due than luck explains."""
    beyond_luck = float(surplus @ surplus) / (chance * (1 - chance)) - float(trials.sum())
    spread = (beyond_luck + 2 * _FIRST_WEIGHT) / (float(trials @ trials) + 2 * _FIRST_WEIGHT**2)
    return max(1 / max(spread, 1 / _MOST_WEIGHT), _LEAST_WEIGHT)
