"""Divides whole units among ranks, as near to given proportions as possible."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tandem.placement.schema.footprint import ShardAxis

Range = tuple[int, int]  # The range is half-open.


def partition(units: int, shares: Sequence[float]) -> list[Range]:
    """Return adjacent ranges of at least one unit each. There must be at least as many units as shares."""
    whole = sum(shares)
    due = [units * share / whole for share in shares] if whole else [units / len(shares)] * len(shares)
    counts = [int(each) or 1 for each in due]
    ranks = range(len(shares))
    for _ in range(units - sum(counts)):
        counts[max(ranks, key=lambda rank: due[rank] - counts[rank])] += 1
    for _ in range(sum(counts) - units):
        counts[max((rank for rank in ranks if counts[rank] > 1), key=lambda rank: counts[rank] - due[rank])] -= 1
    return list(pairwise(accumulate(counts, initial=0)))


def partition_axis(axis: ShardAxis, shares: Sequence[float]) -> list[Range]:
    """Return a range for each rank. A range is empty only if there are fewer units than ranks."""
    if axis.units < len(shares):
        takers = sorted(range(len(shares)), key=lambda rank: -shares[rank])[: axis.units]
        return list(pairwise(accumulate((int(rank in takers) for rank in range(len(shares))), initial=0)))
    groups = group_count(axis)
    if groups < len(shares):
        return _partition_inside_groups(axis, shares)
    return [(start * axis.group, min(stop * axis.group, axis.units)) for start, stop in partition(groups, shares)]


def group_count(axis: ShardAxis) -> int:
    return -(-axis.units // axis.group)


def groups_of(axis: ShardAxis, span: Range) -> Range:
    """Return the range of groups that a range of units overlaps."""
    first = span[0] // axis.group
    return (first, -(-span[1] // axis.group)) if span[1] > span[0] else (first, first)


def _partition_inside_groups(axis: ShardAxis, shares: Sequence[float]) -> list[Range]:
    """Give each group to several adjacent ranks, which divide its units."""
    ranges: list[Range] = []
    for start in range(0, axis.units, axis.group):
        stop = min(start + axis.group, axis.units)
        waiting = shares[len(ranges) :]
        later_groups = group_count(axis) - start // axis.group - 1
        min_size = max(1, len(waiting) - (axis.units - stop))
        max_size = min(stop - start, len(waiting) - later_groups)
        due = sum(waiting) / (later_groups + 1)
        _, count = min((abs(sum(waiting[:size]) - due), size) for size in range(min_size, max_size + 1))
        ranges += [(start + low, start + high) for low, high in partition(stop - start, waiting[:count])]
    return ranges
