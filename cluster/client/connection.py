"""Drives an engine's blocking channel from an asyncio event loop."""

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
from tandem.workers.protocol.images import ImageStore
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request

Message = Request | Cancel | GrammarVocab

# An engine that freezes in the middle of a message would otherwise block the event loop, and the watchdog on it.
READ_TIMEOUT_SECONDS = 5

_MAX_READS_AT_ONCE = 256  # A flood of outputs must not starve the loop's other tasks.
_SHORT_PROMPT_TOKENS = 1024  # A socket that polls as writable has room for a request of this length.


class EngineConnection:
    """The connection to one engine process.

    Any thread may create it, read `open` or close it. `send` must come from one event loop, which also runs the
    callbacks. The loop reads all messages that have arrived at once. If it falls behind, it then finds several tokens
    for each stream and catches up by sending them together. A thread does the writes that might block.
    """

    def __init__(
        self,
        channel: Channel,
        on_outputs: Callable[[EngineOutputs], None],
        on_close: Callable[["EngineConnection"], None],
    ) -> None:
        self.has_grammar_vocab = False
        channel.set_timeout(READ_TIMEOUT_SECONDS, sends=False)
        self._channel, self._on_outputs, self._on_close = channel, on_outputs, on_close
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.RLock()
        self._open = True
        self._image_store = ImageStore()
        self._outbox: queue.Queue[Message | None] = queue.Queue()
        self._writable = select.poll()
        self._writable.register(channel.fileno(), select.POLLOUT)
        threading.Thread(target=self._drain_outbox, name="engine-writer", daemon=True).start()

    @property
    def open(self) -> bool:
        with self._lock:
            if self._loop is None:  # No reader runs before the first request, so only this notices a disconnect.
                self._read()
        return self._open

    def send(self, message: Message) -> None:
        """Send a message without blocking the loop.

        A short message is written directly, because the writer thread waits 5 ms for the GIL when the loop is busy.
        """
        with self._lock:
            if not self._open:
                return
            if self._loop is None:
                self._loop = asyncio.get_running_loop()
                self._loop.add_reader(self._channel.fileno(), self._read)
                os.set_blocking(self._channel.fileno(), True)  # uvloop has just cleared this, and a channel needs it.
        if isinstance(message, Request) and message.images:
            message = msgspec.structs.replace(message, images=self._image_store.for_sending(message.images))
        if _is_short(message) and not self._outbox.unfinished_tasks and self._writable.poll(0):
            self._write(message)
        else:
            self._outbox.put(message)

    def close(self) -> None:
        """Close the connection. No output is delivered after this call."""
        with self._lock:
            if not self._open:
                return
            self._open = False
            if self._loop is None or self._loop.is_closed():
                self._shut_down()
            else:
                self._loop.call_soon_threadsafe(self._close_on_loop, self._loop)

    def _read(self) -> None:
        for _ in range(_MAX_READS_AT_ONCE):
            try:
                if not (self._open and self._channel.ready()):
                    return
                outputs = self._channel.receive(EngineOutputs)
            except (EOFError, OSError, msgspec.DecodeError):
                self.close()
                return
            self._on_outputs(outputs)

    def _drain_outbox(self) -> None:
        while (message := self._outbox.get()) is not None:
            self._write(message)
            self._outbox.task_done()
        self._channel.close()

    def _write(self, message: Message) -> None:
        try:
            self._channel.send(message)
        except OSError:
            self.close()

    def _close_on_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._channel.fileno())
        self._shut_down()
        self._on_close(self)

    def _shut_down(self) -> None:
        # The shutdown frees a writer thread that is stuck on a frozen engine. That thread then closes the channel.
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._channel.fileno())) as connection:
            connection.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)


def _is_short(message: Message) -> bool:
    if isinstance(message, Request):
        length = len(message.prompt) + len(message.output_tokens)
        return length <= _SHORT_PROMPT_TOKENS and not (message.grammar or message.logit_bias or message.images)
    return isinstance(message, Cancel)
