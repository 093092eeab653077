"""Reports a download's progress where there is no terminal, as in a log file."""

import sys
import time
from typing import Any

from huggingface_hub.utils import are_progress_bars_disabled, tqdm

_QUIET_SECONDS = 30


class ProgressLines(tqdm):
    """Prints a line after each tenth of a file, or after half a minute, in place of the hub client's bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
        self._done = self._resumed = options.get("initial", 0)
        self._began = self._printed = time.monotonic()

    def update(self, n: float | None = 1) -> None:
        before, self._done, now = self._done, self._done + (n or 0), time.monotonic()
        if not self.total or self._done >= self.total or are_progress_bars_disabled():
            return
        if 10 * before // self.total < 10 * self._done // self.total or now - self._printed > _QUIET_SECONDS:
            self._printed, rate = now, (self._done - self._resumed) / max(now - self._began, 1e-3)
            size, speed = self.format_sizeof(self.total, "B"), self.format_sizeof(rate, "B/s")
            print(f"  {self._done / self.total:.0%} of {size}, {speed}", file=sys.stderr, flush=True)

    def update_transfer(self, n: float | None = 1) -> None:
        """Without this method, the client makes a second bar for a Xet download's network traffic."""
