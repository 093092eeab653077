"""Reads a value in the loose JSON that models write, and streams it out as valid JSON."""

import ast
import json
import re
import string
from typing import Any

import msgspec
import pydantic_core

from tandem.cluster.text.grammar.json_schema import Schema, property_types, type_name
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Parsing, Scanner, Sink

_MAX_DEPTH = 200  # Each level is a Python frame.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_ESCAPE_LENGTHS = {"x": 3, "u": 5, "U": 9}
CONTAINERS = ("array", "object")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """Return a sink that escapes raw text for the inside of a JSON string, and passes it to `sink`."""
    return lambda text: sink(quoted(text)[1:-1])


def scalar(word: str) -> str | None:
    """Return the JSON for a number, or for a JSON or Python constant. Return None for any other word."""
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word)


def python_literal(text: str) -> str | None:
    """Return the JSON for text that is a Python literal but not JSON, or else None. No code is run."""
    try:
        msgspec.json.decode(text)
        return None
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False, allow_nan=False).encode().decode()
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def to_json(text: str, python: bool) -> tuple[str, str]:
    """Return `text` as JSON, with the name of its type. Text that does not parse becomes a string."""
    json_text = scalar(text.strip()) or (python and python_literal(text)) or text.strip()
    try:
        return json_text, type_name(msgspec.json.Decoder(float_hook=float).decode(json_text))
    except (msgspec.DecodeError, RecursionError):
        return quoted(text), "string"


def wants_container(types: set[str]) -> bool:
    return "string" not in types and not types.isdisjoint(CONTAINERS)


def coerce(json_text: str, written: str, types: set[str]) -> str:
    """Convert a JSON value to one of `types` if it has another type. Null is kept, since it means no value."""
    try:
        value = msgspec.json.Decoder(float_hook=float).decode(json_text)
    except (msgspec.DecodeError, RecursionError):
        return json_text
    kind = "integer" if isinstance(value, float) and value.is_integer() else type_name(value)
    if kind in types or value is None:
        return json_text
    if "string" in types:
        return quoted(written)
    if kind == "string":
        inner, inner_kind = to_json(value, python=True)
        if inner_kind in CONTAINERS and inner_kind in types:
            return inner
    return json_text


def coerce_arguments(json_text: str, schema: Schema | None) -> str:
    """Coerce the values of arguments that were read before their schema could be applied."""
    if schema is None or not parse_arguments(json_text, partial=False):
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


def parse_arguments(text: str, partial: bool = True) -> dict[str, Any]:
    """Parse a call's arguments, or return {} if they are malformed. With `partial`, incomplete JSON is accepted."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial=partial)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class ValueReader:
    """Reads JSON or a Python literal. It tolerates bare keys, raw line breaks and stray commas.

    The call's `end_tag` closes any brackets that are still open.
    """

    quotes: tuple[str, ...] = ('"', "'")
    closed_by_stop_token = False  # The end of the output closes them too, unless a token limit ended it.

    def __init__(self, scanner: Scanner, end_tag: str) -> None:
        self._scanner, self._end_tag = scanner, end_tag

    def value(self, sink: Sink, depth: int = 0, closing: str = "}", schema: Schema | None = None) -> Parsing[None]:
        """Read one value. If it is an object, its properties are coerced to their types in `schema`."""
        scanner = self._scanner
        yield from scanner.skip()
        opening = yield from scanner.accept(*_BRACKETS, *self.quotes)
        if opening is None:
            yield from self._word(sink, closing)
        elif opening in self.quotes:
            yield from self._string(sink, opening)
        elif depth < _MAX_DEPTH:
            closing, separator = _BRACKETS[opening], ""
            sink("{" if opening == "{" else "[")
            while (yield from self.has_more(closing)):
                key = (yield from self.key()) if opening == "{" else None
                sink(separator + ("" if key is None else f"{quoted(key)}: "))
                if schema and key is not None and (types := property_types(key, schema)):
                    yield from self._read_typed(sink, types)
                else:
                    yield from self.value(sink, depth + 1, closing)
                separator = ", "
            sink("}" if opening == "{" else "]")
        else:
            raise Malformed

    def _read_typed(self, sink: Sink, types: set[str]) -> Parsing[None]:
        """Read a property's value. Only a value that may need coercion is held back, so all others stream."""
        scanner = self._scanner
        yield from scanner.skip()
        start, opening = scanner.position, (yield from scanner.peek(*_BRACKETS, *self.quotes))
        if opening in self.quotes:
            may_coerce = wants_container(types)
        else:
            kind = opening and ("object" if opening == "{" else "array")
            may_coerce = "string" in types and kind not in types
        if not may_coerce:
            yield from self.value(sink, 1)
            return
        parts: list[str] = []
        try:
            yield from self.value(parts.append, 1)
        except Malformed:
            sink("".join(parts))
            raise
        json_text, written = "".join(parts), scanner.text_since(start).strip()
        has_markup = any(quote in written for quote in self.quotes if quote not in ValueReader.quotes)
        sink(coerce(json_text, json_text if has_markup else written, types))

    def has_more(self, closing: str) -> Parsing[bool]:
        scanner = self._scanner
        yield from scanner.skip(SPACE + ",")
        closed = (yield from scanner.accept(closing)) or (yield from scanner.peek_marker(self._end_tag))
        return not (closed or self._stopped)

    @property
    def _stopped(self) -> bool:
        return self.closed_by_stop_token and self._scanner.exhausted and not self._scanner.truncated

    def key(self) -> Parsing[str]:
        """Read a key and its colon."""
        if not (yield from self._scanner.peek_marker(*self.quotes)):
            return (yield from self._scanner.read_name(":")).strip()
        key = yield from self.text()
        yield from self._scanner.expect(":")
        return key

    def text(self) -> Parsing[str]:
        """Read a whole string and decode it."""
        parts: list[str] = []
        yield from self._string(parts.append, (yield from self._scanner.expect(*self.quotes)))
        try:
            return msgspec.json.decode("".join(parts), type=str)
        except msgspec.DecodeError:
            raise Malformed from None

    def _string(self, sink: Sink, quote: str) -> Parsing[None]:
        sink('"')
        yield from self._inside_string(sink, quote)
        sink('"')

    def _inside_string(self, sink: Sink, quote: str) -> Parsing[None]:
        scanner = self._scanner
        while (yield from scanner.read_through(escaping(sink), quote, "\\")) != quote:
            start = scanner.position
            escape = yield from scanner.read(1)
            while len(escape) < _ESCAPE_LENGTHS.get(escape[0], 1) and (yield from scanner.peek(*string.hexdigits)):
                escape += yield from scanner.read(1)
            if _ESCAPE.fullmatch(escape):
                sink(f"\\{escape}")
            elif quote == "'" and escape[0] in "'xU" and (own := python_literal(f"'\\{escape}'")):
                sink(own[1:-1])
            else:  # The backslash is text, as in a Windows path.
                sink("\\\\")
                scanner.rewind(start)

    def _word(self, sink: Sink, closing: str) -> Parsing[None]:
        parts: list[str] = []
        ending = yield from self._scanner.read_until(parts.append, ",", "}", "]", "\n", "<", closing)
        if (ending is None and not self._stopped) or not (word := "".join(parts).strip()):
            raise Malformed
        sink(scalar(word) or quoted(word))
