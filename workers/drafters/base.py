"""The interface that every drafter sits behind, in a shard or in an actor of its own."""

from typing import Protocol

from tandem.workers.engine.step import Arrival


class Drafter(Protocol):
    def begin(self, arrival: Arrival) -> None:
        """A slot has a new sequence, so far without tokens."""

    def observe(self, slot: int, tokens: list[int]) -> None:
        """These were committed. Whatever was proposed beyond them is to be rolled back."""

    def propose(self, counts: dict[int, int]) -> dict[int, list[int]]:
        """Up to so many tokens to follow each slot's. A slot may be left out."""

    def end(self, slot: int) -> None: ...
