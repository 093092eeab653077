"""The asyncio side of the link to one leader."""

import asyncio
import contextlib
import os
import queue
import select
import socket
import threading
from collections.abc import Callable

import msgspec

from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request

Message = Request | Cancel | GrammarVocab

HALF_REPORT_SECONDS = 5  # A leader that freezes in mid-report would hold the loop, and the watchdog with it.

_REPORTS_A_TURN = 256  # so that a flood of reports cannot starve the other tasks
_SHORT_PROMPT = 1024  # tokens: a socket that says it is writable has room for these


class EngineLink:
    """Any thread may make one, read `open` or close it. `post` belongs to one event loop, on which the callbacks run.

    Reports are read all that have arrived at once: a loop that falls behind then finds several tokens for each
    stream, and catches up by sending them together. A thread does the writes that might block.
    """

    def __init__(
        self, link: Channel, hear: Callable[[EngineOutputs], None], ended: Callable[["EngineLink"], None]
    ) -> None:
        self.has_lexicon = False
        link.set_timeout(HALF_REPORT_SECONDS, sends=False)
        self._link, self._hear, self._ended = link, hear, ended
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.RLock()
        self._open = True
        self._outbox: queue.Queue[Message | None] = queue.Queue()
        self._writable = select.poll()
        self._writable.register(link.fileno(), select.POLLOUT)
        threading.Thread(target=self._write, name="engine-writer", daemon=True).start()

    @property
    def open(self) -> bool:
        with self._lock:
            if self._loop is None:  # Before the first request, nothing else would notice the link's end.
                self._read()
        return self._open

    def post(self, message: Message) -> None:
        """Beside a busy loop, the thread waits 5 ms for the interpreter at every message; so most go out from here."""
        with self._lock:
            if not self._open:
                return
            if self._loop is None:
                self._loop = asyncio.get_running_loop()
                self._loop.add_reader(self._link.fileno(), self._read)
                os.set_blocking(self._link.fileno(), True)  # uvloop has just turned it off, and links need it.
        if _is_short(message) and not self._outbox.unfinished_tasks and self._writable.poll(0):
            self._send(message)
        else:
            self._outbox.put(message)

    def close(self) -> None:
        """No report is heard after this."""
        with self._lock:
            if not self._open:
                return
            self._open = False
            if self._loop is None or self._loop.is_closed():
                self._hang_up()
            else:
                self._loop.call_soon_threadsafe(self._leave, self._loop)

    def _read(self) -> None:
        for _ in range(_REPORTS_A_TURN):
            try:
                if not (self._open and self._link.ready()):
                    return
                report = self._link.receive(EngineOutputs)
            except (EOFError, OSError, msgspec.DecodeError):
                self.close()
                return
            self._hear(report)

    def _write(self) -> None:
        while (message := self._outbox.get()) is not None:
            self._send(message)
            self._outbox.task_done()
        self._link.close()

    def _send(self, message: Message) -> None:
        try:
            self._link.send(message)
        except OSError:
            self.close()

    def _leave(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._link.fileno())
        self._hang_up()
        self._ended(self)

    def _hang_up(self) -> None:
        # Shutting the socket down frees a writer that is stuck on a frozen engine; the writer then closes the link.
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._link.fileno())) as connection:
            connection.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)


def _is_short(message: Message) -> bool:
    if isinstance(message, Request):
        length = len(message.prompt) + len(message.output_tokens)
        return length <= _SHORT_PROMPT and not message.grammar and not message.logit_bias
    return isinstance(message, Cancel)
