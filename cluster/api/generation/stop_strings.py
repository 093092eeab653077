"""Finds stop strings in streamed text."""


class StopStringFilter:
    """Passes text through until a stop string is complete. It holds back text that may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def push(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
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
