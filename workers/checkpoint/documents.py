"""The text and JSON files of a model folder, which people edit by hand."""

import json
from pathlib import Path
from typing import Any

import msgspec

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.storage import check_downloaded, unreadable


def read_text(path: Path) -> str:
    """Allows for the byte order mark and line ends that Windows editors save."""
    try:
        return _read(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    data = _read(path)
    try:
        value = json.loads(data)  # From bytes it takes UTF-16 too, which PowerShell saves.
        msgspec.json.encode(value)  # It also takes half a surrogate pair, on which any later use of the text fails.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return value


def _read(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    check_downloaded(path, data[:64])
    return data
