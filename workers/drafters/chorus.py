"""The leader's part of a drafter that is split with the target."""

from collections.abc import Sequence

from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.runner import Seen
from tandem.workers.engine.step import Ask, Step
from tandem.workers.link import Link


class Chorus(Drafter):
    """The other ranks follow each step by themselves, but have to be asked for drafts."""

    def __init__(self, own: Drafter, followers: Sequence[Link]) -> None:
        self._own, self._followers = own, followers

    def follow(self, step: Step, seen: Seen) -> None:
        self._own.follow(step, seen)

    def propose(self, ask: Ask) -> dict[int, list[int]]:
        for follower in self._followers:
            follower.send(ask)
        return self._own.propose(ask)
