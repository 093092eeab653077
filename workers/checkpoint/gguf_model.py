"""Opens a model that is stored in one GGUF file or in several numbered parts."""

import re
from collections.abc import Iterable
from pathlib import Path

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.gguf_header import GGUFHeader, read_header
from tandem.workers.checkpoint.gguf_ollama import in_llama_cpp_names
from tandem.workers.checkpoint.gguf_variants import in_default_layout, with_implied_keys
from tandem.workers.checkpoint.storage import StoredCheckpoint, StoredTensor
from tandem.workers.checkpoint.views import ViewError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# This matches hidden files, vision projectors and importance matrices. Unlike a model's name, an importance matrix's
# name gives no quantisation.
_NOT_A_MODEL = re.compile(r"^\.|mmproj|^(?!.*q\d_).*imatrix", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Return the names of all parts, given the name of any one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first part of each language model among these files."""
    ggufs = (name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(Path(name).name))
    return sorted({part_names(name)[0] for name in ggufs})


def open_gguf(path: Path) -> Checkpoint:
    given = read_header(path)
    parts = _read_parts(path, given) if given.metadata.get("split.count", 0) not in (0, 1) else {path: given}
    first, header = next(iter(parts.items()))
    stored: dict[str, StoredTensor] = {}
    for part in parts.values():
        stored |= part.tensors
    expected = header.metadata.get("split.tensors.count", len(stored))
    if len(parts) > 1 and len(stored) != expected:
        raise CheckpointError(f"{first} and its other parts hold {len(stored)} tensors, not {expected}")
    if not isinstance(header.metadata.get("general.architecture"), str):
        raise CheckpointError(f"{first} is not a model: it has no general.architecture")
    try:
        metadata, stored = in_llama_cpp_names(header.metadata, stored)
    except ViewError as error:
        raise CheckpointError(f"{first}: a tensor of the MTP block cannot be used: {error}") from None
    try:
        return StoredCheckpoint(first, "gguf", with_implied_keys(metadata), in_default_layout(metadata, stored))
    except ViewError as error:
        raise CheckpointError(f"{first}: {error}") from None


def _read_parts(path: Path, given: GGUFHeader) -> dict[Path, GGUFHeader]:
    count = given.metadata["split.count"]
    # Links are followed one at a time, because Hugging Face's cache links well-named files to nameless blobs.
    while not _PART.fullmatch(path.name) and path.is_symlink():
        path = path.parent / path.readlink()
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts, so the parts' names must end as -00001-of-{count:0>5}.gguf does"
        )
    if missing := [each.name for each in paths if not each.exists()]:
        raise CheckpointError(f"{path} is one of {count} parts, and its folder is missing {', '.join(missing)}")
    parts = {each: given if each == path else read_header(each) for each in paths}
    for number, (each, header) in enumerate(parts.items()):
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number, count):
            raise CheckpointError(f"{each} is not part {number + 1} of {count}, though its name says so")
    return parts
