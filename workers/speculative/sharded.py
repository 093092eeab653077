"""The leader's part of a drafter that is split with the target."""

from collections.abc import Sequence

from tandem.workers.distributed.channel import Channel
from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import DraftRequest, Step
from tandem.workers.runner.model_runner import TargetStates


class ShardedDrafter(Drafter):
    """The other ranks follow each step by themselves, but have to be asked for drafts."""

    def __init__(self, own: Drafter, followers: Sequence[Channel]) -> None:
        self._own, self._followers = own, followers

    def on_step(self, step: Step, seen: TargetStates) -> None:
        self._own.on_step(step, seen)

    def propose(self, ask: DraftRequest) -> dict[int, list[int]]:
        for follower in self._followers:
            follower.send(ask)
        return self._own.propose(ask)
