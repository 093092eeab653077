"""Carries a replica's messages to the user. They go to Serve's log, and to a file that the launching command reads."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from tandem.cluster.process.launcher_lock import has_launcher

LOG_FOLDER_VARIABLE = "TANDEM_EVENT_LOGS"  # `tandem deploy` sets this variable to the folder of its event logs.
_ROTATED_BYTES = 1 << 20  # The request log would otherwise make the file grow for as long as the server runs.

logger = logging.getLogger("ray.serve")


def log_path_for(folder: Path, args: Mapping[str, Any]) -> Path:
    """Return a config's log file. Each config has its own, so an old replica's failure is not blamed on a new one."""
    return folder / f"events-{hashlib.sha256(msgspec.json.encode(args, order='sorted')).hexdigest()[:16]}"


class Event(msgspec.Struct, frozen=True):
    """One line of the log. In a progress event, `text` is the actor's name and `loaded` is the fraction loaded."""

    kind: Literal["note", "warning", "progress", "request", "refusal", "failure"]
    text: str
    loaded: float = 0.0


class EventLog:
    """Writes events. Without a path, they go only to Serve's log."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._is_read = bool(path and has_launcher(path))  # `tandem deploy` reads the file only until it exits.

    def note(self, text: str) -> None:
        logger.info(text)
        self._append(Event("note", text))

    def warn(self, text: str) -> None:
        logger.warning(text)
        self._append(Event("warning", text))

    def progress(self, actor: str, loaded: float) -> None:
        self._append(Event("progress", actor, loaded))

    def request(self, line: str) -> None:
        if self._is_read:
            self._append(Event("request", line))
        else:
            logger.info(line)

    def fail(self, error: Exception) -> None:
        """Report that the server cannot start. A ValueError is a refusal of the settings, the files or the plan."""
        logger.error(str(error))
        self._append(Event("refusal" if isinstance(error, ValueError) else "failure", str(error) or repr(error)))

    def _append(self, event: Event) -> None:
        try:
            if self._path:
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode(event) + b"\n")
        except OSError:  # The launcher has exited or the disk is full. Neither should stop the server.
            self._path = None


class ModelEvents(EventLog):
    """The events of one of several models. They carry its name, and its failure does not end the server."""

    def __init__(self, path: Path | None, model: str) -> None:
        super().__init__(path)
        self._model = model

    def note(self, text: str) -> None:
        super().note(f"[{self._model}]\n{text}" if "\n" in text else f"{self._model}: {text}")

    def warn(self, text: str) -> None:
        super().warn(f"{self._model}: {text}")

    def fail(self, error: Exception) -> None:
        self.warn(str(error) or repr(error))


class EventReader:
    """Reads the events that are appended to a log file after the reader was created."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._old_path, self._is_rotated = path, path.with_suffix(".old"), False
        self._offset = path.stat().st_size

    def read(self) -> list[Event]:
        """Return the events written since the last call."""
        if self._offset > _ROTATED_BYTES and not self._is_rotated:
            # Writers start a new file. One that has the old file open has until the next call to finish with it.
            self._path.rename(self._old_path)
            self._path.touch()
            self._is_rotated = True
            return self._read(self._old_path)
        events = []
        if self._is_rotated:
            events = self._read(self._old_path)
            self._old_path.unlink()
            self._is_rotated, self._offset = False, 0
        return events + self._read(self._path)

    def _read(self, path: Path) -> list[Event]:
        with path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [msgspec.json.decode(line, type=Event) for line in lines]
