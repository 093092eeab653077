"""Decides where a drafter goes, and how it gets the target's embedding and LM head."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from tandem.placement.memory.accounting import MemoryModel, MemoryUse
from tandem.placement.memory.partition import Range
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint, LayerFootprint


class HeadSharing(NamedTuple):
    """The memory of the target and of the drafter under one value of --shared-head."""

    name: Literal["mirror", "copy"] | None
    target: MemoryModel
    draft: MemoryModel | None
    lent: tuple[str, ...] = ()


def head_sharings(target: Footprint, draft: Footprint | None, option: str, max_positions: int) -> list[HeadSharing]:
    """Return the choices that the option allows.

    `copy` comes first, since it keeps the target's head sharded and fast.
    """
    plain = HeadSharing(None, MemoryModel(target, max_positions), MemoryModel(draft, max_positions) if draft else None)
    if not draft or not draft.borrowed:
        return [plain]
    ends = {weight.name: weight for weight in (*target.embedding.weights, *target.head.weights)}
    lent = tuple(draft.borrowed.values())
    mirrors = tuple(replace(ends[name], shard=None) for name in lent)

    def own(stage: LayerFootprint, borrowed: Sequence[str] = tuple(draft.borrowed)) -> LayerFootprint:
        return replace(stage, weights=tuple(weight for weight in stage.weights if weight.name not in borrowed))

    lending = replace(target, head=replace(target.head, weights=target.head.weights + mirrors))
    borrowing = replace(draft, embedding=own(draft.embedding), head=own(draft.head))
    mirror = HeadSharing("mirror", MemoryModel(lending, max_positions), MemoryModel(borrowing, max_positions), lent)
    return [each for each in (plain._replace(name="copy"), mirror) if option in ("auto", each.name)]


class DraftPart(NamedTuple):
    device: int  # It is an index into the budgets.
    layers: Range
    memory: MemoryUse


class DrafterPlacer:
    """Puts the drafter's main part on one of `hosts`. If `spread`, its layers may go to any device of that machine."""

    def __init__(
        self, model: MemoryModel, budgets: Sequence[DeviceBudget], hosts: list[int], runtime_bytes: int, spread: bool
    ) -> None:
        self.hosts, self.spread = hosts, spread
        self._nodes = [budget.node for budget in budgets]
        self._layer_count = len(model.layers)
        self._bill = cache(lambda layers, main: model.unsharded_memory(layers, main, runtime_bytes))
        self.whole: MemoryUse = self._bill((0, self._layer_count), True)

    def place(self, free: Sequence[int], ctx_size: int) -> list[DraftPart]:
        """The main part comes first, on the host with the most free memory.

        Each layer goes where it leaves the most free.
        """
        main = max(self.hosts, key=free.__getitem__)
        if not self.spread:
            return [DraftPart(main, (0, self._layer_count), self.whole)]
        counts = Counter({main: 0})
        neighbours = [device for device, node in enumerate(self._nodes) if node == self._nodes[main]]

        def left_after_one_more(device: int) -> int:
            return free[device] - self._bill((0, counts[device] + 1), device == main).total_bytes(ctx_size)

        for _ in range(self._layer_count):
            counts[max(neighbours, key=left_after_one_more)] += 1
        ranges = pairwise(accumulate(counts.values(), initial=0))
        return [
            DraftPart(device, span, self._bill(span, device == main))
            for device, span in zip(counts, ranges, strict=True)
        ]
