"""Turns the names that a user gives a model and its drafter into paths on disk."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources import ollama_store
from tandem.workers.sources.gguf_choice import DRAFTER_KEYWORDS
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.ollama_model import is_manifest, read_manifest
from tandem.workers.sources.opening import PICKLE_SUFFIXES, no_such_file

if TYPE_CHECKING:
    from tandem.workers.sources.snapshot import Snapshot

Paths = tuple[Path, Path | None]

_REPOSITORY = re.compile(
    r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?"
    r"(?::(?P<tag>[\w./+-]+|.+\.gguf))?",
    re.ASCII,
)

_log = logging.getLogger(__name__)


def locate(name: str, headers: HeaderCopies | None = None) -> Path:
    """Return the path for a path, a model in Ollama's store or a Hugging Face `repo[@revision][:quant]`.

    What is missing is downloaded. With `headers`, that excludes the weights.
    """
    return locate_models(name, None, None, headers)[0]


def locate_models(
    model: str, draft: str | None, spec_type: str | None, headers: HeaderCopies | None = None, projector: bool = False
) -> Paths:
    """Locate a model and its drafter. Without `draft`, `spec_type` asks for the one that comes with the model.

    With `projector`, a repository's mmproj is downloaded too, where `own_projector` finds it.
    """
    if draft:
        draft_path, _ = locate_with(draft, lambda snapshot, tag: (snapshot.drafter(tag, spec_type), None), headers)
        return locate_models(model, None, None, headers, projector)[0], draft_path
    path, found = locate_with(model, lambda snapshot, tag: snapshot.model(tag, spec_type, projector), headers)
    if spec_type in DRAFTER_KEYWORDS and is_manifest(path):
        found = read_manifest(path).draft
    if spec_type in DRAFTER_KEYWORDS and spec_type != "draft-mtp" and not found:
        raise CheckpointError(f"--spec-type {spec_type} needs --model-draft, because {model} comes with no drafter")
    return path, found


def may_bring_drafter(model: str, spec_type: str | None) -> bool:
    """Whether `locate_models` has anywhere to look for this kind of drafter."""
    if spec_type not in DRAFTER_KEYWORDS or os.path.exists(model):
        return False
    return bool(_repository(model) or ollama_store.find(model))


def locate_with(name: str, pick: "Callable[[Snapshot, str | None], Paths]", headers: HeaderCopies | None) -> Paths:
    """Return a local name's path, or else what `pick` takes from the repository of that name."""
    if not os.path.exists(name):
        name = name.strip()
    if not name:
        raise CheckpointError("the model's name is empty")
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.exists(path):
        return path, None
    if manifest := ollama_store.find(name):
        if _repository(name):
            _log.warning("%s is taken from Ollama's store. To use Hugging Face, give its https:// address", name)
        return manifest, None
    if not (match := _repository(name)):
        raise ollama_store.not_found(name) or no_such_file(path)

    from tandem.workers.sources.hub import RepositoryUnavailable, fetch  # It is slow to import.

    try:
        return fetch(
            match["repo"], match["tag"], lambda snapshot: pick(snapshot, match["tag"]), headers, match["revision"]
        )
    except RepositoryUnavailable as error:
        if match["tag"] or match.start("repo"):
            raise
        if os.path.isdir(path.parent):  # `models/qwen` beside a folder `models` was meant as a path.
            raise no_such_file(path) from error
        raise CheckpointError(f"{name}: no such file or folder, and {error}") from error


def _repository(name: str) -> re.Match[str] | None:
    match = _REPOSITORY.fullmatch(name)
    is_file = match and not match["tag"] and name.lower().endswith((".gguf", ".safetensors", *PICKLE_SUFFIXES))
    return None if is_file else match
