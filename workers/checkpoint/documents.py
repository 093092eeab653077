"""Reads the text and JSON files that people edit: a model's configuration, chat templates and key files."""

import json
from pathlib import Path
from typing import Any

import msgspec
import webencodings

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.storage import check_downloaded, unreadable


def read_text(path: Path, *, downloaded: bool = True) -> str:
    """Return the text with Unix line ends. The file is UTF-8 unless a byte order mark says otherwise."""
    try:
        text, _ = webencodings.decode(_read(path, downloaded), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (see byte {error.start}); save it in UTF-8") from None
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    data = _read(path)
    try:
        value = json.loads(data)
        msgspec.json.encode(value)  # json accepts a lone surrogate, on which any later use of the text would fail.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return value


def _read(path: Path, downloaded: bool = True) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    if downloaded:
        check_downloaded(path, data[:64])
    return data
