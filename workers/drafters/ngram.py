"""Drafts by finding the newest tokens earlier in the sequence, and proposing what followed them there."""

from array import array

from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.step import Arrival, Ask

_MATCH_LENGTHS = (8, 4, 3, 2)
_TOKEN_BYTES = array("i").itemsize


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        # As bytes, a sequence is searched in C and needs no index.
        self._texts: dict[int, bytearray] = {}

    def begin(self, arrival: Arrival) -> None:
        self._texts[arrival.slot] = bytearray()

    def observe(self, slot: int, tokens: list[int]) -> None:
        self._texts[slot] += array("i", tokens).tobytes()

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        return {slot: _continuation(self._texts[slot], count) for slot, count in ask.counts.items()}

    def end(self, slot: int) -> None:
        del self._texts[slot]


def _continuation(text: bytearray, count: int) -> list[int]:
    for length in _MATCH_LENGTHS:
        newest = text[-length * _TOKEN_BYTES :]
        found = text.rfind(newest, 0, len(text) - _TOKEN_BYTES)
        while found > 0 and found % _TOKEN_BYTES:
            found = text.rfind(newest, 0, found + len(newest) - 1)
        if found >= 0:
            count = min(count, 2 * length)  # A short match is weak evidence.
            start = found + len(newest)
            following = array("i", text[start : start + count * _TOKEN_BYTES]).tolist()
            return (following * count)[:count]  # A match that runs into the end is a cycle.
    return []
