"""Finds actors that hang. It goes by signs of work, never by how long a step takes.

Time is counted in its own rounds, so a pause of the watching process is not held against the watched.
"""

import asyncio
import math
from collections.abc import Sequence

from tandem.cluster.supervisor.actor_monitor import ActorFailed, Member
from tandem.workers.device.heartbeat import Liveness, runnable_threads

_ROUND_SECONDS = 1
_MOST_BUSY_ROUNDS = 600  # for a process that computes, or cannot be seen, but neither answers nor gets anywhere


class Watchdog:
    """For actors that work together. `head` is the one that waits for work when there is none."""

    def __init__(self, members: Sequence[Member], head: Member, patience_seconds: float) -> None:
        self._members, self._head = members, head
        self._patience = math.ceil(patience_seconds / _ROUND_SECONDS)
        self._most_busy = max(_MOST_BUSY_ROUNDS, self._patience)
        # Rounds since each answered, and those of them in which it did nothing.
        self._silent, self._frozen = dict.fromkeys(members, 0), dict.fromkeys(members, 0)
        # Rounds since the work advanced, and the latest of them in which nobody did anything.
        self._stuck = self._still = 0
        # How far each had loaded, and the rounds since that changed or any of them computed.
        self._loaded: list[float | None] = []
        self._stalled = 0

    async def watch(self) -> None:
        """Condemns the one that hangs, or the head if they wait for each other."""
        while any(member.state != "dead" for member in self._members):
            answers = {member: member.probe() for member in self._members}
            for member, vitals in answers.items():
                self._check_answer(member, vitals)
            if self._head.state == "running" and all(answers.values()):
                self._check_progress({member: vitals for member, vitals in answers.items() if vitals})
            self._check_loading(any(vitals.busy for vitals in answers.values() if vitals))
            await asyncio.sleep(_ROUND_SECONDS)

    def _check_answer(self, member: Member, vitals: Liveness | None) -> None:
        if vitals:
            self._silent[member] = self._frozen[member] = 0
            return
        self._silent[member] += 1
        # Loading may hold the interpreter for long. On this node, the system says whether a silent process works.
        self._frozen[member] += (
            not runnable_threads(member.process.pid) if member.process else member.state != "loading"
        )
        if self._frozen[member] >= self._patience or self._silent[member] >= self._most_busy:
            member.condemn(
                ActorFailed(member.name, f"it has not answered for {self._silent[member] * _ROUND_SECONDS} s")
            )

    def _check_loading(self, busy: bool) -> None:
        """Patient, since a wait for a slow disk looks the same."""
        before, self._loaded = self._loaded, [member.loaded for member in self._members]
        loading = [member for member in self._members if member.loaded is not None]
        self._stalled = self._stalled + 1 if loading and not busy and self._loaded == before else 0
        if self._stalled >= self._most_busy:
            cause = f"loading has made no progress for {self._stalled * _ROUND_SECONDS} s"
            loading[0].condemn(ActorFailed(loading[0].name, cause))

    def _check_progress(self, answers: dict[Member, Liveness]) -> None:
        if answers[self._head].idle or any(vitals.progressed for vitals in answers.values()):
            self._stuck = self._still = 0
            return
        self._stuck += 1
        self._still = 0 if any(vitals.busy for vitals in answers.values()) else self._still + 1
        if self._still >= self._patience or self._stuck >= self._most_busy:
            cause = f"a step has made no progress for {self._stuck * _ROUND_SECONDS} s"
            self._head.condemn(ActorFailed(self._head.name, cause))
