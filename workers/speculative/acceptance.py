"""A synthetic acceptance rule, which lets benchmarks force the same mean accepted length in every engine."""

import random
from collections.abc import Callable

# A rule takes a draft and the tokens that the target sampled, and returns how many draft tokens are accepted.
AcceptanceRule = Callable[[list[int], list[int]], int]


def synthetic_acceptance(mean_length: float, draft_length: int, seed: int = 0) -> AcceptanceRule:
    """Accept each token with the probability at which a full draft yields `mean_length` tokens per step."""
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        low, high = (rate, high) if sum(rate**n for n in range(draft_length + 1)) < mean_length else (low, rate)
    draw = random.Random(seed).random
    return lambda draft, sampled: next((i for i in range(len(draft)) if draw() >= rate), len(draft))
