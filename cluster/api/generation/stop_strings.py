"""Stop strings in text that arrives in pieces."""


class StopFilter:
    """Passes text on up to the first stop string to be completed, however the text is cut."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped: str | None = None  # by this
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""

    def push(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def finish(self) -> str:
        """What was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held
