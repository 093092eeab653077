"""Leaves room for a desktop to grow on a GPU that drives a display, since a server takes all its memory at once."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from tandem.cluster.config import Config
from tandem.placement.planner.fitting import MIN_BALANCED_CTX_SIZE
from tandem.placement.schema.devices import MIB, DeviceBudget, format_bytes
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import Plan

_MARGIN_BYTES = 768 * MIB  # With the headroom of every GPU, this makes 1 GiB.


def plan_beside_desktop(
    config: Config, budgets: Sequence[DeviceBudget], plan: Callable[[Sequence[DeviceBudget]], Plan]
) -> Plan:
    """Take the margin out of the default context, unless that changes more than the context or leaves too little."""
    full, desktops = plan(budgets), [budget.name for budget in budgets if budget.drives_display]
    sized_by_user = config.ctx_size or config.fit_target or config.device_memory or config.gpu_memory_utilization
    # A pool of experts leaves a margin of its own.
    if sized_by_user or full.host_expert_layers or not any(device.name in desktops for device in full.devices):
        return full
    with contextlib.suppress(PlanRefused):
        smaller = plan(
            [
                replace(each, usable_bytes=max(each.usable_bytes - _MARGIN_BYTES * each.drives_display, 0))
                for each in budgets
            ]
        )
        if _outline(smaller) == _outline(full) and smaller.ctx_size >= min(full.ctx_size, MIN_BALANCED_CTX_SIZE):
            reason = f"{format_bytes(_MARGIN_BYTES)} more stay free for the desktop on {', '.join(desktops)}"
            return msgspec.structs.replace(smaller, reasons=(*smaller.reasons, f"{reason}; --fit-target 0 uses them"))
    return full


def _outline(plan: Plan) -> object:
    return [tier.devices for tier in plan.tiers], plan.host_expert_layers, plan.draft and len(plan.draft.parts)
