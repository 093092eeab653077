"""The interface that every drafter sits behind, in a shard or in an actor of its own."""

from tandem.workers.engine.runner import Seen
from tandem.workers.engine.step import Arrival, Ask, Step


class Drafter:
    """One that works from tokens listens to `begin`, `observe` and `end`; one that reads the target, to `follow`."""

    sharded = False  # every rank of the last tier holds a part of it, and must be told all that the leader's is

    def capture_graphs(self) -> None:
        pass

    def warm_up(self) -> None:
        pass

    def begin(self, arrival: Arrival) -> None:
        """A slot has a new sequence, so far without tokens."""

    def observe(self, slot: int, tokens: list[int]) -> None:
        """These were committed. Whatever was proposed beyond them is to be rolled back."""

    def end(self, slot: int) -> None:
        pass

    def follow(self, step: Step, seen: Seen) -> None:
        """The target has queued this step."""

    def catch_up(self) -> None:
        """No request is waiting, so work that has been put off costs nothing now."""

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        """By slot; any may be left out."""
        raise NotImplementedError
