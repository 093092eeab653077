"""Dividing whole things among ranks, as near to given proportions as they allow."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tandem.placement.schema.footprint import ShardAxis

Range = tuple[int, int]  # half-open


def share_units(units: int, shares: Sequence[float]) -> list[Range]:
    """Adjacent runs of at least one unit each, so there must be as many units as shares."""
    whole = sum(shares)
    due = [units * share / whole for share in shares] if whole else [units / len(shares)] * len(shares)
    counts = [int(each) or 1 for each in due]
    ranks = range(len(shares))
    for _ in range(units - sum(counts)):
        counts[max(ranks, key=lambda rank: due[rank] - counts[rank])] += 1
    for _ in range(sum(counts) - units):
        counts[max((rank for rank in ranks if counts[rank] > 1), key=lambda rank: counts[rank] - due[rank])] -= 1
    return list(pairwise(accumulate(counts, initial=0)))


def share_axis(axis: ShardAxis, shares: Sequence[float]) -> list[Range]:
    """A run for each rank, empty only where there are fewer units than ranks."""
    if axis.units < len(shares):
        takers = sorted(range(len(shares)), key=lambda rank: -shares[rank])[: axis.units]
        return list(pairwise(accumulate((int(rank in takers) for rank in range(len(shares))), initial=0)))
    groups = group_count(axis)
    if groups < len(shares):
        return _share_inside_groups(axis, shares)
    return [(start * axis.group, min(stop * axis.group, axis.units)) for start, stop in share_units(groups, shares)]


def group_count(axis: ShardAxis) -> int:
    return -(-axis.units // axis.group)


def groups_of(axis: ShardAxis, run: Range) -> Range:
    """The groups that a run has a part of."""
    first = run[0] // axis.group
    return (first, -(-run[1] // axis.group)) if run[1] > run[0] else (first, first)


def _share_inside_groups(axis: ShardAxis, shares: Sequence[float]) -> list[Range]:
    """Each group goes to a team of adjacent ranks, which divide its units."""
    runs: list[Range] = []
    for start in range(0, axis.units, axis.group):
        stop = min(start + axis.group, axis.units)
        waiting = shares[len(runs) :]
        later_groups = group_count(axis) - start // axis.group - 1
        fewest = max(1, len(waiting) - (axis.units - stop))
        most = min(stop - start, len(waiting) - later_groups)
        due = sum(waiting) / (later_groups + 1)
        _, team = min((abs(sum(waiting[:size]) - due), size) for size in range(fewest, most + 1))
        runs += [(start + low, start + high) for low, high in share_units(stop - start, waiting[:team])]
    return runs
