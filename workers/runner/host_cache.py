"""One model's share of the prefix cache outside its devices: pages and state snapshots in host RAM, and files."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.device.host_memory import lazy_zeros, pin_in_background
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.kv_cache.disk import DiskCache
from tandem.workers.protocol.step import SnapshotCopy, Step, Transfer
from tandem.workers.runner.transfers import upload

log = logging.getLogger(__name__)

_STAGING_BYTES = 32 << 20  # This comes out of the scratch that repacking the weights needed.
_READ_THREADS, _WRITE_THREADS = 8, 4
# Steps wait for a slow disk for this share of the time, and this long at once. Beyond that, writes are dropped.
_WAIT_SHARE, _MAX_WAIT_SECONDS = 0.01, 2.0
_BEAT_SECONDS = 0.25

_Events = list[torch.cuda.Event]


class HostBuffers:
    """The host RAM for the tensors of one device. A row of `pages` or `snapshots` holds all of that device's layers."""

    def __init__(self, kv_cache: KVCache, device: torch.device) -> None:
        config = kv_cache.config
        paged = [each for each in kv_cache.paged if each.device == device and each.numel()]
        self._paged = [each.view(len(each), -1).view(torch.int32) for each in paged]
        self._states = [each for each in kv_cache.states if each.device == device]
        page_sizes, state_sizes = [each.shape[1] for each in self._paged], [each[0].nbytes for each in self._states]
        self.pages = lazy_zeros(config.host_pages, 4 * sum(page_sizes))
        self.snapshots = lazy_zeros(config.snapshots, sum(state_sizes))
        self._saved_states = self.snapshots.split(state_sizes, 1) if state_sizes else ()
        # A few pages of all layers are gathered here, so that each page crosses the bus in one copy.
        rows = min(config.host_pages, max(1, _STAGING_BYTES // self.pages.shape[1])) if any(page_sizes) else 0
        self._staging = torch.zeros(rows, self.pages.shape[1], dtype=torch.uint8, device=device)
        self._staged_layers = self._staging.view(torch.int32).split(page_sizes, 1) if rows else ()
        self._index = torch.zeros(rows, dtype=torch.int64, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device, self._is_storing = device, False
        self._pinned_snapshots: list[threading.Event] = []
        self._pinned_pages: list[threading.Event] = []

    def warm_up(self) -> None:
        """Load the copy kernels, and start pinning. That takes seconds, but a step waits only for its own rows."""
        if not self._stream:
            return
        if rows := len(self._index):
            for count in (1, rows):
                self._gather(self._index[:count])
                self._scatter(self._index[:count])
        self._pinned_snapshots, self._pinned_pages = pin_in_background([self.snapshots, self.pages], self._device)

    def wait_until_pinned(self, snapshots: bool, slots: list[int]) -> None:
        pinned = self._pinned_snapshots if snapshots else self._pinned_pages
        while pinned and slots and not pinned[max(slots)].wait(_BEAT_SECONDS):
            HEARTBEAT.beats += 1

    def copy_snapshot(self, copy: SnapshotCopy, states: slice) -> None:
        for state, buffer in zip(self._states[states], self._saved_states[states], strict=True):
            live, saved = state[copy.slot].view(-1).view(torch.uint8), buffer[copy.snapshot]
            live.copy_(saved, non_blocking=True) if copy.restore else saved.copy_(live, non_blocking=True)

    def store(self, pages: list[int], slots: list[int], asynchronous: bool) -> None:
        """Start copying pages to host RAM. An asynchronous copy runs beside the work that follows, until `join`."""
        if not asynchronous:
            self.join()
        with self._side_stream() if asynchronous else contextlib.nullcontext():
            for index, part in self._parts(pages, slots):
                self._gather(index)
                for row, slot in enumerate(part):
                    self.pages[slot].copy_(self._staging[row], non_blocking=True)

    def load(self, pages: list[int], slots: list[int]) -> None:
        """Start copying pages from host RAM."""
        self.join()
        for index, part in self._parts(pages, slots):
            for row, slot in enumerate(part):
                self._staging[row].copy_(self.pages[slot], non_blocking=True)
            self._scatter(index)

    def join(self) -> None:
        """Make the device's later work wait for the asynchronous copies."""
        if self._stream and self._is_storing:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._is_storing = False

    def record(self) -> _Events:
        """Return events that complete after every copy that has been started."""
        streams = (self._stream, torch.cuda.current_stream(self._device)) if self._stream else ()
        return [stream.record_event(torch.cuda.Event(blocking=True)) for stream in streams]

    def synchronize(self, events: _Events) -> None:
        for event in events:
            with torch.cuda.device(self._device):  # Otherwise a new thread would create a context on GPU 0.
                event.synchronize()

    def _gather(self, index: Tensor) -> None:
        for layer, staged in zip(self._paged, self._staged_layers, strict=True):
            torch.index_select(layer, 0, index, out=staged[: len(index)])

    def _scatter(self, index: Tensor) -> None:
        for layer, staged in zip(self._paged, self._staged_layers, strict=True):
            layer.index_copy_(0, index, staged[: len(index)])

    def _parts(self, pages: list[int], slots: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
        """Yield as many pages as can be staged at once, as an index on the device, with their slots."""
        rows = len(self._index)
        for start in range(0, len(pages), rows) if rows else ():
            part = slots[start : start + rows]
            yield upload(pages[start : start + rows], self._index[: len(part)]), part

    def _side_stream(self) -> contextlib.AbstractContextManager:
        if not self._stream:
            return contextlib.nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._is_storing = True
        return torch.cuda.stream(self._stream)


class HostCache:
    """Applies the snapshot copies and transfers of each step. Files are read and written by other threads."""

    def __init__(self, kv_cache: KVCache) -> None:
        devices = dict.fromkeys(each.device for each in kv_cache.paged + kv_cache.states)
        self.buffers = [HostBuffers(kv_cache, device) for device in devices]
        self._readers = ThreadPoolExecutor(_READ_THREADS, "cache reader")
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, "cache writer")
        self._writes: dict[tuple[bool, int], Future[None]] = {}  # The key tells which row of host RAM is being written.
        self._wait_seconds, self._waited_at = _MAX_WAIT_SECONDS, time.monotonic()
        self._disk: DiskCache | None = None
        if folder := kv_cache.config.cache_disk:
            shapes = [(each.dtype, each.shape[1:]) for each in kv_cache.paged + kv_cache.states]
            try:
                identity = kv_cache.identity + repr(shapes).encode()
                self._disk = DiskCache(folder, kv_cache.config.cache_disk_bytes, identity)
                self._writers.submit(self._disk.trim)
            except OSError as error:
                log.warning("No prefix will be saved on disk: %s", error)

    def warm_up(self) -> None:
        """Call it once, when all CUDA graphs have been captured and no kernel is being timed."""
        for each in self.buffers:
            each.warm_up()

    def on_disk(self, page_hash: bytes, snapshot: bool) -> bool:
        HEARTBEAT.beats += 1
        return self._disk is not None and _key(page_hash, snapshot) in self._disk

    def apply(self, step: Step) -> list[bool]:
        """Apply a step's snapshot copies and transfers, and return whether each file that it reads was intact."""
        if step.page_table_updates:  # Only a newly allocated page can be one that is being copied.
            self.join()
        self.copy_snapshots(step.snapshot_copies)
        reads: list[Future[bool]] = []
        for transfer in step.transfers:
            match transfer.kind:
                case "store" | "store_async":
                    self._before_overwriting(False, transfer.slots)
                    for each in self.buffers:
                        each.store(transfer.pages, transfer.slots, transfer.kind == "store_async")
                case "load":
                    for each in self.buffers:
                        each.load(transfer.pages, transfer.slots)
                case "write":
                    self._start_writes(transfer)
                case "read":
                    reads += self._start_reads(transfer)
                case "flush":
                    self._flush(transfer.hashes)
        _wait_for(reads)
        return [read.result() for read in reads]

    def copy_snapshots(self, copies: list[SnapshotCopy], states: slice = slice(None)) -> None:
        """Save or restore snapshots. For a model that has one device, `states` may select a part of each."""
        for copy in copies:
            if not copy.restore:
                self._before_overwriting(True, [copy.snapshot])
            for each in self.buffers:
                each.copy_snapshot(copy, states)

    def join(self) -> None:
        """Make the devices' later work wait for the asynchronous copies, so that it may overwrite their pages."""
        for each in self.buffers:
            each.join()

    def _start_writes(self, transfer: Transfer) -> None:
        def write(key: bytes, rows: list[memoryview]) -> None:
            for each, events in copied:
                each.synchronize(events)
            if self._disk:
                self._disk.write(key, rows)

        copied, snapshots = [(each, each.record()) for each in self.buffers], transfer.snapshots
        for page_hash, slot in zip(transfer.hashes, transfer.slots, strict=True):
            # A write that is still pending has the same key, because overwriting a row first settles its write.
            if (pending := self._writes.get((snapshots, slot))) is None or pending.done():
                key, rows = _key(page_hash, snapshots), self._rows(snapshots, slot)
                self._writes[snapshots, slot] = self._writers.submit(write, key, rows)

    def _start_reads(self, transfer: Transfer) -> list[Future[bool]]:
        def read(key: bytes, rows: list[memoryview]) -> bool:
            if self._disk and self._disk.read(key, rows):
                return True
            for row in rows:  # A drafter goes on with these bytes, so they must be finite numbers.
                row[:] = bytes(row.nbytes)
            return False

        self._before_overwriting(snapshots := transfer.snapshots, transfer.slots)
        for each in self.buffers:
            each.synchronize(each.record())
        files = zip(transfer.hashes, transfer.slots, strict=True)
        return [self._readers.submit(read, _key(each, snapshots), self._rows(snapshots, slot)) for each, slot in files]

    def _flush(self, used: list[bytes]) -> None:
        _wait_for(list(self._writes.values()))
        self._writes.clear()
        if self._disk:
            for key in (_key(page_hash, snapshot) for page_hash in used for snapshot in (False, True)):
                HEARTBEAT.beats += 1
                self._disk.touch(key)

    def _before_overwriting(self, snapshots: bool, slots: list[int]) -> None:
        """Wait until these rows of host RAM are pinned and on disk. If the disk is too slow, drop their writes."""
        for each in self.buffers:
            each.wait_until_pinned(snapshots, slots)
        writes = [write for slot in slots if (write := self._writes.pop((snapshots, slot), None)) and not write.done()]
        if not writes:
            return
        start = time.monotonic()
        allowed = min(self._wait_seconds + _WAIT_SHARE * (start - self._waited_at), _MAX_WAIT_SECONDS)
        _wait_for(writes, allowed)
        _wait_for([write for write in writes if not write.cancel()])
        self._waited_at = time.monotonic()
        self._wait_seconds = max(allowed - (self._waited_at - start), 0)

    def _rows(self, snapshots: bool, slot: int) -> list[memoryview]:
        return [(each.snapshots if snapshots else each.pages)[slot].numpy().data for each in self.buffers]


def _key(page_hash: bytes, snapshot: bool) -> bytes:
    return (b"snapshot" if snapshot else b"page") + page_hash


def _wait_for(futures: Sequence[Future], seconds: float = float("inf")) -> None:
    """Wait for disk work. The heartbeat goes on, because a restart would not make the disk any faster."""
    deadline = time.monotonic() + seconds
    while futures and (left := deadline - time.monotonic()) > 0:
        futures = list(wait(futures, min(left, _BEAT_SECONDS)).not_done)
        HEARTBEAT.beats += 1
