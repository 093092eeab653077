"""From the devices that the user names to offers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tandem.placement.devices import MIB, Offer
from tandem.placement.host import available_host_bytes
from tandem.placement.survey import Card, survey_cards
from tandem.placement.wishes import DevicesUnavailable

HEADROOM_BYTES = 256 * MIB  # of a card's free memory, for what a plan cannot foresee
HOME = ""  # the host of a device that is named without one


class Name(NamedTuple):
    """ "cuda:1", or "cuda:1@HOST"."""

    kind: str
    ordinal: int
    host: str = HOME

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not (match := re.fullmatch(r"(cuda|cpu):([0-9]+)(?:@(.+))?", text)):
            raise DevicesUnavailable(f"{text!r} is not a device such as cuda:0, cpu:0 or cuda:0@HOST.")
        return cls(match[1], int(match[2]), match[3] or HOME)

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal}" + f"@{self.host}" * bool(self.host)


@dataclass(frozen=True)
class Machine:
    """What one machine has free."""

    hosts: tuple[str, ...] = (HOME,)  # the names that it answers to; the first is ours for it
    node: str | None = None
    cards: Sequence[Card] = ()
    host_bytes: int = 0


@dataclass(frozen=True)
class Request:
    """--device and --device-draft. No devices means every GPU, or else one CPU worker."""

    devices: Sequence[str] | None = None
    device_draft: str | None = None

    def __post_init__(self) -> None:
        if len({name.kind for name in self.names}) > 1:
            listed = ", ".join(map(str, self.names))
            raise DevicesUnavailable(f"The devices must be all GPUs or all CPU workers, not {listed}.")

    @property
    def names(self) -> list[Name]:
        return [Name.parse(text) for text in (*(self.devices or ()), *filter(None, [self.device_draft]))]

    @property
    def names_cards(self) -> bool:
        return any(name.kind == "cuda" for name in self.names)

    @property
    def names_cpu(self) -> bool:
        return bool(self.devices) and not self.names_cards

    def offers(self, machines: Sequence[Machine]) -> list[Offer]:
        """The target's, in order; then the drafter's device, if it is none of those."""
        every_card = [Name("cuda", card.ordinal, each.hosts[0]) for each in machines for card in each.cards]
        names = [Name.parse(text) for text in self.devices or ()] or every_card or [Name("cpu", 0)]
        places, target_count = [_find(name, machines) for name in names], len(names)
        if self.device_draft:
            draft = Name.parse(self.device_draft)
            place = _find(draft, machines)
            if place not in places:
                names, places = [*names, draft], [*places, place]
            # The planner knows the drafter's device by its name as typed.
            names = [draft if each == place else name for name, each in zip(names, places, strict=True)]
        workers = Counter(machine for machine, _ in places)
        offers = []
        for index, (name, place) in enumerate(zip(names, places, strict=True)):
            machine, ranks, draft_only = machines[place[0]], places.count(place), index >= target_count
            if name.kind == "cpu":
                offers.append(Offer(str(name), machine.host_bytes // workers[place[0]], None, machine.node, draft_only))
                continue
            card = next(card for card in machine.cards if card.ordinal == name.ordinal)
            offers.append(
                Offer(
                    name=str(name),
                    usable_bytes=max(card.free_bytes - HEADROOM_BYTES, 0) // ranks,
                    uuid=card.uuid or None,
                    node=machine.node,
                    draft_only=draft_only,
                    card_bytes=card.total_bytes // ranks,
                    speed=card.speed,
                    optional=not self.devices,
                    host_bytes=machine.host_bytes,
                )
            )
        return offers

    def on_cards(self, cards: Sequence[Card]) -> list[Offer]:
        return self.offers([Machine(cards=cards)])


def local_offers(devices: Sequence[str] | None = None, device_draft: str | None = None) -> list[Offer]:
    """What this machine has free now, without Ray."""
    request = Request(devices, device_draft)
    cards = [] if request.names_cpu else survey_cards()
    return request.offers([Machine(cards=cards, host_bytes=available_host_bytes())])


def equal_part(machines: Sequence[Machine], parts: int) -> list[Machine]:
    """The first of so many equal parts of the cards: on one machine and one NVLink, if it can be."""
    wanted, taken = max(sum(len(each.cards) for each in machines) // parts, 1), []
    for machine in sorted(machines, key=lambda each: -min(len(each.cards), wanted)):
        islands = [card.speed.island for card in machine.cards]
        cards = sorted(machine.cards, key=lambda card: islands.index(card.speed.island))[:wanted]
        taken.append(replace(machine, cards=sorted(cards, key=lambda card: card.ordinal)))
        wanted -= len(cards)
    return taken


def card_names(ordinals: set[int], host: str = HOME) -> str:
    return ", ".join(str(Name("cuda", ordinal, host)) for ordinal in sorted(ordinals)) or "no GPU"


def _find(name: Name, machines: Sequence[Machine]) -> tuple[int, int]:
    """The index of its machine, and its ordinal."""
    hosts = [index for index, machine in enumerate(machines) if name.host in machine.hosts]
    if not hosts:
        raise DevicesUnavailable(
            f"{name} is on another machine, which only a Ray cluster can survey. "
            "To plan without one, drop the @HOST and describe the machines, as in --gpus 2x24GiB+2x24GiB."
        )
    for index in hosts:
        if name.kind == "cpu" or any(card.ordinal == name.ordinal for card in machines[index].cards):
            return index, name.ordinal
    seen = {card.ordinal for index in hosts for card in machines[index].cards}
    raise DevicesUnavailable(f"There is no {name}: CUDA sees {card_names(seen, name.host)}.")
