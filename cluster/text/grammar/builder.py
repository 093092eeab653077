"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from tandem.cluster.text.grammar.json_schema import Schema, SchemaError, simplify

MAX_GRAMMAR_LENGTH = 2**20

ANY_TEXT = "/(?s:.*)/"

# White space is bounded, or a model could emit it for ever instead of following the schema.
_FLEXIBLE_WHITESPACE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,32}"}
# Inside markup, white space around a value could be taken for the markup's.
_COMPACT_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarBuilder:
    """Collects a grammar's rules. A method that adds a rule returns the rule's name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = self._length = 0

    def reserve(self) -> str:
        """Return a new name, for a rule that is used before it is defined."""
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

    def terminal(self, body: str) -> str:
        """Add a rule that the lexer matches whole, so that no other terminal can take a part of it."""
        return self.define(self.reserve().upper(), body)

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Add a rule for text up to and including the first occurrence of `marker`."""
        return self.define(self.reserve(), f"{text} {literal(marker)}", "[lazy]")

    def json(self, schema: Schema, *, exact: bool, compact: bool = False) -> str:
        """Add a rule for JSON that matches `schema`.

        Unless `exact`, llguidance ignores keywords that it does not know.
        """
        options = (_COMPACT_WHITESPACE if compact else _FLEXIBLE_WHITESPACE) | {"lenient": not exact}
        return self.add("%json " + json.dumps(simplify(schema, exact) | {"x-guidance": options}, ensure_ascii=False))

    def grammar(self, start: str) -> str:
        # Forcing tokens needs a tokenizer's encoder, and the engine has none.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
