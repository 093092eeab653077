"""llama.cpp's `infill` sampler, which ends a completion in an editor as soon as the model is unsure."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tandem.workers.runner.transfers import upload

_MIN_PROBABILITY = 0.2


def apply_infill(logits: Tensor, width: int, pieces: Sequence[bytes], stops: Collection[int]) -> None:
    """Mask the logits in place. Top-k has left `width` tokens in each row, and those are weighed on the host."""
    for row in logits:
        left = row.isfinite().nonzero()[:, 0]
        ranked = sorted(zip(left.tolist(), row[left].tolist(), strict=True), key=lambda each: -each[1])[:width]
        kept = _kept(dict(ranked), pieces, stops) if ranked else {}
        tokens = upload(list(kept), row.new_empty(len(kept), dtype=torch.int64))
        row.fill_(-torch.inf)[tokens] = upload(list(kept.values()), row.new_empty(len(kept)))


def _kept(logits: dict[int, float], pieces: Sequence[bytes], stops: Collection[int]) -> dict[int, float]:
    best = max(logits.values())
    total = sum(math.exp(logit - best) for logit in logits.values())
    chances = {token: math.exp(logit - best) / total for token, logit in logits.items()}
    ends = {token: logit for token, logit in logits.items() if token in stops}
    ending = sum(map(chances.__getitem__, ends))
    if 3 * ending * len(logits) > 1 - ending:
        return ends
    _merge_prefixes(chances, pieces)
    likely = {token: chance for token, chance in chances.items() if chance >= _MIN_PROBABILITY and token not in stops}
    if not likely:
        return {min(stops): 0.0}
    least = (sum(likely.values()) + ending) / (len(likely) + 1)
    return ends | {token: logits[token] for token, chance in likely.items() if chance >= least}


def _merge_prefixes(chances: dict[int, float], pieces: Sequence[bytes]) -> None:
    """If one token's text begins another's, give both probabilities to the likelier of them, and drop the other."""
    tokens = list(chances)
    for short in tokens:
        for long in tokens if pieces[short] else ():
            if short != long and short in chances and long in chances and pieces[long].startswith(pieces[short]):
                winner, loser = (long, short) if chances[long] > chances[short] else (short, long)
                chances[winner] += chances.pop(loser)
