"""From the devices that the user names to offers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.hardware.survey import GpuInfo, survey_gpus
from tandem.placement.schema.devices import MIB, DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable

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
    gpus: Sequence[GpuInfo] = ()
    host_bytes: int = 0


@dataclass(frozen=True)
class DeviceSelection:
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
    def names_gpus(self) -> bool:
        return any(name.kind == "cuda" for name in self.names)

    @property
    def names_cpu(self) -> bool:
        return bool(self.devices) and not self.names_gpus

    def budgets(self, machines: Sequence[Machine]) -> list[DeviceBudget]:
        """The target's, in order; then the drafter's device, if it is none of those."""
        every_card = [Name("cuda", card.ordinal, each.hosts[0]) for each in machines for card in each.gpus]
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
        budgets = []
        for index, (name, place) in enumerate(zip(names, places, strict=True)):
            machine, ranks, draft_only = machines[place[0]], places.count(place), index >= target_count
            if name.kind == "cpu":
                budgets.append(
                    DeviceBudget(str(name), machine.host_bytes // workers[place[0]], None, machine.node, draft_only)
                )
                continue
            card = next(card for card in machine.gpus if card.ordinal == name.ordinal)
            budgets.append(
                DeviceBudget(
                    name=str(name),
                    usable_bytes=max(card.free_bytes - HEADROOM_BYTES, 0) // ranks,
                    uuid=card.uuid or None,
                    node=machine.node,
                    draft_only=draft_only,
                    gpu_bytes=card.total_bytes // ranks,
                    bandwidth=card.bandwidth,
                    optional=not self.devices,
                    host_bytes=machine.host_bytes,
                )
            )
        return budgets

    def on_gpus(self, cards: Sequence[GpuInfo]) -> list[DeviceBudget]:
        return self.budgets([Machine(gpus=cards)])


def local_budgets(devices: Sequence[str] | None = None, device_draft: str | None = None) -> list[DeviceBudget]:
    """What this machine has free now, without Ray."""
    request = DeviceSelection(devices, device_draft)
    cards = [] if request.names_cpu else survey_gpus()
    return request.budgets([Machine(gpus=cards, host_bytes=available_host_bytes())])


def equal_part(machines: Sequence[Machine], parts: int) -> list[Machine]:
    """The first of so many equal parts of the cards: on one machine and one NVLink, if it can be."""
    wanted, taken = max(sum(len(each.gpus) for each in machines) // parts, 1), []
    for machine in sorted(machines, key=lambda each: -min(len(each.gpus), wanted)):
        islands = [card.bandwidth.nvlink_group for card in machine.gpus]
        cards = sorted(machine.gpus, key=lambda card: islands.index(card.bandwidth.nvlink_group))[:wanted]
        taken.append(replace(machine, gpus=sorted(cards, key=lambda card: card.ordinal)))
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
        if name.kind == "cpu" or any(card.ordinal == name.ordinal for card in machines[index].gpus):
            return index, name.ordinal
    seen = {card.ordinal for index in hosts for card in machines[index].gpus}
    raise DevicesUnavailable(f"There is no {name}: CUDA sees {card_names(seen, name.host)}.")
