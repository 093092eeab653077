"""Tracks where a reply's text stands in Markdown, which tells a quoted call from a real one."""

import re

_FENCE = re.compile(r"\s*(`{3,}+|~{3,}+)([^`]*)")


class Lines:
    def __init__(self, text: str = "") -> None:
        self._line: list[str] = []
        self._fence = ""
        self.feed(text)

    @property
    def at_start(self) -> bool:
        return not self._line

    @property
    def in_code(self) -> bool:
        """The next text is inside a code fence, or follows a backtick."""
        return bool(self._fence) or (not self.at_start and self._line[-1].endswith("`"))

    def feed(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            if match := _FENCE.fullmatch("".join(self._line) + part):
                if not self._fence:
                    self._fence = match[1]
                elif match[1].startswith(self._fence) and not match[2].strip():
                    self._fence = ""
            self._line = []
        if rest:
            self._line.append(rest)
