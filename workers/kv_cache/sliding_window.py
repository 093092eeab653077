"""The page table of sliding-window layers, whose KV cache is a ring buffer of pages for each slot.

A prefill chunk may be longer than the ring has room for beside the window. Such a span is attended over in spare
pages, which all slots share, and only its end is then written to the ring.
"""

from dataclasses import replace

import torch

from tandem.kernels.batch import PAGE_TOKENS, Batch


def spare_pages(prefill_chunk: int) -> int:
    return (prefill_chunk - 1) // PAGE_TOKENS


class SlidingWindowTable:
    """Serves all layers whose rings have `ring` pages. The longest sequence has `max_pages` pages."""

    def __init__(self, slots: int, ring: int, max_pages: int, device: torch.device) -> None:
        table = (torch.arange(slots + 1) % slots * ring)[:, None] + torch.arange(max_pages) % ring
        self._table, self._ring, self._first_spare = table.to(device, torch.int32), ring, slots * ring
        self._latest: tuple[Batch, tuple[Batch, Batch]] | None = None

    def in_ring(self, batch: Batch) -> Batch:
        """Return the batch with every token addressed to its slot's ring."""
        return replace(batch, page_table=self._table)

    def for_attention(self, batch: Batch) -> tuple[Batch, Batch | None]:
        """Return the batch to store and attend with and, if it uses spare pages, a batch to store with afterwards.

        The first batch writes fewer than two pages of a span to its ring.
        """
        if batch.invariant or batch.longest <= PAGE_TOKENS:
            return self.in_ring(batch), None
        if self._latest is None or self._latest[0] is not batch:  # All layers of a step ask about the same batch.
            self._latest = batch, self._through_spare_pages(batch)
        return self._latest[1]

    def _through_spare_pages(self, batch: Batch) -> tuple[Batch, Batch]:
        positions, slots, count = batch.positions, batch.slots, len(batch.slots)
        indices = torch.arange(count, dtype=torch.int32, device=slots.device)

        def in_same_span(others: torch.Tensor) -> torch.Tensor:
            return (others >= 0) & (others < count) & (slots[others.clamp(0, count - 1)] == slots)

        # A page is a spare one if its span holds the whole page before it. So two spare pages begin at least a page
        # of tokens apart in the batch, and their indices cannot collide.
        page_before = indices - positions % PAGE_TOKENS - PAGE_TOKENS
        is_spare, entries = in_same_span(page_before) & (positions >= 0), (slots, positions // PAGE_TOKENS)
        table = self._table.clone()
        table[entries] = torch.where(is_spare, self._first_spare + page_before // PAGE_TOKENS, table[entries])
        kept = is_spare & ~in_same_span(indices + self._ring * PAGE_TOKENS)
        return replace(batch, page_table=table), replace(self.in_ring(batch), positions=positions.where(kept, -1))
