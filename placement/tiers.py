"""Grouping devices into tiers. A tier never spans machines, and spans NVLink islands only if it must."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tandem.placement.devices import Offer

Layout = tuple[tuple[int, ...], ...]  # tiers of indices into the offers

SLOW_MEMORY = 0.8  # a card is slow beside another if its memory moves less than this part as much
SLOW_LINK = 0.45  # likewise its link. One PCIe generation less is not slow


def machines(offers: Sequence[Offer], devices: Iterable[int]) -> Layout:
    return _grouped_by(devices, lambda device: offers[device].node)


def on_nvlink(cards: Sequence[Offer]) -> bool:
    return cards[0].speed.island is not None and len({(card.node, card.speed.island) for card in cards}) == 1


def uses_nvlink(offers: Sequence[Offer], layout: Layout) -> bool:
    return any(len(tier) > 1 and on_nvlink([offers[device] for device in tier]) for tier in layout)


def wastes_nvlink(offers: Sequence[Offer], layout: Layout) -> bool:
    """Whether some card that has NVLink must send its sums over PCIe."""
    tiers = ([offers[device] for device in tier] for tier in layout)
    return any(not on_nvlink(cards) and any(card.speed.island is not None for card in cards) for cards in tiers)


def chunks(devices: Sequence[int], width: int) -> Layout:
    return tuple(tuple(devices[start : start + width]) for start in range(0, len(devices), width))


def by_links(offers: Sequence[Offer], machine: Sequence[int], width: int) -> Layout:
    """Tiers of this width, and at most one narrower. Cards go with those on their NVLink, and else with their like."""
    tiers: list[tuple[int, ...]] = []
    rest = []
    fastest = max(offers[device].speed.memory for device in machine)
    quick_first = sorted(machine, key=lambda device: offers[device].speed.memory < SLOW_MEMORY * fastest)
    for island in _grouped_by(quick_first, lambda device: offers[device].speed.island):
        whole = len(island) // width * width if offers[island[0]].speed.island is not None else 0
        tiers += chunks(island[:whole], width)
        rest += [island[whole:]]
    linked_first = sorted(filter(None, rest), key=lambda island: offers[island[0]].speed.island is None)
    return tuple(sorted([*tiers, *chunks([device for island in linked_first for device in island], width)]))


def worth_trying(offers: Sequence[Offer], devices: Sequence[int]) -> list[Layout]:
    """For --split-mode auto: every sensible width, over every set of cards that leaves only slow or far ones out."""
    found = []
    for pool in dict.fromkeys(_pools(offers, devices)):
        islands = _grouped_by((d for each in pool for d in each), lambda d: (offers[d].node, offers[d].speed.island))
        sizes = {len(each) for each in (*pool, *islands)}
        for width in range(max(sizes), 0, -1):
            if width.bit_count() == 1 or any(size % width == 0 for size in sizes):
                found.append(tuple(tier for machine in pool for tier in by_links(offers, machine, width)))
    return list(dict.fromkeys(found))


def link_rate(offer: Offer) -> float:
    """For comparing cards: any NVLink beats any bus."""
    return offer.speed.bus if offer.speed.island is None else float("inf")


def _pools(offers: Sequence[Offer], devices: Sequence[int]) -> Iterator[Layout]:
    """Sets of cards, by machine. A card that the user named is in all of them."""
    if not all(offers[device].optional for device in devices):
        yield machines(offers, devices)
        return
    for quick in _without_the_slow(devices, lambda device: offers[device].speed.memory, SLOW_MEMORY):
        for linked in _without_the_slow(quick, lambda device: link_rate(offers[device]), SLOW_LINK):
            each_machine = machines(offers, linked)
            largest_first = sorted(each_machine, key=lambda each: -sum(offers[d].usable_bytes >> 30 for d in each))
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
