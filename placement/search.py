"""Choosing among the layouts that the wishes allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tandem.placement.context import Context, wanted_context
from tandem.placement.devices import Offer
from tandem.placement.drafting import Drafter, Sharing, sharings
from tandem.placement.fitting import Fitting
from tandem.placement.footprint import Footprint
from tandem.placement.layouts import Layout, capped, explicit_shares, layouts, target_devices
from tandem.placement.runtime import runtime_bytes
from tandem.placement.wishes import PlanRefused, Wishes

USEFUL_CTX_SIZE = 4096  # with no --ctx-size, a faster layout gives way if it holds less than this


@dataclass(frozen=True)
class Problem:
    target: Footprint
    draft: Footprint | None
    offers: Sequence[Offer]
    wishes: Wishes


@dataclass(frozen=True)
class Outcome:
    """The best that can be done, whether or not it fits."""

    offers: list[Offer]  # within --device-memory
    context: Context
    sharing: Sharing
    fitting: Fitting

    @property
    def ctx_size(self) -> int:
        return max(self.context.least, min(self.context.most, self.fitting.largest_ctx_size))

    @property
    def fits(self) -> bool:
        return self.fitting.largest_ctx_size >= self.context.least

    def missing(self) -> dict[int, int]:
        return self.fitting.missing(self.fitting.split_for(self.ctx_size), self.ctx_size)


def search(problem: Problem) -> Outcome:
    """Raises PlanRefused for wishes that no amount of memory would meet."""
    wishes = problem.wishes
    if not target_devices(problem.offers):
        raise PlanRefused("There is no device to place the model on.")
    if len({offer.kind for offer in problem.offers}) > 1:
        names = ", ".join(offer.name for offer in problem.offers)
        raise PlanRefused(f"The devices must be all GPUs or all CPU workers, not {names}.")
    offers = capped(problem.offers, wishes.device_memory)
    context = wanted_context(problem.target, problem.draft, offers[0].kind, wishes)
    ways = sharings(problem.target, problem.draft, wishes.shared_head, context.max_positions)
    shares = explicit_shares(offers, wishes.tensor_split)

    def each_way(layout: Layout, spread: bool) -> Iterator[Outcome]:
        for way in ways:
            drafter = None
            if way.draft:
                hosts = _draft_hosts(offers, layout, wishes, mirrored=way.name == "mirror")
                if not hosts:
                    continue
                runtime = 0 if wishes.draft_inline else runtime_bytes(offers[0].kind)
                drafter = Drafter(way.draft, hosts, runtime, spread)
            yield Outcome(offers, context, way, Fitting(way.target, drafter, offers, layout, context, shares))

    outcomes = []
    for layout in layouts(offers, wishes, len(problem.target.layers) + 1 - problem.target.last_tier_layers):
        for spread in _spreads(problem):
            outcome = max(each_way(layout, spread), key=_roominess, default=None)
            if outcome and outcome.fits and outcome.ctx_size >= min(USEFUL_CTX_SIZE, context.most):
                return outcome
            outcomes += [outcome] if outcome else []
    if not outcomes:
        raise PlanRefused(
            f"--shared-head mirror needs the drafter on a device of the last tier, and {wishes.device_draft} is "
            "not one: drop --device-draft, or use --shared-head copy."
        )
    return max(outcomes, key=_roominess)


def _roominess(outcome: Outcome) -> tuple[int, int]:
    return outcome.fitting.largest_ctx_size, -sum(outcome.missing().values())


def _spreads(problem: Problem) -> list[bool]:
    """Whether to split the drafter by layers: each allowed answer, the faster first."""
    wishes = problem.wishes
    if problem.draft and wishes.split_mode_draft == "layer":
        if wishes.draft_inline:
            raise PlanRefused("--draft-inline keeps the drafter on one device: drop it, or --split-mode-draft layer.")
        return [True]
    may = problem.draft and wishes.split_mode_draft == "auto" and not (wishes.draft_inline or wishes.device_draft)
    return [False, True] if may and len(problem.offers) > 1 else [False]


def _draft_hosts(offers: Sequence[Offer], layout: Layout, wishes: Wishes, mirrored: bool) -> list[int]:
    hosts = [index for index, offer in enumerate(offers) if wishes.device_draft in (None, offer.name)]
    if not hosts:
        names = ", ".join(offer.name for offer in offers)
        raise PlanRefused(f"--device-draft {wishes.device_draft} is not among the devices: {names}.")
    if not wishes.draft_inline:
        return [host for host in hosts if not mirrored or host in layout[-1]]
    leader = layout[-1][0]
    if leader not in hosts:
        raise PlanRefused(
            f"--draft-inline runs the drafter on the leader's device, {offers[leader].name}, "
            f"but --device-draft is {wishes.device_draft}: drop one of the two."
        )
    return [leader]
