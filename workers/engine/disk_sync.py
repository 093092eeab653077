"""The steps without tokens in which all ranks read the prefix cache from disk, or save it there.

Each rank answers such a step, so the leader sends one only while no other step is in flight.
"""

import contextlib
import time
from collections.abc import Sequence

from tandem.placement.schema.plan import Plan
from tandem.workers.distributed.channel import Channel, Rendezvous
from tandem.workers.drafters.base import Drafter
from tandem.workers.kv_cache.offload import Offloader
from tandem.workers.protocol.messages import EngineOutputs, SaveCache
from tandem.workers.protocol.step import Step
from tandem.workers.runner.model_runner import ModelRunner, TargetStates
from tandem.workers.speculative.speculator import Speculator

LATE_SECONDS = 5  # A save that is this much overdue is given up.
_TARGET_SHARE = 0.8  # The rest of a save's time is left to a drafter in another process, which writes afterwards.


def request_save(rendezvous: Rendezvous, seconds: float) -> None:
    """Take the place of an engine's front end, and wait until the engine has saved its prefix cache or has died."""
    with contextlib.suppress(EOFError, OSError), contextlib.closing(Channel.connect(rendezvous, "front")) as channel:
        channel.set_timeout(seconds + LATE_SECONDS)
        channel.send(SaveCache(seconds))
        while True:
            channel.receive(EngineOutputs)


def run_transfers(step: Step, runner: ModelRunner, drafter: Drafter | Speculator | None) -> list[bool]:
    """Run a step without tokens on one rank, and return which of the target's files were intact."""
    intact = runner.host_cache.apply(step)
    if drafter:
        drafter.on_step(step, TargetStates(*(each[:0] for each in runner.target_states)))
    return intact


class DiskSync:
    """The leader's side. `ranks` has the channels of the other ranks."""

    def __init__(
        self, plan: Plan, offloader: Offloader, runner: ModelRunner, speculator: Speculator, ranks: Sequence[Channel]
    ) -> None:
        self._plan, self._offloader, self._runner = plan, offloader, runner
        self._speculator, self._ranks = speculator, ranks

    def read(self) -> None:
        """Do the reads that a waiting sequence needs, if there are any."""
        if self._offloader.is_reading:
            self._offloader.run_transfers(self._run_everywhere)

    def save(self, seconds: float) -> None:
        """Write the cached prefixes to disk, newest first, for about this long at most."""
        deadline = time.monotonic() + seconds
        self._offloader.save(self._plan, _TARGET_SHARE * seconds, self._run_everywhere)
        self._speculator.save_cache(max(deadline - time.monotonic(), 1))

    def _run_everywhere(self, step: Step) -> list[bool]:
        for channel in self._ranks:
            channel.send(step)
        results = [run_transfers(step, self._runner, self._speculator)]
        results += [channel.receive(list[bool]) for channel in self._ranks]
        return [all(each) for each in zip(*results, strict=True)]
