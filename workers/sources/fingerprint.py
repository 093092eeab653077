"""Whether another machine has the same model at the same path."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.sources.opening import open_checkpoint

_SAMPLES = 32


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of every tensor's shape and type, and a row of some: a fine-tuned model may have its base's very header."""
    tensors = sorted(checkpoint.tensors.items())
    digest = hashlib.sha256(repr(tensors).encode())
    matrices = [(name, info.shape) for name, info in tensors if len(info.shape) > 1 and 0 not in info.shape]
    for name, shape in matrices[:: max(len(matrices) // _SAMPLES, 1)]:
        digest.update(checkpoint.read(name, (0, 1), (0, shape[-1])).data)
    return digest.hexdigest()


def compare_fingerprints(expected: Mapping[Path, str]) -> str | None:
    """Run it on that machine."""
    try:
        for path, mark in expected.items():
            if fingerprint(open_checkpoint(path)) != mark:
                return f"its {path} differs from the replica's"
    except CheckpointError as error:
        return str(error)
    return None
