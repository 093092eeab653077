"""llama.cpp's limits on the lines of a completion, with which editors keep a suggestion short."""

import time


class LineLimits:
    """Passes text through until a line is indented too little, or a line ends after the time is up."""

    def __init__(self, indent: int, milliseconds: float) -> None:
        self.reached = False
        self._indent, self._milliseconds = indent, milliseconds
        self._leading: int | None = None  # The current line has only this much white space so far.
        self._start: float | None = None

    def push(self, text: str) -> str:
        now = time.perf_counter()
        self._start = self._start or now
        for at, character in enumerate(text):
            if self._leading is not None and character in " \t":
                self._leading += 1
            elif self._leading is not None and self._leading < self._indent:
                self.reached = True
                return text[:at]
            else:
                self._leading = 0 if character == "\n" else None
        self.reached |= "\n" in text and 0 < self._milliseconds < (now - self._start) * 1e3
        return text
