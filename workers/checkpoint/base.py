"""One view of a model's files, whatever their format."""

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
    shape: tuple[int, ...]  # in torch's order: the last is the row length
    type: str  # GGUF's name for it: "F32", "Q4_K"


class Checkpoint(ABC):
    """Safetensors folders are shown under GGUF's keys and tensor names too, but their bytes are never rearranged."""

    path: Path  # opens this checkpoint again
    container: Literal["gguf", "safetensors"]
    metadata: Mapping[str, Any]  # plain Python values; arrays are lists
    tensors: Mapping[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @abstractmethod
    def read(self, name: str, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        """A fresh, writable uint8 [rows, bytes] copy of half-open ranges; columns fall on block edges.

        A vector is one row. Either range may be empty.
        """

    def read_into(self, name: str, rows: tuple[int, int], columns: tuple[int, int], out: np.ndarray) -> None:
        """As `read`, into contiguous memory of that shape. Several threads may call it at once."""
        out[:] = self.read(name, rows, columns)
