"""The device's side of the KV cache manager's decisions: the page table."""

import torch

from tandem.workers.kv_cache.page_pool import pages_for
from tandem.workers.protocol.step import PageTableUpdate
from tandem.workers.runner.transfers import upload


class PageTable:
    """Maps each slot's positions to KV cache pages. The last row belongs to an extra slot for padding tokens."""

    def __init__(self, slots: int, max_length: int, device: torch.device) -> None:
        self.max_length = max_length
        self.tensor = torch.zeros(slots + 1, pages_for(max_length), dtype=torch.int32, device=device)

    def update(self, updates: list[PageTableUpdate]) -> None:
        for update in updates:
            upload(update.pages, self.tensor[update.slot, update.first : update.first + len(update.pages)])
