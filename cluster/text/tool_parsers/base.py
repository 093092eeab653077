"""The interface of a tool parser."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tandem.cluster.text.grammar.builder import GrammarBuilder
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.scanner import Parsing, Scanner


@dataclass(frozen=True)
class Tool:
    """A tool as the model sees it."""

    name: str
    description: str | None = None
    parameters: Schema = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    free_form: bool = False  # The client gets the tool's only argument as raw text.

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}


class CallListener(Protocol):
    """Receives the parts of a call while it is parsed."""

    tools: Mapping[str, Tool]
    constrained: bool  # The tool parser's own grammar constrains the text.

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, json_text: str) -> None: ...

    def end_call(self) -> None: ...


def coercion_schema(listener: CallListener, name: str) -> Schema | None:
    """Return the schema to which a call's values are coerced, or None. A grammar makes coercion unnecessary."""
    return listener.tools[name].parameters if name in listener.tools and not listener.constrained else None


class ToolParser(ABC):
    """One markup for tool calls. A block is one call without the outer tags."""

    start_tag = ""  # The start and end tags wrap one block or several.
    end_tag = ""
    block_start: str
    end_tags: tuple[str, ...]  # These tags may remain after a block.
    inner_markers: tuple[str, ...] = ()

    @abstractmethod
    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        """Parse one block. A `bare` block has no start tag, so it is accepted only if it is clearly a call."""

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Return the grammar of everything that follows the first start tag."""
