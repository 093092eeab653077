"""Fitting the target and its drafter into one layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.placement.accounting import Bill, Ledger
from tandem.placement.context import Context
from tandem.placement.devices import Offer
from tandem.placement.layouts import Layout
from tandem.placement.splitting import Split, Splitter

ALIKE = 1.05  # ranks whose memory is within this ratio split evenly if they can: the slowest sets the speed
WORTH_MOVING = 1.01  # the drafter leaves a larger device only for this much more context, not for rounding's sake


@dataclass(frozen=True)
class Drafter:
    bill: Bill
    hosts: list[int]  # the offers that it may go to


class Fitting:
    """A few splits, from the fastest to the roomiest; a context gets the first that holds it.

    None depends on the context asked for, so every context up to `largest_ctx_size` fits, and no other.
    """

    def __init__(
        self,
        ledger: Ledger,
        drafter: Drafter | None,
        offers: Sequence[Offer],
        layout: Layout,
        context: Context,
        shares: dict[int, float] | None,
    ) -> None:
        self.layout = layout
        self.drafter = drafter
        self._context = context
        self._usable = [offer.usable_bytes for offer in offers]
        self._splitter = Splitter(ledger, layout, offers[0].kind)
        self._splits = [self._splitter.by_shares(shares or self._memory_shares())]
        if shares is None and sum(map(len, layout)) > 1:
            self._splits.append(self._roomiest(host=None))
            self._splits += self._shifted()
        self.largest_ctx_size = max(map(self._largest, self._splits))

    def split_for(self, ctx_size: int) -> Split:
        """The first that fits; failing that, the one whose worst device lacks least."""
        return min(self._splits, key=lambda split: max(self.missing(split, ctx_size).values(), default=0))

    def draft_host(self, split: Split, ctx_size: int) -> int:
        """The device with the most memory free once the target is placed."""
        assert self.drafter is not None
        return max(self.drafter.hosts, key=self._free(split, ctx_size).__getitem__)

    def missing(self, split: Split, ctx_size: int) -> dict[int, int]:
        """The bytes that each overfull device lacks."""
        free = self._free(split, ctx_size)
        if self.drafter:
            free[self.draft_host(split, ctx_size)] -= self.drafter.bill.total_bytes(ctx_size)
        return {device: -spare for device, spare in enumerate(free) if spare < 0}

    def _free(self, split: Split, ctx_size: int) -> list[int]:
        free = list(self._usable)
        for holding in split:
            free[holding.device] -= holding.bill.total_bytes(ctx_size)
        return free

    def _largest(self, split: Split) -> int:
        return self._context.largest(lambda ctx_size: not self.missing(split, ctx_size))

    def _memory_shares(self) -> dict[int, float]:
        shares: dict[int, float] = {}
        for tier in self.layout:
            sizes = [self._usable[device] for device in tier]
            alike = max(sizes) <= ALIKE * min(sizes)
            shares |= {device: min(sizes) if alike else self._usable[device] for device in tier}
        return shares

    def _shifted(self) -> list[Split]:
        """The best split that leaves room for the drafter on one of the target's devices, if it may go to one."""
        if self.drafter is None:
            return []
        # Devices of one size in one tier are interchangeable.
        hosts = {
            (tier, self._usable[device]): device
            for tier in self.layout
            for device in reversed(tier)
            if device in self.drafter.hosts
        }
        best: list[Split] = []
        for host in sorted(hosts.values(), key=lambda device: -self._usable[device]):
            split = self._roomiest(host)
            if not best or self._largest(split) > WORTH_MOVING * self._largest(best[0]):
                best = [split]
        return best

    def _roomiest(self, host: int | None) -> Split:
        """The split that holds the most context, with the drafter's bytes kept free on `host`."""

        def room(ctx_size: int) -> list[int]:
            usable = list(self._usable)
            if self.drafter and host is not None:
                usable[host] -= self.drafter.bill.total_bytes(ctx_size)
            return usable

        def balanced_at(ctx_size: int) -> Split:
            ctx_size = max(ctx_size, self._context.page_tokens)
            return self._splitter.by_room(room(ctx_size), ctx_size)

        def holds(split: Split) -> int:
            return self._context.largest(
                lambda ctx_size: all(each.bill.total_bytes(ctx_size) <= room(ctx_size)[each.device] for each in split)
            )

        hoped = self._context.largest(lambda ctx_size: self._splitter.may_fit(room(ctx_size), ctx_size))
        split = balanced_at(hoped)
        if WORTH_MOVING * holds(split) >= hoped:
            return split
        # Coarse axes rounded badly. Aiming lower gives the fine ones more say.
        return max(split, balanced_at((holds(split) + hoped) // 2), balanced_at(holds(split)), key=holds)
