"""The text and JSON files of a model folder, which people edit by hand."""

import json
from pathlib import Path
from typing import Any

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.storage import check_downloaded, unreadable


def read_text(path: Path) -> str:
    """Allows for the byte order mark and line ends that Windows editors save."""
    try:
        data = path.read_bytes()
        check_downloaded(path, data[:64])
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return value
