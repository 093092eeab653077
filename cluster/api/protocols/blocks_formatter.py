"""The answer that responses and messages share: one choice as blocks, each opened, filled and closed in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Delta
from tandem.cluster.api.protocols.encoding import named_event, new_id
from tandem.cluster.text.chat.output_parser import Kind

Event = dict[str, Any]


@dataclass
class Block:
    index: int
    kind: Kind  # never `call`: that opens a block of `arguments`
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksShape(ABC):
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._last: Delta | None = None

    @abstractmethod
    def _opened(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Event]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _answer(self, last: Delta, generation: Generation) -> dict[str, Any]: ...

    @abstractmethod
    def _ended(self, answer: dict[str, Any]) -> list[Event]: ...

    def whole(self, choices: list[Delta], generation: Generation) -> dict[str, Any]:
        for _ in self._take(choices):
            pass
        return self._answer(choices[-1], generation)

    def events(self, deltas: list[Delta]) -> bytes:
        return self._spelled(*self._take(deltas))

    def ending(self, deltas: list[Delta], generation: Generation) -> bytes:
        return self.events(deltas) + self._spelled(*self._ended(self._answer(deltas[-1], generation)))

    def _spelled(self, *events: Event) -> bytes:
        return b"".join(map(named_event, events))

    def _take(self, deltas: list[Delta]) -> Iterator[Event]:
        blocks = self._blocks
        for delta in deltas:
            for kind, text in delta.pieces:
                if not blocks or kind != blocks[-1].kind:
                    yield from self._closed(blocks[-1]) if blocks else ()
                    blocks.append(Block(len(blocks), "arguments", text) if kind == "call" else Block(len(blocks), kind))
                    yield from self._opened(blocks[-1])
                if kind != "call":
                    blocks[-1].parts.append(text)
                    yield from self._grown(blocks[-1], text)
            if delta.finish:
                self._last = delta
                yield from self._closed(blocks[-1]) if blocks else ()
