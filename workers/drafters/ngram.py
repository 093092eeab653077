"""Drafts by finding the newest tokens earlier in the sequence, and proposing what followed them there."""

from array import array
from collections.abc import Sequence

from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import DraftRequest, NewSequence

_MATCH_LENGTHS = (8, 4, 3, 2)
_LONG_MATCH = 12
_SEARCHED_A_TOKEN = 4096  # A longer sequence is searched less often.
_TOKEN_BYTES = array("i").itemsize


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        # As bytes, a sequence is searched in C and needs no index.
        self._texts: dict[int, bytearray] = {}

    def add_sequence(self, arrival: NewSequence) -> None:
        self._texts[arrival.slot] = bytearray()

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        self._texts[slot] += array("i", tokens).tobytes()

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        return {slot: _continuation(self._texts[slot], count) for slot, count in ask.lengths.items()}

    def remove_sequence(self, slot: int) -> None:
        del self._texts[slot]


class LongMatch:
    """Where a growing sequence is repeating itself at length. It is cheap enough to follow beside any drafter."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens, self._text = tokens, bytearray()
        self._distance = 0  # back to the match, if there is one
        self._followed = self._next_search = 0

    def follow(self) -> bool:
        """Whether the sequence, as it now stands, has one."""
        tokens, since, distance = self._tokens, self._followed, self._distance
        self._followed = length = len(tokens)
        if distance and tokens[since:] != tokens[since - distance : length - distance]:
            self._distance = 0
        if not self._distance and length >= self._next_search:
            self._text += array("i", tokens[len(self._text) // _TOKEN_BYTES :]).tobytes()
            self._distance = _distance(self._text, _LONG_MATCH)
            self._next_search = length + max(4, length // _SEARCHED_A_TOKEN)
        return self._distance > 0

    def continuation(self, count: int) -> list[int]:
        start = self._followed - self._distance
        return _repeated(list(self._tokens[start : start + count]), count)


def _continuation(text: bytearray, count: int) -> list[int]:
    for length in _MATCH_LENGTHS:
        if distance := _distance(text, length):
            count = min(count, 2 * length)  # A short match is weak evidence.
            start = len(text) - distance * _TOKEN_BYTES
            return _repeated(array("i", text[start : start + count * _TOKEN_BYTES]).tolist(), count)
    return []


def _distance(text: bytearray, length: int) -> int:
    """In tokens, back to where the newest `length` last came; 0 if they did not."""
    newest = text[-length * _TOKEN_BYTES :]
    found = text.rfind(newest, 0, len(text) - _TOKEN_BYTES)
    while found > 0 and found % _TOKEN_BYTES:
        found = text.rfind(newest, 0, found + len(newest) - 1)
    return (len(text) - len(newest) - found) // _TOKEN_BYTES if found >= 0 else 0


def _repeated(following: list[int], count: int) -> list[int]:
    """A match that runs into the end is a cycle."""
    return (following * count)[:count]
