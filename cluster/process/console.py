"""Shows the event log to the user, with progress bars on a terminal and plain lines elsewhere."""

import sys
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.process.event_log import EventReader

_LOGGED_STEPS = 4


class ConsoleView:
    """Prints the events that are appended to one log file."""

    def __init__(self, log_path: Path) -> None:
        self.others_serve = False  # While other replicas serve, one that fails to start is only a warning.
        self._reader = EventReader(log_path)
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._logged: dict[str, int] = {}

    def update(self) -> None:
        """Show the new events. Raise ConfigError or StartFailed if one of them reports a failed start."""
        for event in self._reader.read():
            if event.kind in ("refusal", "failure"):
                if not self.others_serve:
                    raise (ConfigError if event.kind == "refusal" else StartFailed)(event.text)
                print(f"Warning: a replica could not start, and is tried again: {event.text}", file=sys.stderr)
            elif event.kind == "progress":
                self._progress(event.text, event.loaded)
            elif event.kind == "request":
                with suppress(OSError):  # The server outlives a pipe or a terminal that has closed.
                    print(event.text, flush=True)
            elif event.kind == "warning":
                print(f"Warning: {event.text}", file=sys.stderr, flush=True)
            else:
                self.say(event.text)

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
