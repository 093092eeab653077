"""Applies vLLM's two limits on hardware use: the number of GPUs, and the fraction of each GPU's memory."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.cluster.config import Config
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanRefused


def allowed_budgets(config: Config, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
    """Keep the first `-pp` times `-tp` devices, and the drafter's device if it is another one."""
    if not config.pipeline_parallel_size:
        return list(budgets)
    width, usable = config.tier_width or 1, sum(not budget.draft_only for budget in budgets)
    if (count := config.pipeline_parallel_size * width) > usable:
        raise PlanRefused(
            f"--tensor-parallel-size {width} with --pipeline-parallel-size {config.pipeline_parallel_size} needs "
            f"{count} devices, more than {', '.join(budget.name for budget in budgets[:usable])}."
        )
    for_drafter = [budget for budget in budgets[count:] if budget.draft_only or budget.name == config.device_draft]
    return [*budgets[:count], *(replace(budget, draft_only=True) for budget in for_drafter)]


def memory_caps(config: Config, budgets: Sequence[DeviceBudget]) -> tuple[int, ...] | None:
    """Return the memory limits in bytes: one for all devices, one for each, or None."""
    fraction = config.gpu_memory_utilization
    if config.device_memory or not fraction or budgets[0].kind == "cpu":
        return config.device_memory
    return tuple(int(fraction * budget.gpu_bytes) for budget in budgets)
