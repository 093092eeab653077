"""Lists the layouts of the target that the options allow, from the fastest to the slowest."""

from collections.abc import Sequence
from typing import NamedTuple

from tandem.placement.memory.replication import has_experts, replicated
from tandem.placement.planner.latency import EFFICIENCY, LatencyModel
from tandem.placement.planner.layouts import explicit_shares, have_bandwidths, layouts
from tandem.placement.planner.tiers import Layout, uses_nvlink, wastes_nvlink
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import DenseWeights

_MISS_RATE = 0.2  # A pool is assumed to miss this fraction of a token's experts.


class Candidate(NamedTuple):
    layout: Layout
    dense_weights: DenseWeights
    target: Footprint  # Its dense weights are held as `dense_weights` says.
    seconds: float | None  # This is the estimated time per token. It is None if the devices share one processor.


def candidates(target: Footprint, budgets: Sequence[DeviceBudget], options: PlanOptions) -> list[Candidate]:
    if options.dense_weights == "replicated" and not has_experts(target):
        raise PlanRefused("--dense-weights replicated is for a mixture of experts, and this model has none.")
    timed = have_bandwidths(budgets)
    forms: dict[DenseWeights, Footprint] = {"split": target}
    if options.dense_weights == "replicated" or (options.dense_weights == "auto" and timed and has_experts(target)):
        forms["replicated"] = replicated(target)
    estimators = {name: LatencyModel(form, options.engine_config) for name, form in forms.items()}
    shares = explicit_shares(budgets, options.tensor_split) or dict(enumerate(each.usable_bytes for each in budgets))

    def seconds(layout: Layout, name: DenseWeights) -> float:
        return estimators[name].token_seconds(budgets, layout, shares) + _copy_seconds(target, budgets, layout)

    found = [
        Candidate(layout, name, forms[name], seconds(layout, name) if timed else None)
        for layout in layouts(budgets, options, len(target.layers) + 1 - target.last_tier_layers)
        for name in _dense_weights(budgets, layout, options)
        if name in forms
    ]
    return _ranked(found, budgets)


def _copy_seconds(target: Footprint, budgets: Sequence[DeviceBudget], layout: Layout) -> float:
    """Return the time that a token waits for host experts. A tier's ranks copy at once, and tiers take turns."""
    stacks = (weight for layer in target.layers for weight in layer.weights if weight.pooled)
    missed = _MISS_RATE * sum(weight.expert_bytes * weight.shard.axis.active for weight in stacks if weight.shard)
    rates = [len(tier) * min(budgets[device].bandwidth.pcie for device in tier) * EFFICIENCY for tier in layout]
    return sum(missed / len(layout) / rate for rate in rates)


def _ranked(found: Sequence[Candidate], budgets: Sequence[DeviceBudget]) -> list[Candidate]:
    """Sort by estimated time, except that a layout that wastes NVLink comes after all that use it.

    The estimate is for one sequence, and long prompts or many sequences load the links far more.
    """
    wasteful = {each.layout for each in found if wastes_nvlink(budgets, each.layout)}
    linked = [each for each in found if each.layout not in wasteful and uses_nvlink(budgets, each.layout)]
    slowest_linked = max((each.seconds or 0 for each in linked), default=0)

    def rank(each: Candidate) -> tuple[float, bool, float]:
        seconds, wastes = each.seconds or 0, each.layout in wasteful
        return max(seconds, slowest_linked * wastes), wastes, seconds

    return sorted(found, key=rank)


def _dense_weights(budgets: Sequence[DeviceBudget], layout: Layout, options: PlanOptions) -> list[DenseWeights]:
    if all(len(tier) == 1 for tier in layout):
        return ["split"]
    if options.dense_weights != "auto":
        return [options.dense_weights]
    # Different GPU models may round a replicated sublayer differently, and their residuals would drift apart.
    alike = all(len({_model(budgets[device]) for device in tier}) == 1 for tier in layout)
    return ["split", "replicated"] if alike else ["split"]


def _model(budget: DeviceBudget) -> str | float:
    """A described GPU has no name, so its memory speed stands in for one."""
    return budget.gpu_model or budget.bandwidth.memory
