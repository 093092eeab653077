"""The interface that every drafter sits behind, in a shard or in an actor of its own."""

from tandem.workers.protocol.step import DraftRequest, NewSequence, Step
from tandem.workers.runner.model_runner import TargetStates


class Drafter:
    """One that works from tokens listens to `add_sequence`, `append_tokens` and `end`; one that reads the target, to `follow`."""

    sharded = False  # every rank of the last tier holds a part of it, and must be told all that the leader's is

    def capture_graphs(self) -> None:
        pass

    def warm_up(self) -> None:
        pass

    def add_sequence(self, arrival: NewSequence) -> None:
        """A slot has a new sequence, so far without tokens."""

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        """These were committed. Whatever was proposed beyond them is to be rolled back."""

    def remove_sequence(self, slot: int) -> None:
        pass

    def on_step(self, step: Step, seen: TargetStates) -> None:
        """The target has queued this step."""

    def catch_up(self) -> None:
        """No request is waiting, so work that has been put off costs nothing now."""

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        """By slot; any may be left out."""
        raise NotImplementedError
