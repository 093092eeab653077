"""The input tensors of a forward pass."""

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.workers.protocol.step import TokenSpan
from tandem.workers.runner.transfers import upload


class StepInputs:
    """Views of one int32 tensor, so that a single copy uploads them all. Unused tokens belong to `padding_slot`."""

    def __init__(
        self, num_tokens: int, num_spans: int, max_span: int, invariant: bool, page_table: Tensor, padding_slot: int
    ) -> None:
        self.num_tokens, self._padding_slot = num_tokens, padding_slot
        self._packed = torch.empty(4 * num_tokens + 2 * num_spans, dtype=torch.int32, device=page_table.device)
        # `last_token_slots` holds a span's slot at its last token, and the padding slot elsewhere.
        self.tokens, positions, slots, self.last_token_slots = self._packed[: 4 * num_tokens].view(4, num_tokens)
        spans = self._packed[4 * num_tokens :].view(-1, 2)
        self.batch = Batch(positions, slots, spans, page_table, max_span, invariant)

    def fill(self, spans: list[TokenSpan], stride: int = 0) -> None:
        """Upload the spans. With a `stride`, each is padded to that many tokens."""
        packed = np.zeros(len(self._packed), np.int32)
        tokens, positions, slots, last_token_slots = packed[: 4 * self.num_tokens].reshape(4, self.num_tokens)
        extents = packed[4 * self.num_tokens :].reshape(-1, 2)
        positions[:] = -1
        slots[:] = last_token_slots[:] = self._padding_slot
        first = 0
        for index, span in enumerate(spans):
            end = first + (count := len(span.tokens))
            tokens[first:end] = span.tokens
            positions[first:end] = np.arange(span.start, span.start + count)
            slots[first:end] = last_token_slots[end - 1] = span.slot
            extents[index] = first, count
            first += stride or count
        upload(packed, self._packed)
