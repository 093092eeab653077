"""Every unfinished request, kept here so that it outlives the engine and resumes on the next."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.cluster.client.connection import EngineLink
from tandem.cluster.client.quarantine import Record
from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request, RequestOutput

Listener = Callable[[RequestOutput, float], None]  # an output and when it arrived, by `time.perf_counter`

_IDLE = EngineOutputs(outputs=[], running=0, waiting=0, cache_tokens_used=0)
_STOPPED = "The engine stopped before the request was finished."
_GUILTY = "The engine died repeatedly while it ran this request alone, so the request was given up."

logger = logging.getLogger("ray.serve")


@dataclass(slots=True)
class _Ticket:
    request: Request
    listener: Listener
    reply: list[int] = field(default_factory=list)  # what the listener has heard
    record: Record = field(default_factory=Record)


class EngineClient:
    """Any thread may make one, read its properties or close it. The rest belongs to one event loop."""

    def __init__(self, link: Channel) -> None:
        self.closed = False
        self._link: EngineLink | None = EngineLink(link, self._hear, self._lose)
        self._report = _IDLE
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lexicon: Callable[[], GrammarVocab] | None = None
        self._ids = itertools.count()
        self._in_engine: dict[int, _Ticket] = {}
        self._held: dict[int, _Ticket] = {}  # while there is no engine, or a suspect has it; oldest first
        self._on_trial: _Ticket | None = None

    @property
    def alive(self) -> bool:
        link = self._link
        return link is not None and link.open

    @property
    def unfinished(self) -> int:
        return len(self._in_engine) + len(self._held)

    @property
    def latest(self) -> EngineOutputs:
        """The counts, with the requests that are held here."""
        report = self._report if self.alive else _IDLE
        return replace(report, waiting=report.waiting + len(self._held))

    def new_id(self) -> int:
        return next(self._ids)

    def teach(self, lexicon: Callable[[], GrammarVocab]) -> None:
        """Before a request with a grammar. Each engine is sent it once."""
        self._lexicon = lexicon

    def submit(self, request: Request, listener: Listener) -> None:
        """Unless it is cancelled, the listener always hears an output with `finish` set, if only an error."""
        self._loop = asyncio.get_running_loop()
        ticket = _Ticket(request, listener)
        if self.closed:
            _fail(ticket, _STOPPED)
        elif self._link and self._link.open and not self._on_trial:
            self._send(self._link, ticket)
        else:
            self._held[request.id] = ticket

    def cancel(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        if (ticket := self._in_engine.pop(request_id, None)) and self._link:
            self._link.post(Cancel(request_id))
            if ticket is self._on_trial:
                self._release()

    def detach(self) -> None:
        """The engine has died or hangs. Its requests wait for the next."""
        link, self._link, self._on_trial, self._report = self._link, None, None, _IDLE
        if link:
            link.close()
        present, self._in_engine = self._in_engine, {}
        self._held = _in_order(present | self._held)
        for ticket in present.values():
            ticket.record.witness(len(ticket.reply), alone=len(present) == 1)
            if ticket.record.is_guilty:
                self._convict(ticket)

    def attach(self, link: Channel, max_model_len: int) -> None:
        """A new engine, whose plan may allow less than the one that the requests were made for."""
        self.detach()
        self._link = EngineLink(link, self._hear, self._lose)
        for ticket in self._held.values():
            if len(ticket.reply) < (room := max_model_len - len(ticket.request.prompt)) < ticket.request.max_tokens:
                ticket.request = replace(ticket.request, max_tokens=room)
        self._release()

    def close(self) -> None:
        """For good: every request ends with an error."""
        self.closed = True
        if link := self._link:
            link.close()
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._fail_all)

    def _hear(self, report: EngineOutputs) -> None:
        """The path of every token."""
        self._report, tickets, now = report, self._in_engine, time.perf_counter()
        for output in report.outputs:
            if ticket := tickets.pop(output.id, None) if output.finish else tickets.get(output.id):
                ticket.reply += output.tokens
                if output.finish and ticket is self._on_trial:
                    output = self._acquit(ticket, output)
                ticket.listener(output, now)

    def _acquit(self, ticket: _Ticket, last: RequestOutput) -> RequestOutput:
        """Where only the trial has ended, the request waits for the other trials, and goes on."""
        ticket.record.clear()
        if last.finish == "length" and len(ticket.reply) < ticket.request.max_tokens:
            self._held, last = _in_order(self._held | {last.id: ticket}), replace(last, finish=None)
        self._release()
        return last

    def _release(self) -> None:
        """Send the oldest suspect by itself; if there is none, all that are held."""
        if self._link and self._link.open:
            self._on_trial = next((ticket for ticket in self._held.values() if ticket.record.is_suspect), None)
            for ticket in [self._on_trial] if self._on_trial else list(self._held.values()):
                self._send(self._link, self._held.pop(ticket.request.id))

    def _send(self, link: EngineLink, ticket: _Ticket) -> None:
        request = ticket.request
        if request.grammar and self._lexicon and not link.has_lexicon:
            link.has_lexicon = True
            link.post(self._lexicon())
        if ticket.reply:
            request = replace(request, output_tokens=list(ticket.reply))
        if ticket is self._on_trial:
            request = replace(request, max_tokens=min(request.max_tokens, ticket.record.cleared_at))
        self._in_engine[request.id] = ticket
        link.post(request)

    def _convict(self, ticket: _Ticket) -> None:
        logger.warning("A request was given up: the engine died %d times as it ran alone.", ticket.record.strikes)
        _fail(self._held.pop(ticket.request.id), _GUILTY)
        for other in self._held.values():
            other.record = Record()

    def _lose(self, link: EngineLink) -> None:
        if link is self._link and not self.closed:
            self.detach()

    def _fail_all(self) -> None:
        for tickets in (self._in_engine, self._held):
            while tickets:
                _fail(tickets.popitem()[1], _STOPPED)


def _fail(ticket: _Ticket, cause: str) -> None:
    ticket.listener(RequestOutput(ticket.request.id, [], finish="error", error=cause), time.perf_counter())


def _in_order(tickets: dict[int, _Ticket]) -> dict[int, _Ticket]:
    return {request_id: tickets[request_id] for request_id in sorted(tickets)}
