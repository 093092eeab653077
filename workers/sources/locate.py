"""Turns the name that a user gives a model into a path on disk."""

import os
import re
from pathlib import Path

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import PICKLE_SUFFIXES, no_such_file

_REPOSITORY = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w./+-]+))?", re.ASCII
)


def locate(name: str) -> Path:
    """Return the path for a local path or a Hugging Face `repo[:quant]`, and download what is missing."""
    if not os.path.exists(name):
        name = name.strip()
    if not name:
        raise CheckpointError("the model's name is empty")
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.exists(path):
        return path
    match = _REPOSITORY.fullmatch(name)
    if not match or (not match["quant"] and name.lower().endswith((".gguf", ".safetensors", *PICKLE_SUFFIXES))):
        raise no_such_file(path)

    from tandem.workers.sources.hub import RepositoryUnavailable, fetch  # It is slow to import.

    try:
        return fetch(match["repo"], match["quant"])
    except RepositoryUnavailable as error:
        if match["quant"] or match.start("repo"):
            raise
        if os.path.isdir(path.parent):  # `models/qwen` beside a folder `models` was meant as a path.
            raise no_such_file(path) from error
        raise CheckpointError(f"{name}: no such file or folder, and {error}") from error
