"""Identifies the present version of a model's files without reading them whole."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.gguf_model import part_names
from tandem.workers.sources.ollama_model import is_manifest, read_manifest

_FOLDER_PATTERNS = ("*.safetensors", "*.index.json", "*config.json", "tokenizer*", "chat_template*")
_SAMPLES, _SAMPLE_BYTES = 16, 4096

Stamps = dict[str, tuple[str, str]]  # Each file's key maps to its path and its stamp.


def stamps_of(checkpoints: Sequence[Path]) -> Stamps:
    """Return every file's stamp. The keys omit the folder, which changes with each Hugging Face revision."""
    return {
        f"{index}/{file.name}": (str(file), stamp)
        for index, checkpoint in enumerate(checkpoints)
        for file in _files(checkpoint)
        if (stamp := stamp_of(file))
    }


def stamp_of(file: Path) -> str | None:
    """Return a hash of the file's inode, size, time and some samples, or None if it cannot be read.

    A change of owner or mode leaves the stamp as it is.
    """
    try:
        with file.open("rb", buffering=0) as opened:
            status = os.fstat(opened.fileno())
            digest = hashlib.sha256(repr((status.st_ino, status.st_size, status.st_mtime_ns)).encode())
            for sample in range(_SAMPLES):
                digest.update(os.pread(opened.fileno(), _SAMPLE_BYTES, status.st_size * sample // _SAMPLES))
    except OSError:
        return None
    return digest.hexdigest()


def _files(checkpoint: Path) -> list[Path]:
    if os.path.isdir(checkpoint):
        return [file for pattern in _FOLDER_PATTERNS for file in checkpoint.glob(pattern)]
    if is_manifest(checkpoint):  # It names the other files by their hashes.
        with contextlib.suppress(CheckpointError):
            return [checkpoint, read_manifest(checkpoint).model]
    return [checkpoint.with_name(name) for name in part_names(checkpoint.name)]
