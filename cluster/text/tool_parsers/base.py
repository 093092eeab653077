"""What every syntax for tool calls provides, and is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tandem.cluster.text.grammar.builder import Rules
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.scanner import Reading, Scanner


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    free_form: bool = False  # the client gets its one argument as raw text

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}


class Listener(Protocol):
    """Hears of calls while they are read."""

    tools: Mapping[str, Tool]
    constrained: bool  # the text obeys the syntax's own grammar

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, json_text: str) -> None: ...

    def end_call(self) -> None: ...


def schema_to_fit(listener: Listener, name: str) -> Schema | None:
    """The schema that mends the types of a call's values. Under a grammar they are right already."""
    return listener.tools[name].parameters if name in listener.tools and not listener.constrained else None


class CallSyntax(ABC):
    opener = ""  # The opener and the closer wrap a block, or several.
    closer = ""
    block_start: str
    closers: tuple[str, ...]  # what may be left over after a block
    inner_markers: tuple[str, ...] = ()

    @abstractmethod
    def read(self, scanner: Scanner, listener: Listener, bare: bool) -> Reading[None]:
        """Reads one block. A `bare` one stands in plain text, so it must be unmistakable."""

    @abstractmethod
    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """Of all that follows the first opener."""
