"""Who holds which pages of the cache."""

from collections import defaultdict

from tandem.kernels.interface import PAGE_TOKENS
from tandem.workers.engine.step import Grant


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, tokens: int) -> None:
        self._total = tokens // PAGE_TOKENS
        self._free = list(reversed(range(self._total)))
        self._held: defaultdict[int, list[int]] = defaultdict(list)
        self._grants: list[Grant] = []

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def tokens_used(self) -> int:
        return (self._total - len(self._free)) * PAGE_TOKENS

    def room(self, slot: int) -> int:
        """The longest that a slot's sequence could be now."""
        return (len(self._held[slot]) + len(self._free)) * PAGE_TOKENS

    def reserve(self, slot: int, tokens: int) -> None:
        held = self._held[slot]
        new = [self._free.pop() for _ in range(pages_for(tokens) - len(held))]
        if new:
            self._grants.append(Grant(slot, len(held), new))
            held += new

    def release(self, slot: int) -> None:
        self._free += reversed(self._held.pop(slot, []))

    def take_grants(self) -> list[Grant]:
        """What the devices' page tables have yet to learn, oldest first."""
        grants, self._grants = self._grants, []
        return grants
