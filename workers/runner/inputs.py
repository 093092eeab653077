"""A step's rows as one int32 tensor, so that a single copy feeds a whole forward pass."""

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.workers.protocol.step import TokenSpan
from tandem.workers.runner.transfers import upload


class StepInputs:
    """Rows beyond the runs are padding, and belong to `spare_slot`."""

    def __init__(
        self, rows: int, sequences: int, longest: int, invariant: bool, page_table: Tensor, spare_slot: int
    ) -> None:
        self.rows = rows
        self._spare_slot = spare_slot
        self._packed = torch.empty(4 * rows + 2 * sequences, dtype=torch.int32, device=page_table.device)
        # `closing_slots` holds a run's slot at its last row, and the spare slot elsewhere.
        self.tokens, positions, slots, self.closing_slots = self._packed[: 4 * rows].view(4, rows)
        self.batch = Batch(positions, slots, self._packed[4 * rows :].view(-1, 2), page_table, longest, invariant)

    def fill(self, runs: list[TokenSpan], stride: int = 0) -> None:
        """With a stride, each run is padded to that many rows."""
        packed = np.zeros(len(self._packed), np.int32)
        tokens, positions, slots, closing_slots = packed[: 4 * self.rows].reshape(4, self.rows)
        spans = packed[4 * self.rows :].reshape(-1, 2)
        positions[:] = -1
        slots[:] = closing_slots[:] = self._spare_slot
        first = 0
        for index, run in enumerate(runs):
            count = len(run.tokens)
            rows = slice(first, first + count)
            tokens[rows] = run.tokens
            positions[rows] = np.arange(run.start, run.start + count)
            slots[rows] = closing_slots[first + count - 1] = run.slot
            spans[index] = first, count
            first += stride or count
        upload(packed, self._packed)
