"""The interface to a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np


class CheckpointError(ValueError):
    """A model cannot be used. The message names the file and the cause."""


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # It is in torch's order, so the last dimension is the row length.
    type: str  # It is GGUF's name for the type, such as "F32" or "Q4_K".


class Checkpoint(ABC):
    """A model's metadata and tensors.

    A safetensors folder has GGUF's keys and tensor names, but keeps its own bytes.
    """

    path: Path  # `open_checkpoint` opens the same checkpoint from this path.
    container: Literal["gguf", "safetensors"]
    metadata: Mapping[str, Any]  # The values are plain Python ones, and arrays are lists.
    tensors: Mapping[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @abstractmethod
    def read(self, name: str, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        """Return a new, writable uint8 [rows, bytes] copy of these half-open ranges.

        The columns must fall on the edges of quantisation blocks. A vector is one row. Either range may be empty.
        """

    def read_into(self, name: str, rows: tuple[int, int], columns: tuple[int, int], out: np.ndarray) -> None:
        """Read as `read` does, into contiguous memory of that shape. Several threads may call it at once."""
        out[:] = self.read(name, rows, columns)

    def mapped(self, name: str) -> np.ndarray | None:
        """Map a tensor for scattered reads, as read-only uint8 [rows, bytes]. Return None unless a file has it so."""
        return None
