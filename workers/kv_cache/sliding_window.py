"""Where the rows of a windowed layer go in its cache: each slot's ring of pages, and then some spare pages.

A prompt's chunk may be longer than a ring has room for beside the window. Such a run is attended over in the spare
pages, which all slots share, and only its end is then written to the ring.
"""

from dataclasses import replace

import torch

from tandem.kernels.batch import PAGE_TOKENS, Batch


def spare_pages(chunk: int) -> int:
    return (chunk - 1) // PAGE_TOKENS


class SlidingWindowCache:
    """For all layers whose rings have this many pages. `columns` is the pages of the longest sequence."""

    def __init__(self, slots: int, pages: int, columns: int, device: torch.device) -> None:
        table = (torch.arange(slots + 1) % slots * pages)[:, None] + torch.arange(columns) % pages
        self._table, self._pages, self._first_spare = table.to(device, torch.int32), pages, slots * pages
        self._latest: tuple[Batch, tuple[Batch, Batch]] | None = None

    def direct(self, batch: Batch) -> Batch:
        return replace(batch, page_table=self._table)

    def passes(self, batch: Batch) -> tuple[Batch, Batch | None]:
        """The batch to store and attend by; and, if that uses spare pages, the one to store by afterwards.

        The first writes fewer than two pages of a run to its ring.
        """
        if batch.invariant or batch.longest <= PAGE_TOKENS:
            return self.direct(batch), None
        if self._latest is None or self._latest[0] is not batch:  # A step's layers all ask about one batch.
            self._latest = batch, self._through_spare_pages(batch)
        return self._latest[1]

    def _through_spare_pages(self, batch: Batch) -> tuple[Batch, Batch]:
        positions, slots, count = batch.positions, batch.slots, len(batch.slots)
        rows = torch.arange(count, dtype=torch.int32, device=slots.device)

        def in_own_run(others: torch.Tensor) -> torch.Tensor:
            return (others >= 0) & (others < count) & (slots[others.clamp(0, count - 1)] == slots)

        # A page is spared if its run holds the whole page before it. So no two begin within a page of rows.
        page_before = rows - positions % PAGE_TOKENS - PAGE_TOKENS
        spared, entries = in_own_run(page_before) & (positions >= 0), (slots, positions // PAGE_TOKENS)
        table = self._table.clone()
        table[entries] = torch.where(spared, self._first_spare + page_before // PAGE_TOKENS, table[entries])
        kept = spared & ~in_own_run(rows + self._pages * PAGE_TOKENS)
        return replace(batch, page_table=table), replace(self.direct(batch), positions=positions.where(kept, -1))
