"""vLLM's two ways of leaving some of the machine alone: fewer cards, and a fraction of each."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.cluster.config import Config
from tandem.placement.devices import Offer
from tandem.placement.wishes import PlanRefused


def allowed_offers(config: Config, offers: Sequence[Offer]) -> list[Offer]:
    if not config.pipeline_parallel_size:
        return list(offers)
    width, usable = config.tier_width or 1, sum(not offer.draft_only for offer in offers)
    if (count := config.pipeline_parallel_size * width) > usable:
        raise PlanRefused(
            f"--tensor-parallel-size {width} with --pipeline-parallel-size {config.pipeline_parallel_size} needs "
            f"{count} devices, more than {', '.join(offer.name for offer in offers[:usable])}."
        )
    for_drafter = [offer for offer in offers[count:] if offer.draft_only or offer.name == config.device_draft]
    return [*offers[:count], *(replace(offer, draft_only=True) for offer in for_drafter)]


def memory_caps(config: Config, offers: Sequence[Offer]) -> tuple[int, ...] | None:
    """One for all the offers, or one for each."""
    fraction = config.gpu_memory_utilization
    if config.device_memory or not fraction or offers[0].kind == "cpu":
        return config.device_memory
    return tuple(int(fraction * offer.card_bytes) for offer in offers)
