"""Where a drafter goes, and how it comes by the target's embedding and head."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from tandem.placement.memory.accounting import Bill, Ledger
from tandem.placement.memory.partition import Range
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint, LayerFootprint


class Sharing(NamedTuple):
    """What the target and the drafter each hold, under one --shared-head."""

    name: Literal["mirror", "copy"] | None
    target: Ledger
    draft: Ledger | None
    lent: tuple[str, ...] = ()


def sharings(target: Footprint, draft: Footprint | None, wish: str, max_positions: int) -> list[Sharing]:
    """Those that the wish allows. `copy` comes first, since a split head is the faster."""
    plain = Sharing(None, Ledger(target, max_positions), Ledger(draft, max_positions) if draft else None)
    if not draft or not draft.borrowed:
        return [plain]
    ends = {weight.name: weight for weight in (*target.embedding.weights, *target.head.weights)}
    lent = tuple(draft.borrowed.values())
    mirrors = tuple(replace(ends[name], shard=None) for name in lent)

    def own(stage: LayerFootprint, borrowed: Sequence[str] = tuple(draft.borrowed)) -> LayerFootprint:
        return replace(stage, weights=tuple(weight for weight in stage.weights if weight.name not in borrowed))

    lending = replace(target, head=replace(target.head, weights=target.head.weights + mirrors))
    borrowing = replace(draft, embedding=own(draft.embedding), head=own(draft.head))
    mirror = Sharing("mirror", Ledger(lending, max_positions), Ledger(borrowing, max_positions), lent)
    return [each for each in (plain._replace(name="copy"), mirror) if wish in ("auto", each.name)]


class Part(NamedTuple):
    device: int  # index into the offers
    layers: Range
    bill: Bill


class Drafter:
    """Its home is one of `hosts`. If `spread`, its layers may go to any offer on that machine."""

    def __init__(
        self, ledger: Ledger, budgets: Sequence[DeviceBudget], hosts: list[int], runtime_bytes: int, spread: bool
    ) -> None:
        self.hosts, self.spread = hosts, spread
        self._nodes = [budget.node for budget in budgets]
        self._layer_count = len(ledger.layers)
        self._bill = cache(lambda layers, home: ledger.unsplit_bill(layers, home, runtime_bytes))
        self.whole: Bill = self._bill((0, self._layer_count), True)

    def place(self, free: Sequence[int], ctx_size: int) -> list[Part]:
        """Home is the freest host, and comes first. Each layer goes to the device that then has the most left."""
        home = max(self.hosts, key=free.__getitem__)
        if not self.spread:
            return [Part(home, (0, self._layer_count), self.whole)]
        counts = Counter({home: 0})
        neighbours = [device for device, node in enumerate(self._nodes) if node == self._nodes[home]]

        def left_after_one_more(device: int) -> int:
            return free[device] - self._bill((0, counts[device] + 1), device == home).total_bytes(ctx_size)

        for _ in range(self._layer_count):
            counts[max(neighbours, key=left_after_one_more)] += 1
        runs = pairwise(accumulate(counts.values(), initial=0))
        return [Part(device, run, self._bill(run, device == home)) for device, run in zip(counts, runs, strict=True)]
