"""The scheduler's view of memory: slots, KV cache pages, the prefix cache and state snapshots."""

from collections.abc import Sequence

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.encoder_cache import EncoderCache
from tandem.workers.kv_cache.offload import Offloader, OnDisk
from tandem.workers.kv_cache.page_pool import PageHashes, PagePool
from tandem.workers.kv_cache.snapshots import StateSnapshots
from tandem.workers.protocol.images import PromptImage, SpanImages
from tandem.workers.protocol.step import Cut, PageTableUpdate, SnapshotCopy, Transfer


class KVCacheManager:
    """Keeps the page pool and the snapshots consistent. It runs on the host and touches no tensor.

    The devices learn of its decisions through the page table updates, snapshot copies and transfers in the next step.
    """

    def __init__(self, config: EngineConfig, num_tokens: int, on_disk: OnDisk = lambda *file: False) -> None:
        self._pages = PagePool(num_tokens, config.reuse_prefixes)
        # An int8 prefill's bits depend on its chunks, which must not change when a drafter brings snapshots.
        self._snapshots = StateSnapshots(config.snapshots, self._pages, always_cut=config.int8_prefill)
        self.offloader = Offloader(config, self._pages, self._snapshots, on_disk)
        self.free_slots = list(reversed(range(config.parallel)))
        self._hashes: dict[int, PageHashes] = {}
        self._encoder_cache = EncoderCache(config.vision.cache_rows if config.vision else 0)
        self._bidirectional = bool(config.vision and config.vision.bidirectional)

    @property
    def tokens_used(self) -> int:
        return self._pages.tokens_used

    @property
    def pending_updates(self) -> list[PageTableUpdate]:
        """The page table updates that the next step will carry."""
        return self._pages.updates

    def admit(self, hashes: PageHashes, length: int, use_cached_prefix: bool) -> tuple[int, int] | None:
        """Give a sequence one of the free slots and pages for `length` tokens, reusing its longest cached prefix.

        Return the slot and the number of cached tokens, or None if too few pages are free or a read is pending.
        """
        if self.offloader.is_reading:
            return None
        cached = self._pages.match(hashes, length) if use_cached_prefix else []
        needed = self._pages.pages_needed(length, self._snapshots.resumable(cached))
        # One spare page for each running sequence keeps the new one from being preempted at once.
        if needed + len(self._hashes) > self._pages.num_free_pages:
            return None
        if use_cached_prefix:
            cached = self._pages.match(hashes, length, self.offloader.has_page)
            if not self.offloader.restore(cached, others_wait=bool(self._hashes)):
                return None
        slot = self.free_slots.pop()
        self._hashes[slot] = hashes
        num_cached = self._snapshots.resume(slot, cached, length, self._whole_images(slot))
        self._pages.reserve(slot, length)
        return slot, num_cached

    def allocate(self, slot: int, length: int) -> int:
        """Grow a slot to hold `length` tokens, or as many as the free pages allow. Return the length that fits."""
        if length > self._pages.allocated(slot):  # Most calls take no page, and a decode step makes many.
            length = min(length, self._pages.capacity(slot))
            self._pages.allocate(slot, length)
        return length

    def before_prefill(self, slot: int, start: int, end: int) -> int:
        """Prepare for a prefill chunk, and return its end. A snapshot or an image may end it before `end`."""
        end = next((each.start for each in self._whole_images(slot) if start < each.start < end < each.end), end)
        end = self._snapshots.before_prefill(slot, start, end)
        self._pages.allocate(slot, end)
        self.commit(slot, end)
        return end

    def cuts_up_to(self, slot: int, start: int, end: int) -> list[Cut]:
        """Extend a chunk that a snapshot has ended at `start`. Its pages and other updates must have been taken."""
        cuts = []
        while start < end:
            position, start = start, self.before_prefill(slot, start, end)
            cuts.append(Cut(position, self._snapshots.take_copies()))
        return cuts

    def images_in(self, slot: int, start: int, end: int) -> SpanImages | None:
        """Return what a prefill chunk needs of the slot's images. The chunks must run in the order of these calls."""
        return self._encoder_cache.for_span(self._hashes[slot].images, start, end)

    def before_decode(self, slot: int, start: int) -> None:
        """Prepare for a decode step that starts at this position."""
        self.commit(slot, start)
        self._snapshots.before_decode(slot, start)

    def commit(self, slot: int, num_tokens: int) -> None:
        """Mark the slot's first `num_tokens` as final, which adds their full pages to the prefix cache."""
        self._pages.commit(slot, self._hashes[slot], num_tokens)

    def free(self, slot: int) -> None:
        """Free a slot and its pages. Steps in flight may still use them, but they run before the next owner's."""
        self._pages.free(slot)
        self.free_slots.append(slot)
        del self._hashes[slot]

    def take_updates(self) -> tuple[list[PageTableUpdate], list[SnapshotCopy], list[Transfer]]:
        """Return and clear the changes that the devices must apply before the next step."""
        if self._pages.updates:
            self.offloader.store_ahead()
        return self._pages.take_updates(), self._snapshots.take_copies(), self.offloader.take_transfers()

    def _whole_images(self, slot: int) -> Sequence[PromptImage]:
        """Return the images that no chunk may end inside, because their tokens see each other."""
        return self._hashes[slot].images if self._bidirectional else ()
