"""What the protocols' responses share: two base formatters, and the encoding of ids, events and tokens.

Completions and chat completions give a list of choices. Responses and messages give one choice as a sequence of blocks.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.text.chat.output_parser import FragmentKind

Event = dict[str, Any]
_MIN_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI sends this value instead.

encode = msgspec.json.Encoder().encode


class ChoicesFormatter(ABC):
    """A `ResponseFormatter` for OpenAI's choices. It encodes the constant start of a chunk only once."""

    def __init__(self, id_prefix: str, kind: str, model: str, fields: GenerationFields) -> None:
        self.id = new_id(id_prefix)
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._with_usage = fields.stream_options.include_usage
        usage = {"usage": None} if self._with_usage else {}
        self._chunk_start = b'data: %b,"choices":[' % encode(self._envelope | usage)[:-1]

    @abstractmethod
    def choice(self, delta: Delta) -> dict[str, Any]:
        """Return the entry of `choices` for a delta."""

    def full_response(self, choices: list[Delta], generation: Generation) -> Any:
        totals = {"usage": generation.usage(), "timings": generation.timings()}
        return self._envelope | {"choices": list(map(self.choice, choices))} | totals

    def stream_start(self, generation: Generation) -> bytes:
        return b""

    def stream_chunks(self, deltas: list[Delta]) -> bytes:
        return b"".join([b"%b%b]}\n\n" % (self._chunk_start, encode(self.choice(delta))) for delta in deltas])

    def keep_alive(self) -> bytes:
        return b":\n\n"

    def stream_end(self, deltas: list[Delta], generation: Generation) -> bytes:
        chunks = self.stream_chunks(deltas)
        if self._with_usage:
            chunks += b"data: %b\n\n" % encode(self._envelope | {"choices": [], "usage": generation.usage()})
        return b'%b,"timings":%b}\n\ndata: [DONE]\n\n' % (chunks.removesuffix(b"}\n\n"), encode(generation.timings()))

    def stream_error(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error.body)


@dataclass
class Block:
    """A run of reasoning, a run of content, or one tool call."""

    index: int
    kind: FragmentKind  # This is never `call`: such a fragment starts a block of `arguments`.
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksFormatter(ABC):
    """Groups fragments into blocks. A subclass gives the events that start, extend and stop a block."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._last: Delta | None = None

    @abstractmethod
    def _start_events(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _delta_events(self, block: Block, text: str) -> list[Event]: ...

    @abstractmethod
    def _stop_events(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _response(self, last: Delta, generation: Generation) -> dict[str, Any]: ...

    @abstractmethod
    def _final_events(self, response: dict[str, Any]) -> list[Event]: ...

    def full_response(self, choices: list[Delta], generation: Generation) -> dict[str, Any]:
        for _ in self._consume(choices):
            pass
        return self._response(choices[-1], generation)

    def stream_chunks(self, deltas: list[Delta]) -> bytes:
        return self._encode(*self._consume(deltas))

    def stream_end(self, deltas: list[Delta], generation: Generation) -> bytes:
        return self.stream_chunks(deltas) + self._encode(*self._final_events(self._response(deltas[-1], generation)))

    def _encode(self, *events: Event) -> bytes:
        return b"".join(map(encode_event, events))

    def _consume(self, deltas: list[Delta]) -> Iterator[Event]:
        """Add the deltas to the blocks, and yield the events that describe the change."""
        blocks = self._blocks
        for delta in deltas:
            for kind, text in delta.fragments:
                if not blocks or kind != blocks[-1].kind:
                    yield from self._stop_events(blocks[-1]) if blocks else ()
                    blocks.append(Block(len(blocks), "arguments", text) if kind == "call" else Block(len(blocks), kind))
                    yield from self._start_events(blocks[-1])
                if kind != "call":
                    blocks[-1].parts.append(text)
                    yield from self._delta_events(blocks[-1], text)
            if delta.finish:
                self._last = delta
                yield from self._stop_events(blocks[-1]) if blocks else ()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode_event(event: dict[str, Any]) -> bytes:
    """Encode a server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def token_text(piece: bytes) -> str:
    """Return a token's text, or OpenAI's `bytes:` notation if the token is not valid UTF-8."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def clamp_logprob(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
