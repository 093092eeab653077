"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from tandem.cluster.text.grammar.json_schema import Schema, SchemaError, simplified

MAX_GRAMMAR_LENGTH = 2**20

ANY_TEXT = "/(?s:.*)/"

# Unbounded white space would let a model that dislikes the schema pad for ever.
_SPACIOUS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,32}"}
# Inside markup, white space around a value could be taken for the markup's.
_TIGHT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """Each method returns the name of a new rule."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = self._length = 0

    def reserve(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._lines.append(f"{name}{options}: {body}")
        self._length += len(self._lines[-1])
        if self._length > MAX_GRAMMAR_LENGTH:
            raise SchemaError(f"its grammar is larger than {MAX_GRAMMAR_LENGTH >> 20} MiB")
        return name

    def add(self, body: str) -> str:
        return self.define(self.reserve(), body)

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Up to the marker's first appearance, and the marker."""
        return self.define(self.reserve(), f"{text} {literal(marker)}", "[lazy]")

    def json(self, schema: Schema, *, exact: bool, tight: bool = False) -> str:
        """Unless `exact`, keywords that llguidance does not know are ignored."""
        options = (_TIGHT if tight else _SPACIOUS) | {"lenient": not exact}
        return self.add("%json " + json.dumps(simplified(schema, exact) | {"x-guidance": options}, ensure_ascii=False))

    def grammar(self, start: str) -> str:
        # Forcing would pick tokens by an encoder, which the engine has not.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
