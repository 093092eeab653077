"""Finds stop strings in streamed text."""


class StopStringFilter:
    """Passes text through until a stop string is complete. It holds back text that may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.matched: str | None = None
        self.enabled = True  # While it is false, a complete stop string passes through.
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def push(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        old = len(text) - len(piece)  # A stop string that ended in the held text was passed over.
        starts = ((stop, text.find(stop, max(old - len(stop) + 1, 0))) for stop in self._stops)
        if self.enabled and (found := [(start + len(stop), start) for stop, start in starts if start >= 0]):
            end, start = min(found)
            self.matched = text[start:end]
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def finish(self) -> str:
        """Return the text that was held back for a stop string that was never completed."""
        held, self._held = self._held, ""
        return held
