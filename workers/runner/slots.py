"""The device's side of the KV cache manager's decisions: the page table, and the snapshots of per-slot state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.workers.device.host_memory import pin
from tandem.workers.kv_cache.page_pool import pages_for
from tandem.workers.protocol.step import PageTableUpdate, SnapshotCopy
from tandem.workers.runner.transfers import upload


class PageTable:
    """Maps each slot's positions to KV cache pages. The last row belongs to an extra slot for padding tokens."""

    def __init__(self, slots: int, max_length: int, device: torch.device) -> None:
        self.max_length = max_length
        self.tensor = torch.zeros(slots + 1, pages_for(max_length), dtype=torch.int32, device=device)

    def update(self, updates: list[PageTableUpdate]) -> None:
        for update in updates:
            upload(update.pages, self.tensor[update.slot, update.first : update.first + len(update.pages)])


class SnapshotBuffer:
    """Holds `count` snapshots in pinned host memory. Each is one slot's part of `states`, which are [slots, ...]."""

    def __init__(self, states: Sequence[Tensor], count: int, device: torch.device) -> None:
        self._states, sizes = states, [state[0].nbytes for state in states]
        self._buffers = pin(torch.zeros(count, sum(sizes), dtype=torch.uint8), device).split(sizes, 1) if sizes else ()

    def copy(self, copies: list[SnapshotCopy]) -> None:
        for copy in copies:
            for state, buffer in zip(self._states, self._buffers, strict=True):
                live, saved = state[copy.slot].view(-1).view(torch.uint8), buffer[copy.snapshot]
                live.copy_(saved, non_blocking=True) if copy.restore else saved.copy_(live, non_blocking=True)
