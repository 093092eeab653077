"""Reading a value as models write it, and passing it on as JSON while it arrives."""

import json
import re
from typing import Any

import msgspec
import pydantic_core

from tandem.cluster.text.scanner import SPACE, Malformed, Reading, Scanner, Sink

_DEEPEST = 200  # Each level is a Python frame.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """Takes raw text, for the inside of a JSON string."""
    return lambda text: sink(quoted(text)[1:-1])


def scalar(word: str) -> str | None:
    """As JSON, if it is a number, or a constant in JSON's or Python's spelling."""
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word)


def arguments_object(text: str) -> dict[str, Any]:
    """Of a call that was cut short or garbled, as much as can be read."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class ValueReader:
    """JSON, with bare keys, raw line breaks and stray commas forgiven. Between two `fence`s, text is not escaped."""

    def __init__(self, scanner: Scanner, fence: str | None = None) -> None:
        self._scanner = scanner
        self._quotes = ('"', fence) if fence else ('"',)

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip()
        opening = yield from scanner.take("{", "[", *self._quotes)
        if opening is None:
            yield from self._word(sink)
        elif opening in self._quotes:
            yield from self._string(sink, opening)
        elif depth < _DEEPEST:
            closing, separator = "}" if opening == "{" else "]", ""
            sink(opening)
            while (yield from self.has_more(closing)):
                sink(separator + (f"{quoted((yield from self.key()))}: " if opening == "{" else ""))
                yield from self.value(sink, depth + 1)
                separator = ", "
            sink(closing)
        else:
            raise Malformed

    def has_more(self, closing: str) -> Reading[bool]:
        yield from self._scanner.skip(SPACE + ",")
        return not (yield from self._scanner.take(closing))

    def key(self) -> Reading[str]:
        """And its colon."""
        if not (yield from self._scanner.peek(*self._quotes)):
            return (yield from self._scanner.line_before(":")).strip()
        key = yield from self.text()
        yield from self._scanner.expect(":")
        return key

    def text(self) -> Reading[str]:
        """A whole string, decoded."""
        parts: list[str] = []
        yield from self._string(parts.append, (yield from self._scanner.expect(*self._quotes)))
        try:
            return msgspec.json.decode("".join(parts), type=str)
        except msgspec.DecodeError:
            raise Malformed from None

    def _string(self, sink: Sink, quote: str) -> Reading[None]:
        sink('"')
        if quote == '"':
            while (yield from self._scanner.through(lambda text: sink(text.translate(_CONTROLS)), '"', "\\")) != '"':
                escaped = yield from self._scanner.character()
                sink(f"\\{escaped}" if escaped in '"\\/bfnrtu' else quoted(f"\\{escaped}")[1:-1])
        else:
            yield from self._scanner.through(escaping(sink), quote)
        sink('"')

    def _word(self, sink: Sink) -> Reading[None]:
        parts: list[str] = []
        ending = yield from self._scanner.pass_on(parts.append, ",", "}", "]", "\n", "<")
        if ending is None or not (word := "".join(parts).strip()):
            raise Malformed
        sink(scalar(word) or quoted(word))
