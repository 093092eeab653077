"""Groups devices into tiers. A tier never spans machines, and spans NVLink groups only if it must."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain

from tandem.placement.schema.devices import DeviceBudget

Layout = tuple[tuple[int, ...], ...]  # A layout is a list of tiers, and a tier is a list of indices into the budgets.

SLOW_MEMORY = 0.8  # A GPU is slow beside another if its memory bandwidth is below this fraction of the other's.
SLOW_LINK = 0.45  # The same holds for its link. One PCIe generation less does not count as slow.


def machines(budgets: Sequence[DeviceBudget], devices: Iterable[int]) -> Layout:
    return _grouped_by(devices, lambda device: budgets[device].node)


def on_nvlink(gpus: Sequence[DeviceBudget]) -> bool:
    return (
        gpus[0].bandwidth.nvlink_group is not None
        and len({(gpu.node, gpu.bandwidth.nvlink_group) for gpu in gpus}) == 1
    )


def uses_nvlink(budgets: Sequence[DeviceBudget], layout: Layout) -> bool:
    return any(len(tier) > 1 and on_nvlink([budgets[device] for device in tier]) for tier in layout)


def wastes_nvlink(budgets: Sequence[DeviceBudget], layout: Layout) -> bool:
    """Return whether some GPU that has NVLink must send its all-reduces over PCIe."""
    tiers = ([budgets[device] for device in tier] for tier in layout)
    return any(not on_nvlink(gpus) and any(gpu.bandwidth.nvlink_group is not None for gpu in gpus) for gpus in tiers)


def chunks(devices: Sequence[int], width: int) -> Layout:
    return tuple(tuple(devices[start : start + width]) for start in range(0, len(devices), width))


def tiers_by_interconnect(budgets: Sequence[DeviceBudget], machine: Sequence[int], width: int) -> Layout:
    """Return tiers of this width, and at most one narrower. GPUs are grouped by NVLink first, and then by speed."""
    tiers: list[tuple[int, ...]] = []
    rest = []
    fastest = max(budgets[device].bandwidth.memory for device in machine)
    fast_first = sorted(machine, key=lambda device: budgets[device].bandwidth.memory < SLOW_MEMORY * fastest)
    for group in _grouped_by(fast_first, lambda device: budgets[device].bandwidth.nvlink_group):
        whole = len(group) // width * width if budgets[group[0]].bandwidth.nvlink_group is not None else 0
        tiers += chunks(group[:whole], width)
        rest += [group[whole:]]
    linked_first = sorted(filter(None, rest), key=lambda group: budgets[group[0]].bandwidth.nvlink_group is None)
    return tuple(sorted([*tiers, *chunks([device for group in linked_first for device in group], width)]))


def auto_layouts(budgets: Sequence[DeviceBudget], devices: Sequence[int]) -> list[Layout]:
    """Return the layouts for --split-mode auto: every sensible width, over every pool of GPUs.

    A width is sensible if it is a power of two, or divides the GPU count of a machine or of an NVLink group.
    """
    found = []
    for pool in dict.fromkeys(_pools(budgets, devices)):
        nvlink_groups = _grouped_by(chain(*pool), lambda d: (budgets[d].node, budgets[d].bandwidth.nvlink_group))
        sizes = {len(each) for each in (*pool, *nvlink_groups)}
        for width in range(max(sizes), 0, -1):
            if width.bit_count() == 1 or any(size % width == 0 for size in sizes):
                found.append(tuple(tier for machine in pool for tier in tiers_by_interconnect(budgets, machine, width)))
    return list(dict.fromkeys(found))


def link_rate(budget: DeviceBudget) -> float:
    """Return a rate for comparing GPUs, in which any NVLink beats any PCIe link."""
    return budget.bandwidth.pcie if budget.bandwidth.nvlink_group is None else float("inf")


def _pools(budgets: Sequence[DeviceBudget], devices: Sequence[int]) -> Iterator[Layout]:
    """Yield sets of GPUs, grouped by machine, that leave out only slow or remote ones. A named GPU is in every set."""
    if not all(budgets[device].optional for device in devices):
        yield machines(budgets, devices)
        return
    for fast in _fastest_subsets(devices, lambda device: budgets[device].bandwidth.memory, SLOW_MEMORY):
        for linked in _fastest_subsets(fast, lambda device: link_rate(budgets[device]), SLOW_LINK):
            each_machine = machines(budgets, linked)
            largest_first = sorted(each_machine, key=lambda each: -sum(budgets[d].usable_bytes >> 30 for d in each))
            for count in range(1, len(each_machine) + 1):
                yield tuple(each for each in each_machine if each in largest_first[:count])


def _fastest_subsets(devices: Sequence[int], rate: Callable[[int], float], slow: float) -> Iterator[list[int]]:
    """Yield the fastest GPUs, then those and the next fastest, and so on until all are included."""
    rest = list(devices)
    while rest:
        floor = slow * max(map(rate, rest))
        rest = [device for device in rest if rate(device) < floor]
        yield [device for device in devices if device not in rest]


def _grouped_by(devices: Iterable[int], key: Callable[[int], Hashable]) -> Layout:
    groups: dict[Hashable, list[int]] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return tuple(map(tuple, groups.values()))
