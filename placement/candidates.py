"""The ways to hold the target that the wishes allow, from the fastest to the slowest."""

from collections.abc import Sequence
from typing import NamedTuple

from tandem.placement.devices import Offer
from tandem.placement.footprint import Footprint
from tandem.placement.layouts import explicit_shares, have_speeds, layouts
from tandem.placement.plan import DenseWeights
from tandem.placement.replication import has_experts, replicated
from tandem.placement.speed import Estimator
from tandem.placement.tiers import Layout, uses_nvlink, wastes_nvlink
from tandem.placement.wishes import PlanRefused, Wishes


class Candidate(NamedTuple):
    layout: Layout
    dense_weights: DenseWeights
    target: Footprint  # with its dense weights held so
    seconds: float | None  # for a token; None where the devices share one processor


def candidates(target: Footprint, offers: Sequence[Offer], wishes: Wishes) -> list[Candidate]:
    if wishes.dense_weights == "replicated" and not has_experts(target):
        raise PlanRefused("--dense-weights replicated is for a mixture of experts, and this model has none.")
    timed = have_speeds(offers)
    forms: dict[DenseWeights, Footprint] = {"split": target}
    if wishes.dense_weights == "replicated" or (wishes.dense_weights == "auto" and timed and has_experts(target)):
        forms["replicated"] = replicated(target)
    estimators = {name: Estimator(form) for name, form in forms.items()}
    shares = explicit_shares(offers, wishes.tensor_split) or dict(enumerate(each.usable_bytes for each in offers))
    found = [
        Candidate(layout, name, forms[name], estimators[name].token_seconds(offers, layout, shares) if timed else None)
        for layout in layouts(offers, wishes, len(target.layers) + 1 - target.last_tier_layers)
        for name in _dense_weights(offers, layout, wishes)
        if name in forms
    ]
    return _ranked(found, offers)


def _ranked(found: Sequence[Candidate], offers: Sequence[Offer]) -> list[Candidate]:
    """By the estimate, but for one rule: a layout that wastes NVLink waits behind all that use it.

    The estimate is for one sequence, and long prompts or many sequences load the links far more.
    """
    wasteful = {each.layout for each in found if wastes_nvlink(offers, each.layout)}
    linked = [each for each in found if each.layout not in wasteful and uses_nvlink(offers, each.layout)]
    slowest_linked = max((each.seconds or 0 for each in linked), default=0)

    def rank(each: Candidate) -> tuple[float, bool, float]:
        seconds, wastes = each.seconds or 0, each.layout in wasteful
        return max(seconds, slowest_linked * wastes), wastes, seconds

    return sorted(found, key=rank)


def _dense_weights(offers: Sequence[Offer], layout: Layout, wishes: Wishes) -> list[DenseWeights]:
    if all(len(tier) == 1 for tier in layout):
        return ["split"]
    if wishes.dense_weights != "auto":
        return [wishes.dense_weights]
    # Unlike cards may round a replicated branch differently, and their residuals would drift apart.
    alike = all(len({offers[device].speed.memory for device in tier}) == 1 for tier in layout)
    return ["split", "replicated"] if alike else ["split"]
