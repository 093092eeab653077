"""From the devices that the user names to offers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.placement.devices import MIB, Offer, cpu_offers
from tandem.placement.host import available_host_bytes
from tandem.placement.survey import Card, survey_cards
from tandem.placement.wishes import DevicesUnavailable

HEADROOM_BYTES = 256 * MIB  # of a card's free memory, for what a plan cannot foresee


@dataclass(frozen=True)
class Request:
    """--device and --device-draft, spelled "cuda:N" or "cpu:N". No devices means every GPU, or else one CPU worker."""

    devices: Sequence[str] | None = None
    device_draft: str | None = None

    def __post_init__(self) -> None:
        for name in self.named:
            kind, _, number = name.partition(":")
            if kind not in ("cuda", "cpu") or not number.isdecimal():
                raise DevicesUnavailable(f"{name!r} is not a device such as cuda:0 or cpu:0.")
        if len({name.partition(":")[0] for name in self.named}) > 1:
            raise DevicesUnavailable(f"The devices must be all GPUs or all CPU workers, not {', '.join(self.named)}.")

    @property
    def named(self) -> list[str]:
        return self._with_draft_device(self.devices or ())

    @property
    def ordinals(self) -> set[int]:
        """Of the cards named."""
        return {_ordinal(name) for name in self.named if name.startswith("cuda")}

    @property
    def names_cpu(self) -> bool:
        return bool(self.devices) and not self.ordinals

    def on_cpu(self, node: str | None = None) -> list[Offer]:
        devices = self.devices or ["cpu:0"]
        return _marked(cpu_offers(self._with_draft_device(devices), available_host_bytes(), node), len(devices))

    def on_cards(self, cards: Sequence[Card], node: str | None = None) -> list[Offer]:
        by_ordinal = {card.ordinal: card for card in cards}
        if absent := self.ordinals - by_ordinal.keys():
            raise DevicesUnavailable(f"There is no {card_names(absent)}: CUDA sees {card_names(set(by_ordinal))}.")
        devices = self.devices or [f"cuda:{ordinal}" for ordinal in sorted(by_ordinal)]
        names = Request(devices, self.device_draft).named
        offers = []
        for name in names:
            card = by_ordinal[_ordinal(name)]
            usable, ranks = max(card.free_bytes - HEADROOM_BYTES, 0), names.count(name)
            offers.append(Offer(name, usable // ranks, card.uuid, node, card_bytes=card.total_bytes // ranks))
        return _marked(offers, len(devices))

    def _with_draft_device(self, devices: Sequence[str]) -> list[str]:
        return [*devices, self.device_draft] if self.device_draft and self.device_draft not in devices else [*devices]


def local_offers(devices: Sequence[str] | None = None, device_draft: str | None = None) -> list[Offer]:
    """What this machine has free now, without Ray."""
    request = Request(devices, device_draft)
    cards = [] if request.names_cpu else survey_cards()
    return request.on_cards(cards) if cards or request.ordinals else request.on_cpu()


def card_names(ordinals: set[int]) -> str:
    return ", ".join(f"cuda:{ordinal}" for ordinal in sorted(ordinals)) or "no GPU"


def _ordinal(name: str) -> int:
    return int(name.partition(":")[2])


def _marked(offers: list[Offer], target_count: int) -> list[Offer]:
    return [replace(offer, draft_only=index >= target_count) for index, offer in enumerate(offers)]
