"""The allocator of KV cache pages, with reference counts and a hash-based prefix cache."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from tandem.kernels.batch import PAGE_TOKENS
from tandem.workers.protocol.images import PromptImage
from tandem.workers.protocol.step import PageTableUpdate


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class PageHashes:
    """The lazily computed hashes of a sequence's full pages. Each covers the salt, and all tokens and images so far.

    The hash is cryptographic, because a collision would show one client another's context.
    """

    def __init__(self, tokens: list[int], salt: str, images: Sequence[PromptImage] = ()) -> None:
        self._tokens = tokens  # The caller appends to this list.
        self.images = images
        self._images_by_page: dict[int, bytes] = {}  # All images have the same token ids, so a hash needs their pixels.
        for each in images:
            page, place = each.start // PAGE_TOKENS, array("i", [each.start, each.image.rows, each.image.columns])
            self._images_by_page[page] = self._images_by_page.get(page, b"") + place.tobytes() + each.image.digest
        # The salt's digest is longer than a page's hash, so no salt can imitate a prefix.
        self._chain = [hashlib.sha512(salt.encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        while (hashed := len(self._chain) - 1) <= page:
            tokens = array("i", self._tokens[hashed * PAGE_TOKENS : (hashed + 1) * PAGE_TOKENS])
            contents = tokens.tobytes() + self._images_by_page.get(hashed, b"")
            self._chain.append(hashlib.sha256(self._chain[-1] + contents).digest())
        return self._chain[page + 1]


class PagePool:
    """Allocates pages to slots. With `prefix_caching`, a freed full page stays cached until it is allocated again.

    Sequences share only the full pages before their last token, so no sequence writes to a shared page.
    """

    def __init__(self, num_tokens: int, prefix_caching: bool = False) -> None:
        self._prefix_caching = prefix_caching
        self._ref_counts = [0] * (num_tokens // PAGE_TOKENS)
        self._free = OrderedDict.fromkeys(range(len(self._ref_counts)))  # Pages are allocated from the front.
        self._page_tables: defaultdict[int, list[int]] = defaultdict(list)
        self.updates: list[PageTableUpdate] = []  # The devices' page tables have not received these yet.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._committed: defaultdict[int, list[bytes]] = defaultdict(list)  # It has the hashes of a slot's full pages.
        self._reserved: dict[int, int] = {}  # A slot may allocate this many more pages, which no other slot can take.
        # This gets the hash and the number of each cached page that is about to be overwritten.
        self.on_evict: Callable[[Sequence[tuple[bytes, int]]], None] = lambda pages: None

    @property
    def num_free_pages(self) -> int:
        return len(self._free) - sum(self._reserved.values())

    @property
    def tokens_used(self) -> int:
        return (len(self._ref_counts) - self.num_free_pages) * PAGE_TOKENS

    def allocated(self, slot: int) -> int:
        """Return the number of tokens that the slot's pages hold."""
        return len(self._page_tables[slot]) * PAGE_TOKENS

    def capacity(self, slot: int) -> int:
        """Return the length that the slot's sequence could reach if it took every free page."""
        return (len(self._page_tables[slot]) + self._reserved.get(slot, 0) + self.num_free_pages) * PAGE_TOKENS

    def is_cached(self, page_hash: bytes) -> bool:
        return page_hash in self._page_by_hash

    def match(self, hashes: PageHashes, length: int, is_cached: Callable[[bytes], bool] | None = None) -> list[bytes]:
        """Return the hashes of the longest cached prefix of a sequence. The prefix never includes the last token."""
        pages = range((length - 1) // PAGE_TOKENS if self._prefix_caching else 0)
        return list(takewhile(is_cached or self._page_by_hash.__contains__, map(hashes.__getitem__, pages)))

    def pages_needed(self, length: int, prefix: list[bytes]) -> int:
        """Return how many free pages a new sequence with this cached prefix takes. Pages in use cost it nothing."""
        return pages_for(length) - sum(self._ref_counts[self._page_by_hash[each]] > 0 for each in prefix)

    def hash_at(self, slot: int, position: int) -> bytes:
        """Return the hash of the committed page that ends at `position`."""
        return self._committed[slot][position // PAGE_TOKENS - 1]

    def attach(self, slot: int, prefix: list[bytes]) -> int:
        """Give an empty slot the pages of a cached prefix, and return the prefix's length in tokens."""
        self._committed[slot] = list(prefix)
        self._append(slot, [self._page_by_hash[each] for each in prefix])
        return len(prefix) * PAGE_TOKENS

    def commit(self, slot: int, hashes: PageHashes, num_tokens: int) -> None:
        """Add the slot's full pages to the prefix cache.

        The first `num_tokens` must be final, and their KV entries must be written before any later step runs.
        """
        committed = self._committed[slot]
        while self._prefix_caching and (len(committed) + 1) * PAGE_TOKENS <= num_tokens:
            page, page_hash = self._page_tables[slot][len(committed)], hashes[len(committed)]
            committed.append(page_hash)
            if self._page_by_hash.setdefault(page_hash, page) == page:
                self._hash_by_page[page] = page_hash

    def reserve(self, slot: int, length: int) -> None:
        """Set pages aside for `length` tokens. Which pages they are is left open, so nothing is evicted yet."""
        self._reserved[slot] = pages_for(length) - len(self._page_tables[slot])

    def allocate(self, slot: int, length: int) -> None:
        """Grow the slot's page table to hold `length` tokens. A cached page that is taken is evicted."""
        if (count := pages_for(length) - len(self._page_tables[slot])) <= 0:
            return
        if (reserved := self._reserved.pop(slot, 0) - count) > 0:
            self._reserved[slot] = reserved
        self._append(slot, self._take_free(count))

    def insert(self, hashes: list[bytes]) -> list[int]:
        """Return pages for contents that are being restored. They become the most recently used free pages."""
        pages = self._take_free(len(hashes))
        for page_hash, page in zip(hashes, pages, strict=True):
            self._page_by_hash[page_hash], self._hash_by_page[page], self._free[page] = page, page_hash, None
        return pages

    def touch(self, hashes: list[bytes]) -> None:
        """Make these pages the last to be evicted, if they are cached and free."""
        for page_hash in reversed(hashes):
            if (page := self._page_by_hash.get(page_hash, -1)) in self._free:
                self._free.move_to_end(page)

    def next_evictions(self, count: int | None = None) -> list[tuple[bytes, int]]:
        """Return the hash and the number of each cached page that allocating `count` pages, or all, would evict."""
        return [(self._hash_by_page[page], page) for page in islice(self._free, count) if page in self._hash_by_page]

    def free(self, slot: int) -> None:
        """Release the slot's pages. Uncached pages are reused first, and then cached ones in LRU order."""
        self._committed.pop(slot, None)
        self._reserved.pop(slot, None)
        for page in reversed(self._page_tables.pop(slot, [])):  # This order evicts a prefix from its end.
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_by_page)

    def take_updates(self) -> list[PageTableUpdate]:
        updates, self.updates = self.updates, []
        return updates

    def _take_free(self, count: int) -> list[int]:
        if evicted := self.next_evictions(count):
            self.on_evict(evicted)
        for page_hash, page in evicted:
            del self._page_by_hash[page_hash], self._hash_by_page[page]
        return [self._free.popitem(last=False)[0] for _ in range(count)]

    def _append(self, slot: int, pages: list[int]) -> None:
        if pages:
            self.updates.append(PageTableUpdate(slot, len(self._page_tables[slot]), pages))
            self._page_tables[slot] += pages
        for page in pages:
            self._free.pop(page, None)
            self._ref_counts[page] += 1
