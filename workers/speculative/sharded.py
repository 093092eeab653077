"""The leader's side of a drafter that is sharded across the ranks of the last tier, such as MTP."""

from collections.abc import Sequence

from tandem.workers.distributed.channel import Channel
from tandem.workers.drafters.base import Drafter
from tandem.workers.protocol.step import DraftRequest, Step
from tandem.workers.runner.model_runner import TargetStates


class ShardedDrafter(Drafter):
    """Forwards each draft request to the other ranks. They already receive the steps, and pass those to their part."""

    def __init__(self, local: Drafter, other_ranks: Sequence[Channel]) -> None:
        self._local, self._other_ranks = local, other_ranks

    def on_step(self, step: Step, states: TargetStates) -> None:
        self._local.on_step(step, states)

    def dispatch(self, request: DraftRequest) -> None:
        for channel in self._other_ranks:
            channel.send(request)

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        return self._local.propose(request)
