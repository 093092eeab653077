"""Opens a model on disk, reading headers only."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.gguf_model import models_among, open_gguf
from tandem.workers.checkpoint.hf_config import HFModelType
from tandem.workers.checkpoint.safetensors_model import INDEX_FILE, SINGLE_FILE, open_safetensors
from tandem.workers.checkpoint.storage import unreadable
from tandem.workers.sources.ollama_model import is_manifest, open_manifest

PICKLE_SUFFIXES = (".bin", ".pt", ".pth")


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Open a GGUF, any of its parts or a folder that holds one; a safetensors folder or a file in it; or an Ollama
    manifest.
    """
    path = Path(os.path.expanduser(path)).absolute()
    try:
        if path.is_dir():
            return _open_folder(path)
        if not path.exists():
            raise no_such_file(path)
        if not path.is_file():
            raise CheckpointError(f"{path} is neither a file nor a folder")
    except OSError as error:
        raise unreadable(path, error) from error
    if is_manifest(path):
        return open_manifest(path)
    if path.name.endswith(".safetensors") or path.name in (INDEX_FILE, "config.json"):
        return open_safetensors(path.parent, hf_types())
    return open_gguf(path)


def hf_types() -> Mapping[str, HFModelType]:
    """The registry is imported late because it imports torch, which opening a GGUF does not need."""
    from tandem.workers.models.registry import HF_TYPES

    return HF_TYPES


def no_such_file(path: Path) -> CheckpointError:
    try:
        neighbours = [name for name in os.listdir(path.parent) if name != path.name]
    except OSError:
        neighbours = []
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.8)
    return CheckpointError(f"{path}: no such file or folder" + (f". Did you mean {close[0]}?" if close else ""))


def no_weights(place: object, names: list[str]) -> CheckpointError:
    if pickles := sorted(name for name in names if name.endswith(PICKLE_SUFFIXES)):
        return CheckpointError(
            f"{place} holds only pickled weights ({pickles[0]}), which can run code and are never loaded. "
            "Use a GGUF or safetensors copy"
        )
    return CheckpointError(f"{place} holds no model: no .gguf file, {SINGLE_FILE} or {INDEX_FILE}")


def _open_folder(folder: Path) -> Checkpoint:
    names = os.listdir(folder)
    ggufs = models_among(names)
    if any(name.endswith(".safetensors") for name in names) and ("config.json" in names or not ggufs):
        return open_safetensors(folder, hf_types())
    if len(ggufs) > 1:
        raise CheckpointError(f"{folder} holds several models; name one of {', '.join(ggufs)}")
    if ggufs:  # Opening a part that is there lets the error name those that are not.
        return open_gguf(folder / min(name for name in names if models_among([name])))
    if INDEX_FILE in names:
        return open_safetensors(folder, hf_types())
    raise no_weights(folder, names)
