"""The leader's loop: take requests, launch a step on every rank, report what came of an earlier one."""

import contextlib
import functools
import queue
import select
import socket
from collections import deque
from typing import NoReturn

from tandem.placement.schema.plan import Plan
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel, Role, encode
from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.grammar import GrammarCompiler, steer
from tandem.workers.engine.scheduler import Scheduled, Scheduler
from tandem.workers.protocol.messages import Cancel, GrammarVocab, Request, RequestOutput
from tandem.workers.runner.model_runner import ModelRunner
from tandem.workers.runner.transfers import Download
from tandem.workers.speculative.remote import RemoteDrafter
from tandem.workers.speculative.sharded import ShardedDrafter

# An earlier tier stops reading while it waits for the last. What it is told meanwhile must fit its socket's buffer.
_MOST_BYTES_AHEAD = 1 << 16


class Callers:
    """Hands new links from the doorway's threads to the loop, and wakes it."""

    def __init__(self) -> None:
        self.followers: queue.Queue[Channel] = queue.Queue()
        self.others: deque[tuple[Role, Channel]] = deque()
        self.bell, self._rope = socket.socketpair()

    def admit(self, role: Role, link: Channel) -> None:
        if role == "shard":
            self.followers.put(link)
        else:
            self.others.append((role, link))
            self._rope.send(b"!")


class EngineCore:
    def __init__(
        self, plan: Plan, vocabulary_size: int, runner: ModelRunner, drafter: Drafter | None, callers: Callers
    ) -> None:
        self._plan, self._vocabulary_size = plan, vocabulary_size
        links = [callers.followers.get() for _ in plan.shards[1:]]
        ranks = {link: link.receive(int) for link in links}
        self._partners = [link for link in links if ranks[link] > plan.leader]
        self._earlier_tiers = sorted((link for link in links if ranks[link] < plan.leader), key=ranks.__getitem__)
        if drafter and drafter.sharded:
            drafter = ShardedDrafter(drafter, self._partners)
        self._runner, self._drafter, self._callers = runner, drafter, callers
        self._scheduler = Scheduler(plan.engine_config, plan.ctx_size, drafter, tiers=len(plan.tiers))
        self._grammars = GrammarCompiler(vocabulary_size)
        self._front: Channel | None = None
        self._unreported: list[RequestOutput] | None = None
        if isinstance(drafter, RemoteDrafter):
            drafter.meanwhile = self._report_digested
        self._sockets = select.poll()
        self._sockets.register(callers.bell, select.POLLIN)
        for link in links:
            self._sockets.register(link, select.POLLIN)

    def run(self) -> NoReturn:
        if self._earlier_tiers:
            self._run_tiers()
        self._run_one_tier()

    def _run_one_tier(self) -> NoReturn:
        """A second step keeps the GPU busy while the host reads the first. It takes its tokens from the device."""
        in_flight: deque[tuple[Scheduled, Download]] = deque()
        while True:
            self._listen(block=self._scheduler.idle and not in_flight)
            scheduled = self._scheduler.schedule()
            self._report_digested()
            steered = bool(scheduled and scheduled.step.steered)  # If so, the next masks depend on its tokens.
            if scheduled:
                in_flight.append((scheduled, self._launch(scheduled)))
            must_wait = steered or not scheduled or len(in_flight) == 2
            while in_flight and (must_wait or in_flight[0][1].done()):
                oldest, download = in_flight.popleft()
                self._report_digested()
                self._unreported = self._scheduler.update_from_output(oldest, *download.wait())
                must_wait = steered
            if in_flight or self._scheduler.idle or not isinstance(self._drafter, RemoteDrafter):
                self._report_digested()  # Or else once the drafter has been asked, since the device waits for that.

    def _run_tiers(self) -> NoReturn:
        """The earlier tiers start on a step at once, and the last in its turn, so that each has one to work on."""
        ahead: deque[tuple[Scheduled, int]] = deque()  # and the size of its message

        def finish_oldest() -> None:
            oldest, _ = ahead.popleft()
            self._report(self._scheduler.update_from_output(oldest, *self._launch(oldest).wait()))

        while True:
            self._listen(block=self._scheduler.idle and not ahead)
            while len(ahead) < len(self._plan.tiers) and (scheduled := self._scheduler.schedule()):
                message = encode(scheduled.step)
                while ahead and sum(size for _, size in ahead) - ahead[0][1] + len(message) > _MOST_BYTES_AHEAD:
                    finish_oldest()
                for follower in self._earlier_tiers:
                    follower.send_encoded(message)
                ahead.append((scheduled, len(message)))
            if ahead:
                finish_oldest()

    def _launch(self, scheduled: Scheduled) -> Download:
        """In the last tier."""
        step = scheduled.step
        HEARTBEAT.beats += 1
        for partner in self._partners:
            partner.send(step)
        download = self._runner.launch(step, functools.partial(steer, step, scheduled.guides) if step.steered else None)
        assert download
        if self._drafter:
            self._drafter.on_step(step, self._runner.target_states)
        return download

    def _listen(self, block: bool) -> None:
        if block and self._drafter and not self._sockets.poll(0):
            self._drafter.catch_up()
        with HEARTBEAT.rest:
            ready = self._sockets.poll(None if block else 0)
        if not ready:
            return
        numbers = {number for number, _ in ready}
        if any(link.fileno() in numbers for link in self._partners + self._earlier_tiers):  # They never speak.
            raise ConnectionError("another shard has stopped")
        if self._callers.bell.fileno() in numbers:
            self._callers.bell.recv(1)
            self._welcome(*self._callers.others.popleft())
        if self._front and self._front.fileno() in numbers:
            self._read_requests()

    def _welcome(self, role: Role, link: Channel) -> None:
        if role == "front":
            self._drop_front()
            self._front = link
            self._sockets.register(link, select.POLLIN)
        elif isinstance(self._drafter, RemoteDrafter):
            self._drafter.attach(link)
        else:
            link.close()

    def _read_requests(self) -> None:
        refused = []
        try:
            while self._front and self._front.ready():
                with HEARTBEAT.rest:
                    message = self._front.receive(Request | Cancel | GrammarVocab)
                if isinstance(message, Cancel):
                    self._scheduler.cancel(message.id)
                elif isinstance(message, GrammarVocab):
                    self._grammars.set_vocab(message)
                elif fault := self._fault(message) or self._grammars.fault(message):
                    refused.append(RequestOutput(message.id, [], finish="error", error=fault))
                else:
                    self._scheduler.add(message, self._grammars.matcher(message))
        except (EOFError, OSError):
            self._drop_front()
        self._report(refused)

    def _fault(self, request: Request) -> str | None:
        """The front end checks these too; here, one would take every other request down with it."""
        if not request.prompt or request.max_tokens <= len(request.output_tokens):
            return "a request needs a prompt and room for at least one token"
        if len(request.prompt) + request.max_tokens > self._plan.max_model_len:
            return f"the prompt and its completion may be {self._plan.max_model_len} tokens at most"
        tokens = request.prompt + request.output_tokens
        if min(tokens) < 0 or max(tokens) >= self._vocabulary_size:
            return f"token ids run from 0 to {self._vocabulary_size - 1}"
        return None

    def _report_digested(self) -> None:
        if self._unreported is not None:
            self._report([])

    def _report(self, outputs: list[RequestOutput]) -> None:
        outputs, self._unreported = [*(self._unreported or ()), *outputs], None
        if self._front:
            with contextlib.suppress(OSError), HEARTBEAT.rest:  # The next read finds the link closed.
                self._front.send(self._scheduler.report(outputs))

    def _drop_front(self) -> None:
        self._scheduler.cancel()
        if self._front:
            self._sockets.unregister(self._front)
            self._front.close()
        self._front = self._unreported = None
