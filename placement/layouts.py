"""Which devices form which tiers, as the flags ask."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tandem.placement.devices import Offer
from tandem.placement.tiers import Layout, by_links, chunks, machines, worth_trying
from tandem.placement.wishes import PlanRefused, Wishes


def capped(offers: Sequence[Offer], device_memory: int | Sequence[int] | None) -> list[Offer]:
    """A list of caps follows the offers, and may stop short of one that only the drafter may use."""
    if device_memory is None:
        return list(offers)
    caps = [device_memory] if isinstance(device_memory, int) else list(device_memory)
    if len(caps) == 1:
        caps *= len(offers)
    if len(caps) not in (len(offers), len(target_devices(offers))):
        raise PlanRefused(f"--device-memory has {len(caps)} sizes for {_listed(offers)}: give one, or one for each.")
    limited = [
        replace(offer, usable_bytes=min(offer.usable_bytes, cap)) for offer, cap in zip(offers, caps, strict=False)
    ]
    return [*limited, *offers[len(caps) :]]


def target_devices(offers: Sequence[Offer]) -> list[int]:
    return [index for index, offer in enumerate(offers) if not offer.draft_only]


def explicit_shares(offers: Sequence[Offer], tensor_split: Sequence[float] | None) -> dict[int, float] | None:
    """--tensor-split by offer, without the devices that it leaves out."""
    if tensor_split is None:
        return None
    devices = target_devices(offers)
    if len(tensor_split) != len(devices):
        listed = _listed([offers[device] for device in devices])
        raise PlanRefused(f"--tensor-split needs one share for each of {listed}, but has {len(tensor_split)}.")
    if not all(math.isfinite(share) and share >= 0 for share in tensor_split) or not any(tensor_split):
        raise PlanRefused("--tensor-split needs shares of zero or more, and at least one above zero.")
    return {device: share / max(tensor_split) for device, share in zip(devices, tensor_split, strict=True) if share}


def have_speeds(offers: Sequence[Offer]) -> bool:
    """Not CPU workers or ranks on one card, which take turns on the same hardware."""
    return offers[0].kind == "cuda" and len({(offer.node, offer.name) for offer in offers}) == len(offers)


def layouts(offers: Sequence[Offer], wishes: Wishes, layer_count: int) -> list[Layout]:
    """The layouts that the wishes allow, the widest first."""
    devices = list(explicit_shares(offers, wishes.tensor_split) or target_devices(offers))
    width = wishes.tensor_parallel_size
    if wishes.split_mode == "none":
        if width not in (None, 1):
            raise PlanRefused(f"--split-mode none uses one device, but --tensor-parallel-size is {width}.")
        return [chunks(_roomiest(offers, devices, 1), 1)]
    if width is not None and width != 1:
        found = [_of_width(offers, devices, width, all_used=wishes.tensor_split is not None)]
    elif width == 1 or wishes.split_mode == "layer":
        found = [chunks(devices, 1)]
    elif wishes.split_mode == "tensor":
        found = [machines(offers, devices)]
    elif have_speeds(offers) and wishes.tensor_split is None:
        found = worth_trying(offers, devices)
    else:
        found = list(dict.fromkeys([machines(offers, devices), chunks(devices, 1)]))
    if (tier_count := min(map(len, found))) > layer_count:
        raise PlanRefused(
            f"{tier_count} tiers need a layer each, but the model has {layer_count} to share out: "
            "name fewer devices with --device, or raise --tensor-parallel-size."
        )
    return [layout for layout in found if len(layout) <= layer_count]


def _of_width(offers: Sequence[Offer], devices: list[int], width: int, all_used: bool) -> Layout:
    """Named devices keep their order. Others are grouped by their links."""
    each_machine = machines(offers, devices)
    tiers: list[tuple[int, ...]] = []
    for machine in each_machine if width > 0 else ():
        kept = _roomiest(offers, machine, len(machine) // width * width)
        regroup = kept and not all_used and offers[kept[0]].optional
        tiers += by_links(offers, kept, width) if regroup else chunks(kept, width)
    if not tiers or (all_used and len(tiers) * width < len(devices)):
        listed = _listed([offers[device] for device in devices])
        apart = ", since a tier stays inside one machine" if len(each_machine) > 1 else ""
        raise PlanRefused(f"--tensor-parallel-size {width} cannot be made of {listed}{apart}.")
    return tuple(tiers)


def _roomiest(offers: Sequence[Offer], devices: Sequence[int], count: int) -> list[int]:
    return sorted(sorted(devices, key=lambda device: -offers[device].usable_bytes)[:count])


def _listed(offers: Sequence[Offer]) -> str:
    return f"{len(offers)} device{'s' * (len(offers) != 1)} ({', '.join(offer.name for offer in offers)})"
