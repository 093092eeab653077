"""N-gram drafting (prompt lookup), which finds the latest tokens earlier in the sequence and proposes what followed."""

from array import array
from collections.abc import Sequence

from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import DraftRequest, NewSequence

_NGRAM_SIZES = (8, 4, 3, 2)
_LONG_NGRAM_SIZE = 12
_SEARCH_BUDGET = 4096  # `LongMatch` searches about this many tokens per new token, so a long sequence less often.
_TOKEN_BYTES = array("i").itemsize


class NgramDrafter(Drafter):
    """Keeps each sequence as bytes, which `rfind` searches fast enough without an index."""

    def __init__(self) -> None:
        self._texts: dict[int, bytearray] = {}

    def add_sequence(self, sequence: NewSequence) -> None:
        self._texts[sequence.slot] = bytearray()

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        self._texts[slot] += array("i", tokens).tobytes()

    def remove_sequence(self, slot: int) -> None:
        del self._texts[slot]

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        return {slot: _continuation(self._texts[slot], length) for slot, length in request.lengths.items()}


class LongMatch:
    """Tracks whether a growing sequence is repeating a long earlier passage. It is cheap enough for any drafter."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens, self._text = tokens, bytearray()
        self._distance = 0  # The match lies this many tokens back. 0 means that there is none.
        self._length = self._next_search = 0

    def update(self) -> bool:
        """Take the sequence's new tokens into account, and return whether it has a match."""
        tokens, start, distance = self._tokens, self._length, self._distance
        self._length = length = len(tokens)
        if distance and tokens[start:] != tokens[start - distance : length - distance]:
            self._distance = 0
        if not self._distance and length >= self._next_search:
            self._text += array("i", tokens[len(self._text) // _TOKEN_BYTES :]).tobytes()
            self._distance = _match_distance(self._text, _LONG_NGRAM_SIZE)
            self._next_search = length + max(4, length // _SEARCH_BUDGET)
        return self._distance > 0

    def continuation(self, count: int) -> list[int]:
        start = self._length - self._distance
        return _cycle(list(self._tokens[start : start + count]), count)


def _continuation(text: bytearray, count: int) -> list[int]:
    for size in _NGRAM_SIZES:
        if distance := _match_distance(text, size):
            count = min(count, 2 * size)  # A short match is weak evidence.
            start = len(text) - distance * _TOKEN_BYTES
            return _cycle(array("i", text[start : start + count * _TOKEN_BYTES]).tolist(), count)
    return []


def _match_distance(text: bytearray, size: int) -> int:
    """Return how many tokens back the last `size` tokens most recently occurred, or 0 if they never did."""
    ngram = text[-size * _TOKEN_BYTES :]
    found = text.rfind(ngram, 0, len(text) - _TOKEN_BYTES)
    while found > 0 and found % _TOKEN_BYTES:
        found = text.rfind(ngram, 0, found + len(ngram) - 1)
    return (len(text) - len(ngram) - found) // _TOKEN_BYTES if found >= 0 else 0


def _cycle(tokens: list[int], count: int) -> list[int]:
    """Repeat the tokens up to `count`. A continuation that reaches the sequence's end means that it is periodic."""
    return (tokens * count)[:count]
