"""Detects actors that hang. It looks for signs of work, and never judges by how long a step takes.

Time is counted in the watchdog's own rounds, so a pause of this process does not count against the actors.
"""

import asyncio
import math
from collections.abc import Sequence

from tandem.cluster.supervisor.actor_monitor import ActorFailed, ActorMonitor
from tandem.workers.device.heartbeat import Liveness, runnable_threads

_ROUND_SECONDS = 1
_MAX_BUSY_ROUNDS = 600  # This limits a process that is busy or remote, but does not answer or progress.
_SHOWN_CALLS = 4


class Watchdog:
    """Watches actors that work together. `leader` is the one that waits for requests when there are none."""

    def __init__(self, actors: Sequence[ActorMonitor], leader: ActorMonitor, timeout_seconds: float) -> None:
        self._actors, self._leader = actors, leader
        self._timeout_rounds = math.ceil(timeout_seconds / _ROUND_SECONDS)
        self._max_busy_rounds = max(_MAX_BUSY_ROUNDS, self._timeout_rounds)
        # These count the rounds since each actor answered, and those in which it also used no CPU.
        self._silent, self._frozen = dict.fromkeys(actors, 0), dict.fromkeys(actors, 0)
        # These count the rounds since a step progressed, and the latest of them in which no actor was busy.
        self._stuck = self._still = 0
        # These are each actor's loaded fraction, and the rounds since one changed or an actor computed.
        self._loaded: list[float | None] = []
        self._stalled = 0
        self._stacks: dict[ActorMonitor, tuple[str, ...]] = dict.fromkeys(actors, ())

    async def watch(self) -> None:
        """Mark a hung actor as failed. If the actors are deadlocked, the leader is marked."""
        while any(actor.state != "dead" for actor in self._actors):
            answers = {actor: actor.probe() for actor in self._actors}
            for actor, liveness in answers.items():
                self._check_answer(actor, liveness)
            if self._leader.state == "running" and all(answers.values()):
                self._check_progress({actor: liveness for actor, liveness in answers.items() if liveness})
            self._check_loading({actor: liveness for actor, liveness in answers.items() if liveness})
            await asyncio.sleep(_ROUND_SECONDS)

    def _check_answer(self, actor: ActorMonitor, liveness: Liveness | None) -> None:
        if liveness:
            self._silent[actor] = self._frozen[actor] = 0
            return
        self._silent[actor] += 1
        # Loading can hold the GIL for long. For a local process, the kernel says whether it is still running.
        self._frozen[actor] += not runnable_threads(actor.process.pid) if actor.process else actor.state != "loading"
        if self._frozen[actor] >= self._timeout_rounds or self._silent[actor] >= self._max_busy_rounds:
            cause = f"it has not answered for {self._silent[actor] * _ROUND_SECONDS} s"
            actor.mark_failed(ActorFailed(actor.name, cause))

    def _check_loading(self, answers: dict[ActorMonitor, Liveness]) -> None:
        """Detect a stalled load. The limit is long, because waiting for a slow disk looks the same.

        An actor that is busy in one and the same call does not compute. It spins while it waits for its GPU.
        """
        before, self._loaded = self._loaded, [actor.loaded for actor in self._actors]
        loading = [actor for actor in self._actors if actor.loaded is not None]
        busy = {actor: liveness.stack for actor, liveness in answers.items() if liveness.busy}
        computes = any(not stack or stack != self._stacks[actor] for actor, stack in busy.items())
        self._stacks |= {actor: liveness.stack for actor, liveness in answers.items()}
        self._stalled = self._stalled + 1 if loading and not computes and self._loaded == before else 0
        if self._stalled >= self._max_busy_rounds:
            hung = next((actor for actor in loading if actor in busy), loading[0])
            cause = f"loading has made no progress for {self._stalled * _ROUND_SECONDS} s"
            if stack := self._stacks[hung]:
                state = "spinning, as it does when a GPU hangs," if hung in busy else "waiting"
                cause += f"; it is {state} in {', called by '.join(stack[:_SHOWN_CALLS])}"
            hung.mark_failed(ActorFailed(hung.name, cause))

    def _check_progress(self, answers: dict[ActorMonitor, Liveness]) -> None:
        if answers[self._leader].idle or any(liveness.progressed for liveness in answers.values()):
            self._stuck = self._still = 0
            return
        self._stuck += 1
        self._still = 0 if any(liveness.busy for liveness in answers.values()) else self._still + 1
        if self._still >= self._timeout_rounds or self._stuck >= self._max_busy_rounds:
            cause = f"a step has made no progress for {self._stuck * _ROUND_SECONDS} s"
            self._leader.mark_failed(ActorFailed(self._leader.name, cause))
