"""Checks that another machine has the same model at the same path."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.sources.opening import open_checkpoint

_SAMPLES = 32


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hash every tensor's shape and type, and one row of some, since a fine-tuned model may have its base's header."""
    checkpoint = open_checkpoint(checkpoint.path)  # A drafter's checkpoint may be a view that renames its tensors.
    tensors = sorted(checkpoint.tensors.items())
    digest = hashlib.sha256(repr(tensors).encode())
    matrices = [(name, info.shape) for name, info in tensors if len(info.shape) > 1 and 0 not in info.shape]
    for name, shape in matrices[:: max(len(matrices) // _SAMPLES, 1)]:
        digest.update(checkpoint.read(name, (0, 1), (0, shape[-1])).data)
    return digest.hexdigest()


def compare_fingerprints(expected: Mapping[Path, str]) -> str | None:
    """Return what differs in this machine's files from the expected fingerprints, or None."""
    try:
        for path, digest in expected.items():
            if fingerprint(open_checkpoint(path)) != digest:
                return f"its {path} differs from the replica's"
    except CheckpointError as error:
        return str(error)
    return None
