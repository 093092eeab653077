"""Reading a value as models write it, and passing it on as JSON while it arrives."""

import ast
import json
import re
import string
from typing import Any

import msgspec
import pydantic_core

from tandem.cluster.text.scanner import SPACE, Malformed, Reading, Scanner, Sink

_DEEPEST = 200  # Each level is a Python frame.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_ESCAPE_LENGTHS = {"x": 3, "u": 5, "U": 9}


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

    def value(self, sink: Sink, depth: int = 0, closing: str = "}") -> Reading[None]:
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
                sink(separator + (f"{quoted((yield from self.key()))}: " if opening == "{" else ""))
                yield from self.value(sink, depth + 1, closing)
                separator = ", "
            sink("}" if opening == "{" else "]")
        else:
            raise Malformed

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
