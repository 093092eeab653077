"""Who holds which pages of the cache, and which prefixes they are known to hold."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from itertools import takewhile

from tandem.kernels.batch import PAGE_TOKENS
from tandem.workers.protocol.step import PageTableUpdate


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageNames:
    """The names of one sequence's full pages. Each is a hash of the salt and of every token up to the page's end.

    The hash is cryptographic, since a collision would show one client another's context.
    """

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens  # The list may grow.
        # This is longer than a name, so no salt can stand for a prefix.
        self._chain = [hashlib.sha512(salt.encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        while (named := len(self._chain) - 1) <= page:
            own = array("i", self._tokens[named * PAGE_TOKENS : (named + 1) * PAGE_TOKENS])
            self._chain.append(hashlib.sha256(self._chain[-1] + own.tobytes()).digest())
        return self._chain[page + 1]


class PagePool:
    """With `reuse`, a full page has a name, and outlives its sequence until the room is needed.

    Sequences share only full pages before their last token, so none writes to a shared page.
    """

    def __init__(self, tokens: int, reuse: bool = False) -> None:
        self._reuse = reuse
        self._holders = [0] * (tokens // PAGE_TOKENS)
        self._free = OrderedDict.fromkeys(range(len(self._holders)))  # the first is taken first
        self._held: defaultdict[int, list[int]] = defaultdict(list)
        self.grants: list[PageTableUpdate] = []  # what the devices' page tables have yet to learn, oldest first
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._names: defaultdict[int, list[bytes]] = defaultdict(list)  # of each slot's full pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def tokens_used(self) -> int:
        return (len(self._holders) - len(self._free)) * PAGE_TOKENS

    def room(self, slot: int) -> int:
        """The longest that a slot's sequence could be now."""
        return (len(self._held[slot]) + len(self._free)) * PAGE_TOKENS

    def knows(self, name: bytes) -> bool:
        return name in self._page_named

    def known_prefix(self, names: PageNames, length: int) -> list[bytes]:
        """The names of the pages that hold the longest known prefix of a sequence of that length."""
        pages = range((length - 1) // PAGE_TOKENS if self._reuse else 0)
        return list(takewhile(self._page_named.__contains__, map(names.__getitem__, pages)))

    def pages_needed(self, length: int, prefix: list[bytes]) -> int:
        """The free pages that a new sequence takes if it adopts this prefix. A page that another holds costs none."""
        return pages_for(length) - sum(self._holders[self._page_named[name]] > 0 for name in prefix)

    def name_at(self, slot: int, position: int) -> bytes:
        """Of the published page that ends there."""
        return self._names[slot][position // PAGE_TOKENS - 1]

    def adopt(self, slot: int, names: list[bytes]) -> int:
        """Give an empty slot a known prefix, or the beginning of one, and return its length."""
        self._names[slot] = list(names)
        self._grant(slot, [self._page_named[name] for name in names])
        return len(names) * PAGE_TOKENS

    def publish(self, slot: int, names: PageNames, computed: int) -> None:
        """So many of the slot's tokens are final, and will be in its pages before any later step runs."""
        published = self._names[slot]
        while self._reuse and (len(published) + 1) * PAGE_TOKENS <= computed:
            page, name = self._held[slot][len(published)], names[len(published)]
            published.append(name)
            if self._page_named.setdefault(name, page) == page:
                self._name_of[page] = name

    def reserve(self, slot: int, tokens: int) -> None:
        pages = [self._free.popitem(last=False)[0] for _ in range(pages_for(tokens) - len(self._held[slot]))]
        for page in pages:
            if page in self._name_of:
                del self._page_named[self._name_of.pop(page)]
        self._grant(slot, pages)

    def release(self, slot: int) -> None:
        self._names.pop(slot, None)
        for page in reversed(self._held.pop(slot, [])):  # A prefix is given up from its end.
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._name_of)

    def take_grants(self) -> list[PageTableUpdate]:
        grants, self.grants = self.grants, []
        return grants

    def _grant(self, slot: int, pages: list[int]) -> None:
        if pages:
            self.grants.append(PageTableUpdate(slot, len(self._held[slot]), pages))
            self._held[slot] += pages
        for page in pages:
            self._free.pop(page, None)
            self._holders[page] += 1
