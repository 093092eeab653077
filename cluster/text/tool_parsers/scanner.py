"""A scanner for parsers of streamed text.

A parser is a generator that yields whenever it needs more text. It decides nothing until the text is unambiguous, so
its result does not depend on how the text was divided.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

SPACE = " \t\r\n"

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Malformed(Exception):
    """The text is not what the parser expects, or ends too soon."""


class Scanner:
    """A cursor in text that is still arriving. It keeps all the text, so a parser can backtrack."""

    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # A token limit ended the text, not the model.
        self._history = io.StringIO(newline="")
        self._text = ""  # This tail of `_history` includes all unread text.
        self._start = 0  # `_text` starts at this offset in `_history`.
        self._at = 0  # The cursor is at this offset in `_text`.

    def push(self, text: str) -> None:
        self._history.write(text)
        self._text, self._start, self._at = self._text[self._at :] + text, self.position, 0

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._unread

    def rewind(self, position: int) -> None:
        if position < self._start:
            self._history.seek(position)
            self._text, self._start = self._history.read(), position
        self._at = position - self._start

    def text_since(self, position: int) -> str:
        """Return the text from `position` up to the cursor."""
        end = self.position
        self.rewind(position)
        return self._consume(end - position)

    def skip(self, characters: str = SPACE) -> Parsing[None]:
        while True:
            while self._unread and self._text[self._at] in characters:
                self._at += 1
            if self._unread or self.ended:
                return
            yield

    def skip_all(self, *markers: str) -> Parsing[None]:
        """Skip white space and any number of the markers."""
        yield from self.skip()
        while (yield from self.accept(*markers)):
            yield from self.skip()

    def peek(self, *options: str) -> Parsing[str | None]:
        """Return the option that comes next, without consuming it. No option may be a prefix of another."""
        while True:
            found = next((option for option in options if self._text.startswith(option, self._at)), None)
            if found is not None or self.ended or not self._may_start(options):
                return found
            yield

    def peek_marker(self, *options: str) -> Parsing[str | None]:
        """Peek, but discard a partial option if a token limit has cut it off."""
        found = yield from self.peek(*options)
        if found is None and self.truncated and self._may_start(options):
            self._consume(self._unread)
        return found

    def accept(self, *options: str) -> Parsing[str | None]:
        """Consume and return the option that comes next, if any does."""
        found = yield from self.peek_marker(*options)
        self._consume(len(found or ""))
        return found

    def expect(self, *options: str) -> Parsing[str]:
        """Skip white space and consume one of the options, or raise Malformed."""
        yield from self.skip()
        if (found := (yield from self.accept(*options))) is None:
            raise Malformed
        return found

    def read(self, count: int) -> Parsing[str]:
        while self._unread < count:
            if self.ended:
                raise Malformed
            yield
        return self._consume(count)

    def read_rest(self) -> Parsing[str]:
        start = self.position
        yield from self.read_until(discard)
        return self.text_since(start)

    def read_until(self, sink: Sink, *markers: str) -> Parsing[str | None]:
        """Pass the text before the first marker to `sink`.

        Return that marker without consuming it, or None at the end.
        """
        pattern = _marker_pattern(markers)
        while True:
            match = pattern.search(self._text, self._at)
            if text := self._consume(match.start() - self._at if match else self._unread):
                sink(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                partial = self._consume(self._unread)
                if partial and (len(partial) == 1 or not self.truncated):  # A lone `<` is more likely text than markup.
                    sink(partial)
                return None
            yield

    def read_through(self, sink: Sink, *markers: str) -> Parsing[str]:
        """Pass the text before the first marker to `sink`, and consume the marker. Raise Malformed if none comes."""
        if (found := (yield from self.read_until(sink, *markers))) is None:
            raise Malformed
        self._consume(len(found))
        return found

    def read_name(self, marker: str) -> Parsing[str]:
        """Return the text before `marker`, which must be on the same line, and consume the marker."""
        parts: list[str] = []
        if (yield from self.read_through(parts.append, marker, "\n")) != marker:
            raise Malformed
        return "".join(parts)

    @property
    def _unread(self) -> int:
        return len(self._text) - self._at

    def _may_start(self, options: tuple[str, ...]) -> bool:
        return any(len(each) > self._unread and each.startswith(self._text[self._at :]) for each in options)

    def _consume(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]


def discard(text: str) -> None:
    """Ignore the text. This is the sink for text that a parser skips."""


@functools.cache
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern that matches a marker, or the start of one at the end of the text."""
    partials = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *partials]) or "(?!)")
