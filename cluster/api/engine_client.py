"""The asyncio side of the link to the leader."""

import asyncio
import contextlib
import itertools
import logging
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from tandem.workers.link import Link
from tandem.workers.messages import Cancel, Generate, Lexicon, Output, Report

Listener = Callable[[Output, float], None]  # an output and when it arrived, by `time.perf_counter`
_Message = Generate | Cancel | Lexicon

_REPORTS_A_TURN = 256  # so that a flood of reports cannot starve the other tasks
_SHORT_PROMPT = 1024  # tokens: a socket that says it is writable has room for these
_IDLE = Report(outputs=[], running=0, waiting=0, cache_tokens_used=0)

logger = logging.getLogger(__name__)


class EngineClient:
    """Any thread may make one, read its properties or close it. `submit` and `cancel` belong to one event loop.

    Reports are read on that loop, all that have arrived at once: a loop that falls behind then finds several
    tokens for each stream, and catches up by sending them together. A thread does the writes that might block.
    """

    def __init__(self, link: Link) -> None:
        self.latest = _IDLE
        self._link = link
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.RLock()
        self._open = True
        self._has_lexicon = False
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._outbox: queue.Queue[_Message | None] = queue.Queue()
        self._writable = select.poll()
        self._writable.register(link.fileno(), select.POLLOUT)
        threading.Thread(target=self._write, name="engine-writer", daemon=True).start()

    @property
    def alive(self) -> bool:
        with self._lock:
            if self._loop is None:  # Before the first request, nothing else would notice the link's end.
                self._read()
        return self._open

    def new_id(self) -> int:
        return next(self._ids)

    def teach(self, lexicon: Callable[[], Lexicon]) -> None:
        """Before a request with a grammar. It is sent only once."""
        if not self._has_lexicon:
            self._has_lexicon = True
            self._post(lexicon())

    def submit(self, request: Generate, listener: Listener) -> None:
        """Unless it is cancelled, the listener always hears an output with `finish` set, if only an error."""
        with self._lock:
            if not self._open:
                listener(_failure(request.id), time.perf_counter())
                return
            if self._loop is None:
                self._loop = asyncio.get_running_loop()
                self._loop.add_reader(self._link.fileno(), self._read)
                os.set_blocking(self._link.fileno(), True)  # uvloop has just turned it off, and links need it.
            self._listeners[request.id] = listener
        self._post(request)

    def cancel(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None):
            self._post(Cancel(request_id))

    def close(self) -> None:
        """End every request with an error and drop the link."""
        with self._lock:
            if not self._open:
                return
            self._open = False
            if self._loop is None or self._loop.is_closed():
                self._hang_up()
            else:
                self._loop.call_soon_threadsafe(self._abandon, self._loop)

    def _read(self) -> None:
        listeners = self._listeners
        for _ in range(_REPORTS_A_TURN):
            try:
                if not (self._open and self._link.ready()):
                    return
                self.latest = report = self._link.receive(Report)
            except (EOFError, OSError, msgspec.DecodeError) as error:
                logger.warning("The link to the engine ended: %r", error)
                self.close()
                return
            now = time.perf_counter()
            for output in report.outputs:
                if listener := listeners.pop(output.id, None) if output.finish else listeners.get(output.id):
                    listener(output, now)

    def _post(self, message: _Message) -> None:
        """Beside a busy loop, the thread waits 5 ms for the interpreter at every message; so most go out from here."""
        if _is_short(message) and not self._outbox.unfinished_tasks and self._writable.poll(0):
            self._send(message)
        else:
            self._outbox.put(message)

    def _write(self) -> None:
        while (message := self._outbox.get()) is not None:
            self._send(message)
            self._outbox.task_done()
        self._link.close()

    def _send(self, message: _Message) -> None:
        try:
            self._link.send(message)
        except OSError:
            self.close()

    def _abandon(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._link.fileno())
        self._hang_up()
        while self._listeners:
            request_id, listener = self._listeners.popitem()
            listener(_failure(request_id), time.perf_counter())

    def _hang_up(self) -> None:
        self.latest = _IDLE
        # Shutting the socket down frees a writer that is stuck on a frozen engine; the writer then closes the link.
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._link.fileno())) as connection:
            connection.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)


def _is_short(message: _Message) -> bool:
    if isinstance(message, Generate):
        return len(message.prompt) <= _SHORT_PROMPT and not message.grammar and not message.logit_bias
    return isinstance(message, Cancel)


def _failure(request_id: int) -> Output:
    return Output(request_id, [], finish="error", error="The engine stopped before the request was finished.")
