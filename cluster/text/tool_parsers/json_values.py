"""Reading a value as models write it, and passing it on as JSON while it arrives."""

import ast
import json
import re
import string
from typing import Any

import msgspec
import pydantic_core

from tandem.cluster.text.grammar.json_schema import Schema, property_types, type_name
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Reading, Scanner, Sink

_DEEPEST = 200  # Each level is a Python frame.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_ESCAPE_LENGTHS = {"x": 3, "u": 5, "U": 9}
CONTAINERS = ("array", "object")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """Takes raw text, for the inside of a JSON string."""
    return lambda text: sink(quoted(text)[1:-1])


def scalar(word: str) -> str | None:
    """As JSON, if it is a number, or a constant in JSON's or Python's spelling."""
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word)


def python_literal(text: str) -> str | None:
    """As JSON, if the text is not JSON but spells such a value in Python. Nothing in it is run."""
    try:
        msgspec.json.decode(text)
        return None
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False, allow_nan=False).encode().decode()
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def as_json(text: str, python: bool) -> tuple[str, str]:
    """The JSON that `text` spells, or else `text` as a string; and its type."""
    spelled = scalar(text.strip()) or (python and python_literal(text)) or text.strip()
    try:
        return spelled, type_name(msgspec.json.Decoder(float_hook=float).decode(spelled))
    except (msgspec.DecodeError, RecursionError):
        return quoted(text), "string"


def wants_container(types: set[str]) -> bool:
    return "string" not in types and not types.isdisjoint(CONTAINERS)


def fitted(spelled: str, written: str, types: set[str]) -> str:
    """Mends a JSON value whose type the schema does not allow. A null is kept, since it means no value."""
    try:
        value = msgspec.json.Decoder(float_hook=float).decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return spelled
    kind = "integer" if isinstance(value, float) and value.is_integer() else type_name(value)
    if kind in types or value is None:
        return spelled
    if "string" in types:
        return quoted(written)
    if kind == "string":
        inner, inner_kind = as_json(value, python=True)
        if inner_kind in CONTAINERS and inner_kind in types:
            return inner
    return spelled


def fitted_arguments(json_text: str, schema: Schema | None) -> str:
    """Mends the types in arguments that were read before their schema could be applied."""
    if schema is None or not arguments_object(json_text, partial=False):
        return json_text
    scanner = Scanner()
    scanner.push(json_text)
    scanner.ended = True
    parts: list[str] = []
    try:
        next(ValueReader(scanner, "").value(parts.append, schema=schema), None)
    except Malformed:
        return json_text
    return "".join(parts)


def arguments_object(text: str, partial: bool = True) -> dict[str, Any]:
    """Empty if the text is garbled. With `partial`, a text that was cut short gives as much as can be read."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial=partial)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class ValueReader:
    """Reads JSON or a Python literal. It forgives bare keys, raw line breaks and stray commas.

    The call's `closer` closes any brackets that are still open.
    """

    quotes: tuple[str, ...] = ('"', "'")

    def __init__(self, scanner: Scanner, closer: str) -> None:
        self._scanner, self._closer = scanner, closer

    def value(self, sink: Sink, depth: int = 0, closing: str = "}", schema: Schema | None = None) -> Reading[None]:
        """An object's `schema` gives its members their types."""
        scanner = self._scanner
        yield from scanner.skip()
        opening = yield from scanner.take(*_BRACKETS, *self.quotes)
        if opening is None:
            yield from self._word(sink, closing)
        elif opening in self.quotes:
            yield from self._string(sink, opening)
        elif depth < _DEEPEST:
            closing, separator = _BRACKETS[opening], ""
            sink("{" if opening == "{" else "[")
            while (yield from self.has_more(closing)):
                key = (yield from self.key()) if opening == "{" else None
                sink(separator + ("" if key is None else f"{quoted(key)}: "))
                if schema and key is not None and (types := property_types(key, schema)):
                    yield from self._member(sink, types)
                else:
                    yield from self.value(sink, depth + 1, closing)
                separator = ", "
            sink("}" if opening == "{" else "]")
        else:
            raise Malformed

    def _member(self, sink: Sink, types: set[str]) -> Reading[None]:
        """Holds only a value that may need mending, so strings and containers stream where they are due."""
        scanner = self._scanner
        yield from scanner.skip()
        start, opening = scanner.position, (yield from scanner.sees(*_BRACKETS, *self.quotes))
        if opening in self.quotes:
            in_doubt = wants_container(types)
        else:
            kind = opening and ("object" if opening == "{" else "array")
            in_doubt = "string" in types and kind not in types
        if not in_doubt:
            yield from self.value(sink, 1)
            return
        parts: list[str] = []
        try:
            yield from self.value(parts.append, 1)
        except Malformed:
            sink("".join(parts))
            raise
        spelled, written = "".join(parts), scanner.since(start).strip()
        has_markup = any(quote in written for quote in self.quotes if quote not in ValueReader.quotes)
        sink(fitted(spelled, spelled if has_markup else written, types))

    def has_more(self, closing: str) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.skip(SPACE + ",")
        return not ((yield from scanner.take(closing)) or (yield from scanner.peek(self._closer)))

    def key(self) -> Reading[str]:
        """And its colon."""
        if not (yield from self._scanner.peek(*self.quotes)):
            return (yield from self._scanner.line_before(":")).strip()
        key = yield from self.text()
        yield from self._scanner.expect(":")
        return key

    def text(self) -> Reading[str]:
        """A whole string, decoded."""
        parts: list[str] = []
        yield from self._string(parts.append, (yield from self._scanner.expect(*self.quotes)))
        try:
            return msgspec.json.decode("".join(parts), type=str)
        except msgspec.DecodeError:
            raise Malformed from None

    def _string(self, sink: Sink, quote: str) -> Reading[None]:
        sink('"')
        yield from self._inside_string(sink, quote)
        sink('"')

    def _inside_string(self, sink: Sink, quote: str) -> Reading[None]:
        scanner = self._scanner
        while (yield from scanner.through(escaping(sink), quote, "\\")) != quote:
            start = scanner.position
            escape = yield from scanner.characters(1)
            while len(escape) < _ESCAPE_LENGTHS.get(escape[0], 1) and (yield from scanner.sees(*string.hexdigits)):
                escape += yield from scanner.characters(1)
            if _ESCAPE.fullmatch(escape):
                sink(f"\\{escape}")
            elif quote == "'" and escape[0] in "'xU" and (own := python_literal(f"'\\{escape}'")):
                sink(own[1:-1])
            else:  # The backslash is text, as in a Windows path.
                sink("\\\\")
                scanner.rewind(start)

    def _word(self, sink: Sink, closing: str) -> Reading[None]:
        parts: list[str] = []
        ending = yield from self._scanner.pass_on(parts.append, ",", "}", "]", "\n", "<", closing)
        if ending is None or not (word := "".join(parts).strip()):
            raise Malformed
        sink(scalar(word) or quoted(word))
