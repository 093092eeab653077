"""Sends requests to the engine and routes their outputs back.

The client keeps every unfinished request with its tokens so far, so that a request resumes after an engine restart.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.cluster.client.connection import EngineConnection
from tandem.cluster.client.quarantine import CrashRecord
from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.messages import Cancel, EngineOutputs, GrammarVocab, Request, RequestOutput

OutputCallback = Callable[[RequestOutput, float], None]  # The float is the arrival time, from `time.perf_counter`.

_IDLE = EngineOutputs(outputs=[], running=0, waiting=0, cache_tokens_used=0)
_STOPPED = "The engine stopped before the request was finished."
_CRASHED = "The engine died repeatedly while it ran this request alone, so the request was given up."

logger = logging.getLogger("ray.serve")


@dataclass(slots=True)
class _RequestState:
    request: Request
    callback: OutputCallback
    output_tokens: list[int] = field(default_factory=list)
    crashes: CrashRecord = field(default_factory=CrashRecord)


class EngineClient:
    """The front end's handle on the engine, which stays valid across restarts.

    Any thread may create it, read its properties or close it. All other calls must come from one event loop.
    """

    def __init__(self, channel: Channel) -> None:
        self.closed = False
        self.has_generated = False  # The engine that was attached last has produced a token.
        # A request that `needs_vocab` needs this to be set. Each engine is sent the result once.
        self.grammar_vocab: Callable[[], GrammarVocab] | None = None
        self._connection: EngineConnection | None = EngineConnection(channel, self._on_outputs, self._on_disconnect)
        self._latest = _IDLE
        self._restored_before = self._read_before = 0  # These are the counts of the engines that have died.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ids = itertools.count()
        self._in_engine: dict[int, _RequestState] = {}
        # Requests wait here, oldest first, while the engine is down or runs a quarantined request.
        self._pending: dict[int, _RequestState] = {}
        self._isolated: _RequestState | None = None  # This quarantined request has the engine to itself.

    @property
    def alive(self) -> bool:
        connection = self._connection
        return connection is not None and connection.open

    @property
    def unfinished(self) -> int:
        return len(self._in_engine) + len(self._pending)

    @property
    def latest(self) -> EngineOutputs:
        """The engine's latest load figures. Pending requests count as waiting, and totals include earlier engines."""
        latest = self._latest if self.alive else _IDLE
        return replace(
            latest,
            waiting=latest.waiting + len(self._pending),
            restored_tokens=self._restored_before + self._latest.restored_tokens,
            read_tokens=self._read_before + self._latest.read_tokens,
        )

    def new_id(self) -> int:
        return next(self._ids)

    def submit(self, request: Request, callback: OutputCallback) -> None:
        """Start a request. Unless it is cancelled, its last output has `finish` set, even if the engine fails."""
        self._loop = asyncio.get_running_loop()
        state = _RequestState(request, callback)
        if self.closed:
            _fail(state, _STOPPED)
        elif self._connection and self._connection.open and not self._isolated:
            self._send(self._connection, state)
        else:
            self._pending[request.id] = state

    def cancel(self, request_id: int) -> None:
        self._pending.pop(request_id, None)
        if (state := self._in_engine.pop(request_id, None)) and self._connection:
            self._connection.send(Cancel(request_id))
            if state is self._isolated:
                self._send_pending()

    def detach(self) -> None:
        """Disconnect from an engine that has died or hangs. Its requests wait for the next engine."""
        self._restored_before += self._latest.restored_tokens
        self._read_before += self._latest.read_tokens
        connection, self._connection, self._isolated, self._latest = self._connection, None, None, _IDLE
        if connection:
            connection.close()
        interrupted, self._in_engine = self._in_engine, {}
        self._pending = _oldest_first(interrupted | self._pending)
        for state in interrupted.values():
            state.crashes.add_crash(len(state.output_tokens), alone=len(interrupted) == 1)
            if state.crashes.should_fail:
                self._give_up(state)

    def attach(self, channel: Channel, max_model_len: int) -> None:
        """Resume the pending requests on a new engine, whose context may be shorter than the old one's."""
        self.detach()
        self.has_generated = False
        self._connection = EngineConnection(channel, self._on_outputs, self._on_disconnect)
        for state in self._pending.values():
            room = max_model_len - len(state.request.prompt)
            if len(state.output_tokens) < room < state.request.max_tokens:
                state.request = replace(state.request, max_tokens=room)
        self._send_pending()

    def close(self) -> None:
        """Disconnect permanently. Every unfinished request ends with an error."""
        self.closed = True
        if connection := self._connection:
            connection.close()
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._fail_all)

    def _on_outputs(self, step: EngineOutputs) -> None:
        """Hand each output to its request's callback. This runs for every token."""
        self._latest, states, now = step, self._in_engine, time.perf_counter()
        if not self.has_generated:
            self.has_generated = any(output.tokens for output in step.outputs)
        for output in step.outputs:
            if state := states.pop(output.id, None) if output.finish else states.get(output.id):
                state.output_tokens += output.tokens
                if output.finish and state is self._isolated:
                    output = self._end_quarantine(state, output)
                state.callback(output, now)

    def _end_quarantine(self, state: _RequestState, last: RequestOutput) -> RequestOutput:
        """Release the isolated request. If only the quarantine's limit ended it, it becomes pending again."""
        state.crashes.release()
        if last.finish == "length" and len(state.output_tokens) < state.request.max_tokens:
            self._pending, last = _oldest_first(self._pending | {last.id: state}), replace(last, finish=None)
        self._send_pending()
        return last

    def _send_pending(self) -> None:
        """Send the oldest quarantined request alone, or all pending requests if none is quarantined."""
        if self._connection and self._connection.open:
            self._isolated = next((state for state in self._pending.values() if state.crashes.is_quarantined), None)
            for state in [self._isolated] if self._isolated else list(self._pending.values()):
                self._send(self._connection, self._pending.pop(state.request.id))

    def _send(self, connection: EngineConnection, state: _RequestState) -> None:
        request = state.request
        if request.needs_vocab and self.grammar_vocab and not connection.has_grammar_vocab:
            connection.has_grammar_vocab = True
            connection.send(self.grammar_vocab())
        if state.output_tokens:
            request = replace(request, output_tokens=list(state.output_tokens))
        if state is self._isolated:
            request = replace(request, max_tokens=min(request.max_tokens, state.crashes.release_length))
        self._in_engine[request.id] = state
        connection.send(request)

    def _give_up(self, state: _RequestState) -> None:
        """Fail the request that crashes the engine. That explains the crashes, so the others' records are reset."""
        logger.warning("A request was given up: the engine died %d times as it ran alone.", state.crashes.solo_crashes)
        _fail(self._pending.pop(state.request.id), _CRASHED)
        for other in self._pending.values():
            other.crashes = CrashRecord()

    def _on_disconnect(self, connection: EngineConnection) -> None:
        if connection is self._connection and not self.closed:
            self.detach()

    def _fail_all(self) -> None:
        for states in (self._in_engine, self._pending):
            while states:
                _fail(states.popitem()[1], _STOPPED)


def _fail(state: _RequestState, cause: str) -> None:
    state.callback(RequestOutput(state.request.id, [], finish="error", error=cause), time.perf_counter())


def _oldest_first(states: dict[int, _RequestState]) -> dict[int, _RequestState]:
    return {request_id: states[request_id] for request_id in sorted(states)}
