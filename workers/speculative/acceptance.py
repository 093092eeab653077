"""How many tokens of a draft are kept."""

import random
from collections.abc import Callable

Acceptance = Callable[[list[int], list[int]], int]


def matching_prefix(draft: list[int], sampled: list[int]) -> int:
    """Only tokens that the target drew itself are ever sent, so a draft cannot change the output."""
    return next(
        (i for i, (a, b) in enumerate(zip(draft, sampled, strict=False)) if a != b), min(len(draft), len(sampled))
    )


def by_chance(mean_length: float, draft_length: int, seed: int = 0) -> Acceptance:
    """For benchmarks: keep each token with the chance that makes a full draft yield `mean_length` tokens a step."""
    low, high = 0.0, 1.0
    for _ in range(50):
        chance = (low + high) / 2
        if sum(chance**kept for kept in range(draft_length + 1)) < mean_length:
            low = chance
        else:
            high = chance
    draw = random.Random(seed).random
    return lambda draft, sampled: next((i for i in range(len(draft)) if draw() >= chance), len(draft))
