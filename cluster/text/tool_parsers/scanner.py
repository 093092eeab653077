"""Reading text that is still arriving.

A reader is a generator that yields whenever it needs more. It decides nothing until the text has settled the matter,
so what it reads does not depend on how the text was cut.
"""

import functools
import io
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
        self._all = io.StringIO(newline="")
        self._text = ""  # the end of `_all`, which holds all that is unread
        self._start = 0  # of `_text` in `_all`
        self._at = 0  # in `_text`

    def push(self, text: str) -> None:
        self._all.write(text)
        self._text, self._start, self._at = self._text[self._at :] + text, self.position, 0

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._unread

    def rewind(self, position: int) -> None:
        if position < self._start:
            self._all.seek(position)
            self._text, self._start = self._all.read(), position
        self._at = position - self._start

    def since(self, position: int) -> str:
        """The text that has been read from there on."""
        end = self.position
        self.rewind(position)
        return self._consume(end - position)

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while True:
            while self._unread and self._text[self._at] in characters:
                self._at += 1
            if self._unread or self.ended:
                return
            yield

    def skip_all(self, *markers: str) -> Reading[None]:
        """Skips white space and any number of the markers."""
        yield from self.skip()
        while (yield from self.take(*markers)):
            yield from self.skip()

    def sees(self, *options: str) -> Reading[str | None]:
        """The option that the text goes on with. None may be the start of another."""
        while True:
            found = next((option for option in options if self._text.startswith(option, self._at)), None)
            if found is not None or self.ended or not self._begins(options):
                return found
            yield

    def peek(self, *options: str) -> Reading[str | None]:
        """Like `sees`, but it drops the stump of an option that a limit has cut."""
        found = yield from self.sees(*options)
        if found is None and self.cut_short and self._begins(options):
            self._consume(self._unread)
        return found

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

    def characters(self, count: int) -> Reading[str]:
        while self._unread < count:
            if self.ended:
                raise Malformed
            yield
        return self._consume(count)

    def rest(self) -> Reading[str]:
        start = self.position
        yield from self.pass_on(discard)
        return self.since(start)

    def pass_on(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Hands over the text before the first marker. Returns that marker, unread, or None at the end."""
        beginning = _beginning(markers)
        while True:
            match = beginning.search(self._text, self._at)
            if text := self._consume(match.start() - self._at if match else self._unread):
                sink(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                stump = self._consume(self._unread)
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

    @property
    def _unread(self) -> int:
        return len(self._text) - self._at

    def _begins(self, options: tuple[str, ...]) -> bool:
        return any(len(each) > self._unread and each.startswith(self._text[self._at :]) for each in options)

    def _consume(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]


def discard(text: str) -> None:
    """A sink."""


@functools.cache
def _beginning(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or the start of one at the end of the text."""
    stumps = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *stumps]) or "(?!)")
