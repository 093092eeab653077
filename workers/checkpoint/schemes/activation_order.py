"""Activation order, in which GPTQ forms each group from columns that lie anywhere in the row.

Such a matrix is loaded with its columns sorted by group, and its input is reordered to match.
"""

from dataclasses import dataclass

import numpy as np

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.schemes.module import Part


@dataclass(frozen=True)
class GroupIndex:
    """The `g_idx` tensor, which gives each column's group."""

    part: Part
    group: int
    scattered: bool  # The config says that the matrix is in activation order. The plan depends on this alone.

    def order(self) -> np.ndarray:
        """Return the columns, sorted by group."""
        columns = self.part.shape[1]
        groups, expected = self.part.read(slice(0, 1), slice(0, columns))[0], np.arange(columns) // self.group
        if np.array_equal(groups, expected):
            return np.arange(columns)
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], expected):
            self.part.damaged(f"does not put {self.group} columns in each group")
        if not self.scattered:
            raise CheckpointError(
                f"{self.part.file}: {self.part.name} is in activation order, but the quantisation config says it is not"
            )
        return order


def gather_columns(codes: np.ndarray, bits: int, columns: np.ndarray) -> np.ndarray:
    """Pick these columns from rows of packed codes, and pack them again."""
    if bits == 8:
        return codes.take(columns, 1)
    first, second = (codes.take(each // 2, 1) >> (each % 2 * 4).astype(np.uint8) for each in columns.reshape(-1, 2).T)
    return first & 15 | second << 4
