"""Grouping devices into tiers. A tier never spans machines, and spans NVLink islands only if it must."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tandem.placement.schema.devices import DeviceBudget

Layout = tuple[tuple[int, ...], ...]  # tiers of indices into the offers

SLOW_MEMORY = 0.8  # a card is slow beside another if its memory moves less than this part as much
SLOW_LINK = 0.45  # likewise its link. One PCIe generation less is not slow


def machines(budgets: Sequence[DeviceBudget], devices: Iterable[int]) -> Layout:
    return _grouped_by(devices, lambda device: budgets[device].node)


def on_nvlink(cards: Sequence[DeviceBudget]) -> bool:
    return (
        cards[0].bandwidth.nvlink_group is not None
        and len({(card.node, card.bandwidth.nvlink_group) for card in cards}) == 1
    )


def uses_nvlink(budgets: Sequence[DeviceBudget], layout: Layout) -> bool:
    return any(len(tier) > 1 and on_nvlink([budgets[device] for device in tier]) for tier in layout)


def wastes_nvlink(budgets: Sequence[DeviceBudget], layout: Layout) -> bool:
    """Whether some card that has NVLink must send its sums over PCIe."""
    tiers = ([budgets[device] for device in tier] for tier in layout)
    return any(
        not on_nvlink(cards) and any(card.bandwidth.nvlink_group is not None for card in cards) for cards in tiers
    )


def chunks(devices: Sequence[int], width: int) -> Layout:
    return tuple(tuple(devices[start : start + width]) for start in range(0, len(devices), width))


def by_links(budgets: Sequence[DeviceBudget], machine: Sequence[int], width: int) -> Layout:
    """Tiers of this width, and at most one narrower. Cards go with those on their NVLink, and else with their like."""
    tiers: list[tuple[int, ...]] = []
    rest = []
    fastest = max(budgets[device].bandwidth.memory for device in machine)
    quick_first = sorted(machine, key=lambda device: budgets[device].bandwidth.memory < SLOW_MEMORY * fastest)
    for nvlink_group in _grouped_by(quick_first, lambda device: budgets[device].bandwidth.nvlink_group):
        whole = len(nvlink_group) // width * width if budgets[nvlink_group[0]].bandwidth.nvlink_group is not None else 0
        tiers += chunks(nvlink_group[:whole], width)
        rest += [nvlink_group[whole:]]
    linked_first = sorted(
        filter(None, rest), key=lambda nvlink_group: budgets[nvlink_group[0]].bandwidth.nvlink_group is None
    )
    return tuple(sorted([*tiers, *chunks([device for nvlink_group in linked_first for device in nvlink_group], width)]))


def worth_trying(budgets: Sequence[DeviceBudget], devices: Sequence[int]) -> list[Layout]:
    """For --split-mode auto: every sensible width, over every set of cards that leaves only slow or far ones out."""
    found = []
    for pool in dict.fromkeys(_pools(budgets, devices)):
        islands = _grouped_by(
            (d for each in pool for d in each), lambda d: (budgets[d].node, budgets[d].bandwidth.nvlink_group)
        )
        sizes = {len(each) for each in (*pool, *islands)}
        for width in range(max(sizes), 0, -1):
            if width.bit_count() == 1 or any(size % width == 0 for size in sizes):
                found.append(tuple(tier for machine in pool for tier in by_links(budgets, machine, width)))
    return list(dict.fromkeys(found))


def link_rate(budget: DeviceBudget) -> float:
    """For comparing cards: any NVLink beats any bus."""
    return budget.bandwidth.pcie if budget.bandwidth.nvlink_group is None else float("inf")


def _pools(budgets: Sequence[DeviceBudget], devices: Sequence[int]) -> Iterator[Layout]:
    """Sets of cards, by machine. A card that the user named is in all of them."""
    if not all(budgets[device].optional for device in devices):
        yield machines(budgets, devices)
        return
    for quick in _without_the_slow(devices, lambda device: budgets[device].bandwidth.memory, SLOW_MEMORY):
        for linked in _without_the_slow(quick, lambda device: link_rate(budgets[device]), SLOW_LINK):
            each_machine = machines(budgets, linked)
            largest_first = sorted(each_machine, key=lambda each: -sum(budgets[d].usable_bytes >> 30 for d in each))
            for count in range(1, len(each_machine) + 1):
                yield tuple(each for each in each_machine if each in largest_first[:count])


def _without_the_slow(devices: Sequence[int], rate: Callable[[int], float], slow: float) -> Iterator[list[int]]:
    """The fastest cards; then those and the next fastest; and so on to all."""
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
