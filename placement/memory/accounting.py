"""The slices that a run of an axis selects, and the bytes that they take."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.placement.memory.partition import Range, groups_of
from tandem.placement.schema.footprint import Footprint, LayerFootprint, ShardAxis, WeightFootprint
from tandem.placement.schema.plan import Slice


def slice_of(weight: WeightFootprint, run: Range | None = None) -> Slice:
    """The part of a weight that a run of its axis owns; without a run, all of it."""
    rows, columns, shard = (0, weight.rows), (0, weight.columns), weight.shard
    if shard is None or run is None:
        return Slice(rows, columns)
    start, stop = groups_of(shard.axis, run) if shard.by_group else run
    section = (weight.rows if shard.along == "rows" else weight.columns) // shard.sections
    low, high = part = min(start * shard.size, section), min(stop * shard.size, section)
    if part == (0, section):
        return Slice(rows, columns)
    more = tuple((low + i * section, high + i * section) for i in range(1, shard.sections) if low < high)
    return Slice(part, columns, more_rows=more) if shard.along == "rows" else Slice(rows, part, more_columns=more)


def slice_bytes(weight: WeightFootprint, part: Slice) -> int:
    rows, block = sum(bottom - top for top, bottom in part.row_ranges), weight.block
    widened = sum(round_up(right, block) - left // block * block for left, right in part.column_ranges if left < right)
    padded = round_up(rows, weight.row_multiple) * round_up(widened, weight.column_multiple)
    return math.ceil(padded * weight.bits / 8)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Bill:
    """What one process takes, for any size of cache."""

    weight_bytes: int
    state_bytes: int
    cache_bytes_per_token: int
    fixed_scratch_bytes: int
    scratch_bytes_per_position: int
    max_positions: int
    runtime_bytes: int

    def cache_bytes(self, ctx_size: int) -> int:
        return self.state_bytes + self.cache_bytes_per_token * ctx_size

    def scratch_bytes(self, ctx_size: int) -> int:
        return self.fixed_scratch_bytes + self.scratch_bytes_per_position * min(ctx_size, self.max_positions)

    def total_bytes(self, ctx_size: int) -> int:
        return self.weight_bytes + self.cache_bytes(ctx_size) + self.scratch_bytes(ctx_size) + self.runtime_bytes


class Tariff:
    """What a run of one axis takes. Layers of one shape share a tariff, so each run is worked out once."""

    def __init__(
        self, axis: ShardAxis, weights: Sequence[WeightFootprint], bytes_per_token: int, state_bytes: int
    ) -> None:
        self.axis = axis
        self._weights = weights
        self._bytes_per_token = bytes_per_token
        self._state_bytes = state_bytes
        self._known: dict[Range, tuple[int, int]] = {}

    def cost(self, run: Range) -> tuple[int, int]:
        """Bytes of weights and recurrent state, and of cache for each token."""
        if run not in self._known:
            first, last = groups_of(self.axis, run)
            weight_bytes = sum(slice_bytes(weight, slice_of(weight, run)) for weight in self._weights)
            self._known[run] = weight_bytes + self.state_bytes(run), (last - first) * self._bytes_per_token
        return self._known[run]

    def state_bytes(self, run: Range) -> int:
        if not self._state_bytes:
            return 0
        first, last = groups_of(self.axis, run)
        return (last - first) * self._state_bytes

    def bytes_at(self, run: Range, ctx_size: int) -> int:
        fixed_bytes, bytes_per_token = self.cost(run)
        return fixed_bytes + bytes_per_token * ctx_size


@dataclass(frozen=True)
class Load:
    """What some stages put on the tier that holds them."""

    whole_bytes: int  # weights that every rank holds
    axes: dict[ShardAxis, Tariff]
    scratch_bytes: int


class Ledger:
    """A footprint, digested so that many splits of it can be priced quickly."""

    def __init__(self, footprint: Footprint, max_positions: int) -> None:
        self.footprint = footprint
        self.max_positions = max_positions
        self._tariffs: dict[object, Tariff] = {}
        self.layers = [self._digest([layer]) for layer in footprint.layers]
        self._ends = {
            (first, last): self._digest([footprint.embedding] * first + [footprint.head] * last)
            for first in (False, True)
            for last in (False, True)
        }

    def ends(self, first: bool, last: bool) -> Load:
        """What a tier holds besides its layers."""
        return self._ends[first, last]

    def load(self, layers: Range, ends: bool | None = None) -> Load:
        """With both ends or neither; by default, with those that the layers touch."""
        parts = [*self.layers[slice(*layers)], self.ends(*self._ends_with(layers, ends))]
        axes: dict[ShardAxis, Tariff] = {}
        for part in parts:
            axes |= part.axes
        return Load(sum(part.whole_bytes for part in parts), axes, max(part.scratch_bytes for part in parts))

    def bill(self, load: Load, runs: Sequence[Range], last_tier: bool, runtime_bytes: int) -> Bill:
        """For a rank that takes these runs of the load's axes, in their order."""
        costs = [tariff.cost(run) for tariff, run in zip(load.axes.values(), runs, strict=True)]
        state_bytes = sum(map(Tariff.state_bytes, load.axes.values(), runs))
        footprint = self.footprint
        return Bill(
            weight_bytes=load.whole_bytes + sum(fixed_bytes for fixed_bytes, _ in costs) - state_bytes,
            state_bytes=state_bytes,
            cache_bytes_per_token=sum(per_token for _, per_token in costs),
            fixed_scratch_bytes=load.scratch_bytes + footprint.fixed_bytes + last_tier * footprint.head_fixed_bytes,
            scratch_bytes_per_position=footprint.bytes_per_position,
            max_positions=self.max_positions,
            runtime_bytes=runtime_bytes,
        )

    def unsplit_bill(self, layers: Range, ends: bool, runtime_bytes: int) -> Bill:
        load = self.load(layers, ends)
        return self.bill(load, [(0, axis.units) for axis in load.axes], ends, runtime_bytes)

    def slices(self, layers: Range, runs: Sequence[Range] | None = None, ends: bool | None = None) -> dict[str, Slice]:
        """Of every weight of a tier, for a rank that takes these runs of its axes; without runs, whole."""
        stages, taken = self._stages(layers, ends), self._taken(layers, runs)
        return {
            weight.name: slice_of(weight, taken.get(weight.shard.axis) if weight.shard else None)
            for stage in stages
            for weight in stage.weights
        }

    def snapshot_bytes(self, layers: Range, runs: Sequence[Range] | None = None, ends: bool | None = None) -> int:
        """The host memory that the same rank takes for one checkpoint."""
        total, taken = (
            self._ends_with(layers, ends)[1] * self.footprint.head_snapshot_bytes,
            self._taken(layers, runs),
        )
        for cache in (cache for stage in self._stages(layers, ends) for cache in stage.caches):
            first, last = groups_of(cache.axis, taken.get(cache.axis, (0, cache.axis.units)))
            total += (last - first) * cache.snapshot_bytes
        return total

    def _stages(self, layers: Range, ends: bool | None) -> list[LayerFootprint]:
        footprint, (first, last) = self.footprint, self._ends_with(layers, ends)
        return [footprint.embedding] * first + list(footprint.layers[slice(*layers)]) + [footprint.head] * last

    def _taken(self, layers: Range, runs: Sequence[Range] | None) -> dict[ShardAxis, Range]:
        return {} if runs is None else dict(zip(self.load(layers).axes, runs, strict=True))

    def _ends_with(self, layers: Range, ends: bool | None) -> tuple[bool, bool]:
        return (layers[0] == 0, layers[1] == len(self.layers)) if ends is None else (ends, ends)

    def _digest(self, stages: Sequence[LayerFootprint]) -> Load:
        whole_bytes = 0
        shapes: dict[ShardAxis, list[WeightFootprint]] = defaultdict(list)
        bytes_per_token: dict[ShardAxis, int] = defaultdict(int)
        state_bytes: dict[ShardAxis, int] = defaultdict(int)
        for weight in {weight.name: weight for stage in stages for weight in stage.weights}.values():
            if weight.shard is None:
                whole_bytes += slice_bytes(weight, slice_of(weight))
            else:
                shard = replace(weight.shard, axis=replace(weight.shard.axis, name=""))
                shapes[weight.shard.axis].append(replace(weight, name="", shard=shard))
        for cache in (cache for stage in stages for cache in stage.caches):
            bytes_per_token[cache.axis] += cache.bytes_per_token
            state_bytes[cache.axis] += cache.state_bytes
        axes = {}
        for axis in dict.fromkeys([*shapes, *bytes_per_token]):
            shape = replace(axis, name=""), tuple(shapes[axis]), bytes_per_token[axis], state_bytes[axis]
            axes[axis] = self._tariffs.setdefault(shape, Tariff(*shape))
        return Load(whole_bytes, axes, max((stage.scratch_bytes for stage in stages), default=0))
