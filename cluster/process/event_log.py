"""What the replica has to tell a person: always in Serve's log, and in a file for the console that started it."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

JOURNAL_VARIABLE = "TANDEM_JOURNAL"  # names the journals' folder, in a cluster that `tandem deploy` started

logger = logging.getLogger("ray.serve")


def journal_in(folder: Path, args: Mapping[str, Any]) -> Path:
    """Each config has its own journal, so that an old replica's failure is not taken for the new one's."""
    return folder / f"journal-{hashlib.sha256(msgspec.json.encode(args, order='sorted')).hexdigest()[:16]}"


class Entry(msgspec.Struct, frozen=True):
    kind: Literal["note", "warning", "progress", "refusal", "failure"]
    text: str
    loaded: float = 0.0


class Journal:
    def __init__(self, path: Path | None = None) -> None:
        self.path = self._path = path

    def note(self, text: str) -> None:
        logger.info(text)
        self._append(Entry("note", text))

    def warn(self, text: str) -> None:
        logger.warning(text)
        self._append(Entry("warning", text))

    def progress(self, actor: str, loaded: float) -> None:
        self._append(Entry("progress", actor, loaded))

    def fail(self, error: Exception) -> None:
        """The server cannot start. Refusals of settings, files and plans are all ValueErrors."""
        logger.error(str(error))
        self._append(Entry("refusal" if isinstance(error, ValueError) else "failure", str(error) or repr(error)))

    def _append(self, entry: Entry) -> None:
        try:
            if self._path:
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode(entry) + b"\n")
        except OSError:  # The console has gone, or the disk is full: serving matters more.
            self._path = None


class JournalReader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._offset = path.stat().st_size

    def read(self) -> list[Entry]:
        """The entries written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [msgspec.json.decode(line, type=Entry) for line in lines]
