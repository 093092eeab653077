"""Reading text that is still arriving.

A reader is a generator that yields whenever it needs more. It decides nothing until the text has settled the matter,
so what it reads does not depend on how the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

SPACE = " \t\r\n"

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Malformed(Exception):
    """The text is not what the reader expects, or ends too soon."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.cut_short = False  # by a limit, rather than by the model
        self._unread = ""
        self._trail: list[str] | None = None

    def push(self, text: str) -> None:
        self._unread += text

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._unread

    def mark(self) -> None:
        self._trail = []

    def unmark(self) -> None:
        self._trail = None

    def rewind(self) -> None:
        """To the mark."""
        self._unread, self._trail = "".join(self._trail or ()) + self._unread, None

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while True:
            self._consume(len(self._unread) - len(self._unread.lstrip(characters)))
            if self._unread or self.ended:
                return
            yield

    def peek(self, *options: str) -> Reading[str | None]:
        """The option that the text goes on with. None may be the start of another."""
        while True:
            found = next((option for option in options if self._unread.startswith(option)), None)
            if found is not None or not any(option.startswith(self._unread) for option in options):
                return found
            if self.ended:
                self._consume(len(self._unread) if self.cut_short else 0)  # The stump of a marker is not text.
                return None
            yield

    def take(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        self._consume(len(found or ""))
        return found

    def expect(self, *options: str) -> Reading[str]:
        """Takes one of them, after any white space."""
        yield from self.skip()
        if (found := (yield from self.take(*options))) is None:
            raise Malformed
        return found

    def character(self) -> Reading[str]:
        while not self._unread:
            if self.ended:
                raise Malformed
            yield
        return self._consume(1)

    def pass_on(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Hands over the text before the first marker. Returns that marker, unread, or None at the end."""
        beginning = _beginning(markers)
        while True:
            match = beginning.search(self._unread)
            if text := self._consume(match.start() if match else len(self._unread)):
                sink(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                stump = self._consume(len(self._unread))
                if stump and (len(stump) == 1 or not self.cut_short):  # A lone `<` is more likely text than markup.
                    sink(stump)
                return None
            yield

    def through(self, sink: Sink, *markers: str) -> Reading[str]:
        """Likewise, but a marker must come, and is taken."""
        if (found := (yield from self.pass_on(sink, *markers))) is None:
            raise Malformed
        self._consume(len(found))
        return found

    def line_before(self, marker: str) -> Reading[str]:
        """A name or a key. The marker is taken."""
        parts: list[str] = []
        if (yield from self.through(parts.append, marker, "\n")) != marker:
            raise Malformed
        return "".join(parts)

    def _consume(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if self._trail is not None:
            self._trail.append(text)
        return text


def discard(text: str) -> None:
    """A sink."""


@functools.cache
def _beginning(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or the start of one at the end of the text."""
    stumps = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *stumps]) or "(?!)")
