"""Dividing the target among the devices of a layout: by given shares, or so as to fill them."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tandem.placement.memory.accounting import Bill, Ledger, Load
from tandem.placement.memory.partition import Range, group_count, share_axis, share_units
from tandem.placement.memory.runtime import shard_runtime_bytes
from tandem.placement.planner.tiers import Layout
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanRefused

MOST_BYTES = 1 << 50


@dataclass(frozen=True)
class Holding:
    """One rank's part of the target."""

    device: int  # index into the offers
    layers: Range
    runs: list[Range]  # of the axes of its tier's load, in their order
    bill: Bill


Split = list[Holding]  # by rank


@dataclass(frozen=True)
class _Estimate:
    """Bytes of weights and state, and of cache a token: over a whole tier, and on a rank that takes the least."""

    weights: int
    per_token: int
    least_weights: int
    least_per_token: int


class Splitter:
    def __init__(self, ledger: Ledger, layout: Layout, budgets: Sequence[DeviceBudget]) -> None:
        self._ledger = ledger
        self._layout = layout
        self._reserved = ledger.footprint.last_tier_layers - 1  # for the last tier, beyond the one that each tier has
        cards = [[budgets[device] for device in tier] for tier in layout]
        self._runtime_bytes = {tier: shard_runtime_bytes(cards, index) for index, tier in enumerate(layout)}
        ends = [ledger.ends(tier == 0, tier == len(layout) - 1) for tier in range(len(layout))]
        widths = set(map(len, layout))
        self._layer_estimates = {width: [_estimate(layer, width) for layer in ledger.layers] for width in widths}
        self._end_estimates = [_estimate(load, len(tier)) for tier, load in zip(layout, ends, strict=True)]
        layer_scratch = max(layer.scratch_bytes for layer in ledger.layers)
        self._overheads = [
            ledger.bill(
                Load(0, {}, max(layer_scratch, load.scratch_bytes)), [], tier is layout[-1], self._runtime_bytes[tier]
            )
            for tier, load in zip(layout, ends, strict=True)
        ]

    def by_shares(self, shares: Mapping[int, float]) -> Split:
        """Tiers take layers, and ranks take bytes of weights, in these proportions."""
        count = len(self._ledger.layers)
        layers = share_units(count - self._reserved, [sum(shares[each] for each in tier) for tier in self._layout])
        layers[-1] = layers[-1][0], count
        return self._divide(layers, [[shares[device] for device in tier] for tier in self._layout], ctx_size=0)

    def by_room(self, room: Sequence[int], ctx_size: int) -> Split:
        """Fills the devices alike at this context; if they are too small, overfills them alike."""
        rooms = self._tier_rooms(room, ctx_size)
        lacking = 0
        if self._fill(rooms, ctx_size) is None:
            lacking = bisect_left(range(MOST_BYTES), True, key=lambda more: bool(self._fill(rooms, ctx_size, more)))
        layers = self._fill(rooms, ctx_size, lacking)
        if layers is None:
            raise PlanRefused("The model and its cache would need over a pebibyte, so a size in its files is wrong.")
        shares = [
            [max(each + lacking - self._ledger.load(run).whole_bytes, 0) for each in tier]
            for tier, run in zip(rooms, layers, strict=True)
        ]
        return self._divide(layers, shares, ctx_size)

    def may_fit(self, room: Sequence[int], ctx_size: int) -> bool:
        """A quick answer that ignores how axes round."""
        return self._fill(self._tier_rooms(room, ctx_size), ctx_size) is not None

    def _tier_rooms(self, room: Sequence[int], ctx_size: int) -> list[list[int]]:
        """What each rank has for weights and cache."""
        overheads = [overhead.total_bytes(ctx_size) for overhead in self._overheads]
        return [[room[each] - taken for each in tier] for tier, taken in zip(self._layout, overheads, strict=True)]

    def _fill(self, rooms: list[list[int]], ctx_size: int, more: int = 0) -> list[Range] | None:
        """Each tier takes all the layers it can, with `more` bytes on every device. None if some are left."""
        runs, stop, count = [], 0, len(self._ledger.layers)
        for tier, (room, ends) in enumerate(zip(rooms, self._end_estimates, strict=True)):
            later = len(rooms) - 1 - tier
            start, latest = stop, count - later - self._reserved * (later > 0)
            together = sum(room) + more * len(room) - ends.weights - ends.per_token * ctx_size
            smallest = min(room) + more - ends.least_weights - ends.least_per_token * ctx_size
            for layer in self._layer_estimates[len(room)][start:latest]:
                together -= layer.weights + layer.per_token * ctx_size
                smallest -= layer.least_weights + layer.least_per_token * ctx_size
                if together < 0 or smallest < 0:
                    break
                stop += 1
            if stop == start:
                return None
            runs.append((start, stop))
        return runs if stop == count else None

    def _divide(self, layers: Sequence[Range], shares: Sequence[Sequence[float]], ctx_size: int) -> Split:
        split = []
        for tier, run, tier_shares in zip(self._layout, layers, shares, strict=True):
            load = self._ledger.load(run)
            for device, runs in zip(tier, divide_load(load, tier_shares, ctx_size), strict=True):
                bill = self._ledger.bill(load, runs, tier is self._layout[-1], self._runtime_bytes[tier])
                split.append(Holding(device, run, runs, bill))
        return split


def _estimate(load: Load, width: int) -> _Estimate:
    even, least = [(load.whole_bytes * width, 0)], [(load.whole_bytes, 0)]
    for axis, tariff in load.axes.items():
        even += [tariff.cost(run) for run in share_axis(axis, [1] * width)]
        if axis.units >= width:
            smallest = min(axis.group, axis.units) if group_count(axis) >= width else 1
            least.append(tariff.cost((0, axis.units if width == 1 else smallest)))
    return _Estimate(*map(sum, zip(*even, strict=True)), *map(sum, zip(*least, strict=True)))


def divide_load(load: Load, shares: Sequence[float], ctx_size: int) -> list[list[Range]]:
    """For each rank, a run of each axis, so that its bytes at this context come near its share.

    Coarse axes go first. Each axis is shared by what the ranks are still owed, so finer ones undo their rounding.
    """
    tariffs = list(load.axes.values())
    sizes = [tariff.bytes_at((0, tariff.axis.units), ctx_size) for tariff in tariffs]
    fractions = [share / sum(shares) if any(shares) else 1 / len(shares) for share in shares]
    taken, untaken = [0] * len(shares), sum(sizes)
    runs: dict[int, list[Range]] = {}
    for index in sorted(range(len(tariffs)), key=lambda index: -sizes[index] / group_count(tariffs[index].axis)):
        tariff, total = tariffs[index], sum(taken) + untaken
        owed = [max(fraction * total - has, 0) for fraction, has in zip(fractions, taken, strict=True)]
        runs[index] = share_axis(tariff.axis, owed)
        taken = [has + tariff.bytes_at(run, ctx_size) for has, run in zip(taken, runs[index], strict=True)]
        untaken -= sizes[index]
    return [[runs[index][rank] for index in range(len(tariffs))] for rank in range(len(shares))]
