"""Tracks where a reply's text stands in Markdown, which tells a quoted call from a real one."""

import re
from bisect import bisect_left

_OPENING = re.compile(r"(?:[\s>]|[-*+]\s|\d{1,9}[.)]\s)*+(`{3,}+|~{3,}+)[^`]*")
_CLOSING = re.compile(r"[\s>]*+(`{3,}+|~{3,}+)\s*|[^`]++(?<!\s)(`{3,}+)\s*")
_RUNS = re.compile(r"`+|[^`]+")
_LONGEST_FENCE = 8  # Longer fences count as this long, which bounds the passes over a reply.


def _closing_fence(line: str) -> str:
    """Models also close a fence at the end of the last line of code."""
    return match[match.lastindex or 0] if (match := _CLOSING.fullmatch(line)) else ""


def _opening_fence(line: str) -> str:
    return match[1] if (match := _OPENING.fullmatch(line)) else ""


class Lines:
    def __init__(self, text: str = "") -> None:
        self.fence = ""  # the open one
        self._line: list[str] = []
        self._span = 0  # backticks that opened inline code on this line
        self._run = 0  # backticks that end the text so far
        self.feed(text)

    @property
    def at_start(self) -> bool:
        return not self._line

    @property
    def span(self) -> int:
        """The number of backticks that would close the open inline code, or 0."""
        return 0 if self._run == self._span else self._span or self._run

    def feed(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            line = "".join(self._line) + part
            if not self.fence:
                self.fence = _opening_fence(line)
            elif _closing_fence(line).startswith(self.fence):
                self.fence = ""
            self._line, self._span, self._run = [], 0, 0
        for run in _RUNS.findall(rest):
            self._line.append(run)
            self._span, self._run = (self._span, self._run + len(run)) if run[0] == "`" else (self.span, 0)

    def pass_quote(self) -> None:
        """A quoted call counts as one word, whatever its values hold. It ends any inline code."""
        self._line, self._span, self._run = ["call"], 0, 0


class LaterFences:
    """The fences in the rest of a reply. They show whether an open fence is closed or was left open."""

    def __init__(self, text: str, position: int) -> None:
        self._marks: list[tuple[int, str, bool]] = []
        self._verdicts: dict[str, list[bool]] = {}
        for line in text.split("\n"):
            position += len(line) + 1
            if fence := (closing := _closing_fence(line)) or _opening_fence(line):
                self._marks.append((position, fence, bool(closing)))

    def close(self, fence: str, position: int) -> bool:
        """The next fence closes this one, unless it opens a block of its own."""
        fence = fence[:_LONGEST_FENCE]
        if fence not in self._verdicts:
            closes = [False]
            for _, mark, may_close in reversed(self._marks):
                closes.append(may_close and not closes[-1] if mark.startswith(fence) else closes[-1])
            self._verdicts[fence] = closes[::-1]
        return self._verdicts[fence][bisect_left(self._marks, (position + 1,))]
