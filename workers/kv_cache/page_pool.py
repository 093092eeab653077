"""The allocator of KV cache pages, with reference counts and a hash-based prefix cache."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from itertools import takewhile

from tandem.kernels.batch import PAGE_TOKENS
from tandem.workers.protocol.step import PageTableUpdate


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class PageHashes:
    """The lazily computed hashes of a sequence's full pages. Each covers the salt and all tokens up to the page's end.

    The hash is cryptographic, because a collision would show one client another's context.
    """

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens  # The caller appends to this list.
        # The salt's digest is longer than a page's hash, so no salt can imitate a prefix.
        self._chain = [hashlib.sha512(salt.encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        while (hashed := len(self._chain) - 1) <= page:
            tokens = array("i", self._tokens[hashed * PAGE_TOKENS : (hashed + 1) * PAGE_TOKENS])
            self._chain.append(hashlib.sha256(self._chain[-1] + tokens.tobytes()).digest())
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

    @property
    def num_free_pages(self) -> int:
        return len(self._free)

    @property
    def tokens_used(self) -> int:
        return (len(self._ref_counts) - len(self._free)) * PAGE_TOKENS

    def capacity(self, slot: int) -> int:
        """Return the length that the slot's sequence could reach if it took every free page."""
        return (len(self._page_tables[slot]) + len(self._free)) * PAGE_TOKENS

    def is_cached(self, page_hash: bytes) -> bool:
        return page_hash in self._page_by_hash

    def match(self, hashes: PageHashes, length: int) -> list[bytes]:
        """Return the hashes of the longest cached prefix of a sequence. The prefix never includes the last token."""
        pages = range((length - 1) // PAGE_TOKENS if self._prefix_caching else 0)
        return list(takewhile(self._page_by_hash.__contains__, map(hashes.__getitem__, pages)))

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

    def allocate(self, slot: int, length: int) -> None:
        """Grow the slot's page table to hold `length` tokens. A cached page that is taken is evicted."""
        pages = [self._free.popitem(last=False)[0] for _ in range(pages_for(length) - len(self._page_tables[slot]))]
        for page in pages:
            if page in self._hash_by_page:
                del self._page_by_hash[self._hash_by_page.pop(page)]
        self._append(slot, pages)

    def free(self, slot: int) -> None:
        """Release the slot's pages. Uncached pages are reused first, and then cached ones in LRU order."""
        self._committed.pop(slot, None)
        for page in reversed(self._page_tables.pop(slot, [])):  # This order evicts a prefix from its end.
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_by_page)

    def take_updates(self) -> list[PageTableUpdate]:
        updates, self.updates = self.updates, []
        return updates

    def _append(self, slot: int, pages: list[int]) -> None:
        if pages:
            self.updates.append(PageTableUpdate(slot, len(self._page_tables[slot]), pages))
            self._page_tables[slot] += pages
        for page in pages:
            self._free.pop(page, None)
            self._ref_counts[page] += 1
