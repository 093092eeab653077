"""The devices of `tandem plan`: this machine's, or idle cards with the speeds and links that `--gpus` gives."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tandem.cluster.config import Config
from tandem.cluster.config.sizes import parse_byte_list
from tandem.cluster.errors import ConfigError
from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.hardware.selection import HEADROOM_BYTES, DeviceSelection, Machine, equal_part
from tandem.placement.hardware.survey import GpuInfo, survey_gpus
from tandem.placement.schema.devices import DRIVER_BYTES, Bandwidth, DeviceBudget, pcie_rate

MOST_CARDS = 64

_RATE = re.compile(r"(\d+\.?\d*)\s*([gt])b(?:/s|ps)")
_PCIE = re.compile(r"pcie\s*([1-7])(?:\.0)?\s*(?:x(1|2|4|8|16))?")
_NVLINK = re.compile(r"nvlink(?:\s*=\s*(\w+))?")


def budgets_without_ray(config: Config, machines: Sequence[Machine] | None) -> list[DeviceBudget]:
    """What this machine has free, or what the described ones would. Of several replicas, the first one's."""
    request = DeviceSelection(config.devices_of(replica=0, replicas=config.replicas), config.device_draft)
    if machines is None:
        cards = [] if request.names_cpu else survey_gpus()
        machines = [Machine(gpus=cards, host_bytes=available_host_bytes() // config.replicas)]
    elif request.names_cpu:
        raise ConfigError("--gpus describes GPUs, but --device names CPU workers")
    if 0 < (count := sum(len(machine.gpus) for machine in machines)) < config.replicas:
        raise ConfigError(f"--replicas {config.replicas} needs a GPU for each, but there are only {count}")
    return request.budgets(machines if request.devices else equal_part(machines, config.replicas))


def parse_gpus(text: str) -> list[Machine]:
    """Such as "2x96GiB:1792GB/s:nvlink,24GiB:pcie3x4+2x48GiB". `+` begins another machine. Raises ValueError."""
    parts, machines, ordinal = text.lower().split("+"), [], 0
    for number, part in enumerate(parts, 1):
        cards = []
        items = [item for item in re.split(r",|/(?!s)", part) if item.strip()]
        if not items:
            raise ValueError("the list is empty" if len(parts) == 1 else f"machine {number} has no card")
        for item in items:
            sizes, *traits = (each.strip() for each in item.split(":"))
            speed = Bandwidth()
            for trait in traits:
                speed = _with_trait(speed, trait)
            for size in parse_byte_list(sizes):
                free = max(size - DRIVER_BYTES, 0) + HEADROOM_BYTES
                cards.append(GpuInfo(ordinal, "", free, total_bytes=size, bandwidth=speed))
                ordinal += 1
            if ordinal > MOST_CARDS:
                raise ValueError(f"it names more than {MOST_CARDS} cards")
        machines.append(Machine(node=f"machine {number}" if len(parts) > 1 else None, gpus=cards))
    return machines


def _with_trait(speed: Bandwidth, trait: str) -> Bandwidth:
    if (rate := _RATE.fullmatch(trait)) and 0 < float(rate[1]) < 1e6:
        return replace(speed, memory=float(rate[1]) * (1e9 if rate[2] == "g" else 1e12))
    if pcie := _PCIE.fullmatch(trait):
        return replace(speed, pcie=pcie_rate(int(pcie[1]), int(pcie[2] or 16)))
    if nvlink := _NVLINK.fullmatch(trait):
        return replace(speed, nvlink_group=nvlink[1] or "")
    raise ValueError(f"{trait!r} is neither a memory speed such as 936GB/s, nor a link: pcie3x4, nvlink or nvlink=NAME")
