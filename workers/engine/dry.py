"""DRY ("don't repeat yourself"), which penalises each token that would extend a repeat of earlier tokens."""

import math
from array import array
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from tandem.workers.protocol.messages import DryParams
from tandem.workers.runner.transfers import upload

_MAX_LOG_PENALTY = 69.0  # A penalised logit stays finite in float32, even at the lowest temperature.


class DryPenalty:
    """Holds one sequence's tokens, prompt included, and computes the penalties on the host.

    `text_of` gives a token's bytes. A repeat does not reach back over a sequence breaker, such as a newline.
    """

    def __init__(self, params: DryParams, tokens: Iterable[int], text_of: Callable[[int], bytes]) -> None:
        self._params, self._tokens, self._text_of = params, array("i", tokens), text_of
        self._longest_tail = max((len(tail) for _, tail in params.split_breakers), default=0)
        self._tails: dict[int, list[array]] = {}

    def advance(self, tokens: list[int]) -> None:
        self._tokens.extend(tokens)

    def apply(self, logits: Tensor, draft: list[int]) -> None:
        """Subtract the penalties in place. There is a row of logits more than `draft` has tokens."""
        window, places, amounts = self._params.window, [], []
        for row in range(len(draft) + 1):
            recent = self._tokens[-window:] + array("i", draft[:row])
            for token, amount in self._penalties(recent[-window:][::-1]).items():
                places.append((row, token))
                amounts.append(amount)
        if amounts:
            rows, tokens = upload(np.array(places), logits.new_empty(len(places), 2, dtype=torch.int64)).unbind(1)
            logits[rows, tokens] -= upload(amounts, logits.new_empty(len(amounts)))

    def _penalties(self, newest_first: array) -> dict[int, float]:
        params, allowed = self._params, self._params.allowed_length
        if len(newest_first) <= allowed:
            return {}
        repeats = _repeat_lengths(newest_first, allowed)
        limit = self._distance_to_breaker(newest_first, max(repeats.values(), default=0))
        return {
            token: math.exp(min(math.log(params.multiplier) + excess * math.log(params.base), _MAX_LOG_PENALTY))
            for token, length in repeats.items()
            if (excess := min(length, limit) - allowed) >= 0 and all(self._tails_of(token))
        }

    def _distance_to_breaker(self, newest_first: array, longest: int) -> int:
        """Return how many tokens follow the latest breaker, or `longest` if it is too far back to matter."""
        for age, token in enumerate(newest_first[: longest + self._longest_tail] if self._params.breakers else ()):
            tails = (tail for tail in self._tails_of(token) if len(tail) <= age)
            if lengths := [len(tail) for tail in tails if newest_first[age - len(tail) : age] == tail]:
                return age - max(lengths)
        return longest

    def _tails_of(self, token: int) -> list[array]:
        """Return the tokens, newest first, that complete each breaker which begins in this token."""
        if token not in self._tails:
            params, text = self._params, self._text_of(token)
            whole = [array("i")] * any(breaker in text for breaker in params.breakers)
            split = [array("i", tail[::-1]) for head, tail in params.split_breakers if text.endswith(head)]
            self._tails[token] = whole + split
        return self._tails[token]


def _repeat_lengths(newest_first: array, shortest: int) -> dict[int, int]:
    """For each token, return the length of the longest earlier copy of the sequence's end that this token followed.

    This is the Z algorithm, which takes linear time. It visits only the places where the first tokens already match.
    """
    tokens, count = np.frombuffer(newest_first, np.int32), len(newest_first)
    possible = np.ones(count, bool)
    for offset in range(min(shortest, 2)):
        possible[: count - offset] &= tokens[offset:] == tokens[offset]
    lengths: dict[int, int] = {}
    matched: dict[int, int] = {}
    left = right = 0  # The copy that reaches furthest back covers this half-open range.
    for start in np.flatnonzero(possible)[1:].tolist():
        length = min(matched.get(start - left, 0), right - start) if start < right else 0
        while start + length < count and newest_first[length] == newest_first[start + length]:
            length += 1
        matched[start] = length
        if start + length > right:
            left, right = start, start + length
        follower = newest_first[start - 1]
        lengths[follower] = max(length, lengths.get(follower, 0))
    return lengths
