"""Views of a drafter's checkpoint, through which the target's tensors can be read too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError, TensorInfo


class RenamedCheckpoint(Checkpoint):
    """Shows a drafter's tensors and keys under the names that its reader expects.

    Each name in `sources` stands for those tensors of `own`, concatenated by columns. Any other is read from the
    target.
    """

    def __init__(
        self, own: Checkpoint, sources: Mapping[str, Sequence[str]], metadata: Mapping[str, Any], target: Checkpoint
    ) -> None:
        self.path, self.container, self.metadata = own.path, own.container, metadata
        self._own, self._sources, self._target = own, sources, target
        self.tensors = {name: self._concatenated(parts) for name, parts in sources.items()}

    def read(self, name: str, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        if name not in self._sources:
            return self._target.read(name, rows, columns)
        (start, stop), pieces = columns, []
        for part in self._sources[name]:
            size = self._own.tensors[part].shape[-1]
            pieces.append(self._own.read(part, rows, (min(max(start, 0), size), min(max(stop, 0), size))))
            start, stop = start - size, stop - size
        return np.concatenate(pieces, 1)

    def read_into(self, name: str, rows: tuple[int, int], columns: tuple[int, int], out: np.ndarray) -> None:
        if name not in self._sources:
            self._target.read_into(name, rows, columns, out)
        elif len(self._sources[name]) == 1:
            self._own.read_into(self._sources[name][0], rows, columns, out)
        else:
            super().read_into(name, rows, columns, out)

    def mapped(self, name: str) -> np.ndarray | None:
        return None if name in self._sources else self._target.mapped(name)

    def _concatenated(self, parts: Sequence[str]) -> TensorInfo:
        first, *others = infos = [self._own.tensors[part] for part in parts]
        if not others:
            return first
        if len(first.shape) != 2 or any(each != first for each in others):
            described = (f"{part} is {info.type} {list(info.shape)}" for part, info in zip(parts, infos, strict=True))
            raise CheckpointError(f"{self.path}: {' and '.join(described)}, but they must be matrices that are alike")
        return TensorInfo((first.shape[0], len(parts) * first.shape[1]), first.type)


class JoinedCheckpoint(Checkpoint):
    """Reads a name with the prefix from one checkpoint, and any other name from another. `own` gives the header."""

    def __init__(self, own: Checkpoint, plain: Checkpoint, prefix: str, prefixed: Checkpoint) -> None:
        self.path, self.container, self.metadata, self.tensors = own.path, own.container, own.metadata, own.tensors
        self._plain, self._prefix, self._prefixed = plain, prefix, prefixed

    def read(self, name: str, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        return self._source(name).read(name.removeprefix(self._prefix), rows, columns)

    def read_into(self, name: str, rows: tuple[int, int], columns: tuple[int, int], out: np.ndarray) -> None:
        self._source(name).read_into(name.removeprefix(self._prefix), rows, columns, out)

    def _source(self, name: str) -> Checkpoint:
        return self._prefixed if name.startswith(self._prefix) else self._plain
