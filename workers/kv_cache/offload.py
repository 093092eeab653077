"""The policy that moves evicted pages to host RAM and to disk, and brings them back.

It runs on the leader and touches no tensor. Every process applies its decisions, as `Transfer`s, to its own share.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.kv_cache.disk import TRIMMED_SHARE
from tandem.workers.kv_cache.page_pool import PagePool, pages_for
from tandem.workers.kv_cache.snapshots import StateSnapshots
from tandem.workers.protocol.step import Step, Transfer, TransferKind

T = TypeVar("T")

# It tells whether the leader has a file for a page hash. The flag asks for the snapshot at the page's end instead.
OnDisk = Callable[[bytes, bool], bool]
# It runs a step without tokens on every rank, and tells for each file that is read whether all ranks had it intact.
RunTransfers = Callable[[Step], list[bool]]

_BATCH_PAGES = 16
_READ_PAGES = 32  # While other sequences wait, a round of reads has this many pages at most.
_SAVE_PAGES = 256  # A save may be cut short after each batch of this many pages.


class Offloader:
    """Keeps an LRU cache of `config.host_pages` pages in host RAM. What enters it is also written to disk.

    The pages that are next to be evicted are copied ahead of time, beside a step, so that eviction delays no step.
    """

    def __init__(self, config: EngineConfig, pages: PagePool, snapshots: StateSnapshots, on_disk: OnDisk) -> None:
        self._pages, self._snapshots, self._on_disk = pages, snapshots, on_disk
        self._capacity, self._has_disk = config.host_pages, bool(config.cache_disk)
        # No step allocates more pages than the first number.
        self._ahead = min(pages_for(config.prefill_chunk) + config.parallel, self._capacity // 4)
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # It maps a page's hash to its slot in host RAM.
        self._never_used, self._released = iter(range(self._capacity)), deque[int]()
        self._transfers: list[Transfer] = []
        self._reads: list[Transfer] = []
        self._unreadable: set[tuple[bytes, bool]] = set()  # The leader may have these files, but some rank does not.
        self._found: set[tuple[bytes, bool]] = set()  # The restore in progress has seen these files.
        self._snapshots_to_write: list[bytes] = []
        self.restored_tokens = self.read_tokens = 0
        pages.on_evict, snapshots.has_page, snapshots.on_periodic = self._store, self._in_memory, self._write_snapshot

    @property
    def has_transfers(self) -> bool:
        """Whether the next step will move pages. Until it has, no newly allocated page may be written."""
        return bool(self._transfers)

    @property
    def is_reading(self) -> bool:
        """Whether a restore waits for the disk. No step may be made until `run_transfers` has been called."""
        return bool(self._reads)

    def has_page(self, page_hash: bytes) -> bool:
        return self._in_memory(page_hash) or self._is_readable(page_hash, False)

    def restore(self, cached: list[bytes], others_wait: bool = False) -> bool:
        """Move the longest usable part of a prefix towards the device, and return whether all of that has arrived.

        The device must have free pages for it. A prefix may take several rounds of reads, even if it is alone.
        """
        prefix = self._snapshots.resumable(cached, lambda page_hash: self._is_readable(page_hash, True))
        self._pages.touch(prefix)
        missing = [each for each in prefix if not self._pages.is_cached(each)]
        # Each batch's slots are released at once, so that the pages that the next batch evicts can take them.
        for batch in _batches([(each, self._slots.pop(each)) for each in missing if each in self._slots], _BATCH_PAGES):
            hashes, slots = [each for each, _ in batch], [slot for _, slot in batch]
            targets = self._pages.insert(hashes)
            self._transfers.append(Transfer("load", slots, pages=targets))
            self._released += slots
            self.restored_tokens += len(batch) * PAGE_TOKENS
        on_disk = [each for each in missing if not self._pages.is_cached(each)]
        limit = min(self._capacity, _READ_PAGES) if others_wait else self._capacity
        # The snapshot comes in the last round, because the steps between the rounds could evict it.
        if prefix and len(on_disk) <= limit and (index := self._snapshots.make_room(prefix[-1])) is not None:
            self._reads.append(Transfer("read", [index], hashes=prefix[-1:], snapshots=True))
        if due := on_disk[:limit]:
            self._reads.append(Transfer("read", [self._take_slot() for _ in due], hashes=due))
        self._transfers += self._reads
        if not self._reads:
            self._found.clear()
        return not self._reads

    def run_transfers(self, run: RunTransfers) -> None:
        """Run the pending snapshot copies and transfers now, in a step of their own, and record what was read."""
        copies = self._snapshots.take_copies()
        succeeded = run(Step(True, [], snapshot_copies=copies, transfers=self.take_transfers(), answered=True))
        files = [(read.snapshots, *each) for read in self._reads for each in zip(read.hashes, read.slots, strict=True)]
        self._reads = []
        for (is_snapshot, page_hash, slot), success in zip(files, succeeded, strict=True):
            if not success:
                self._unreadable.add((page_hash, is_snapshot))
            if is_snapshot:
                self._snapshots.finish_read(slot, page_hash if success else None)
            elif success:
                self._slots[page_hash] = slot
                self.read_tokens += PAGE_TOKENS
            else:
                self._released.append(slot)

    def store_ahead(self) -> None:
        """Start copying the pages that the next step may evict. Some more are added, so that copies are batched."""
        if any(page_hash not in self._slots for page_hash, _ in self._pages.next_evictions(self._ahead)):
            count = self._ahead + min(self._ahead, _BATCH_PAGES)
            self._store(self._pages.next_evictions(count), "store_async")

    def save(self, plan: Plan, seconds: float, run: RunTransfers) -> None:
        """Write the free cached pages and their snapshots to disk, newest first, while time and room last."""
        if not self._has_disk:
            return
        deadline, room = time.monotonic() + seconds, TRIMMED_SHARE * plan.engine_config.cache_disk_bytes
        pages = []
        for page_hash, page in reversed(self._pages.next_evictions()):
            room -= plan.page_bytes + plan.snapshot_bytes * (self._snapshots.index_to_keep(page_hash) is not None)
            if room >= 0:
                pages.append((page_hash, page))
        for batch in _batches(pages, min(_SAVE_PAGES, self._capacity)):
            self._transfers.append(Transfer("flush", []))  # No write is dropped when its slot is used again.
            self._write([page_hash for page_hash, _ in batch if page_hash in self._slots])
            self._store(batch)
            self.run_transfers(run)
            if time.monotonic() > deadline:
                break
        # The files are marked as used in the pages' order, so that the newest prefix is the last to be deleted.
        self._transfers.append(Transfer("flush", [], hashes=[page_hash for page_hash, _ in reversed(pages)]))
        self.run_transfers(run)

    def take_transfers(self) -> list[Transfer]:
        """Return and clear the pending transfers. They run after the pending snapshot copies."""
        if self._snapshots_to_write:
            due = {each: self._snapshots.index_to_keep(each) for each in self._snapshots_to_write}
            kept = {page_hash: index for page_hash, index in due.items() if index is not None}
            self._snapshots_to_write = []
            self._unreadable -= {(page_hash, True) for page_hash in kept}
            if kept:
                self._transfers.append(Transfer("write", list(kept.values()), hashes=list(kept), snapshots=True))
        transfers, self._transfers = self._transfers, []
        return transfers

    def _store(self, pages: Sequence[tuple[bytes, int]], kind: TransferKind = "store") -> None:
        """Copy pages to host RAM, unless they are there. Each is given by its hash and its number on the device."""
        for batch in _batches(pages, _BATCH_PAGES):
            new: dict[bytes, int] = {}
            for page_hash, page in batch:
                self._write_snapshot(page_hash)
                if page_hash in self._slots:
                    self._slots.move_to_end(page_hash)
                    continue
                if new and not self._released and next(iter(self._slots)) in new:  # RAM may be smaller than a batch.
                    self._store_batch(new, kind)
                    new = {}
                if (slot := self._take_slot()) >= 0:
                    self._slots[page_hash], new[page_hash] = slot, page
            self._store_batch(new, kind)

    def _store_batch(self, pages: dict[bytes, int], kind: TransferKind) -> None:
        if pages:
            self._transfers.append(Transfer(kind, [self._slots[each] for each in pages], pages=list(pages.values())))
            self._write(list(pages))

    def _write(self, hashes: list[bytes]) -> None:
        if self._has_disk and hashes:
            self._unreadable -= {(page_hash, False) for page_hash in hashes}
            self._transfers.append(Transfer("write", [self._slots[each] for each in hashes], hashes=hashes))

    def _write_snapshot(self, page_hash: bytes) -> None:
        """Have the snapshot at a page's end written to disk, if there is one."""
        if self._has_disk:
            self._snapshots_to_write.append(page_hash)

    def _take_slot(self) -> int:
        """Return a slot of host RAM, evicting its page if need be, or -1 if a restore holds them all."""
        if (slot := next(self._never_used, None)) is not None:
            return slot
        if self._released:
            return self._released.popleft()
        return self._slots.popitem(last=False)[1] if self._slots else -1

    def _in_memory(self, page_hash: bytes) -> bool:
        return self._pages.is_cached(page_hash) or page_hash in self._slots

    def _is_readable(self, page_hash: bytes, snapshot: bool) -> bool:
        if not self._has_disk or (file := (page_hash, snapshot)) in self._unreadable:
            return False
        if file not in self._found and self._on_disk(*file):
            self._found.add(file)
        return file in self._found


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
