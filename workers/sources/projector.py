"""Finds the file or folder that holds a model's vision tower."""

import os
from pathlib import Path

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.sources.gguf_choice import choose_projector
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.locate import locate_with
from tandem.workers.sources.ollama_model import is_manifest


def given_projector(name: str, headers: HeaderCopies | None = None) -> Path:
    """Return the path for a path, a model in Ollama's store or a Hugging Face `repo[:quant]`."""
    return locate_with(name, lambda snapshot, tag: (snapshot.projector(tag), None), headers)[0]


def own_projector(model: Checkpoint, headers: HeaderCopies | None = None) -> Path | None:
    """Return where a model's own tower would be: in its own files, or beside them in its repository.

    An mmproj in any other folder may belong to another model, so it is not taken.
    """
    path = model.path
    if path.is_dir() or is_manifest(path) or any(".vision." in key for key in model.metadata):
        return path
    if not (root := (headers and headers.repository_of(path)) or _snapshot_of(path)):
        return None
    names = [each.relative_to(root).as_posix() for each in root.rglob("*") if os.path.isfile(each)]
    found = choose_projector(names, path.relative_to(root).as_posix())
    return root / found if found else None


def _snapshot_of(path: Path) -> Path | None:
    """Hugging Face's cache keeps a revision's files in `models--OWNER--NAME/snapshots/REVISION`."""
    revisions = (each for each in path.parents if each.parent.name == "snapshots")
    return next((each for each in revisions if each.parent.parent.name.startswith("models--")), None)
