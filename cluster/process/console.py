"""Shows a journal to a person: bars on a terminal, plain lines in a log."""

import sys
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.process.event_log import JournalReader

_LOGGED_STEPS = 4


class JournalView:
    def __init__(self, journal: Path) -> None:
        self.others_serve = False  # A replica that cannot start is then no reason to stop.
        self._reader = JournalReader(journal)
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._logged: dict[str, int] = {}

    def update(self) -> None:
        """Show what is new. Raises ConfigError or StartFailed if that is the news."""
        for entry in self._reader.read():
            if entry.kind in ("refusal", "failure"):
                if not self.others_serve:
                    raise (ConfigError if entry.kind == "refusal" else StartFailed)(entry.text)
                print(f"Warning: a replica could not start, and is tried again: {entry.text}", file=sys.stderr)
            elif entry.kind == "progress":
                self._progress(entry.text, entry.loaded)
            elif entry.kind == "warning":
                print(f"Warning: {entry.text}", file=sys.stderr, flush=True)
            else:
                self.say(entry.text)

    def say(self, text: str) -> None:
        self.close()
        self._console.print(text)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars, self._tasks, self._logged = None, {}, {}

    def _progress(self, actor: str, loaded: float) -> None:
        if not self._console.is_terminal:
            step = int(loaded * _LOGGED_STEPS)
            if step > self._logged.get(actor, -1):
                self._logged[actor] = step
                self._console.print(f"Loading {actor}: {loaded:.0%}")
            return
        if self._bars is None:
            columns = TextColumn("Loading {task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            self._bars = Progress(*columns, console=self._console, transient=True)
            self._bars.start()
        if actor not in self._tasks:
            self._tasks[actor] = self._bars.add_task(actor, total=1)
        self._bars.update(self._tasks[actor], completed=loaded)
