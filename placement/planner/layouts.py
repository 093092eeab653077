"""Turns the split flags into the layouts to try."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tandem.placement.planner.tiers import Layout, auto_layouts, chunks, machines, tiers_by_interconnect
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanOptions, PlanRefused


def capped(budgets: Sequence[DeviceBudget], device_memory: int | Sequence[int] | None) -> list[DeviceBudget]:
    """Apply --device-memory. A list of caps follows the budgets' order, and may omit the drafter's own device."""
    if device_memory is None:
        return list(budgets)
    caps = [device_memory] if isinstance(device_memory, int) else list(device_memory)
    if len(caps) == 1:
        caps *= len(budgets)
    if len(caps) not in (len(budgets), len(target_devices(budgets))):
        raise PlanRefused(f"--device-memory has {len(caps)} sizes for {_listed(budgets)}: give one, or one for each.")
    caps += [budget.usable_bytes for budget in budgets[len(caps) :]]
    return [replace(each, usable_bytes=min(each.usable_bytes, cap)) for each, cap in zip(budgets, caps, strict=True)]


def target_devices(budgets: Sequence[DeviceBudget]) -> list[int]:
    return [index for index, budget in enumerate(budgets) if not budget.draft_only]


def explicit_shares(budgets: Sequence[DeviceBudget], tensor_split: Sequence[float] | None) -> dict[int, float] | None:
    """Return --tensor-split by device index, without the devices that it leaves out."""
    if tensor_split is None:
        return None
    devices = target_devices(budgets)
    if len(tensor_split) != len(devices):
        listed = _listed([budgets[device] for device in devices])
        raise PlanRefused(f"--tensor-split needs one share for each of {listed}, but has {len(tensor_split)}.")
    if not all(math.isfinite(share) and share >= 0 for share in tensor_split) or not any(tensor_split):
        raise PlanRefused("--tensor-split needs shares of zero or more, and at least one above zero.")
    return {device: share / max(tensor_split) for device, share in zip(devices, tensor_split, strict=True) if share}


def have_bandwidths(budgets: Sequence[DeviceBudget]) -> bool:
    """Return False for CPU workers or several ranks on one GPU, since they take turns on the same hardware."""
    return budgets[0].kind == "cuda" and len({(budget.node, budget.name) for budget in budgets}) == len(budgets)


def layouts(budgets: Sequence[DeviceBudget], options: PlanOptions, layer_count: int) -> list[Layout]:
    """Return the layouts that the options allow, with the widest tiers first."""
    devices = list(explicit_shares(budgets, options.tensor_split) or target_devices(budgets))
    width = options.tensor_parallel_size
    if options.split_mode == "none":
        if width not in (None, 1):
            raise PlanRefused(f"--split-mode none uses one device, but --tensor-parallel-size is {width}.")
        return [chunks(_with_most_memory(budgets, devices, 1), 1)]
    if width is not None and width != 1:
        found = [_of_width(budgets, devices, width, all_used=options.tensor_split is not None)]
    elif width == 1 or options.split_mode == "layer":
        found = [chunks(devices, 1)]
    elif options.split_mode == "tensor":
        found = [machines(budgets, devices)]
    elif have_bandwidths(budgets) and options.tensor_split is None:
        found = auto_layouts(budgets, devices)
    else:
        found = list(dict.fromkeys([machines(budgets, devices), chunks(devices, 1)]))
    if (tier_count := min(map(len, found))) > layer_count:
        raise PlanRefused(
            f"{tier_count} tiers need a layer each, but the model has {layer_count} to share out: "
            "name fewer devices with --device, or raise --tensor-parallel-size."
        )
    return [layout for layout in found if len(layout) <= layer_count]


def _of_width(budgets: Sequence[DeviceBudget], devices: list[int], width: int, all_used: bool) -> Layout:
    """Named devices keep their order. Others are grouped by their links."""
    each_machine = machines(budgets, devices)
    tiers: list[tuple[int, ...]] = []
    for machine in each_machine if width > 0 else ():
        kept = _with_most_memory(budgets, machine, len(machine) // width * width)
        regroup = kept and not all_used and budgets[kept[0]].optional
        tiers += tiers_by_interconnect(budgets, kept, width) if regroup else chunks(kept, width)
    if not tiers or (all_used and len(tiers) * width < len(devices)):
        listed = _listed([budgets[device] for device in devices])
        apart = ", since a tier stays inside one machine" if len(each_machine) > 1 else ""
        raise PlanRefused(f"--tensor-parallel-size {width} cannot be made of {listed}{apart}.")
    return tuple(tiers)


def _with_most_memory(budgets: Sequence[DeviceBudget], devices: Sequence[int], count: int) -> list[int]:
    return sorted(sorted(devices, key=lambda device: -budgets[device].usable_bytes)[:count])


def _listed(budgets: Sequence[DeviceBudget]) -> str:
    return f"{len(budgets)} device{'s' * (len(budgets) != 1)} ({', '.join(budget.name for budget in budgets)})"
