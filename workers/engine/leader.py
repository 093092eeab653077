"""The leader's loop: take requests, launch a step on every rank, report what came of an earlier one."""

import contextlib
import functools
import queue
import socket
from collections import deque
from multiprocessing.connection import wait

from tandem.placement.plan import Plan
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.chorus import Chorus
from tandem.workers.drafters.remote import RemoteDrafter
from tandem.workers.engine.grammar import Grammars, steer
from tandem.workers.engine.runner import Runner
from tandem.workers.engine.scheduler import Scheduled, Scheduler
from tandem.workers.engine.transfers import Download
from tandem.workers.link import Link, Role
from tandem.workers.messages import Cancel, Generate, Lexicon, Output


class Callers:
    """Hands new links from the doorway's threads to the loop, and wakes it."""

    def __init__(self) -> None:
        self.followers: queue.Queue[Link] = queue.Queue()
        self.others: deque[tuple[Role, Link]] = deque()
        self.bell, self._rope = socket.socketpair()

    def admit(self, role: Role, link: Link) -> None:
        if role == "shard":
            self.followers.put(link)
        else:
            self.others.append((role, link))
            self._rope.send(b"!")


class Leader:
    def __init__(
        self, plan: Plan, vocabulary_size: int, runner: Runner, drafter: Drafter | None, callers: Callers
    ) -> None:
        self._plan, self._vocabulary_size = plan, vocabulary_size
        self._followers = [callers.followers.get() for _ in plan.shards[1:]]
        if drafter and drafter.sharded:
            drafter = Chorus(drafter, self._followers)
        self._runner, self._drafter, self._callers = runner, drafter, callers
        self._scheduler = Scheduler(plan.limits, plan.ctx_size, drafter)
        self._grammars = Grammars(vocabulary_size)
        self._front: Link | None = None
        self._in_flight: deque[tuple[Scheduled, Download]] = deque()
        # A second step keeps the GPU busy while the host reads the first. It takes its tokens from the device,
        # so it cannot be launched where an earlier tier has to be told them.
        self._depth = 2 if len(plan.tiers) == 1 else 1

    def run(self) -> None:
        while True:
            self._listen(block=self._scheduler.idle and not self._in_flight)
            scheduled = self._scheduler.schedule()
            steered = bool(scheduled and scheduled.step.steered)  # If so, the next masks depend on its tokens.
            if scheduled:
                for follower in self._followers:
                    follower.send(scheduled.step)
                steering = functools.partial(steer, scheduled.step, scheduled.guides) if steered else None
                download = self._runner.launch(scheduled.step, steering)
                assert download
                if self._drafter:
                    self._drafter.follow(scheduled.step, self._runner.seen)
                self._in_flight.append((scheduled, download))
            must_wait = steered or not scheduled or len(self._in_flight) == self._depth
            while self._in_flight and (must_wait or self._in_flight[0][1].done()):
                oldest, download = self._in_flight.popleft()
                self._report(self._scheduler.digest(oldest, *download.wait()))
                must_wait = steered

    def _listen(self, block: bool) -> None:
        watched: list = [self._callers.bell, *self._followers, *([self._front] if self._front else [])]
        ready = wait(watched, None if block else 0)
        if any(follower in ready for follower in self._followers):  # They never speak, so this is a closed link.
            raise ConnectionError("another shard has stopped")
        if self._callers.bell in ready:
            self._callers.bell.recv(1)
            self._welcome(*self._callers.others.popleft())
        if self._front in ready:
            self._read_requests()

    def _welcome(self, role: Role, link: Link) -> None:
        if role == "front":
            self._drop_front()
            self._front = link
        elif isinstance(self._drafter, RemoteDrafter):
            self._drafter.attach(link)
        else:
            link.close()

    def _read_requests(self) -> None:
        refused = []
        try:
            while self._front and self._front.ready():
                message = self._front.receive(Generate | Cancel | Lexicon)
                if isinstance(message, Cancel):
                    self._scheduler.cancel(message.id)
                elif isinstance(message, Lexicon):
                    self._grammars.learn(message)
                elif fault := self._fault(message) or self._grammars.fault(message):
                    refused.append(Output(message.id, [], finish="error", error=fault))
                else:
                    self._scheduler.add(message, self._grammars.guide(message))
        except (EOFError, OSError):
            self._drop_front()
        self._report(refused)

    def _fault(self, request: Generate) -> str | None:
        """The front end checks these too; here, one would take every other request down with it."""
        if not request.prompt or request.max_tokens < 1:
            return "a request needs a prompt and room for at least one token"
        if len(request.prompt) + request.max_tokens > self._plan.max_model_len:
            return f"the prompt and its completion may be {self._plan.max_model_len} tokens at most"
        if min(request.prompt) < 0 or max(request.prompt) >= self._vocabulary_size:
            return f"token ids run from 0 to {self._vocabulary_size - 1}"
        return None

    def _report(self, outputs: list[Output]) -> None:
        if self._front:
            with contextlib.suppress(OSError):  # The next read finds the link closed.
                self._front.send(self._scheduler.report(outputs))

    def _drop_front(self) -> None:
        self._scheduler.cancel()
        if self._front:
            self._front.close()
        self._front = None
