"""Choosing among the layouts that the wishes allow."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.placement.accounting import Ledger
from tandem.placement.context import Context, wanted_context
from tandem.placement.devices import Offer
from tandem.placement.fitting import Drafter, Fitting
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
    target: Ledger
    draft: Ledger | None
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
    target = Ledger(problem.target, context.max_positions)
    draft = Ledger(problem.draft, context.max_positions) if problem.draft else None
    shares = explicit_shares(offers, wishes.tensor_split)

    outcomes = []
    for layout in layouts(offers, wishes, len(target.layers)):
        drafter = _drafter(draft, offers, layout, wishes) if draft else None
        outcome = Outcome(offers, context, target, draft, Fitting(target, drafter, offers, layout, context, shares))
        if outcome.fits and outcome.ctx_size >= min(USEFUL_CTX_SIZE, context.most):
            return outcome
        outcomes.append(outcome)
    return max(outcomes, key=lambda each: (each.fitting.largest_ctx_size, -sum(each.missing().values())))


def _drafter(draft: Ledger, offers: Sequence[Offer], layout: Layout, wishes: Wishes) -> Drafter:
    hosts = [index for index, offer in enumerate(offers) if wishes.device_draft in (None, offer.name)]
    if not hosts:
        names = ", ".join(offer.name for offer in offers)
        raise PlanRefused(f"--device-draft {wishes.device_draft} is not among the devices: {names}.")
    if not wishes.draft_inline:
        return Drafter(draft.unsplit_bill(runtime_bytes(offers[0].kind)), hosts)
    leader = layout[-1][0]
    if leader not in hosts:
        raise PlanRefused(
            f"--draft-inline runs the drafter on the leader's device, {offers[leader].name}, "
            f"but --device-draft is {wishes.device_draft}: drop one of the two."
        )
    return Drafter(draft.unsplit_bill(runtime_bytes=0), [leader])
