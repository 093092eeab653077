"""Sends a generation to its client, as one JSON body or as server-sent events."""

import asyncio
from collections import defaultdict
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.api.errors import ApiError, json_response
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta

KEEP_ALIVE_SECONDS = 15.0

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the chunks.
)


class ResponseFormatter(Protocol):
    """Formats a generation's output for one protocol.

    A stream consists of `stream_start`, then `stream_chunks` for each step, then `stream_end` or `stream_error`.
    """

    @property
    def id(self) -> str | None:
        """The response's id, if the protocol gives it one."""

    def full_response(self, choices: list[Delta], generation: Generation) -> Any: ...

    def stream_start(self, generation: Generation) -> bytes: ...

    def stream_chunks(self, deltas: list[Delta]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def stream_end(self, deltas: list[Delta], generation: Generation) -> bytes: ...

    def stream_error(self, error: ApiError) -> bytes: ...


class GenerationResponse(Response):
    """The ASGI response that runs a generation. It cancels the generation if the client disconnects."""

    def __init__(self, generation: Generation, formatter: ResponseFormatter, stream: bool) -> None:
        super().__init__()
        self.generation, self.id = generation, formatter.id
        self._formatter = formatter
        self._streams = stream
        self._disconnected = self._keep_alive_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.generation:
            watcher = asyncio.create_task(self._watch_disconnect(receive))
            try:
                if self._streams:
                    await self._stream(send)
                else:
                    await (await self._full_response())(scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._disconnected = True
        self.generation.abort()

    async def _full_response(self) -> Response:
        generation = self.generation
        parts: dict[int, list[Delta]] = defaultdict(list)
        while not generation.done:
            for delta in await generation.next_deltas():
                parts[delta.index].append(delta)
        if self._disconnected:
            return Response(status_code=499)  # Only the access log sees this status.
        choices = [_merge(parts[index]) for index in sorted(parts)]
        return json_response(self._formatter.full_response(choices, generation))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            last_chunk = await self._send_chunks(send)
        except ApiError as error:
            last_chunk = self._formatter.stream_error(error)
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": last_chunk})

    async def _send_chunks(self, send: Send) -> bytes:
        """Send chunks until the generation ends, and return the last ones unsent. This loop runs for every token."""
        generation, formatter = self.generation, self._formatter
        body = formatter.stream_start(generation)
        while True:
            if body or self._keep_alive_due:
                self._keep_alive_due = False
                await send({"type": "http.response.body", "body": body or formatter.keep_alive(), "more_body": True})
            deltas = await generation.next_deltas()
            if generation.done:
                return b"" if self._disconnected else formatter.stream_end(deltas, generation)
            body = formatter.stream_chunks(deltas)

    async def _keep_alive(self) -> None:
        """Make an idle stream send something at intervals, so that it does not time out in a long queue or prefill."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            self._keep_alive_due = True
            self.generation.wake()


def _merge(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        fragments=[fragment for delta in deltas for fragment in delta.fragments],
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        offsets=[offset for delta in deltas for offset in delta.offsets],
        finish=deltas[-1].finish,
        drafted=[flag for delta in deltas for flag in delta.drafted],
        stop_string=deltas[-1].stop_string,
        prompt_logprobs=deltas[0].prompt_logprobs,
        embedding=deltas[0].embedding,
    )
