"""Sending a generation to its client, whole or as server-sent events."""

import asyncio
from collections import defaultdict
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.api.errors import ApiError, json_response
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Delta

KEEP_ALIVE_SECONDS = 15.0

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
)


class Shape(Protocol):
    """How a route spells its answer. A stream is `opening`, `events` for each step, then `ending` or `failure`."""

    def whole(self, choices: list[Delta], generation: Generation) -> dict[str, Any]: ...

    def opening(self, generation: Generation) -> bytes: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def ending(self, deltas: list[Delta], generation: Generation) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


class Reply(Response):
    def __init__(self, generation: Generation, shape: Shape, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._shape = shape
        self._streams = stream
        self._left = self._keep_alive_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            watcher = asyncio.create_task(self._notice_leaving(receive))
            try:
                if self._streams:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
            finally:
                watcher.cancel()

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._generation.abandon()

    async def _whole(self) -> Response:
        generation = self._generation
        parts: dict[int, list[Delta]] = defaultdict(list)
        while not generation.done:
            for delta in await generation.next():
                parts[delta.index].append(delta)
        if self._left:
            return Response(status_code=499)  # Only the access log sees it.
        return json_response(self._shape.whole([_join(parts[index]) for index in sorted(parts)], generation))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        keep_alive = asyncio.create_task(self._wake_now_and_then())
        try:
            ending = await self._send_chunks(send)
        except ApiError as error:
            ending = self._shape.failure(error)
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _send_chunks(self, send: Send) -> bytes:
        """The path of every token. Returns the stream's ending, which goes out in one piece."""
        generation, shape = self._generation, self._shape
        body = shape.opening(generation)
        while True:
            if body or self._keep_alive_due:
                self._keep_alive_due = False
                await send({"type": "http.response.body", "body": body or shape.keep_alive(), "more_body": True})
            deltas = await generation.next()
            if generation.done:
                return b"" if self._left else shape.ending(deltas, generation)
            body = shape.events(deltas)

    async def _wake_now_and_then(self) -> None:
        """A stream with nothing to say still says something, so that a long queue or prefill is not timed out."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            self._keep_alive_due = True
            self._generation.wake()


def _join(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        pieces=[piece for delta in deltas for piece in delta.pieces],
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        offsets=[offset for delta in deltas for offset in delta.offsets],
        finish=deltas[-1].finish,
        drafted=[flag for delta in deltas for flag in delta.drafted],
        stop_string=deltas[-1].stop_string,
    )
