"""Turns the devices that the user names into budgets."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.hardware.survey import GpuInfo, survey_gpus
from tandem.placement.schema.devices import MIB, DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable

HEADROOM_BYTES = 256 * MIB  # This much of a GPU's free memory is left for what a plan cannot foresee.
HOME = ""  # This is the host of a device that is named without one.


class DeviceName(NamedTuple):
    """A device as the user writes it, such as cuda:1 or cuda:1@HOST."""

    kind: str
    ordinal: int
    host: str = HOME

    @classmethod
    def parse(cls, text: str) -> "DeviceName":
        if not (match := re.fullmatch(r"(cuda|cpu):([0-9]+)(?:@(.+))?", text)):
            raise DevicesUnavailable(f"{text!r} is not a device such as cuda:0, cpu:0 or cuda:0@HOST.")
        return cls(match[1], int(match[2]), match[3] or HOME)

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal}" + f"@{self.host}" * bool(self.host)


@dataclass(frozen=True)
class Machine:
    """The GPUs and host memory that one machine has free."""

    hosts: tuple[str, ...] = (HOME,)  # The machine answers to these names, and messages use the first.
    node: str | None = None
    gpus: Sequence[GpuInfo] = ()
    host_bytes: int = 0


@dataclass(frozen=True)
class DeviceSelection:
    """The values of --device and --device-draft. Naming no device selects every GPU, or else one CPU worker."""

    devices: Sequence[str] | None = None
    device_draft: str | None = None

    def __post_init__(self) -> None:
        if len({name.kind for name in self.names}) > 1:
            listed = ", ".join(map(str, self.names))
            raise DevicesUnavailable(f"The devices must be all GPUs or all CPU workers, not {listed}.")

    @property
    def names(self) -> list[DeviceName]:
        return [DeviceName.parse(text) for text in (*(self.devices or ()), *filter(None, [self.device_draft]))]

    @property
    def names_gpus(self) -> bool:
        return any(name.kind == "cuda" for name in self.names)

    @property
    def names_cpu(self) -> bool:
        return bool(self.devices) and not self.names_gpus

    def budgets(self, machines: Sequence[Machine]) -> list[DeviceBudget]:
        """Return the target's budgets in order, followed by the drafter's if its device is none of those."""
        every_gpu = [DeviceName("cuda", gpu.ordinal, each.hosts[0]) for each in machines for gpu in each.gpus]
        names = [DeviceName.parse(text) for text in self.devices or ()] or every_gpu or [DeviceName("cpu", 0)]
        places, target_count = [_find(name, machines) for name in names], len(names)
        if self.device_draft:
            draft = DeviceName.parse(self.device_draft)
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
                usable_bytes = machine.host_bytes // workers[place[0]]
                budgets.append(DeviceBudget(str(name), usable_bytes, None, machine.node, draft_only))
                continue
            gpu = next(gpu for gpu in machine.gpus if gpu.ordinal == name.ordinal)
            budgets.append(
                DeviceBudget(
                    name=str(name),
                    usable_bytes=max(gpu.free_bytes - HEADROOM_BYTES, 0) // ranks,
                    uuid=gpu.uuid or None,
                    node=machine.node,
                    draft_only=draft_only,
                    gpu_bytes=gpu.total_bytes // ranks,
                    bandwidth=gpu.bandwidth,
                    optional=not self.devices,
                    host_bytes=machine.host_bytes,
                    gpu_model=gpu.model,
                    drives_display=gpu.drives_display,
                )
            )
        return budgets

    def on_gpus(self, gpus: Sequence[GpuInfo]) -> list[DeviceBudget]:
        return self.budgets([Machine(gpus=gpus)])


def local_budgets(devices: Sequence[str] | None = None, device_draft: str | None = None) -> list[DeviceBudget]:
    """Return the budgets that this machine has free now, without asking Ray."""
    request = DeviceSelection(devices, device_draft)
    gpus = [] if request.names_cpu else survey_gpus()
    return request.budgets([Machine(gpus=gpus, host_bytes=available_host_bytes())])


def equal_part(machines: Sequence[Machine], parts: int) -> list[Machine]:
    """Return the first of `parts` equal parts of the GPUs, on one machine and one NVLink group if possible."""
    wanted, taken = max(sum(len(each.gpus) for each in machines) // parts, 1), []
    for machine in sorted(machines, key=lambda each: -min(len(each.gpus), wanted)):
        nvlink_groups = [gpu.bandwidth.nvlink_group for gpu in machine.gpus]
        gpus = sorted(machine.gpus, key=lambda gpu: nvlink_groups.index(gpu.bandwidth.nvlink_group))[:wanted]
        taken.append(replace(machine, gpus=sorted(gpus, key=lambda gpu: gpu.ordinal)))
        wanted -= len(gpus)
    return taken


def gpu_names(ordinals: set[int], host: str = HOME) -> str:
    return ", ".join(str(DeviceName("cuda", ordinal, host)) for ordinal in sorted(ordinals)) or "no GPU"


def _find(name: DeviceName, machines: Sequence[Machine]) -> tuple[int, int]:
    """Return the index of the device's machine, and the device's ordinal."""
    hosts = [index for index, machine in enumerate(machines) if name.host in machine.hosts]
    if not hosts:
        raise DevicesUnavailable(
            f"{name} is on another machine, which only a Ray cluster can survey. "
            "To plan without one, drop the @HOST and describe the machines, as in --gpus 2x24GiB+2x24GiB."
        )
    for index in hosts:
        if name.kind == "cpu" or any(gpu.ordinal == name.ordinal for gpu in machines[index].gpus):
            return index, name.ordinal
    seen = {gpu.ordinal for index in hosts for gpu in machines[index].gpus}
    raise DevicesUnavailable(f"There is no {name}: CUDA sees {gpu_names(seen, name.host)}.")
