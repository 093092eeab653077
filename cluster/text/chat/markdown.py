"""Tracks Markdown code in streamed text, so that a call quoted in code is not taken for a real one."""

import re
from bisect import bisect_left

_OPENING = re.compile(r"(?:[\s>]|[-*+]\s|\d{1,9}[.)]\s)*+(`{3,}+|~{3,}+)[^`]*")
_CLOSING = re.compile(r"[\s>]*+(`{3,}+|~{3,}+)\s*|[^`]++(?<!\s)(`{3,}+)\s*")
_RUNS = re.compile(r"`+|[^`]+")
_MAX_FENCE_LENGTH = 8  # Longer fences count as this long, which bounds the passes over the output.


def _closing_fence(line: str) -> str:
    """Return the fence that this line may close. Models also put one at the end of the last line of code."""
    return match[match.lastindex or 0] if (match := _CLOSING.fullmatch(line)) else ""


def _opening_fence(line: str) -> str:
    return match[1] if (match := _OPENING.fullmatch(line)) else ""


class MarkdownTracker:
    """Tracks whether the text so far ends inside a code fence or inline code."""

    def __init__(self, text: str = "") -> None:
        self.fence = ""  # This is the open fence, or "".
        self._line: list[str] = []
        self._span = 0  # This many backticks opened inline code on the current line.
        self._run = 0  # The text so far ends with this many backticks.
        self.feed(text)

    @property
    def at_line_start(self) -> bool:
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

    def skip_quoted_call(self) -> None:
        """Count a quoted call as one word, whatever its values contain. It ends any inline code."""
        self._line, self._span, self._run = ["call"], 0, 0


class FenceIndex:
    """The fences in the rest of the output, which show whether the model closes an open fence."""

    def __init__(self, text: str, position: int) -> None:
        self._marks: list[tuple[int, str, bool]] = []
        self._closes: dict[str, list[bool]] = {}
        for line in text.split("\n"):
            position += len(line) + 1
            if fence := (closing := _closing_fence(line)) or _opening_fence(line):
                self._marks.append((position, fence, bool(closing)))

    def closes(self, fence: str, position: int) -> bool:
        """Tell whether the next fence after `position` closes `fence`, rather than opening a block of its own."""
        fence = fence[:_MAX_FENCE_LENGTH]
        if fence not in self._closes:
            closes = [False]
            for _, mark, may_close in reversed(self._marks):
                closes.append(may_close and not closes[-1] if mark.startswith(fence) else closes[-1])
            self._closes[fence] = closes[::-1]
        return self._closes[fence][bisect_left(self._marks, (position + 1,))]
