"""Reads how an embedding model's folder pools its hidden states, from the files of sentence-transformers."""

from pathlib import Path

import msgspec

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_json, read_text

MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"
POOLING_TYPES = ("none", "mean", "cls", "last", "rank")  # GGUF's `pooling_type` is an index into these.
# This key is true for an embedding model that was saved without its LM head, and so cannot generate.
LACKS_HEAD = "general.lacks_lm_head"

_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}


class _Module(msgspec.Struct):
    type: str


def read_pooling_type(folder: Path) -> int | None:
    """Return GGUF's `pooling_type`, or None if the folder is not an embedding model's."""
    if not (folder / MODULES_FILE).exists():
        return None
    try:
        modules = msgspec.json.decode(read_text(folder / MODULES_FILE), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{folder / MODULES_FILE} is damaged: {error}") from error
    kinds = {module.type.rpartition(".")[2] for module in modules}
    if "Pooling" not in kinds:
        return None
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(f"{folder / MODULES_FILE}: the module {min(others)!r:.40} is not supported")
    config = read_json(folder / POOLING_FILE)
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = str(config.get("pooling_mode") or " and ".join(modes))
    if mode not in _MODES:
        raise CheckpointError(f"{folder / POOLING_FILE}: the pooling {mode!r:.80} is not supported")
    return POOLING_TYPES.index(_MODES[mode])
