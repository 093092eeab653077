"""Carries a replica's messages to the user. They go to Serve's log, and to a file that the launching command reads."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

LOG_FOLDER_VARIABLE = "TANDEM_EVENT_LOGS"  # `tandem deploy` sets this variable to the folder of its event logs.

logger = logging.getLogger("ray.serve")


def log_path_for(folder: Path, args: Mapping[str, Any]) -> Path:
    """Return a config's log file. Each config has its own, so an old replica's failure is not blamed on a new one."""
    return folder / f"events-{hashlib.sha256(msgspec.json.encode(args, order='sorted')).hexdigest()[:16]}"


class Event(msgspec.Struct, frozen=True):
    """One line of the log. In a progress event, `text` is the actor's name and `loaded` is the fraction loaded."""

    kind: Literal["note", "warning", "progress", "refusal", "failure"]
    text: str
    loaded: float = 0.0


class EventLog:
    """Writes events. Without a path, they go only to Serve's log."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path

    def note(self, text: str) -> None:
        logger.info(text)
        self._append(Event("note", text))

    def warn(self, text: str) -> None:
        logger.warning(text)
        self._append(Event("warning", text))

    def progress(self, actor: str, loaded: float) -> None:
        self._append(Event("progress", actor, loaded))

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
        self._path = path
        self._offset = path.stat().st_size

    def read(self) -> list[Event]:
        """Return the events written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [msgspec.json.decode(line, type=Event) for line in lines]
