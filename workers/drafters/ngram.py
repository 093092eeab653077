"""N-gram drafting (prompt lookup), which finds the latest tokens earlier in the sequence and proposes what followed."""

import random
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from operator import mul

import numpy as np

from tandem.workers.drafters.base import Drafter, common_prefix_length
from tandem.workers.protocol.step import DraftRequest, NewSequence

_NGRAM_SIZES = (8, 4, 3, 2)
_LONG_NGRAM_SIZE = 12
_MULTIPLIERS = [random.Random(index).getrandbits(64) | 1 for index in range(_LONG_NGRAM_SIZE)]
_HASH_MASK = (1 << 64) - 1


class NgramIndex:
    """Finds the latest earlier occurrence of a growing sequence's last `size` tokens, without scanning it.

    The n-grams that the sequence starts with are hashed and sorted at once, because a prompt may be very long. Those
    that are appended later go into a dictionary.
    """

    def __init__(self, tokens: "array[int]", size: int) -> None:
        self._tokens, self._size, self._num_indexed = tokens, size, max(len(tokens), size)
        self._end_mask = (1 << len(tokens).bit_length()) - 1
        values, ends = np.array(tokens, np.uint64), np.arange(size, len(tokens), dtype=np.uint64)
        hashes = np.zeros_like(ends)
        for offset in range(size):
            hashes += values[offset : offset + len(ends)] * np.uint64(_MULTIPLIERS[offset])
        # A key's low bits hold the position at which its n-gram ends, so the latest of equal n-grams comes last.
        self._sorted = np.sort(hashes & ~np.uint64(self._end_mask) | ends).data
        self._appended: dict[bytes, int] = {}

    def distance(self) -> int:
        """Return how many tokens back the last n-gram most recently occurred, or 0 if it never did."""
        tokens, size, length = self._tokens, self._size, len(self._tokens)
        for end in range(self._num_indexed, length):
            self._appended[tokens[end - size : end].tobytes()] = end
        self._num_indexed, ngram = max(length, size), tokens[-size:]
        if found := self._appended.get(ngram.tobytes()):
            return length - found
        if index := bisect_right(self._sorted, sum(map(mul, ngram, _MULTIPLIERS)) & _HASH_MASK | self._end_mask):
            found = self._sorted[index - 1] & self._end_mask
            if tokens[found - size : found] == ngram:
                return length - found
        return 0


class NgramDrafter(Drafter):
    """Continues the longest n-gram that has occurred before."""

    def __init__(self) -> None:
        self._tokens: dict[int, array[int]] = {}
        self._indexes: dict[int, dict[int, NgramIndex]] = {}

    def add_sequence(self, sequence: NewSequence) -> None:
        self._tokens[sequence.slot], self._indexes[sequence.slot] = array("i"), {}

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        self._tokens[slot].extend(tokens)
        if not self._indexes[slot]:
            self._indexes[slot] = {size: NgramIndex(self._tokens[slot], size) for size in _NGRAM_SIZES}

    def remove_sequence(self, slot: int) -> None:
        del self._tokens[slot], self._indexes[slot]

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        return {slot: self._draft(slot, length) for slot, length in request.lengths.items()}

    def _draft(self, slot: int, count: int) -> list[int]:
        for size, index in self._indexes[slot].items():
            if distance := index.distance():  # A short match is weak evidence, so it gets a short draft.
                return _continuation(self._tokens[slot], distance, min(count, 2 * size))
        return []


class LongMatch:
    """Tracks whether a growing sequence is repeating a long earlier passage. It is cheap enough for any drafter."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = array("i", tokens)
        self._index = NgramIndex(self._tokens, _LONG_NGRAM_SIZE)
        self.distance = 0  # The match lies this many tokens back. 0 means that there is none.

    def append(self, tokens: list[int]) -> int | None:
        """Append accepted tokens. Return how many of them the match predicted, or None if there was no match."""
        predicted = common_prefix_length(self.continuation(len(tokens)), tokens) if self.distance else None
        self._tokens.extend(tokens)
        if predicted != len(tokens):
            self.distance = self._index.distance()
        return predicted

    def continuation(self, count: int) -> list[int]:
        return _continuation(self._tokens, self.distance, count)


def _continuation(tokens: "array[int]", distance: int, count: int) -> list[int]:
    """Return the tokens from `distance` back. If they reach the sequence's end, it is periodic, so they repeat."""
    start = len(tokens) - distance
    return (tokens[start : start + count].tolist() * -(-count // distance))[:count]
