"""The response format that responses and messages share: one choice as a sequence of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.protocols.encoding import encode_event, new_id
from tandem.cluster.text.chat.output_parser import FragmentKind

Event = dict[str, Any]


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
