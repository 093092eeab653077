"""Sending a generation to its client, whole or as server-sent events."""

import asyncio
from collections import defaultdict
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tandem.cluster.api.errors import ApiError, json_response
from tandem.cluster.api.fields import GenerationFields
from tandem.cluster.api.generation import Generation
from tandem.cluster.api.job import Delta

KEEP_ALIVE_SECONDS = 15.0

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
)

_encode = msgspec.json.Encoder().encode


class Shape(Protocol):
    """How a route spells its answer."""

    envelope: dict[str, Any]  # id, object, created, model

    def choice(self, delta: Delta) -> dict[str, Any]: ...


class Reply(Response):
    def __init__(self, generation: Generation, shape: Shape, fields: GenerationFields) -> None:
        super().__init__()
        self._generation = generation
        self._shape = shape
        self._fields = fields
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            watcher = asyncio.create_task(self._notice_leaving(receive))
            try:
                if self._fields.stream:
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
        choices = [self._shape.choice(_join(parts[index])) for index in sorted(parts)]
        totals = {"usage": generation.usage(), "timings": generation.timings()}
        return json_response(self._shape.envelope | {"choices": choices} | totals)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        keep_alive = asyncio.create_task(self._wake_now_and_then())
        try:
            ending = await self._send_chunks(send)
        except ApiError as error:
            ending = b"data: %b\n\n" % _encode(error.body)
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _send_chunks(self, send: Send) -> bytes:
        """The path of every token. Returns the stream's ending, which goes out in one piece."""
        generation, choice = self._generation, self._shape.choice
        with_usage = self._fields.stream_options.include_usage
        envelope = self._shape.envelope | ({"usage": None} if with_usage else {})
        opening = b'data: %b,"choices":[' % _encode(envelope)[:-1]
        while True:
            chunks = [b"%b%b]}\n\n" % (opening, _encode(choice(delta))) for delta in await generation.next()]
            if generation.done:
                break
            await send({"type": "http.response.body", "body": b"".join(chunks) or b":\n\n", "more_body": True})
        if self._left:
            return b""
        if with_usage:
            chunks.append(b"data: %b\n\n" % _encode(envelope | {"choices": [], "usage": generation.usage()}))
        chunks[-1] = b'%b,"timings":%b}\n\n' % (chunks[-1].removesuffix(b"}\n\n"), _encode(generation.timings()))
        return b"".join(chunks) + b"data: [DONE]\n\n"

    async def _wake_now_and_then(self) -> None:
        """A stream that wakes with nothing to say sends a comment, so that a long queue or prefill is not timed out."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            self._generation.wake()


def _join(deltas: list[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        offsets=[offset for delta in deltas for offset in delta.offsets],
        finish=deltas[-1].finish,
    )
